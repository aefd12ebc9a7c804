"""Builds one worker process from its settings: the model runner, the KV cache, the scheduler and the engine core."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass

import torch
import transformers

from shoal.cache.hashing import digest
from shoal.cache.kv_cache import KvCache
from shoal.cache.specs import Recurrent
from shoal.config import EngineConfig
from shoal.config.engine import MTP
from shoal.errors import ConfigError
from shoal.kernels.device import runtime_for
from shoal.kernels.ops import NUMERICS_VERSION, Ops
from shoal.kernels.select import select_ops
from shoal.worker.core import EngineCore
from shoal.worker.distributed.groups import NO_GROUPS, ProcessGroups
from shoal.worker.distributed.leader import Leader
from shoal.worker.distributed.lockstep import Lockstep
from shoal.worker.distributed.parallel_config import SINGLE_PROCESS, ParallelConfig
from shoal.worker.distributed.sharding import shard_of
from shoal.worker.encoder_settings import encoder_settings
from shoal.worker.execution.runner import ModelRunner
from shoal.worker.execution.setup import LoadedModel, UpdatedWeights, free_memory, open_device, set_up_runner
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.loading.update import WeightStager
from shoal.worker.memory.gpu_share import share_of
from shoal.worker.memory.layout import KvCacheLayout
from shoal.worker.memory.plan import MemoryPlan
from shoal.worker.memory.planner import MemoryPlanner
from shoal.worker.models.spec import ModelSpec
from shoal.worker.models.transformers_impl.select import implementation_of, read_spec, refuse_unsupported_settings
from shoal.worker.scheduling.draft_scheduler import DraftConfig, DraftScheduler
from shoal.worker.scheduling.grammar import GrammarMatchers
from shoal.worker.scheduling.lora_slots import LoraSlots
from shoal.worker.scheduling.scheduler import Scheduler, SchedulerConfig
from shoal.worker.speculation.draft_model import with_draft_model
from shoal.worker.transfer.kv_transfer import KvTransfer
from shoal.worker.transfer.opening import open_connector
from shoal.worker.transfer.source import MAX_CONCURRENT_LOADS, BlockSource
from shoal.worker.transfer.store import Store
from shoal.worker.transfer.store_log import StoreLog

_FETCH_THREADS = MAX_CONCURRENT_LOADS + 4  # the most for each source of blocks: its look-ups need some too


@dataclass(frozen=True)
class WorkerHooks:
    """What a worker needs from the process that hosts it. The defaults suit one that runs alone, without Ray."""

    # Returns the peer of this name. The second argument is our hardware fingerprint, which the peer must share.
    connect_peer: Callable[[str, bytes], BlockSource] | None = None
    on_isolated: Callable[[str | None], None] = lambda _: None  # see `EngineCore`
    updated_weights: UpdatedWeights | None = None
    # A store that cannot be opened is a mistake in new settings. Once they have served, it is only an outage.
    requires_store: bool = True


NO_HOOKS = WorkerHooks()


@dataclass(frozen=True)
class Worker:
    """One process of a worker. Shard 0 steps its `core`; any other shard only `follow`s it with its `runner`."""

    core: EngineCore
    runner: ModelRunner
    stager: WeightStager
    ops: Ops
    plan: MemoryPlan
    spec: ModelSpec
    model_impl: str  # whose code runs the model: "shoal" or "transformers"
    max_num_seqs: int
    weights_fingerprint: bytes
    namespace: bytes  # the root of its block hashes: all that shapes a block's bytes, except the hardware
    hardware_fingerprint: bytes  # blocks are exchanged only between workers that share it
    kv_bytes_per_token: float  # over all layers and shards
    store_log: StoreLog | None  # None without a disk tier or a connector
    checked: list[str]  # the ops and steps that passed the start-up check; empty if it did not run


def validate(config: EngineConfig, checkpoint: Checkpoint, parallel: ParallelConfig = SINGLE_PROCESS) -> ModelSpec:
    """Read the model's config, and raise a ConfigError for whatever can be refused before weights are downloaded."""
    spec = read_spec(checkpoint.folder(), config.model_impl)
    refuse_unsupported_settings(config, spec, parallel)
    config = encoder_settings(config, spec)
    cache_specs = shard_of(spec, parallel).cache_specs
    KvCacheLayout(cache_specs, config.kv_cache_config, spec.dtype, spec.context_length(config.max_model_len), 1)
    return with_draft_model(config, spec, checkpoint)


