"""Builds one rank's engine from a config: load, measure, plan the memory, warm up."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass

import torch

from shoal.cache.hashing import digest
from shoal.cache.kv_cache import KvCache
from shoal.cache.specs import Recurrent
from shoal.config import EngineConfig
from shoal.errors import ConfigError
from shoal.kernels.ops import NUMERICS_VERSION, Ops
from shoal.kernels.select import select_ops
from shoal.worker.core import EngineCore
from shoal.worker.distributed.groups import NO_GROUPS, ProcessGroups
from shoal.worker.distributed.leader import Leader
from shoal.worker.distributed.lockstep import Lockstep
from shoal.worker.distributed.parallel_config import SINGLE_PROCESS, ParallelConfig
from shoal.worker.distributed.shapes import shard_of
from shoal.worker.execution.runner import ModelRunner
from shoal.worker.execution.setup import free_memory, open_device, set_up_runner
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.memory.layout import Layout
from shoal.worker.memory.plan import MemoryPlan
from shoal.worker.memory.sizing import Sizing
from shoal.worker.models.spec import ModelSpec
from shoal.worker.scheduling.grammar import GrammarCompiler
from shoal.worker.scheduling.scheduler import Scheduler
from shoal.worker.transfer.kv_transfer import KvTransfer
from shoal.worker.transfer.store import Store, open_connector

_COURIER_THREADS = 8


@dataclass(frozen=True)
class Worker:
    """Of a rank's shards, only the first turns its loop. The others follow it, with their runners."""

    core: EngineCore
    runner: ModelRunner
    lockstep: Lockstep | None
    ops: Ops
    plan: MemoryPlan
    spec: ModelSpec
    max_num_seqs: int
    weights: bytes  # a fingerprint of the checkpoint
    namespace: bytes  # the root of its keys: all that shapes a block's bytes, but for the hardware
    hardware_fingerprint: bytes  # the hardware. Blocks come only from where this is the same
    token_bytes: float  # in blocks, over all of its shards


def validate(config: EngineConfig, checkpoint: Checkpoint, parallel: ParallelConfig = SINGLE_PROCESS) -> ModelSpec:
    """Refuse what can be refused before any weights are fetched."""
    spec = ModelSpec.read(checkpoint.folder())
    cache_specs = shard_of(spec, parallel).cache_specs
    Layout(cache_specs, config.kv_cache_config, spec.dtype, spec.context_length(config.max_model_len), 1)
    return spec


def start_worker(
    config: EngineConfig,
    checkpoint: Checkpoint,
    device: str,
    threads: int,
    host_memory: int,
    groups: ProcessGroups = NO_GROUPS,
) -> Worker:
    """In a process of its own, whose threads are the worker's to set."""
    torch.set_num_threads(threads)
    worker = build_worker(config, checkpoint, open_device(device), threads, host_memory, groups=groups)
    if worker.ops.name != "reference":
        torch.set_num_threads(1)  # its threads would spin on the cores that the kernels need
    return worker


def build_worker(
    config: EngineConfig,
    checkpoint: Checkpoint,
    device: torch.device,
    threads: int = 1,
    host_memory: int | None = None,
    ops: Ops | None = None,
    groups: ProcessGroups = NO_GROUPS,
) -> Worker:
    """`host_memory` is this process's share of its node's. `ops` overrides the choice of backend."""
    parallel, shards, cache_config = groups.parallel, groups.tp, config.kv_cache_config
    spec, folder = validate(config, checkpoint, parallel), checkpoint.folder()
    sizing = Sizing(config, spec, device.type, parallel)
    block_bytes = [group.block_bytes * parallel.tp_size for group in sizing.layout.groups]  # as blocks travel
    connector = None if parallel.tp_rank else open_connector(config, sum(block_bytes))
    ops = ops or select_ops(device, sizing.dtype, False if cache_config.cache_reuse else config.exact, threads)
    loaded = set_up_runner(config, checkpoint, sizing, ops, host_memory, groups)
    runner, plan, weights = loaded.runner, loaded.plan, loaded.weights_fingerprint
    namespace, hardware_fingerprint = (
        _namespace(weights, config, sizing, ops, parallel),
        _hardware_fingerprint(ops, groups),
    )
    cache = KvCache(cache_config, plan.groups)
    cache.sends_blocks = connector is not None or config.peer_bytes_per_second > 0
    store = Store(connector, hardware_fingerprint) if connector is not None else None
    kv_transfer = KvTransfer(cache, block_bytes, store, ThreadPoolExecutor(_COURIER_THREADS, "shoal-courier"))
    grammars = GrammarCompiler(folder, spec.vocabulary, spec.eos_ids)
    scheduler = Scheduler(
        cache, kv_transfer, namespace, sizing.max_num_seqs, sizing.max_num_batched_tokens, grammars, spec.decoder_start
    )
    scheduler.speculate(config.speculative_tokens, sizing.drafting_rows)
    lockstep = Lockstep(groups) if parallel.ep_size > 1 else None
    stepping = Leader(runner, shards) if parallel.tp_size > 1 else runner
    loop = EngineCore(scheduler, stepping, sizing.depth, lockstep.agree if lockstep else None)
    paged = (size for size, group in zip(block_bytes, plan.groups, strict=True) if group.spec != Recurrent())
    token_bytes = sum(paged) / cache_config.tokens_per_block
    return Worker(
        loop,
        runner,
        lockstep,
        ops,
        plan,
        spec,
        sizing.max_num_seqs,
        weights,
        namespace,
        hardware_fingerprint,
        token_bytes,
    )


def _namespace(weights: bytes, config: EngineConfig, sizing: Sizing, ops: Ops, parallel: ParallelConfig) -> bytes:
    """Stored blocks are found by it, so its spelling is part of their format."""
    cache = config.kv_cache_config
    # The length is there because it can choose RoPE's frequencies.
    sums = (str(ops.dtype), ops.exact, NUMERICS_VERSION, sizing.max_len, parallel.tp_size, parallel.ep_size)
    blocks = (
        cache.tokens_per_block,
        cache.dtype,
        cache.sink_token_length,
        list(map(astuple, sizing.layout.cache_specs)),
    )
    return digest(weights, json.dumps((sums, blocks)).encode())


def _hardware_fingerprint(ops: Ops, groups: ProcessGroups) -> bytes:
    own = torch.tensor(list(digest(ops.name.encode(), ops.build.encode())), dtype=torch.uint8)
    return digest(groups.ep.gather(groups.tp.gather(own)).numpy().tobytes())


def plan_worker(config: EngineConfig, checkpoint: Checkpoint, device_memory: int | None) -> tuple[str, MemoryPlan]:
    """The kind of device, and the plan that a worker would make with that much of it free, or with this machine's."""
    on_gpu = config.device == "cuda" or (config.device == "auto" and (device_memory or torch.cuda.is_available()))
    if on_gpu and not (device_memory or torch.cuda.is_available()):
        raise ConfigError("there is no GPU here to measure: give its size with --device-memory")
    if config.expert_parallel and not config.workers:
        raise ConfigError("with expert_parallel, a plan depends on the number of workers: give it with --workers")
    device = torch.device("cuda" if on_gpu else "cpu")
    parallel = ParallelConfig(
        tp_size=config.tensor_parallel_size, ep_size=config.workers or 1 if config.expert_parallel else 1
    )
    sizing = Sizing(config, validate(config, checkpoint, parallel), device.type, parallel)
    return device.type, sizing.plan(sizing.left_of(device_memory or free_memory(device, None)))
