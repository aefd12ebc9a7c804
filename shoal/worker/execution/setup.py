"""Sets up one process's model runner: loads the model, profiles its memory, and allocates the KV pools."""

import json
from array import array
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import cast

import torch

from shoal.cache.hashing import digest
from shoal.config import EngineConfig
from shoal.errors import ConfigError
from shoal.kernels.ops import Ops
from shoal.request import Request, SamplingParams
from shoal.worker.distributed.groups import ProcessGroups
from shoal.worker.distributed.ops import ShardedOps
from shoal.worker.distributed.parallel_config import SINGLE_PROCESS
from shoal.worker.execution.block_storage import BlockStorage
from shoal.worker.execution.runner import ModelRunner
from shoal.worker.loading.checkpoint import Checkpoint, fingerprint, read_json
from shoal.worker.loading.load import load_model
from shoal.worker.loading.weights import DummyWeights, StoredWeights
from shoal.worker.memory.plan import MemoryPlan, free_host_memory
from shoal.worker.memory.sizing import Sizing
from shoal.worker.step import EncoderInput, NewRequest, ScheduledRequest, Step


@dataclass(frozen=True)
class LoadedModel:
    """A model on its device, ready to run steps."""

    runner: ModelRunner
    ops: Ops
    plan: MemoryPlan
    weights_fingerprint: bytes  # of the config and the weight files


def open_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise ConfigError("Ray found a GPU, but this torch cannot use it: install a GPU build, or set device to cpu")
    return torch.device(name)


def set_up_runner(
    config: EngineConfig,
    checkpoint: Checkpoint,
    sizing: Sizing,
    ops: Ops,
    host_memory: int | None,
    groups: ProcessGroups,
) -> LoadedModel:
    spec, device, parallel, shards = sizing.spec, ops.device, groups.parallel, groups.tp
    folder, cache_config = checkpoint.folder(), config.kv_cache_config
    ops = ops if parallel == SINGLE_PROCESS else cast(Ops, ShardedOps(ops, groups))

    def plan_with(free: int) -> MemoryPlan:
        return sizing.plan(int(shards.gather(torch.tensor([free])).min()))  # a slot's number means the same to all

    left = sizing.left_of(free_memory(device, host_memory))
    plan = plan_with(left) if sizing.on_cpu else None  # which may refuse, before any weights are fetched

    files = [] if config.load_format == "dummy" else checkpoint.weight_files()
    source = StoredWeights(files) if files else DummyWeights(device, ops.dtype)
    with ThreadPoolExecutor(1) as thread:
        content = thread.submit(fingerprint, files)
        model = load_model(spec, source, ops, sizing.max_len, sizing.rows, parallel)
    runner = ModelRunner(model, ops, sizing, cache_config.tokens_per_block)
    if plan is None:
        torch.cuda.empty_cache()
        profile_run(runner, sizing)  # torch keeps what that took, so it does not count as free
        plan = plan_with(free_memory(device, None))
    pools = zip(plan.block_bytes, plan.groups, strict=True)
    stores = [BlockStorage(ops, size, group.num_device_blocks, group.num_host_blocks) for size, group in pools]
    runner.attach(stores, replay=not config.enforce_eager)

    weights = digest(json.dumps(read_json(folder / "config.json"), sort_keys=True).encode(), content.result())
    return LoadedModel(runner, ops, plan, weights)


def free_memory(device: torch.device, host_memory: int | None) -> int:
    return (host_memory or free_host_memory()) if device.type == "cpu" else torch.cuda.mem_get_info(device)[0]


def profile_run(runner: ModelRunner, sizing: Sizing) -> None:
    """Run the greediest steps once, all on one block. That also compiles the kernels."""
    seats, budget = min(sizing.max_num_seqs, sizing.max_num_batched_tokens), sizing.max_num_batched_tokens
    params = SamplingParams(top_k=2, top_p=0.9, repetition_penalty=1.1, logprobs=1, prompt_logprobs=1)
    request = Request("", [0], params, 1, [], 0)
    joins = [NewRequest(req_index, request, array("i", [0])) for req_index in range(seats)]
    end = sizing.max_len - 1
    if sizing.spec.decoder_start is not None:
        runner.launch(
            Step(
                encoder_inputs=[
                    EncoderInput(req_index, array("i", [0] * end), req_index > 0) for req_index in range(seats)
                ]
            )
        ).result()
    for count in (min(budget // seats, end), 1):
        chunks = [ScheduledRequest(req_index, end - count, end, True, range(0)) for req_index in range(seats)]
        runner.launch(Step(new_requests=joins, scheduled=chunks)).result()
    count = min(budget, end)
    runner.launch(Step(scheduled=[ScheduledRequest(0, 0, count, True, range(min(count, seats)))])).result()