def start_worker(
    config: EngineConfig,
    checkpoint: Checkpoint,
    device: str,
    threads: int,
    host_memory: int,
    groups: ProcessGroups = NO_GROUPS,
    hooks: WorkerHooks = NO_HOOKS,
    min_model_len: int = 1,
) -> Worker:
    """Build a worker that has this process to itself, and so may set torch's number of threads."""
    torch.set_num_threads(threads)
    worker = build_worker(
        config, checkpoint, open_device(device), threads, host_memory, None, groups, hooks, min_model_len
    )
    if worker.ops.name != "reference":
        torch.set_num_threads(1)  # torch's threads would spin on the cores that the kernels need
    return worker


def build_worker(
    config: EngineConfig,
    checkpoint: Checkpoint,
    device: torch.device,
    threads: int = 1,
    host_memory: int | None = None,
    ops: Ops | None = None,
    groups: ProcessGroups = NO_GROUPS,
    hooks: WorkerHooks = NO_HOOKS,
    min_model_len: int = 1,
) -> Worker:
    """Load the model and build everything around it.

    `host_memory` is the bytes of its node's memory that this process may use. `ops` overrides the choice of backend.
    `min_model_len` is the longest request that the server already accepts: default limits give way to hold it.
    """
    spec = validate(config, checkpoint, groups.parallel)
    config = encoder_settings(config, spec)
    parallel, cache_config = groups.parallel, config.kv_cache_config
    planner = MemoryPlanner(config, spec, device.type, parallel)
    block_bytes = [group.block_bytes * parallel.tp_size for group in planner.layout.groups]  # over all shards
    store_log, connector = StoreLog(cache_config.disk_cache_dir), None
    if not parallel.tp_rank:
        connector = open_connector(config, sum(block_bytes), store_log, is_required=hooks.requires_store)
    exact = False if cache_config.cache_reuse or implementation_of(spec) == "transformers" else config.exact
    ops = ops or select_ops(device, planner.dtype, exact, threads, config.kernels)
    memory = _least_free_memory(ops, config, host_memory, groups)
    planner = planner.fit(memory, min_model_len)
    model, checked = _set_up_and_check(config, checkpoint, planner, ops, memory, groups, hooks.updated_weights)
    namespace = _namespace(model.weights_fingerprint, config, planner, ops, parallel)
    hardware = _hardware_fingerprint(ops, groups)

    exports_blocks = connector is not None or config.peer_bytes_per_second != 0
    cache = KvCache(cache_config, model.plan.groups, exports_blocks=exports_blocks)
    connect_peer = hooks.connect_peer
    kv_transfer = KvTransfer(
        cache,
        block_bytes,
        lambda: ThreadPoolExecutor(_FETCH_THREADS, "shoal-kv-fetch"),
        store=None if connector is None else Store(connector, hardware, log=store_log),
        connect_peer=(lambda name: connect_peer(name, hardware)) if connect_peer else None,
        new_buffer=ops.runtime.host_buffer,
    )
    scheduler_config = SchedulerConfig(
        namespace=namespace,
        max_num_seqs=model.plan.max_num_seqs,
        max_num_batched_tokens=planner.limits.max_num_batched_tokens,
        num_speculative_tokens=config.max_draft_tokens,
        max_tokens_with_drafts=planner.limits.max_tokens_with_drafts,
        decoder_start_token_id=spec.decoder_start_token_id,
        is_encoder_only=spec.is_encoder_only,
    )
    grammars = GrammarMatchers(checkpoint.folder(), spec.vocab_size, spec.eos_token_ids)
    loras = LoraSlots(config.max_loras, model.runner.loras.adapters) if model.runner.loras else None
    core = EngineCore(
        Scheduler(scheduler_config, cache, kv_transfer, grammars, loras, _draft_scheduler(planner, model.plan)),
        Leader(model.runner, groups.tp) if parallel.tp_size > 1 else model.runner,
        planner.limits.max_steps_in_flight,
        lockstep=Lockstep(groups) if parallel.ep_size > 1 else None,
        on_isolated=hooks.on_isolated,
    )
    per_token = (size for size, group in zip(block_bytes, model.plan.groups, strict=True) if group.spec != Recurrent())
    return Worker(
        core=core,
        runner=model.runner,
        stager=model.stager,
        ops=ops,
        plan=model.plan,
        spec=spec,
        model_impl=implementation_of(spec),
        max_num_seqs=model.plan.max_num_seqs,
        weights_fingerprint=model.weights_fingerprint,
        namespace=namespace,
        hardware_fingerprint=hardware,
        kv_bytes_per_token=sum(per_token) / cache_config.tokens_per_block,
        store_log=None if connector is None else store_log,
        checked=checked,
    )


