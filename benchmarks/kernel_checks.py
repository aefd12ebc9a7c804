"""Checks any backend's ops against the reference, and times them beside PyTorch's."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, cycle, islice, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.kernels.ops import SEGMENT, Batch, Draw, HeadNorm, Ops, Pages
from shoal.kernels.reference import ReferenceOps

Span = tuple[int, int, int]  # seat, first position, end
_WILD_SLOT = 2**31 - 1  # far outside any pool


def noise(ops: Ops, *shape: int, seed: int, dtype: torch.dtype = torch.float32) -> Tensor:
    generator = torch.Generator(ops.device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=ops.device).to(dtype)


def _integers(ops: Ops, values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=ops.device)


def _nans(ops: Ops, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return ops.empty(shape, dtype).fill_(math.nan)


def assert_close(what: str, actual: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """Allow three of `dtype`'s rounding steps, on the scale of the value and its row. TF32 would fail."""
    tolerance = 5e-5 if dtype == torch.float32 else 3 * torch.finfo(dtype).eps
    expected = expected.float()
    scale = expected.abs() + expected.square().mean(-1, keepdim=True).sqrt()
    error = ((actual.float() - expected).abs() / scale).max().item()
    if not error <= tolerance:  # NaN fails too
        raise AssertionError(f"{what}: relative error {error:.2e}, but at most {tolerance:.2e} is allowed")


def assert_equal(what: str, actual: Tensor, expected: Tensor) -> None:
    if not torch.equal(actual, expected):
        raise AssertionError(f"{what}: {(actual != expected).sum()} of {expected.numel()} values differ")


