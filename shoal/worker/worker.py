"""Builds one rank's engine from a config: load, measure, plan the memory, warm up."""

import json
from array import array
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from typing import cast

import torch

from shoal.cache.keys import digest
from shoal.cache.kinds import Recurrent
from shoal.cache.kv_cache import KvCache
from shoal.config import EngineConfig
from shoal.errors import ConfigError
from shoal.kernels.ops import NUMERICS_VERSION, Ops
from shoal.kernels.select import select_ops
from shoal.request import Request, SamplingParams
from shoal.worker.checkpoint import Checkpoint, fingerprint, read_json
from shoal.worker.courier import Courier
from shoal.worker.guide import Grammars
from shoal.worker.layout import Layout
from shoal.worker.load import load_model
from shoal.worker.loop import StepLoop
from shoal.worker.memory import MemoryPlan, free_host_memory
from shoal.worker.models.spec import ModelSpec
from shoal.worker.pages import PageStore
from shoal.worker.runner import ModelRunner
from shoal.worker.scheduler import Scheduler
from shoal.worker.sharding.group import ALONE, Partners
from shoal.worker.sharding.leader import Leader
from shoal.worker.sharding.lockstep import Lockstep
from shoal.worker.sharding.ops import ShardedOps
from shoal.worker.sharding.shapes import shard_of
from shoal.worker.sharding.share import WHOLE, Share
from shoal.worker.sizing import Sizing
from shoal.worker.step import Chunk, Input, Join, Step
from shoal.worker.store import Store, open_connector
from shoal.worker.weights import DummyWeights, StoredWeights

_COURIER_THREADS = 8


@dataclass(frozen=True)
class Worker:
    """Of a rank's shards, only the first turns its loop. The others follow it, with their runners."""

    loop: StepLoop
    runner: ModelRunner
    lockstep: Lockstep | None
    ops: Ops
    plan: MemoryPlan
    spec: ModelSpec
    seats: int
    weights: bytes  # a fingerprint of the checkpoint
    namespace: bytes  # the root of its keys: all that shapes a page's bytes, but for the hardware
    arithmetic: bytes  # the hardware. Pages come only from where this is the same
    token_bytes: float  # in pages, over all of its shards


def vet(config: EngineConfig, checkpoint: Checkpoint, share: Share = WHOLE) -> ModelSpec:
    """Refuse what can be refused before any weights are fetched."""
    spec = ModelSpec.read(checkpoint.folder())
    needs = shard_of(spec, share).needs
    Layout(needs, config.kv_cache_config, spec.dtype, spec.context_length(config.max_model_len), 1)
    return spec


def open_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise ConfigError("Ray found a GPU, but this torch cannot use it: install a GPU build, or set device to cpu")
    return torch.device(name)


def start_worker(
    config: EngineConfig,
    checkpoint: Checkpoint,
    device: str,
    threads: int,
    host_memory: int,
    partners: Partners = ALONE,
) -> Worker:
    """In a process of its own, whose threads are the worker's to set."""
    torch.set_num_threads(threads)
    worker = build_worker(config, checkpoint, open_device(device), threads, host_memory, partners=partners)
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
    partners: Partners = ALONE,
) -> Worker:
    """`host_memory` is this process's share of its node's. `ops` overrides the choice of backend."""
    share, shards, cache_config = partners.share, partners.shards, config.kv_cache_config
    spec, folder = vet(config, checkpoint, share), checkpoint.folder()
    sizing = Sizing(config, spec, device.type, share)
    page_bytes = [group.page_bytes * share.shards for group in sizing.layout.groups]  # as pages travel
    connector = None if share.shard else open_connector(config, sum(page_bytes))
    ops = ops or select_ops(device, sizing.dtype, False if cache_config.cache_reuse else config.exact, threads)
    ops = ops if share == WHOLE else cast(Ops, ShardedOps(ops, partners))

    def plan_with(free: int) -> MemoryPlan:
        return sizing.plan(int(shards.gather(torch.tensor([free])).min()))  # a slot's number means the same to all

    left = sizing.left_of(_free_memory(device, host_memory))
    plan = plan_with(left) if sizing.on_cpu else None  # which may refuse, before any weights are fetched

    files = [] if config.load_format == "dummy" else checkpoint.weight_files()
    source = StoredWeights(files) if files else DummyWeights(device, ops.dtype)
    with ThreadPoolExecutor(1) as thread:
        content = thread.submit(fingerprint, files)
        model = load_model(spec, source, ops, sizing.max_len, sizing.rows, share)
    runner = ModelRunner(model, ops, sizing, cache_config.tokens_per_block)
    if plan is None:
        torch.cuda.empty_cache()
        _rehearse(runner, sizing)  # torch keeps what that took, so it does not count as free
        plan = plan_with(_free_memory(device, None))
    pools = zip(plan.page_bytes, plan.groups, strict=True)
    stores = [PageStore(ops, size, group.device_slots, group.host_slots) for size, group in pools]
    runner.attach(stores, replay=not config.enforce_eager)

    weights = digest(json.dumps(read_json(folder / "config.json"), sort_keys=True).encode(), content.result())
    namespace, arithmetic = _namespace(weights, config, sizing, ops, share), _arithmetic(ops, partners)
    cache = KvCache(cache_config, plan.groups)
    cache.sends_pages = connector is not None or config.peer_bytes_per_second > 0
    store = Store(connector, arithmetic) if connector is not None else None
    courier = Courier(cache, page_bytes, store, ThreadPoolExecutor(_COURIER_THREADS, "shoal-courier"))
    grammars = Grammars(folder, spec.vocabulary, spec.eos_ids)
    scheduler = Scheduler(cache, courier, namespace, sizing.seats, sizing.budget, grammars, spec.decoder_start)
    scheduler.speculate(config.speculative_tokens, sizing.drafting_rows)
    lockstep = Lockstep(partners) if share.ranks > 1 else None
    stepping = Leader(runner, shards) if share.shards > 1 else runner
    loop = StepLoop(scheduler, stepping, sizing.depth, lockstep.agree if lockstep else None)
    paged = (size for size, group in zip(page_bytes, plan.groups, strict=True) if group.kind != Recurrent())
    token_bytes = sum(paged) / cache_config.tokens_per_block
    return Worker(loop, runner, lockstep, ops, plan, spec, sizing.seats, weights, namespace, arithmetic, token_bytes)


