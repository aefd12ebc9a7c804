"""Times a backend's ops, beside PyTorch's or as a fraction of a plain copy's bandwidth."""

import time
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle

import torch
import torch.nn.functional as F

from shoal.kernels.checks.attention import AttentionCase, AttentionLayer
from shoal.kernels.checks.delta_net import DeltaNetCase, DeltaNetLayer
from shoal.kernels.checks.shapes import DELTA, FP8, LATENT, NVFP4, TOY_DELTA, TOY_FP8, TOY_LATENT, TOY_NVFP4, WINDOWED
from shoal.kernels.checks.tools import make_batch, noise, weights
from shoal.kernels.ops import Ops, Routing


def _seconds(ops: Ops, run: Callable[[], object]) -> float:
    """The best time for one call. On a GPU the calls are replayed, so that Python's time is left out."""
    if ops.device.type != "cuda":
        calls, rounds, repeat = 1, 2, run
    else:
        calls, rounds = 10, 5

        def run_all() -> None:
            for _ in range(calls):
                run()

        repeat = ops.capture(run_all)
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        repeat()
        if ops.device.type == "cuda":
            torch.cuda.synchronize(ops.device)
        times.append(time.perf_counter() - start)
    return min(times) / calls


def _report(ops: Ops, what: str, amount: float, unit: str, ours: float, theirs: float) -> None:
    print(f"{what}: {ops.name} {amount / ours:.4g} {unit}, torch {amount / theirs:.4g} {unit}", flush=True)


def _attention_seconds(ops: Ops, heads: AttentionCase, sequences: int, context: int, new: int) -> float:
    layer = AttentionLayer(ops, heads, [context] * sequences)
    for req_index in range(sequences):
        layer.store([(req_index, 0, context)])
    qkv, batch = layer.store([(req_index, context - new, context) for req_index in range(sequences)])
    out = ops.empty((len(qkv), layer.out_width), qkv.dtype)
    plan = layer.plan(batch, layer.kv_cache)  # left out of the time, since all layers use it
    return _seconds(ops, lambda: layer.attend(plan, qkv, layer.kv_cache, out))


def _time_attention(ops: Ops, heads: AttentionCase, sequences: int, context: int, decode: bool) -> None:
    ours = _attention_seconds(ops, heads, sequences, context, 1 if decode else context)
    # PyTorch gets dense keys. In decode, a group passes as rows of one head, which reads each key once.
    query_heads, rows = (heads.kv_heads, heads.group) if decode else (heads.kv_heads * heads.group, context)
    query = noise(ops, sequences, query_heads, rows, heads.head_dim, seed=0, dtype=ops.dtype)
    key, value = noise(ops, 2, sequences, query_heads, context, heads.head_dim, seed=1, dtype=ops.dtype)
    theirs = _seconds(ops, lambda: F.scaled_dot_product_attention(query, key, value, is_causal=not decode))
    if decode:
        _report(ops, f"decode attention, {sequences} x {context}", 2 * key.nbytes / 1e9, "GB/s", ours, theirs)
    else:
        work = 2 * sequences * context**2 * query_heads * heads.head_dim / 1e12
        _report(ops, f"prefill attention, {sequences} x {context}", work, "TFLOP/s", ours, theirs)


def _time_linear(
    ops: Ops, rows: int, outputs: int, inputs: int, copies: int, fp8_block: int = 0, kind: str = ""
) -> None:
    """Time a matmul. Cycling through several copies of the weights keeps them out of the cache, as in a model."""
    dense = [noise(ops, outputs, inputs, seed=seed, dtype=ops.dtype) for seed in range(copies)]
    packed = [weights(ops, outputs, inputs, 0, fp8_block, kind)] * copies if fp8_block or kind else dense
    matrices, dense_copies = cycle([ops.pack(weight) for weight in packed]), cycle(dense)
    x = noise(ops, rows, inputs, seed=0, dtype=ops.dtype)
    activations, out = x.to(ops.activation_dtype), ops.empty((rows, outputs), ops.activation_dtype)
    with ops.tuning(use_graphs=True):
        for _ in range(copies):
            ops.linear(activations, next(matrices), out)
    ours = _seconds(ops, lambda: ops.linear(activations, next(matrices), out))
    theirs = _seconds(ops, lambda: F.linear(x, next(dense_copies)))
    flops = 2 * rows * outputs * inputs
    amount, unit = (dense[0].nbytes / 1e9, "GB/s") if rows <= 64 else (flops / 1e12, "TFLOP/s")
    name = f"FP8 in blocks of {fp8_block}" if fp8_block else kind
    what = f"{name} matmul, counted as 16-bit" if name else "matmul"
    _report(ops, f"{what}, {rows} x {inputs} -> {outputs}", amount, unit, ours, theirs)


