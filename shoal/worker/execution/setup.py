"""Sets up one process's model runner: loads the model, profiles its memory, and allocates the KV cache."""

import json
from array import array
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from shoal.cache.hashing import digest
from shoal.config import EngineConfig
from shoal.errors import ConfigError
from shoal.kernels.ops import Ops
from shoal.request import Request, SamplingParams
from shoal.worker.distributed.groups import ProcessGroups
from shoal.worker.execution.block_storage import BlockStorage
from shoal.worker.execution.runner import ModelRunner
from shoal.worker.loading.checkpoint import Checkpoint, fingerprint, read_json
from shoal.worker.loading.load import build_model
from shoal.worker.loading.weights import DummyWeights, SafetensorsWeights
from shoal.worker.memory.host import free_host_memory
from shoal.worker.memory.plan import MemoryPlan
from shoal.worker.memory.planner import MemoryPlanner
from shoal.worker.step import EncoderInput, NewRequest, ScheduledRequest, Step


@dataclass(frozen=True)
class LoadedModel:
    """A model on its device, ready to run steps."""

    runner: ModelRunner
    ops: Ops
    plan: MemoryPlan
    weights_fingerprint: bytes  # a hash of the config and the weight files


def open_device(name: str) -> torch.device:
    """The torch device of that name. Raises ConfigError if it is a GPU that this build of torch cannot use."""
    if name == "cuda" and not torch.cuda.is_available():
        raise ConfigError("Ray found a GPU, but this torch cannot use it: install a GPU build, or set device to cpu")
    return torch.device(name)


def set_up_runner(
    config: EngineConfig,
    checkpoint: Checkpoint,
    planner: MemoryPlanner,
    ops: Ops,
    host_memory: int | None,
    groups: ProcessGroups,
) -> LoadedModel:
    """Load this process's shard of the model, and give it a KV cache. All processes of the groups must call it.

    On a CPU the memory plan is arithmetic, and is made before any weights are fetched. On a GPU it is made from what a
    profile run leaves free. `host_memory` is this process's share of its node's, or None for all that is free.
    """

    def plan_memory(free_bytes: int) -> MemoryPlan:
        # The shards share one block table, so all plan for the one with the least memory.
        return planner.plan(int(groups.tp.all_gather(torch.tensor([free_bytes])).min()))

    estimated_free = planner.estimate_free_bytes(
        free_memory(ops.device, host_memory)
    )  # refuses weights that cannot fit
    plan = plan_memory(estimated_free) if planner.on_cpu else None

    files = [] if config.load_format == "dummy" else checkpoint.weight_files()
    source = SafetensorsWeights(files) if files else DummyWeights(ops.device, ops.dtype)
    with ThreadPoolExecutor(1) as thread:
        files_hash = thread.submit(fingerprint, files)
        model = build_model(planner.spec, ops, planner.limits.max_model_len, planner.limits.max_forward_tokens, groups)
        model.load_weights(source)
    runner = ModelRunner(model, ops, planner, config.kv_cache_config.tokens_per_block, groups)
    if plan is None:
        torch.cuda.empty_cache()
        profile_run(runner, planner)  # torch's allocator keeps the memory that it took, so that does not count as free
        plan = plan_memory(free_memory(ops.device, None))
    pools = zip(plan.block_bytes, plan.groups, strict=True)
    storages = [BlockStorage(ops, size, group.num_device_blocks, group.num_host_blocks) for size, group in pools]
    runner.initialize_kv_cache(storages, use_graphs=not config.enforce_eager)

    config_json = json.dumps(read_json(checkpoint.folder() / "config.json"), sort_keys=True).encode()
    return LoadedModel(runner, ops, plan, digest(config_json, files_hash.result()))


def free_memory(device: torch.device, host_memory: int | None) -> int:
    """The bytes that this process may still take on the device. On a CPU that is `host_memory`, if it is given."""
    return (host_memory or free_host_memory()) if device.type == "cpu" else torch.cuda.mem_get_info(device)[0]


def profile_run(runner: ModelRunner, planner: MemoryPlanner) -> None:
    """Run the steps that need the most memory, once each and all on block 0. This also compiles the kernels."""
    max_num_tokens, end = planner.limits.max_num_batched_tokens, planner.limits.max_model_len - 1
    req_indices = range(min(planner.limits.max_num_seqs, max_num_tokens))
    params = SamplingParams(top_k=2, top_p=0.9, repetition_penalty=1.1, logprobs=1, prompt_logprobs=1)
    request = Request("", [0], params, 1, [], 0)
    new_requests = [NewRequest(req_index, request, array("i", [0])) for req_index in req_indices]
    if (
        planner.spec.decoder_start_token_id is not None
    ):  # the longest encoder input, which only the first request computes
        inputs = [EncoderInput(req_index, array("i", [0] * end), req_index > 0) for req_index in req_indices]
        runner.launch(Step(encoder_inputs=inputs)).result()
    for query_len in (min(max_num_tokens // len(req_indices), end), 1):  # a full batch of prefills, then of decodes
        scheduled = [ScheduledRequest(req_index, end - query_len, end, True, range(0)) for req_index in req_indices]
        runner.launch(Step(new_requests=new_requests, scheduled=scheduled)).result()
    query_len = min(max_num_tokens, end)  # the longest prefill chunk, with prompt logprobs
    longest = ScheduledRequest(0, 0, query_len, True, range(min(query_len, len(req_indices))))
    runner.launch(Step(scheduled=[longest])).result()
