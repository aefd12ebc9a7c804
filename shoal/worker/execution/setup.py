"""Sets up one process's model runner: loads the model, profiles its memory, and allocates the KV cache."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from shoal.config import EngineConfig
from shoal.errors import ConfigError
from shoal.kernels.device import DeviceRuntime, GpuRuntime
from shoal.kernels.ops import Ops
from shoal.worker.distributed.groups import ProcessGroups
from shoal.worker.execution.block_storage import BlockStorage
from shoal.worker.execution.profile import measure_free_memory, tune_kernels
from shoal.worker.execution.runner import ModelRunner
from shoal.worker.loading.checkpoint import Checkpoint, fingerprint, model_fingerprint, read_json
from shoal.worker.loading.load import build_model
from shoal.worker.loading.update import TrainerWeights, WeightStager
from shoal.worker.loading.weights import DummyWeights, SafetensorsWeights, WeightSource
from shoal.worker.memory.gpu_share import available_memory
from shoal.worker.memory.host import free_host_memory
from shoal.worker.memory.plan import MemoryPlan
from shoal.worker.memory.planner import MemoryPlanner
from shoal.worker.speculation.draft_model import load_draft_model


@dataclass(frozen=True)
class LoadedModel:
    """A model on its device, ready to run steps."""

    runner: ModelRunner
    ops: Ops
    plan: MemoryPlan
    weights_fingerprint: bytes  # a hash of the config and the weight files
    stager: WeightStager


@dataclass(frozen=True)
class UpdatedWeights:
    """The weights of an update, from which a new worker loads instead of from the checkpoint's files."""

    source: WeightSource
    weights_fingerprint: bytes  # of the checkpoint, whose files may have been overwritten since
    checkpoint_dtypes: Mapping[str, str]  # likewise, by tensor name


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
    updated: UpdatedWeights | None = None,
) -> LoadedModel:
    """Load this process's shard of the model, and give it a KV cache. All processes of the groups must call it.

    On a CPU the memory plan is arithmetic, and is made before any weights are fetched. On a GPU it is made from what a
    profile run leaves free. `host_memory` is this process's share of its node's, or None for all that is free.
    """

    def plan_memory(free_bytes: int) -> MemoryPlan:
        # The shards share one block table, so all plan for the one with the least memory.
        return planner.plan(int(groups.tp.all_gather(torch.tensor([free_bytes])).min()))

    runtime, use_graphs = ops.runtime, not config.enforce_eager
    estimated_free = planner.estimate_free_bytes(free_memory(runtime, config, host_memory))  # refuses what cannot fit
    plan = plan_memory(estimated_free) if planner.on_cpu else None
    ops.packs_weights = plan is not None and plan.packed_bytes > 0

    files = [] if updated or config.load_format == "dummy" else checkpoint.weight_files()
    config_json = read_json(checkpoint.folder() / "config.json")
    source: WeightSource = SafetensorsWeights(files) if files else DummyWeights(ops.device, ops.dtype)
    if updated:
        source = TrainerWeights(updated.source, config_json)
    with ThreadPoolExecutor(1) as thread:
        files_hash = thread.submit(fingerprint, files)
        model = build_model(planner.spec, ops, planner.limits.max_model_len, planner.limits.max_forward_tokens, groups)
        # The draft model comes first, so that a fault in its files is reported without a long wait.
        draft_model = load_draft_model(planner, model, ops, groups, is_updated=bool(updated))
        model.load_weights(source)
    if draft_model and not model.has_logits:
        raise ConfigError("a model without an LM head generates nothing: leave speculative_model unset")
    runner = ModelRunner(model, ops, planner, config.kv_cache_config.tokens_per_block, groups, draft_model)
    if plan is None:
        assert isinstance(runtime, GpuRuntime)
        tune_kernels(runner, planner, ops, use_graphs=use_graphs)
        plan = plan_memory(measure_free_memory(runner, planner, runtime, use_graphs=use_graphs))
    pools = zip(plan.block_bytes, plan.groups, strict=True)
    storages = [BlockStorage(ops, size, group.num_device_blocks, group.num_host_blocks) for size, group in pools]
    if runner.drafter and plan.draft:
        runner.drafter.allocate_kv_cache(plan.draft.pool.num_device_blocks)
    runner.initialize_kv_cache(storages, use_graphs=use_graphs)

    of_files = model_fingerprint(config_json, files_hash.result())
    names = source.names() if config.enable_weight_updates and not updated else []
    dtypes = {name: str(tensor.dtype) for name in names if (tensor := source.find(name)) is not None}
    stager = WeightStager(
        model, planner.spec, ops, groups, config_json, updated.checkpoint_dtypes if updated else dtypes
    )
    return LoadedModel(runner, ops, plan, updated.weights_fingerprint if updated else of_files, stager)


def free_memory(runtime: DeviceRuntime, config: EngineConfig, host_memory: int | None) -> int:
    """The bytes that this process may still take on the device. On a CPU that is `host_memory`, if it is given."""
    return available_memory(runtime, config) if isinstance(runtime, GpuRuntime) else host_memory or free_host_memory()