class _BandwidthTimer:
    """Times the memory-bound ops, and prints each one's bandwidth as a fraction of a plain copy's."""

    def __init__(self, ops: Ops, toy: bool) -> None:
        self._ops = ops
        source, target = torch.ones(2, 1 << (20 if toy else 30), dtype=torch.uint8, device=ops.device)
        self._copy = 2 * len(source) / _seconds(ops, lambda: target.copy_(source))
        print(f"copy, read and written: {self._copy / 1e9:.4g} GB/s")

    def _report(self, what: str, size: int, seconds: float) -> None:
        speed = size / seconds
        print(f"{what}: {seconds * 1e6:.4g} us, {speed / 1e9:.4g} GB/s, {speed / self._copy:.0%} of a copy", flush=True)

    def decode(self, heads: AttentionCase, sequences: int, context: int) -> None:
        seen = context if heads.window is None else min(context, heads.window + heads.sinks)
        token = AttentionLayer(self._ops, heads, [1]).kv_cache.data[0, :, :, 0].nbytes
        seconds = _attention_seconds(self._ops, heads, sequences, context, 1)
        self._report(
            f"{'MLA ' * heads.latent}decode {heads}, {sequences} x {context}", sequences * seen * token, seconds
        )

    def store_and_shift(self, heads: AttentionCase, tokens: int) -> None:
        ops, layer = self._ops, AttentionLayer(self._ops, heads, [tokens, tokens])
        qkv, batch = layer.inputs[0].to(ops.activation_dtype), make_batch(ops, [(0, 0, tokens)], 0)
        self._report(
            f"rotate and store {heads}, {tokens}", 2 * qkv.nbytes, _seconds(ops, lambda: layer.write(qkv, batch))
        )
        at, size = batch.positions, heads.tokens_per_block
        sources, destinations = layer.kv_cache.block_table[:, at // size] * size + at % size
        assert layer.rotary is not None
        cos_sin, moved = layer.rotary[1], 2 * tokens * layer.kv_cache.data[0, :, :, 0].nbytes
        self._report(
            "shift them", moved, _seconds(ops, lambda: ops.shift(layer.kv_cache, sources, destinations, cos_sin))
        )

    def rowwise(self, rows: int, width: int) -> None:
        ops = self._ops
        (x, gate), weight = noise(ops, 2, rows, width, seed=0, dtype=ops.activation_dtype), noise(ops, width, seed=1)
        self._report(f"rms_norm, {rows} x {width}", 2 * x.nbytes, _seconds(ops, lambda: ops.rms_norm(x, weight, 1e-6)))
        self._report(f"sigmoid_gate, {rows} x {width}", 3 * x.nbytes, _seconds(ops, lambda: ops.sigmoid_gate(x, gate)))

    def head_linear(self, rows: int, heads: int, outputs: int, inputs: int, extra: int) -> None:
        ops = self._ops
        stack = ops.stack([weights(ops, outputs, inputs, seed=0)] * heads)
        x, out = (noise(ops, rows, heads * (n + extra), seed=1, dtype=ops.activation_dtype) for n in (inputs, outputs))
        size = stack.data.nbytes + x.nbytes + out.nbytes
        self._report(
            f"head_linear, {rows} x {heads} heads", size, _seconds(ops, lambda: ops.head_linear(x, stack, out))
        )

    def experts(self, rows: int, experts: int, top_k: int, width: int, intermediate_size: int, fp8_block: int) -> None:
        ops = self._ops
        gate_up = ops.stack([weights(ops, 2 * intermediate_size, width, 0, fp8_block)] * experts, gated=True)
        down = ops.stack([weights(ops, width, intermediate_size, 2, fp8_block)] * experts)
        x, out = noise(ops, 2, rows, width, seed=4, dtype=ops.activation_dtype)
        logits, topk_weights = noise(ops, rows, experts, seed=5), noise(ops, rows, top_k, seed=6)
        topk_ids = topk_weights.int()

        def run() -> None:
            ops.route(logits, Routing(normalise=True), topk_ids, topk_weights)
            ops.experts(x, topk_ids, topk_weights, gate_up, down, out, add=False)

        seconds = _seconds(ops, run)
        size = (gate_up.data.nbytes + down.data.nbytes) * len(topk_ids.unique()) // experts
        self._report(f"{top_k} of {experts} {'FP8 ' * bool(fp8_block)}experts, {rows} rows", size, seconds)

    def delta_net(self, delta: DeltaNetCase, sequences: int, tokens: int) -> None:
        ops, layer = self._ops, DeltaNetLayer(self._ops, delta, [1 + tokens] * sequences)
        layer.step([(req_index, 0, 1) for req_index in range(sequences)])
        spans = [(req_index, 1, 1 + tokens) for req_index in range(sequences)]
        projected, batch = layer.rows(spans), make_batch(ops, spans, 0)
        out = ops.empty((len(projected), layer.width), projected.dtype)
        seconds = _seconds(ops, lambda: ops.delta_net(projected, layer.rule, batch, layer.states, out))
        size = 2 * sequences * layer.memory[0].nbytes + projected.nbytes + out.nbytes
        self._report(f"delta_net, {sequences} x {tokens}", size, seconds)


def time_kernels(ops: Ops, toy: bool) -> None:
    """Time the ops at the shapes of Llama 8B, DeepSeek's MLA, Qwen3 30B's MoE and Qwen3-Next's delta nets."""
    timer = _BandwidthTimer(ops, toy)
    heads = AttentionCase(32, 2, 1) if toy else AttentionCase(128, 4, 8)
    for sequences, context in [(2, 64)] if toy else [(1, 65536), (32, 8192), (256, 1024)]:
        _time_attention(ops, heads, sequences, context, decode=True)
    for sequences, context in [(1, 64)] if toy else [(8, 1024), (1, 8192)]:
        _time_attention(ops, heads, sequences, context, decode=False)
    for outputs, inputs in [(64, 64)] if toy else [(6144, 4096), (4096, 14336)]:
        for rows in (1, 65) if toy else (1, 64, 256, 4096):
            _time_linear(ops, rows, outputs, inputs, copies=5)
    for rows in (1,) if toy else (1, 4096):
        for fp8_block, kind in ((128, ""), (inputs, ""), (0, "awq"), (0, "nvfp4")):
            _time_linear(ops, rows, outputs, inputs, 5, fp8_block, kind)

    latent = replace(TOY_LATENT if toy else LATENT, group=16)
    sequences, context = (2, 64) if toy else (32, 8192)
    for each in (latent, replace(latent, group=128), *((TOY_FP8, TOY_NVFP4) if toy else (FP8, NVFP4, WINDOWED))):
        timer.decode(each, sequences, context)
    timer.decode(latent, 1, 16 * context)
    seconds = _attention_seconds(ops, latent, 1, context, context)
    print(f"MLA prefill, 1 x {context}: {context**2 * latent.group * 2 * latent.head_dim / seconds / 1e12:.4g} TFLOP/s")
    for each in (heads, latent):
        timer.store_and_shift(each, context)
    timer.rowwise(context, 64 if toy else 4096)
    timer.head_linear(sequences, *((2, 32, 16, 16) if toy else (16, 512, 128, 64)))
    for rows, fp8_block in [(2, 0)] if toy else [(1, 0), (64, 0), (4096, 0), (64, 128)]:
        timer.experts(rows, *((4, 2, 32, 32) if toy else (128, 8, 2048, 768)), fp8_block)
    for sequences, tokens in [(2, 4)] if toy else [(256, 1), (1, 4096)]:
        timer.delta_net(TOY_DELTA if toy else DELTA, sequences, tokens)
