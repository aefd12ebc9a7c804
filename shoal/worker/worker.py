"""Builds one rank's engine from a config: load, measure, plan the memory, warm up."""

import json
import math
from array import array
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from shoal._fields import format_size
from shoal.cache.keys import digest
from shoal.cache.kinds import FullAttention
from shoal.cache.kv_cache import GroupPlan, KvCache
from shoal.config import EngineConfig, KvCacheConfig
from shoal.errors import ConfigError
from shoal.kernels.ops import NUMERICS_VERSION, Ops
from shoal.kernels.select import select_ops
from shoal.request import Request, SamplingParams
from shoal.worker.checkpoint import Checkpoint, fingerprint, read_json
from shoal.worker.guide import Grammars
from shoal.worker.loop import StepLoop
from shoal.worker.memory import MemoryPlan, free_host_memory, plan_memory
from shoal.worker.models.llama import Llama
from shoal.worker.models.spec import ModelSpec
from shoal.worker.pages import PageStore
from shoal.worker.runner import ModelRunner
from shoal.worker.scheduler import Scheduler
from shoal.worker.step import Chunk, Join, Step
from shoal.worker.weights import DummyWeights, StoredWeights

_DEFAULT_LIMITS = {"cuda": (256, 8192), "cpu": (64, 512)}  # running requests, and tokens in a step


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
    _refuse_unsupported(config.kv_cache_config)
    spec = ModelSpec.read(checkpoint.folder())
    spec.context_length(config.max_model_len)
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
    spec, folder = vet(config, checkpoint), checkpoint.folder()
    max_len = spec.context_length(config.max_model_len)
    dtype = spec.dtype if config.dtype == "auto" else getattr(torch, config.dtype)
    ops = ops or select_ops(device, dtype, config.exact, threads)
    seats = config.max_num_seqs or _DEFAULT_LIMITS[device.type][0]
    budget = config.max_num_batched_tokens or _DEFAULT_LIMITS[device.type][1]

    on_cpu, cache_config = device.type == "cpu", config.kv_cache_config
    if on_cpu:
        free = (host_memory or free_host_memory()) - (cache_config.host_cache_size or 0)
    else:
        free = torch.cuda.mem_get_info(device)[0]
    weight_bytes = spec.parameters * ops.dtype.itemsize
    working_bytes = _working_bytes(spec, seats, budget, max_len)
    _check_room(free, weight_bytes, working_bytes, ops.dtype)

    files = [] if config.load_format == "dummy" else checkpoint.weight_files()
    source = StoredWeights(files) if files else DummyWeights(device, ops.dtype)
    with ThreadPoolExecutor(1) as thread:
        content = thread.submit(fingerprint, files)
        model = Llama(spec, source, ops, max_len, budget)
    runner = ModelRunner(model, ops, seats, max_len, cache_config.tokens_per_block)
    if on_cpu:
        free -= weight_bytes + working_bytes
    else:
        torch.cuda.empty_cache()
        _rehearse(runner, seats, budget, max_len)  # torch keeps what that took, so it does not count as free
        free = torch.cuda.mem_get_info(device)[0]
    plan = plan_memory(
        cache_config,
        on_cpu=on_cpu,
        weight_bytes=weight_bytes,
        free_bytes=free,
        page_bytes=math.prod(runner.page_shape) * ops.dtype.itemsize,
        max_len=max_len,
        max_len_is_chosen=config.max_model_len is not None,
    )
    store = PageStore(ops, runner.page_shape, plan.device_slots, plan.host_slots)
    runner.attach(store, replay=not config.enforce_eager)

    described = json.dumps(read_json(folder / "config.json"), sort_keys=True).encode()
    weights = digest(described, content.result())
    # The length is there because it can choose RoPE's frequencies.
    arithmetic = (str(ops.dtype), ops.exact, NUMERICS_VERSION, cache_config.tokens_per_block, max_len)
    namespace = digest(weights, repr(arithmetic).encode())
    cache = KvCache(cache_config, [GroupPlan(FullAttention(max_len), plan.device_slots, plan.host_slots)])
    scheduler = Scheduler(cache, namespace, seats, budget, Grammars(folder, spec.vocabulary, spec.eos_ids))
    return Worker(StepLoop(scheduler, runner, depth=1 if on_cpu else 2), ops, plan, spec, seats, weights, namespace)


def _refuse_unsupported(config: KvCacheConfig) -> None:
    """These fields describe kinds of layer that no supported model has. None is ignored in silence."""
    default = KvCacheConfig()
    for name in ("max_attention_window", "sink_token_length", "cross_kv_cache_fraction", "dtype"):
        if (value := getattr(config, name)) != getattr(default, name):
            raise ConfigError(
                f"the KV cache's {name} is {value}, but only full attention in the model's own type is "
                "supported: leave it unset"
            )


def _working_bytes(spec: ModelSpec, seats: int, budget: int, max_len: int) -> int:
    """Activations, logits with room to penalise them, token histories and the rotary table, at 4 bytes each."""
    row = 3 * spec.hidden + 2 * (spec.heads + spec.kv_heads) * spec.head_dim + spec.intermediate
    return 4 * (budget * row + seats * (6 * spec.vocabulary + max_len) + max_len * spec.head_dim)


def _check_room(free: int, weight_bytes: int, working_bytes: int, dtype: torch.dtype) -> None:
    if weight_bytes >= free:
        halved = "set dtype to bfloat16, which halves them, or " if dtype == torch.float32 else ""
        raise ConfigError(
            f"the weights take {format_size(weight_bytes)}, but a worker has {format_size(max(free, 0))}: "
            f"{halved}use a model of under {max(free, 0) * 0.8 / dtype.itemsize / 1e9:.2g} billion parameters"
        )
    if weight_bytes + working_bytes >= free:
        raise ConfigError(
            f"steps need {format_size(working_bytes)}, but the weights leave {format_size(free - weight_bytes)}: "
            f"divide max_num_seqs, max_num_batched_tokens and max_model_len by "
            f"{2 * working_bytes // (free - weight_bytes) + 1}"
        )


def _rehearse(runner: ModelRunner, seats: int, budget: int, max_len: int) -> None:
    """Run the greediest steps once, all on one page. That also compiles the kernels."""
    seats = min(seats, budget)
    params = SamplingParams(top_k=2, top_p=0.9, repetition_penalty=1.1, logprobs=1, prompt_logprobs=1)
    request = Request("", [0], params, 1, [], 0)
    joins = [Join(seat, request, array("i", [0])) for seat in range(seats)]
    end = max_len - 1
    for count in (min(budget // seats, end), 1):
        chunks = [Chunk(seat, end - count, end, True, range(0)) for seat in range(seats)]
        runner.launch(Step(joins, chunks=chunks)).result()
    count = min(budget, end)
    runner.launch(Step(chunks=[Chunk(0, 0, count, True, range(min(count, seats)))])).result()
