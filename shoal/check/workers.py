"""Checks and timings of whole workers, on models with dummy weights. They need no Ray and no download."""

import gc
import json
import random
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from shoal.cache.copies import TierTransfer
from shoal.cache.pool import DEVICE, HOST
from shoal.config import EngineConfig
from shoal.kernels.checks import assert_equal
from shoal.kernels.ops import Ops
from shoal.kernels.reference import ReferenceOps
from shoal.request import Logprob, Request, SamplingParams
from shoal.worker.build import Worker, build_worker
from shoal.worker.execution.block_storage import BlockStorage
from shoal.worker.loading.checkpoint import Checkpoint


@dataclass(frozen=True)
class ModelShape:
    """A model's config, under transformers' names. `extra` has the keys of its own family."""

    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    model_type: str = "llama"
    extra: Mapping[str, object] = field(default_factory=dict)


LLAMA_8B = ModelShape(32, 4096, 14336, 32, 8, 128, 128256)
SMALL = ModelShape(2, 1024, 2048, 32, 8, 128, 8192)  # the same heads, so that their kernels are compiled once
TOY = ModelShape(2, 64, 96, 4, 2, 16, 512)
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES: dict[str, dict[str, object]] = {  # one for each kind of layer
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 40},
    "deepseek_v3": {"num_key_value_heads": 4, "q_lora_rank": 64, "kv_lora_rank": 48, "first_k_dense_replace": 1}
    | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
    | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, **_EXPERTS},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
    | {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
    | {"num_experts": 8, "shared_expert_intermediate_size": 32, **_EXPERTS},
    "t5": {"d_ff": 96, "num_decoder_layers": 2, "decoder_start_token_id": 0, "feed_forward_proj": "gated-gelu"},
}

# Of a logprob. In bfloat16 the reference rounds its logits, and the kernels round the attention weights.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1}


