"""Times a backend's ops, beside PyTorch's or as a share of a plain copy's bandwidth."""

import time
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle

import torch
import torch.nn.functional as F

from shoal.kernels.ops import Ops, Routing

from .attention import Heads, Layer
from .shapes import DELTA, FP8, LATENT, NVFP4, TOY_DELTA, TOY_FP8, TOY_LATENT, TOY_NVFP4, WINDOWED
from .states import Delta, LinearLayer
from .tools import make_batch, noise, weights


def _seconds(ops: Ops, run: Callable[[], object]) -> float:
    """The best time for one call. On a GPU the calls are replayed, so that Python's share is left out."""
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


def _attention_seconds(ops: Ops, heads: Heads, sequences: int, context: int, new: int) -> float:
    layer = Layer(ops, heads, [context] * sequences)
    for seat in range(sequences):
        layer.store([(seat, 0, context)])
    qkv, batch = layer.store([(seat, context - new, context) for seat in range(sequences)])
    out = ops.empty((len(qkv), layer.out_width), qkv.dtype)
    return _seconds(ops, lambda: layer.attend(qkv, batch, layer.blocks, out))


def _time_attention(ops: Ops, heads: Heads, sequences: int, context: int, decode: bool) -> None:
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


def _time_linear(ops: Ops, rows: int, outputs: int, inputs: int, copies: int, block: int = 0) -> None:
    """Going round several copies of the weights keeps them out of the cache, as in a model."""
    dense = [noise(ops, outputs, inputs, seed=seed, dtype=ops.dtype) for seed in range(copies)]
    packed = [weights(ops, outputs, inputs, seed, block) for seed in range(copies)] if block else dense
    matrices, turns = cycle([ops.pack(weight) for weight in packed]), cycle(dense)
    x = noise(ops, rows, inputs, seed=0, dtype=ops.dtype)
    activations, out = x.to(ops.activation_dtype), ops.empty((rows, outputs), ops.activation_dtype)
    ours = _seconds(ops, lambda: ops.linear(activations, next(matrices), out))
    theirs = _seconds(ops, lambda: F.linear(x, next(turns)))
    flops = 2 * rows * outputs * inputs
    amount, unit = (dense[0].nbytes / 1e9, "GB/s") if rows <= 64 else (flops / 1e12, "TFLOP/s")
    kind = "FP8 matmul, counted as 16-bit" if block else "matmul"
    _report(ops, f"{kind}, {rows} x {inputs} -> {outputs}", amount, unit, ours, theirs)


