"""Builds one rank's engine from a config: load, measure, plan the memory, warm up."""

import json
from array import array
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from shoal.cache.keys import digest
from shoal.cache.kv_cache import KvCache
from shoal.config import EngineConfig
from shoal.errors import ConfigError
from shoal.kernels.ops import NUMERICS_VERSION, Ops
from shoal.kernels.select import select_ops
from shoal.request import Request, SamplingParams
from shoal.worker.checkpoint import Checkpoint, fingerprint, read_json
from shoal.worker.guide import Grammars
from shoal.worker.layout import Layout
from shoal.worker.loop import StepLoop
from shoal.worker.memory import MemoryPlan, free_host_memory
from shoal.worker.models.load import load_model
from shoal.worker.models.spec import ModelSpec
from shoal.worker.pages import PageStore
from shoal.worker.runner import ModelRunner
from shoal.worker.scheduler import Scheduler
from shoal.worker.sizing import Sizing
from shoal.worker.step import Chunk, Input, Join, Step
from shoal.worker.weights import DummyWeights, StoredWeights


@dataclass(frozen=True)
class Worker:
    loop: StepLoop
    ops: Ops
    plan: MemoryPlan
    spec: ModelSpec
    seats: int
    weights: bytes  # a fingerprint of the checkpoint
    namespace: bytes  # the root of its keys: all that shapes a page's bytes


def vet(config: EngineConfig, checkpoint: Checkpoint) -> ModelSpec:
    """Refuse what can be refused before any weights are fetched."""
    spec = ModelSpec.read(checkpoint.folder())
    Layout(spec.needs, config.kv_cache_config, spec.dtype, spec.context_length(config.max_model_len), 1)
    return spec


def start_worker(config: EngineConfig, checkpoint: Checkpoint, device: str, threads: int, host_memory: int) -> Worker:
    """In a process of its own, whose threads are the worker's to set."""
    if device == "cuda" and not torch.cuda.is_available():
        raise ConfigError("Ray found a GPU, but this torch cannot use it: install a GPU build, or set device to cpu")
    torch.set_num_threads(threads)
    worker = build_worker(config, checkpoint, torch.device(device), threads, host_memory)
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
) -> Worker:
    """`host_memory` is this worker's share of its node's. `ops` overrides the choice of backend."""
    spec, folder, cache_config = vet(config, checkpoint), checkpoint.folder(), config.kv_cache_config
    sizing = Sizing(config, spec, device.type)
    ops = ops or select_ops(device, sizing.dtype, False if cache_config.cache_reuse else config.exact, threads)
    left = sizing.left_of(_free_memory(device, host_memory))
    plan = sizing.plan(left) if sizing.on_cpu else None  # which may refuse, before any weights are fetched

    files = [] if config.load_format == "dummy" else checkpoint.weight_files()
    source = StoredWeights(files) if files else DummyWeights(device, ops.dtype)
    with ThreadPoolExecutor(1) as thread:
        content = thread.submit(fingerprint, files)
        model = load_model(spec, source, ops, sizing.max_len, sizing.rows)
    runner = ModelRunner(model, ops, sizing, cache_config.tokens_per_block)
    if plan is None:
        torch.cuda.empty_cache()
        _rehearse(runner, sizing)  # torch keeps what that took, so it does not count as free
        plan = sizing.plan(_free_memory(device, None))
    pools = zip(plan.page_bytes, plan.groups, strict=True)
    stores = [PageStore(ops, size, group.device_slots, group.host_slots) for size, group in pools]
    runner.attach(stores, replay=not config.enforce_eager)

    described = json.dumps(read_json(folder / "config.json"), sort_keys=True).encode()
    weights = digest(described, content.result())
    # The length is there because it can choose RoPE's frequencies.
    arithmetic = (str(ops.dtype), ops.exact, NUMERICS_VERSION, sizing.max_len)
    pages = (cache_config.tokens_per_block, cache_config.dtype, cache_config.sink_token_length, sizing.layout.needs)
    namespace = digest(weights, repr((arithmetic, pages)).encode())
    grammars = Grammars(folder, spec.vocabulary, spec.eos_ids)
    cache = KvCache(cache_config, plan.groups)
    scheduler = Scheduler(cache, namespace, sizing.seats, sizing.budget, grammars, spec.decoder_start)
    return Worker(StepLoop(scheduler, runner, sizing.depth), ops, plan, spec, sizing.seats, weights, namespace)


def plan_worker(config: EngineConfig, checkpoint: Checkpoint, device_memory: int | None) -> tuple[str, MemoryPlan]:
    """The kind of device, and the plan that a worker would make with that much of it free, or with this machine's."""
    on_gpu = config.device == "cuda" or (config.device == "auto" and (device_memory or torch.cuda.is_available()))
    if on_gpu and not (device_memory or torch.cuda.is_available()):
        raise ConfigError("there is no GPU here to measure: give its size with --device-memory")
    device = torch.device("cuda" if on_gpu else "cpu")
    sizing = Sizing(config, vet(config, checkpoint), device.type)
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
        runner.launch(Step(joins, chunks=chunks)).result()
    count = min(budget, end)
    runner.launch(Step(chunks=[Chunk(0, 0, count, True, range(min(count, seats)))])).result()