def _namespace(weights: bytes, config: EngineConfig, sizing: Sizing, ops: Ops, share: Share) -> bytes:
    """Stored pages are found by it, so its spelling is part of their format."""
    cache = config.kv_cache_config
    # The length is there because it can choose RoPE's frequencies.
    sums = (str(ops.dtype), ops.exact, NUMERICS_VERSION, sizing.max_len, share.shards, share.ranks)
    pages = (cache.tokens_per_block, cache.dtype, cache.sink_token_length, list(map(astuple, sizing.layout.needs)))
    return digest(weights, json.dumps((sums, pages)).encode())


def _arithmetic(ops: Ops, partners: Partners) -> bytes:
    own = torch.tensor(list(digest(ops.name.encode(), ops.build.encode())), dtype=torch.uint8)
    return digest(partners.ranks.gather(partners.shards.gather(own)).numpy().tobytes())


def plan_worker(config: EngineConfig, checkpoint: Checkpoint, device_memory: int | None) -> tuple[str, MemoryPlan]:
    """The kind of device, and the plan that a worker would make with that much of it free, or with this machine's."""
    on_gpu = config.device == "cuda" or (config.device == "auto" and (device_memory or torch.cuda.is_available()))
    if on_gpu and not (device_memory or torch.cuda.is_available()):
        raise ConfigError("there is no GPU here to measure: give its size with --device-memory")
    if config.expert_parallel and not config.workers:
        raise ConfigError("with expert_parallel, a plan depends on the number of workers: give it with --workers")
    device = torch.device("cuda" if on_gpu else "cpu")
    share = Share(shards=config.tensor_parallel_size, ranks=config.workers or 1 if config.expert_parallel else 1)
    sizing = Sizing(config, vet(config, checkpoint, share), device.type, share)
    return device.type, sizing.plan(sizing.left_of(device_memory or _free_memory(device, None)))


def _free_memory(device: torch.device, host_memory: int | None) -> int:
    return (host_memory or free_host_memory()) if device.type == "cpu" else torch.cuda.mem_get_info(device)[0]


def _rehearse(runner: ModelRunner, sizing: Sizing) -> None:
    """Run the greediest steps once, all on one page. That also compiles the kernels."""
    seats, budget = min(sizing.seats, sizing.budget), sizing.budget
    params = SamplingParams(top_k=2, top_p=0.9, repetition_penalty=1.1, logprobs=1, prompt_logprobs=1)
    request = Request("", [0], params, 1, [], 0)
    joins = [Join(seat, request, array("i", [0])) for seat in range(seats)]
    end = sizing.max_len - 1
    if sizing.spec.decoder_start is not None:
        runner.launch(Step(inputs=[Input(seat, array("i", [0] * end), seat > 0) for seat in range(seats)])).result()
    for count in (min(budget // seats, end), 1):
        chunks = [Chunk(seat, end - count, end, True, range(0)) for seat in range(seats)]
        runner.launch(Step(joins=joins, chunks=chunks)).result()
    count = min(budget, end)
    runner.launch(Step(chunks=[Chunk(0, 0, count, True, range(min(count, seats)))])).result()
