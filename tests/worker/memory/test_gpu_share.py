"""A worker keeps within its share of a GPU's memory. The GPU is simulated, and counts what is allocated on it."""

from array import array

import pytest

from shoal import ConfigError
from shoal.config import EngineConfig
from shoal.worker.build import plan_worker
from shoal.worker.execution.block_storage import max_read_bytes
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.memory.gpu_share import CONTEXT_BYTES
from shoal.worker.step import NewRequest, ScheduledRequest, Step
from tests.worker.driver import request
from tests.worker.execution.test_meta_device import GRAPH_BYTES, gpu, start  # noqa: F401

MIB, TOTAL = 1 << 20, 20 << 30
ALL_THAT_FITS = {"kv_max_tokens": None, "free_gpu_memory_fraction": 0.9999, "tokens_per_block": 128}
pytestmark = pytest.mark.parametrize("gpu", [[TOTAL]], indirect=True)


@pytest.mark.parametrize(
    ("settings", "trainer_bytes", "limit"),
    [
        ({"gpus_per_worker": 0.2}, 0, 4096 * MIB - CONTEXT_BYTES),
        ({"gpus_per_worker": 0.2}, 12288 * MIB, 4096 * MIB - CONTEXT_BYTES),
        ({"gpus_per_worker": 0.2, "gpu_memory_utilization": 0.25}, 0, 5120 * MIB - CONTEXT_BYTES),
        ({"gpu_memory_utilization": 0.5}, TOTAL - 2000 * MIB, 2000 * MIB),  # less is free than its share
    ],
)
def test_a_worker_fills_its_share_and_no_more(gpu, tiny, settings, trainer_bytes, limit):  # noqa: F811
    gpu.others_bytes = trainer_bytes
    worker = start(gpu, tiny, logprobs_mode="processed_logprobs", **ALL_THAT_FITS, **settings).worker
    heavy = request([0], temperature=1, repetition_penalty=1.2)
    new = [NewRequest(req_index, heavy, array("i", [0])) for req_index in range(4)]
    scheduled = [ScheduledRequest(req_index, 126, 127, True, range(0)) for req_index in range(4)]
    worker.runner.launch(Step(new_requests=new, scheduled=scheduled)).result()
    assert (
        limit - MIB - GRAPH_BYTES - max_read_bytes(0) < gpu.reserved_memory() <= limit
    )  # the rest is set aside for reading blocks


def test_a_share_that_is_too_small_is_refused(gpu, tiny):  # noqa: F811
    with pytest.raises(ConfigError, match=r"0\.025 of this GPU's memory is 512MiB.*raise gpu_memory_utilization"):
        start(gpu, tiny, gpus_per_worker=0.025)
    with pytest.raises(ConfigError, match=r"the weights take .* may take 0\.03751 of its GPU's memory"):
        start(gpu, tiny, gpus_per_worker=0.03751)


def test_shoal_plan_takes_the_share_of_the_device_memory(gpu, tiny):  # noqa: F811
    def plan(memory, **settings):
        return plan_worker(EngineConfig(model=str(tiny), **settings), Checkpoint.pin(str(tiny), None), memory)

    assert plan(10 * TOTAL, gpus_per_worker=0.1) == plan(TOTAL - CONTEXT_BYTES) != plan(10 * TOTAL)