def _check_rows_alone(ops: Ops, what: str, run: Callable[[slice], Tensor], together: Tensor) -> None:
    if ops.exact:
        rows = len(together)
        for part in (slice(0, 1), slice(rows - 1, rows), slice(1, rows // 8 + 3), slice(rows // 2, rows)):
            assert_equal(f"{what}, rows {part.start} to {part.stop} alone", run(part), together[part])


def check_embed(ops: Ops, vocabulary: int, width: int) -> None:
    weight = noise(ops, vocabulary, width, seed=0, dtype=ops.dtype)
    tokens, out = _integers(ops, [vocabulary - 1, 0, 17, 17, vocabulary // 2]), _nans(ops, 5, width)
    ops.embed(tokens, ops.pack(weight), out)
    assert_equal("embed", out, weight[tokens].float())


def check_norm(ops: Ops, rows: int, width: int) -> None:
    residual, weight = noise(ops, rows, width, seed=0), noise(ops, width, seed=1)
    residual[0] *= 1e-3  # so small that eps matters

    def run(backend: Ops, delta: Tensor | None, part: slice) -> Tensor:
        updated = residual[part].clone()
        out = _nans(ops, *updated.shape, dtype=ops.activation_dtype)
        backend.add_rms_norm(updated, None if delta is None else delta[part], weight, 1e-5, out)
        assert_equal("residual", updated, (residual if delta is None else residual + delta)[part])
        return out

    for delta in (None, noise(ops, rows, width, seed=2, dtype=ops.activation_dtype)):
        out = run(ops, delta, slice(None))
        assert_close("norm", out, run(ReferenceOps(ops.device, ops.dtype), delta, slice(None)), out.dtype)
        _check_rows_alone(ops, "norm", partial(run, ops, delta), out)


def check_linear(ops: Ops, rows: int, outputs: int, inputs: int, biased: bool) -> None:
    x = noise(ops, rows, inputs, seed=0, dtype=ops.dtype)
    weight = (noise(ops, 2 * outputs, inputs, seed=1) / math.sqrt(inputs)).to(ops.dtype)
    bias = noise(ops, 2 * outputs, seed=2, dtype=ops.dtype) if biased else None

    def run(backend: Ops, gated: bool, dtype: torch.dtype, part: slice) -> Tensor:
        matrix = backend.pack(weight, bias, gated=gated)
        out = _nans(ops, len(x[part]), matrix.outputs, dtype=dtype)
        op = backend.gated_linear if gated else backend.linear
        op(x[part].to(backend.activation_dtype), matrix, out)
        return out

    for gated, dtype in ((False, ops.activation_dtype), (False, torch.float32), (True, ops.activation_dtype)):
        what, out = f"{'gated_' * gated}linear to {dtype}", run(ops, gated, dtype, slice(None))
        expected = run(ReferenceOps(ops.device, torch.float64), gated, torch.float32, slice(None))
        assert_close(what, out, expected, ops.dtype)
        _check_rows_alone(ops, what, partial(run, ops, gated, dtype), out)


@dataclass(frozen=True)
class Heads:
    head_dim: int
    group: int
    kv_heads: int
    tokens_per_block: int = 16
    normed: bool = False


class Layer:
    """One attention layer with a sequence in every seat, and traps for a kernel that reads too much.

    Unwritten memory is NaN, pages are shuffled and interleaved with another layer's, and the page table is
    wild past each sequence's end. The pages lie beyond `offset` unused values.
    """

    def __init__(self, ops: Ops, heads: Heads, lengths: Sequence[int], offset: int = 0) -> None:
        self.ops, self.heads = ops, heads
        dim, self.width = heads.head_dim, heads.kv_heads * heads.group * heads.head_dim
        self.inputs = [
            noise(ops, length, self.width + 2 * heads.kv_heads * dim, seed=seat, dtype=ops.dtype)
            for seat, length in enumerate(lengths)
        ]
        angles = torch.outer(torch.arange(max(lengths)), 1e4 ** -torch.linspace(0, 1, dim // 2))
        self.rotary = torch.cat((angles.cos(), angles.sin()), dim=1).to(ops.device)
        gains = [1 + noise(ops, dim, seed=seed) / 4 for seed in (1, 2)]
        self.norm = HeadNorm(gains[0], gains[1], 1e-6) if heads.normed else None

        counts = [-(-length // heads.tokens_per_block) for length in lengths]
        slot_shape = (2, 2, heads.kv_heads, heads.tokens_per_block, dim)
        first_slot = offset // math.prod(slot_shape) + 1
        pool = ops.empty((first_slot + sum(counts) + 1, *slot_shape), ops.dtype)
        self.memory = pool[first_slot - 1 :].fill_(math.nan)
        table = torch.full((len(lengths), max(counts) + 3), _WILD_SLOT, dtype=torch.int32)
        slots = first_slot + torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0))
        for seat, own in enumerate(slots.split(counts)):
            table[seat, : len(own)] = own
        self.pages = Pages(pool[:, 1], table.to(ops.device))

    def store(self, spans: Sequence[Span], padding: int = 0) -> tuple[Tensor, Batch]:
        lengths = [end - first for _, first, end in spans] + [1] * padding
        batch = Batch(
            _integers(self.ops, [p for _, first, end in spans for p in range(first, end)] + [0] * padding),
            _integers(self.ops, [s for s, first, end in spans for _ in range(first, end)] + [-1] * padding),
            _integers(self.ops, [0, *accumulate(lengths)]),
            max(lengths),
        )
        rows = [self.inputs[seat][first:end] for seat, first, end in spans] + [self.inputs[0][:1]] * padding
        qkv = torch.cat(rows).to(self.ops.activation_dtype)
        self.ops.rotate_and_store(qkv, self.rotary, self.norm, batch, self.pages)
        return qkv, batch

    def step(self, spans: Sequence[Span], padding: int = 0) -> Tensor:
        """[real rows, 2, width]: the rotated queries, and their attention."""
        qkv, batch = self.store(spans, padding)
        out = _nans(self.ops, len(qkv), self.width, dtype=qkv.dtype)
        self.ops.attention(qkv, self.heads.head_dim**-0.5, batch, self.pages, out)
        return torch.stack((qkv[:, : self.width], out), dim=1)[: len(qkv) - padding]


def check_attention(ops: Ops, heads: Heads, chunks: Sequence[tuple[int, int]], offset: int = 0) -> None:
    """A step with a sequence for each (cached, new) count, then a decode step. Both have padding rows."""
    lengths = [cached + new + 1 for cached, new in chunks]
    layer = Layer(ops, heads, lengths, offset)
    reference = Layer(ReferenceOps(ops.device, ops.dtype), heads, lengths)
    if prefixes := [(seat, 0, cached) for seat, (cached, _) in enumerate(chunks) if cached]:
        layer.store(prefixes)
        reference.store(prefixes)
    mixed = [(seat, cached, cached + new) for seat, (cached, new) in enumerate(chunks)]
    decode = [(seat, end, end + 1) for seat, _, end in reversed(mixed)]
    for what, spans in (("mixed step", mixed), ("decode step", decode)):
        assert_close(what, layer.step(spans, padding=2), reference.step(spans, padding=2), ops.dtype)
    written = layer.memory.isfinite().flatten(2).sum(2)
    assert_equal("values written to each page", written, reference.memory.isfinite().flatten(2).sum(2))


def check_exact_attention(ops: Ops, heads: Heads, length: int) -> None:
    """A sequence has the same bits in one step, and in company in chunks and single rows at segment edges."""
    whole = Layer(ops, heads, [length]).step([(0, 0, length)])
    cuts = sorted({0, 1, 38, SEGMENT - 1, SEGMENT, SEGMENT + 1, length - 5, length - 2, length - 1, length})
    layer = Layer(ops, heads, [length, len(cuts)])
    for index, (first, end) in enumerate(pairwise(cuts)):
        out = layer.step([(1, index, index + 1), (0, first, end)], padding=index % 2)
        assert_equal(f"positions {first} to {end}", out[1:], whole[first:end])


def check_replay(ops: Ops, heads: Heads, lengths: Sequence[int]) -> None:
    """A decode step, recorded on padding alone, follows its inputs and gives the bits of direct calls."""
    layer, rows = Layer(ops, heads, lengths), len(lengths)
    layer.store([(seat, 0, length - 2) for seat, length in enumerate(lengths)])
    qkv, batch = layer.store([], padding=rows)
    matrix = ops.pack(noise(ops, 2 * 24, layer.width, seed=0), gated=True)
    attended, out = (_nans(ops, rows, width, dtype=qkv.dtype) for width in (layer.width, matrix.outputs))

    def run() -> None:
        ops.rotate_and_store(qkv, layer.rotary, layer.norm, batch, layer.pages)
        ops.attention(qkv, heads.head_dim**-0.5, batch, layer.pages, attended)
        ops.gated_linear(attended, matrix, out)

    replay = ops.capture(run)
    for back, seats in ((2, range(rows)), (1, range(rows)[::-1])):
        batch.seats.copy_(_integers(ops, seats))
        batch.positions.copy_(_integers(ops, [lengths[seat] - back for seat in seats]))
        results = []
        for step in (replay, run):  # in this order, so that the replay finds its keys unwritten
            qkv.copy_(torch.stack([layer.inputs[seat][-back] for seat in seats]))
            out.fill_(math.nan)
            step()
            results.append(out.clone())
        assert_equal("replayed step", *results)


def check_logsumexp(ops: Ops, rows: int, vocabulary: int) -> None:
    logits = 4 * noise(ops, rows, vocabulary, seed=0)
    logits[0] += 200  # whose exponential overflows
    logits[1, :-3] = -math.inf

    def run(part: slice) -> Tensor:
        out = _nans(ops, len(logits[part]))
        ops.logsumexp(logits[part], out)
        return out

    out = run(slice(None))
    assert_close("logsumexp", out[:, None], logits.logsumexp(-1, keepdim=True), torch.float32)
    _check_rows_alone(ops, "logsumexp", run, out)


def check_sample(ops: Ops, rows: int, vocabulary: int) -> None:
    logits = 2 * noise(ops, rows, vocabulary, seed=0)
    logits[::3] = logits[::3].round()  # ties, at the top and at every threshold
    logits[::4, ::2] = -math.inf
    settings = [  # temperature, top_k, top_p, min_p
        (0, vocabulary, 1, 0),
        (1, vocabulary, 1, 0),
        (2, 5, 1, 0),
        (1.5, vocabulary, 0.3, 0),
        (2, vocabulary, 1, 0.5),
        (3, 40, 0.4, 0.1),
        (1e-4, vocabulary - 1, 0.9, 0),
    ]
    temperature, top_k, top_p, min_p = torch.tensor(list(islice(cycle(settings), rows))).T.to(ops.device)
    keys = (noise(ops, rows, seed=1).double() * 2**60).long() + torch.arange(rows, device=ops.device)

    def run(backend: Ops, part: slice) -> Tensor:
        fields = temperature, top_k.int(), top_p, min_p, keys
        out = _integers(ops, [-1] * len(logits[part]))
        backend.sample(logits[part], Draw(*(field[part].contiguous() for field in fields)), out)
        return out

    out = run(ops, slice(None))
    assert_equal("tokens", out, run(ReferenceOps(ops.device, ops.dtype), slice(None)))
    _check_rows_alone(ops, "tokens", partial(run, ops), out)


def _toy_checks(ops: Ops) -> list[partial[None]]:
    return [
        partial(check_embed, ops, 50, 72),
        partial(check_norm, ops, 5, 72),
        partial(check_linear, ops, 70, 72, 88, True),
        partial(check_attention, ops, Heads(32, 3, 2, normed=True), [(0, 23), (SEGMENT + 9, 1), (20, 5)]),
        partial(check_replay, ops, Heads(32, 3, 2, normed=True), [40, 3]),
        partial(check_logsumexp, ops, 4, 1003),
        partial(check_sample, ops, 7, 1003),
        *[partial(check_exact_attention, ops, Heads(32, 2, 1), SEGMENT + 12)] * ops.exact,
    ]


def _full_checks(ops: Ops) -> list[partial[None]]:
    llama = Heads(128, 4, 8)
    shapes = [llama, Heads(64, 3, 3, 2), Heads(80, 1, 4, 64), Heads(96, 7, 2, 4, True), Heads(256, 8, 1, 256)]
    chunks = [(0, 700), (4999, 1), (0, 1), (SEGMENT - 1, 1), (1000, 130), (SEGMENT, 2)]
    return [
        partial(check_embed, ops, 32000, 4096),
        *[partial(check_norm, ops, 300, width) for width in (576, 4096)],
        partial(check_linear, ops, 2051, 2048, 4096, False),
        partial(check_linear, ops, 300, 1001, 584, True),
        *[partial(check_attention, ops, heads, chunks) for heads in shapes],
        *[partial(check_attention, ops, llama, chunks, 2**31)] * (ops.device.type == "cuda"),
        *[partial(check_exact_attention, ops, heads, 5 * SEGMENT + 77) for heads in shapes if ops.exact],
        partial(check_replay, ops, llama, [5000, 3, SEGMENT + 1]),
        partial(check_logsumexp, ops, 9, 128256),
        *[partial(check_sample, ops, 84, vocabulary) for vocabulary in (50257, 128256)],
    ]


def check_kernels(ops: Ops, toy: bool) -> None:
    """Print a line for each check. The first mismatch raises AssertionError."""
    for check in _toy_checks(ops) if toy else _full_checks(ops):
        print(check.func.__name__.removeprefix("check_"), *check.args[1:], end=": ", flush=True)
        check()
        print("ok")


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


def _time_attention(ops: Ops, heads: Heads, sequences: int, context: int, decode: bool) -> None:
    layer, new = Layer(ops, heads, [context] * sequences), 1 if decode else context
    for seat in range(sequences):
        layer.store([(seat, 0, context)])
    qkv, batch = layer.store([(seat, context - new, context) for seat in range(sequences)])
    out = ops.empty((len(qkv), layer.width), qkv.dtype)
    ours = _seconds(ops, lambda: ops.attention(qkv, heads.head_dim**-0.5, batch, layer.pages, out))

    # PyTorch gets dense keys. In decode, a group passes as rows of one head, which reads each key once.
    query_heads, rows = (heads.kv_heads, heads.group) if decode else (heads.kv_heads * heads.group, context)
    query = noise(ops, sequences, query_heads, rows, heads.head_dim, seed=0, dtype=ops.dtype)
    key, value = noise(ops, 2, sequences, query_heads, context, heads.head_dim, seed=1, dtype=ops.dtype)
    theirs = _seconds(ops, lambda: F.scaled_dot_product_attention(query, key, value, is_causal=not decode))
    if decode:
        _report(ops, f"decode attention, {sequences} x {context}", 2 * key.nbytes / 1e9, "GB/s", ours, theirs)
    else:
        work = 2 * sequences * context**2 * layer.width / 1e12
        _report(ops, f"prefill attention, {sequences} x {context}", work, "TFLOP/s", ours, theirs)


def _time_linear(ops: Ops, rows: int, outputs: int, inputs: int, copies: int) -> None:
    """Going round several copies of the weights keeps them out of the cache, as in a model."""
    weights = [noise(ops, outputs, inputs, seed=seed, dtype=ops.dtype) for seed in range(copies)]
    matrices, turns = cycle([ops.pack(weight) for weight in weights]), cycle(weights)
    x = noise(ops, rows, inputs, seed=0, dtype=ops.dtype)
    activations, out = x.to(ops.activation_dtype), ops.empty((rows, outputs), ops.activation_dtype)
    ours = _seconds(ops, lambda: ops.linear(activations, next(matrices), out))
    theirs = _seconds(ops, lambda: F.linear(x, next(turns)))
    flops = 2 * rows * outputs * inputs
    amount, unit = (weights[0].nbytes / 1e9, "GB/s") if rows <= 64 else (flops / 1e12, "TFLOP/s")
    _report(ops, f"matmul, {rows} x {inputs} -> {outputs}", amount, unit, ours, theirs)


def time_kernels(ops: Ops, toy: bool) -> None:
    """Print the speed of attention and the matmul at Llama 8B's shapes, and of a plain copy."""
    source, target = torch.ones(2, 1 << (20 if toy else 30), dtype=torch.uint8, device=ops.device)
    print(f"copy, read and written: {2e-9 * len(source) / _seconds(ops, lambda: target.copy_(source)):.4g} GB/s")
    heads = Heads(32, 2, 1) if toy else Heads(128, 4, 8)
    for sequences, context in [(2, 64)] if toy else [(1, 65536), (32, 8192), (256, 1024)]:
        _time_attention(ops, heads, sequences, context, decode=True)
    for sequences, context in [(1, 64)] if toy else [(8, 1024), (1, 8192)]:
        _time_attention(ops, heads, sequences, context, decode=False)
    for outputs, inputs in [(64, 64)] if toy else [(6144, 4096), (4096, 14336)]:
        for rows in (1, 65) if toy else (1, 64, 256, 4096):
            _time_linear(ops, rows, outputs, inputs, copies=5)
