"""The start-up check of NCCL's collectives, on simulated GPUs with Gloo in NCCL's place."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
import torch.distributed as dist

from shoal.errors import ConfigError
from shoal.worker.distributed.groups import ProcessGroup, ProcessGroups, init_groups
from shoal.worker.distributed.parallel_config import ParallelConfig
from shoal.worker.startup_check import collectives
from shoal.worker.startup_check.run import require_working_collectives
from tests.models import save_config
from tests.worker.distributed.sharded import Sharded
from tests.worker.execution.simulated_gpu import SimulatedGpu, SimulatedOps


def refusals():
    """What each process of two workers with two shards raises, or None."""
    store = dist.HashStore()

    def start(ranks):
        parallel = ParallelConfig(ranks[1], 2, ranks[0], 2)
        groups = ProcessGroups(parallel, *init_groups(parallel, store, "127.0.0.1", torch.device("cpu"), b""))
        try:
            require_working_collectives(SimulatedOps(SimulatedGpu(blocking=True)), groups)
        except ConfigError as error:
            return str(error), groups
        return None, groups  # whose connections stay open until all have ended

    with ThreadPoolExecutor(4) as threads:
        return {message for message, _ in list(threads.map(start, product(range(2), range(2))))}


def test_sound_collectives_pass():
    assert refusals() == {None}


@pytest.mark.parametrize("name", ["all_gather", "all_to_all", "all_reduce"])
def test_one_wrong_value_in_one_process_stops_them_all(name, monkeypatch):
    collective = getattr(ProcessGroup, name)

    def spoiled(group, x, *arguments, **keywords):
        result = collective(group, x, *arguments, **keywords)
        if group.rank == 1 and x.is_floating_point():
            (x if result is None else result).view(-1)[-1] += 1
        return result

    monkeypatch.setattr(ProcessGroup, name, spoiled)
    (message,) = refusals()
    assert f"an {name.replace('_', '-')} of" in message and "(1 of" in message and "NCCL_P2P_DISABLE=1" in message


def test_a_hang_stops_the_start(tmp_path, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(collectives, "_TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr(collectives, "_check_group", lambda *_, **__: released.wait())
    save_config(tmp_path, "llama")
    with pytest.raises(ConfigError, match=r"NCCL's collectives: they did not end in 0\.01 s"):
        Sharded(tmp_path, tp_size=2, on_gpus=True, load_format="dummy", startup_check=True)
    released.set()