@dataclass
class Result:
    """What a request generated."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)  # the prompt's first, if they were asked for
    cached_tokens: int = field(default=0, compare=False)


def make_worker(ops: Ops, shape: ModelShape, **settings: object) -> Worker:
    """Build a worker with dummy weights, which are the same for any ops of one device and type."""
    if ops.device.type == "cuda":  # an earlier worker's memory must count as free
        gc.collect()
        torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as folder:
        described = {"max_position_embeddings": 8192, **vars(shape), **shape.extra}
        del described["extra"]
        Path(folder, "config.json").write_text(json.dumps(described))
        # The start-up check has sections of its own, so that its failure hides no other.
        config = EngineConfig.from_dict({"model": folder, "load_format": "dummy", "startup_check": False, **settings})
        return build_worker(config, Checkpoint.pin(folder, None), ops.device, ops=ops)


def make_request(shape: ModelShape, seed: int, length: int, max_tokens: int, params: SamplingParams) -> Request:
    prompt = random.Random(seed).choices(range(shape.vocab_size), k=length)
    return Request(str(seed), prompt, params, max_tokens, [], seed)


def run(worker: Worker, requests: Sequence[Request]) -> list[Result]:
    """Run the requests together, to their ends."""
    results = {request.id: Result() for request in requests}
    for request in requests:
        worker.core.add(request)
    while not worker.core.is_idle:
        for output in worker.core.step():
            result = results[output.request_id]
            result.tokens += output.tokens
            result.logprobs += output.prompt_logprobs + output.logprobs
            result.cached_tokens = output.cached_tokens
    return list(results.values())


def _require(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _require_close(error: float, dtype: torch.dtype) -> None:
    _require(error <= TOLERANCES[dtype], f"a logprob is off by {error:.2g}, but at most {TOLERANCES[dtype]} is allowed")
    print(f"logprobs within {error:.2g} of the reference: ok")


def _run_under_pressure(ops: Ops, shape: ModelShape, graphs: bool) -> tuple[list[Request], list[Result]]:
    """Run a batch that causes mixed steps, chunked prefill, padded graphs, preemption and a host tier hit."""
    samplings = [
        SamplingParams(temperature=0, logprobs=1),
        SamplingParams(temperature=0.8, top_k=50, top_p=0.9, frequency_penalty=0.5, logprobs=1),
        SamplingParams(temperature=0, logprobs=1, prompt_logprobs=1),
    ]
    lengths = [600, 1, 31, 32, 33, 70, 5, 260, 2, 17, 90]
    batch = [make_request(shape, i, length, 40 - i, samplings[i % 3]) for i, length in enumerate(lengths)]
    evictor = make_request(shape, len(batch), 1000, 2, samplings[0])
    limits = {"kv_max_tokens": 1024, "host_cache_size": "64MiB", "max_num_seqs": 16, "max_num_batched_tokens": 200}
    worker = make_worker(ops, shape, enforce_eager=not graphs, **limits)
    results = run(worker, batch) + run(worker, [evictor]) + run(worker, batch[:1])

    stats = worker.core.scheduler.cache.stats()
    _require(worker.core.scheduler.queues.num_preemptions, "no request was preempted")
    _require(stats["onboarded_blocks"] and results[-1].cached_tokens == lengths[0] - 1, "the host tier gave no hit")
    _require(not stats["used_num_blocks"], "blocks are still held")
    return [*batch, evictor, batch[0]], results


def _error(reference: Worker, request: Request, result: Result) -> float:
    """The largest logprob error. The reference scores the result's own tokens, so a near tie does no harm."""
    _require(len(result.tokens) == request.max_tokens, f"request {request.id} has {len(result.tokens)} tokens")
    scoring = Request("", request.prompt + result.tokens, SamplingParams(prompt_logprobs=1), 0, [], 0)
    expected = run(reference, [scoring])[0].logprobs
    pairs = zip(result.logprobs, expected[-len(result.logprobs) :], strict=True)
    errors = [ours.logprob - theirs.logprob for ours, theirs in pairs]
    if request.params.temperature == 0:  # the chosen token and the reference's best may each be off
        errors += [(theirs.top[0][1] - theirs.logprob) / 2 for theirs in expected[-len(result.tokens) :]]
    return torch.tensor(errors).abs().max().item()  # which, unlike Python's max, keeps a NaN


def check_worker(ops: Ops, shape: ModelShape, graphs: bool) -> None:
    """Check a worker's logprobs against the reference and, in exact mode, against each request run alone."""
    requests, results = _run_under_pressure(ops, shape, graphs)
    plain = {"kv_max_tokens": 2048, "max_num_seqs": 16, "max_num_batched_tokens": 1024, "enable_block_reuse": False}
    reference = make_worker(ReferenceOps(ops.device, ops.dtype), shape, **plain)
    errors = [_error(reference, *pair) for pair in zip(requests, results, strict=True)]
    _require_close(torch.tensor(errors).max().item(), ops.dtype)
    if ops.exact:
        alone = make_worker(ops, shape, enforce_eager=True, **plain)
        for request, result in zip(requests, results, strict=True):
            _require(run(alone, [request]) == [result], f"request {request.id} has other bits when it runs alone")
        print("bit-equal to each request alone, cold and without graphs: ok")


def check_family(ops: Ops, shape: ModelShape) -> None:
    """Check a model family. It runs in float32, where no rounding routes a token to another expert."""
    greedy = SamplingParams(temperature=0, logprobs=1)
    batch = [make_request(shape, i, length, 12 - i, greedy) for i, length in enumerate([300, 1, 33, 70, 5])]
    limits = {"kv_max_tokens": 4096, "max_model_len": 512, "max_num_seqs": 8, "max_num_batched_tokens": 200}
    expected = run(make_worker(ReferenceOps(ops.device, ops.dtype), shape, **limits), batch)
    worker = make_worker(ops, shape, **limits)
    results = run(worker, batch)
    _require([x.tokens for x in results] == [x.tokens for x in expected], "the tokens are not the reference's")
    ours, theirs = (torch.tensor([x.logprob for one in each for x in one.logprobs]) for each in (results, expected))
    _require_close((ours - theirs).abs().max().item(), ops.dtype)
    again = [run(worker, [request])[0] for request in batch]
    _require(again[0].cached_tokens, "the cache gave no hit")
    _require(again == results, "a request has other bits when it runs alone and cached")
    print("bit-equal to each request alone and cached: ok")