def _draft_scheduler(planner: MemoryPlanner, plan: MemoryPlan) -> DraftScheduler | None:
    if not plan.draft:
        return None
    config = DraftConfig(
        max_draft_tokens=planner.config.max_draft_tokens,
        max_tokens_with_drafts=planner.limits.max_tokens_with_drafts,
        max_num_batched_tokens=planner.limits.max_num_batched_tokens,
        tokens_per_block=plan.tokens_per_block,
        pool=plan.draft.pool,
        relative_size=plan.draft.weight_bytes / plan.weight_bytes,
        is_mtp=planner.config.speculative_model == MTP,
    )
    return DraftScheduler(config)


def _least_free_memory(ops: Ops, config: EngineConfig, host_memory: int | None, groups: ProcessGroups) -> int:
    """The free bytes of the model's process that has the fewest. All plan for that, so their limits are equal."""
    own = free_memory(ops.runtime, config, host_memory)
    return int(groups.ep.all_gather(groups.tp.all_gather(torch.tensor([own]))).min())


def _set_up_and_check(
    config: EngineConfig,
    checkpoint: Checkpoint,
    planner: MemoryPlanner,
    ops: Ops,
    host_memory: int | None,
    groups: ProcessGroups,
    updated: UpdatedWeights | None,
) -> tuple[LoadedModel, list[str]]:
    """Set up the runner and, on a GPU, run the start-up check. Returns the model, and what was checked."""
    by_default = ops.device.type == "cuda" and config.kernels == "auto"
    if not (by_default if config.startup_check is None else config.startup_check):
        return set_up_runner(config, checkpoint, planner, ops, host_memory, groups, updated), []
    # A CPU worker never imports it.
    from shoal.worker.startup_check.run import naming_failed_ops, require_working_collectives, run_startup_check

    require_working_collectives(ops, groups)
    with naming_failed_ops(config, ops):  # the profile run compiles the kernels
        model = set_up_runner(config, checkpoint, planner, ops, host_memory, groups, updated)
    return model, run_startup_check(config, model, planner, groups)


def _namespace(
    weights: bytes, config: EngineConfig, planner: MemoryPlanner, ops: Ops, parallel: ParallelConfig
) -> bytes:
    """Return the root of all block hashes. The disk tier finds blocks by it, so its encoding must never change."""
    cache = config.kv_cache_config
    # The length is here because it can choose RoPE's frequencies.
    numerics = (
        str(ops.dtype),
        ops.exact,
        NUMERICS_VERSION,
        planner.limits.max_model_len,
        parallel.tp_size,
        parallel.ep_size,
    )
    layers = list(map(astuple, planner.layout.cache_specs))
    layout = (cache.tokens_per_block, cache.dtype, cache.sink_token_length, layers)
    root = digest(weights, json.dumps((numerics, layout)).encode())
    if implementation_of(planner.spec) == "transformers":  # any release may change a model's arithmetic
        return digest(root, f"transformers {transformers.__version__}".encode())
    return root


def _hardware_fingerprint(ops: Ops, groups: ProcessGroups) -> bytes:
    """Return a hash of the kernels that every process of the model runs, which decide how its sums round."""
    own = torch.tensor(list(digest(ops.name.encode(), ops.build.encode())), dtype=torch.uint8)
    return digest(groups.ep.all_gather(groups.tp.all_gather(own)).numpy().tobytes())


def plan_worker(config: EngineConfig, checkpoint: Checkpoint, device_memory: int | None) -> tuple[str, MemoryPlan]:
    """Return the device type and memory plan that `shoal plan` prints, for so many free bytes or for this machine."""
    on_gpu = config.needs_gpu or (config.device == "auto" and (device_memory or torch.cuda.is_available()))
    if on_gpu and not (device_memory or torch.cuda.is_available()):
        raise ConfigError("there is no GPU here to measure: give its size with --device-memory")
    if config.expert_parallel and not config.workers:
        raise ConfigError("with expert_parallel, a plan depends on the number of workers: give it with --workers")
    device = torch.device("cuda" if on_gpu else "cpu")
    ep_size = (config.workers or 1) if config.expert_parallel else 1
    parallel = ParallelConfig(tp_size=config.tensor_parallel_size, ep_size=ep_size)
    spec = validate(config, checkpoint, parallel)
    memory = share_of(device_memory, config) if device_memory else free_memory(runtime_for(device), config, None)
    planner = MemoryPlanner(encoder_settings(config, spec), spec, device.type, parallel).fit(memory)
    return device.type, planner.plan(planner.estimate_free_bytes(memory))