class _Streams:
    """Times the ops that memory should limit, and prints each one's share of a plain copy's bandwidth."""

    def __init__(self, ops: Ops, toy: bool) -> None:
        self._ops = ops
        source, target = torch.ones(2, 1 << (20 if toy else 30), dtype=torch.uint8, device=ops.device)
        self._copy = 2 * len(source) / _seconds(ops, lambda: target.copy_(source))
        print(f"copy, read and written: {self._copy / 1e9:.4g} GB/s")

    def _report(self, what: str, size: int, seconds: float) -> None:
        speed = size / seconds
        print(f"{what}: {seconds * 1e6:.4g} us, {speed / 1e9:.4g} GB/s, {speed / self._copy:.0%} of a copy", flush=True)

    def decode(self, heads: Heads, sequences: int, context: int) -> None:
        seen = context if heads.window is None else min(context, heads.window + heads.sinks)
        token = Layer(self._ops, heads, [1]).blocks.data[0, :, :, 0].nbytes
        seconds = _attention_seconds(self._ops, heads, sequences, context, 1)
        self._report(
            f"{'MLA ' * heads.latent}decode {heads}, {sequences} x {context}", sequences * seen * token, seconds
        )

    def blocks(self, heads: Heads, tokens: int) -> None:
        """Writing them, and shifting them."""
        ops, layer = self._ops, Layer(self._ops, heads, [tokens, tokens])
        qkv, batch = layer.inputs[0].to(ops.activation_dtype), make_batch(ops, [(0, 0, tokens)], 0)
        self._report(
            f"rotate and store {heads}, {tokens}", 2 * qkv.nbytes, _seconds(ops, lambda: layer.write(qkv, batch))
        )
        at, block = batch.positions, heads.tokens_per_block
        sources, destinations = layer.blocks.table[:, at // block] * block + at % block
        assert layer.rotary is not None
        turn, size = layer.rotary[1], 2 * tokens * layer.blocks.data[0, :, :, 0].nbytes
        self._report("shift them", size, _seconds(ops, lambda: ops.shift(layer.blocks, sources, destinations, turn)))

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

    def experts(self, rows: int, experts: int, chosen: int, width: int, inner: int, block: int) -> None:
        ops = self._ops
        gate_up = ops.stack([weights(ops, 2 * inner, width, 0, block)] * experts, gated=True)
        down = ops.stack([weights(ops, width, inner, 2, block)] * experts)
        x, out = noise(ops, 2, rows, width, seed=4, dtype=ops.activation_dtype)
        logits, shares = noise(ops, rows, experts, seed=5), noise(ops, rows, chosen, seed=6)
        numbers = shares.int()

        def run() -> None:
            ops.route(logits, Routing(normalise=True), numbers, shares)
            ops.experts(x, numbers, shares, gate_up, down, out, add=False)

        seconds = _seconds(ops, run)
        size = (gate_up.data.nbytes + down.data.nbytes) * len(numbers.unique()) // experts
        self._report(f"{chosen} of {experts} {'FP8 ' * bool(block)}experts, {rows} rows", size, seconds)

    def delta_net(self, delta: Delta, sequences: int, tokens: int) -> None:
        ops, layer = self._ops, LinearLayer(self._ops, delta, [1 + tokens] * sequences)
        layer.step([(seat, 0, 1) for seat in range(sequences)])
        spans = [(seat, 1, 1 + tokens) for seat in range(sequences)]
        projected, batch = layer.rows(spans), make_batch(ops, spans, 0)
        out = ops.empty((len(projected), layer.width), projected.dtype)
        seconds = _seconds(ops, lambda: ops.delta_net(projected, layer.rule, batch, layer.states, out))
        size = 2 * sequences * layer.memory[0].nbytes + projected.nbytes + out.nbytes
        self._report(f"delta_net, {sequences} x {tokens}", size, seconds)


def time_kernels(ops: Ops, toy: bool) -> None:
    """At the shapes of Llama 8B, DeepSeek's latents, Qwen3 30B's experts and Qwen3-Next's linear layers."""
    streams = _Streams(ops, toy)
    heads = Heads(32, 2, 1) if toy else Heads(128, 4, 8)
    for sequences, context in [(2, 64)] if toy else [(1, 65536), (32, 8192), (256, 1024)]:
        _time_attention(ops, heads, sequences, context, decode=True)
    for sequences, context in [(1, 64)] if toy else [(8, 1024), (1, 8192)]:
        _time_attention(ops, heads, sequences, context, decode=False)
    for outputs, inputs in [(64, 64)] if toy else [(6144, 4096), (4096, 14336)]:
        for rows in (1, 65) if toy else (1, 64, 256, 4096):
            _time_linear(ops, rows, outputs, inputs, copies=5)
    for rows in (1,) if toy else (1, 4096):
        _time_linear(ops, rows, outputs, inputs, copies=5, block=128)

    latent = replace(TOY_LATENT if toy else LATENT, group=16)
    sequences, context = (2, 64) if toy else (32, 8192)
    for each in (latent, replace(latent, group=128), *((TOY_FP8, TOY_NVFP4) if toy else (FP8, NVFP4, WINDOWED))):
        streams.decode(each, sequences, context)
    streams.decode(latent, 1, 16 * context)
    seconds = _attention_seconds(ops, latent, 1, context, context)
    print(f"MLA prefill, 1 x {context}: {context**2 * latent.group * 2 * latent.head_dim / seconds / 1e12:.4g} TFLOP/s")
    for each in (heads, latent):
        streams.blocks(each, context)
    streams.rowwise(context, 64 if toy else 4096)
    streams.head_linear(sequences, *((2, 32, 16, 16) if toy else (16, 512, 128, 64)))
    for rows, block in [(2, 0)] if toy else [(1, 0), (64, 0), (4096, 0), (64, 128)]:
        streams.experts(rows, *((4, 2, 32, 32) if toy else (128, 8, 2048, 768)), block)
    for sequences, tokens in [(2, 4)] if toy else [(256, 1), (1, 4096)]:
        streams.delta_net(TOY_DELTA if toy else DELTA, sequences, tokens)