def _print_checked(worker: Worker) -> None:
    print(*(f"{subject}: ok" for subject in worker.checked), sep="\n")


def check_startup(ops: Ops, shape: ModelShape) -> None:
    """Run the start-up check. A second worker, for which the kernels are compiled, shows how long that takes."""
    limits = {"kv_max_tokens": 4096, "max_model_len": 512, "max_num_seqs": 8, "max_num_batched_tokens": 200}
    _print_checked(make_worker(ops, shape, startup_check=True, **limits))
    seconds = []
    for startup_check in (False, True):
        start = time.perf_counter()
        make_worker(ops, shape, startup_check=startup_check, **limits)
        seconds.append(time.perf_counter() - start)
    print(f"a start takes {seconds[0]:.2f} s without the check, and {seconds[1]:.2f} s with it")


def check_model(config: EngineConfig, checkpoint: Checkpoint, device: torch.device, threads: int) -> None:
    """Start a worker for a user's model as `shoal serve` would, with the start-up check."""
    worker = build_worker(replace(config, startup_check=True), checkpoint, device, threads)
    print(worker.plan)
    _print_checked(worker)


def _best_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def time_host_copies(ops: Ops, shape: ModelShape, blocks: int) -> None:
    """Time the offload and onboard of scattered blocks, beside one contiguous copy of as many bytes."""
    block_bytes = shape.num_hidden_layers * 2 * shape.num_key_value_heads * 32 * shape.head_dim * ops.dtype.itemsize
    store, on_gpu = BlockStorage(ops, block_bytes, blocks, blocks), ops.device.type == "cuda"
    original = store.device_blocks.random_().clone()
    device, host = torch.empty_like(original), torch.empty_like(original, device="cpu", pin_memory=on_gpu)
    scattered = random.Random(0).sample(range(blocks), blocks)

    def transfer(destination: int) -> None:
        store.start_transfer(TierTransfer(0, 0, destination, list(range(blocks)), scattered))
        while not (ended := store.finished_transfers()):
            time.sleep(1e-4)
        _require(ended == [(0, True)], "a transfer failed")

    for name, tier, target, source in (("host", HOST, host, device), ("device", DEVICE, device, host)):
        ours, plain = _best_seconds(partial(transfer, tier)), _best_seconds(partial(target.copy_, source))
        size = original.nbytes / 1e9
        print(f"blocks to the {name}: {size / ours:.4g} GB/s, one pinned copy {size / plain:.4g} GB/s")
        if tier == HOST:
            store.device_blocks.zero_()
    assert_equal("blocks after a round trip", store.device_blocks, original)


def time_worker(ops: Ops, shape: ModelShape, graphs: bool, scale: int) -> None:
    """Time three workloads, with their sizes divided by `scale`. Each runs twice: the first run compiles."""
    worker = make_worker(ops, shape, enforce_eager=not graphs, enable_block_reuse=False, kv_max_tokens=1 << 17)
    print(worker.plan)
    for name, *sizes in (("single", 1, 16, 128), ("prefill", 8, 4096, 1), ("batch", 256, 128, 128)):
        count, length, made = (max(size // scale, 1) for size in sizes)
        requests = [make_request(shape, seed, length, made, SamplingParams()) for seed in range(count)]
        run(worker, requests)
        start = time.perf_counter()
        run(worker, requests)
        tokens, kind = (length, "prompt") if name == "prefill" else (made, "output")
        speed = count * tokens / (time.perf_counter() - start)
        print(f"{name}, {count} x ({length} in, {made} out): {speed:,.0f} {kind} tokens/s")
