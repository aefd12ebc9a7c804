"""Checks of the ops that use no cache, and so compute each row on its own."""

import math
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from shoal.kernels.checks.tools import (
    assert_close,
    assert_equal,
    check_batch_invariance,
    integers,
    nans,
    noise,
    round_to_fp8,
    weights,
)
from shoal.kernels.grouped import GroupWeight
from shoal.kernels.ops import Activation, Fp8Weight, Matrix, Ops, Routing, SamplingBatch
from shoal.kernels.reference import ReferenceOps
from shoal.kernels.types import AnyWeight


def check_embed(ops: Ops, vocab_size: int, width: int) -> None:
    weight = noise(ops, vocab_size, width, seed=0, dtype=ops.dtype)
    tokens, out = integers(ops, [vocab_size - 1, 0, 17, 17, vocab_size // 2]), nans(ops, 5, width)
    ops.embed(tokens, ops.pack(weight), out)
    assert_equal("embed", out, weight[tokens].float())
    scaled = weights(ops, vocab_size, width, seed=0, fp8_block=32)
    assert isinstance(scaled, Fp8Weight)
    ops.embed(tokens, ops.pack(scaled), out, 2.5)
    assert_close("scaled embed", out, 2.5 * scaled.dequantize()[tokens], ops.dtype)


def check_norm(ops: Ops, rows: int, width: int) -> None:
    residual, weight = noise(ops, rows, width, seed=0), noise(ops, width, seed=1)
    residual[0] *= 1e-3  # so small that eps matters

    def run(backend: Ops, delta: Tensor | None, part: slice) -> Tensor:
        updated = residual[part].clone()
        out = nans(ops, *updated.shape, dtype=ops.activation_dtype)
        backend.add_rms_norm(updated, None if delta is None else delta[part], weight, 1e-5, out)
        assert_equal("residual", updated, (residual if delta is None else residual + delta)[part])
        return out

    for delta in (None, noise(ops, rows, width, seed=2, dtype=ops.activation_dtype)):
        out = run(ops, delta, slice(None))
        assert_close("norm", out, run(ReferenceOps(ops.device, ops.dtype), delta, slice(None)), out.dtype)
        check_batch_invariance(ops, "norm", partial(run, ops, delta), out)

    def run_layer_norm(backend: Ops, delta: Tensor, part: slice) -> Tensor:
        updated = residual[part] + 1  # so that the mean matters
        out = nans(ops, *updated.shape, dtype=ops.activation_dtype)
        backend.add_layer_norm(updated, delta[part], weight, weight.flip(0), 1e-5, out)
        assert_close("layer norm's residual", out, updated, out.dtype)
        return out

    for dtype in (torch.float32, ops.activation_dtype):
        delta = noise(ops, rows, width, seed=2, dtype=dtype)
        out, expected = (run_layer_norm(x, delta, slice(None)) for x in (ops, ReferenceOps(ops.device, ops.dtype)))
        assert_close("layer norm", out, expected, out.dtype)
        check_batch_invariance(ops, "layer norm", partial(run_layer_norm, ops, delta), out)


def check_in_place(ops: Ops, rows: int, width: int) -> None:
    """Check `rms_norm` and `sigmoid_gate`."""
    x, gate = noise(ops, 2, rows, width, seed=0, dtype=ops.activation_dtype)
    weight = noise(ops, width, seed=1)

    def run(backend: Ops, gate: Tensor | None, part: slice) -> Tensor:
        out: Tensor = x[part].clone()
        if gate is None:
            backend.rms_norm(out, weight, 1e-2)
        else:
            backend.sigmoid_gate(out, gate[part].contiguous())
        return out

    for what, gates in (("rms_norm", None), ("gate", 4 * gate), ("one gate a row", gate[:, :1])):
        out = run(ops, gates, slice(None))
        assert_close(what, out, run(ReferenceOps(ops.device, ops.dtype), gates, slice(None)), out.dtype)
        check_batch_invariance(ops, what, partial(run, ops, gates), out)


def as_multiplied(ops: Ops, weight: AnyWeight) -> AnyWeight:
    """Quantised weights as the Triton kernels round them. A gate would magnify that rounding past the tolerance."""
    if isinstance(weight, Tensor) or ops.name != "triton":
        return weight
    if isinstance(weight, GroupWeight) and weight.row_scales is not None:  # which are applied to the sums
        return replace(weight, row_scales=None).dequantize().to(ops.dtype) * weight.row_scales[:, None]
    return weight.dequantize().to(ops.dtype)


def check_linear(
    ops: Ops,
    rows: int,
    outputs: int,
    inputs: int,
    biased: bool,
    activation: Activation | None = None,
    fp8_block: int = 0,
    kind: str = "",
) -> None:
    """Check `linear` and `gated_linear`. Where a backend quantises activations, the reference gets them rounded."""
    x = noise(ops, rows, inputs, seed=0, dtype=ops.dtype)
    weight = weights(ops, 2 * outputs, inputs, seed=1, fp8_block=fp8_block, kind=kind)
    bias = noise(ops, 2 * outputs, seed=2, dtype=ops.dtype) if biased else None
    if in_fp8 := ops.quantizes_activations(ops.pack(weight)):
        x *= noise(ops, rows, 1, seed=3).tanh().exp()  # so that the rows' scales differ
    precision = torch.bfloat16 if in_fp8 else ops.dtype  # the matrix units keep fewer bits of an FP8 sum

    def run(backend: Ops, matrix: Matrix, dtype: torch.dtype, part: slice, x: Tensor = x) -> Tensor:
        out = nans(ops, len(x[part]), matrix.outputs, dtype=dtype)
        op = backend.gated_linear if matrix.gated else backend.linear
        op(x[part].to(backend.activation_dtype), matrix, out)
        return out

    reference, dequantized = ReferenceOps(ops.device, torch.float64), as_multiplied(ops, weight)
    for gated, dtype in ((False, ops.activation_dtype), (False, torch.float32), (True, ops.activation_dtype)):
        rounds_inputs = in_fp8 and dtype != torch.float32
        own = ops.pack(weight, bias, gated=gated, activation=activation)
        theirs = reference.pack(weight if rounds_inputs else dequantized, bias, gated=gated, activation=activation)
        what, out = f"{'gated_' * gated}linear to {dtype}", run(ops, own, dtype, slice(None))
        their_x = round_to_fp8(x.float(), fp8_block) if rounds_inputs else x
        expected = run(reference, theirs, torch.float32, slice(None), their_x)
        assert_close(what, out, expected, precision)
        if ops.exact:
            check_batch_invariance(ops, what, partial(run, ops, own, dtype), out)
        elif fp8_block or kind:  # a row alone may take another kernel
            assert_close(f"{what}, one row", run(ops, own, dtype, slice(1)), expected[:1], precision)


def check_strided_output(ops: Ops, rows: int, outputs: int, inputs: int, fp8_block: int = 0, kind: str = "") -> None:
    """Check `linear` into some columns of a wider tensor, whose other columns must stay as they are."""
    x = noise(ops, rows, inputs, seed=0, dtype=ops.activation_dtype)
    matrix = ops.pack(weights(ops, outputs, inputs, 1, fp8_block, kind), noise(ops, outputs, seed=3))
    wide, expected = nans(ops, rows, outputs + 5, dtype=x.dtype), nans(ops, rows, outputs, dtype=x.dtype)
    ops.linear(x, matrix, wide[:, 3:-2])
    ops.linear(x, matrix, expected)
    assert_equal("strided output", wide[:, 3:-2], expected)
    if wide.isnan().sum() != 5 * rows:
        raise AssertionError("a strided output overwrote its neighbours")


def check_head_linear(
    ops: Ops, rows: int, heads: int, outputs: int, inputs: int, extra: int, fp8_block: int = 0
) -> None:
    x = noise(ops, rows, heads * (inputs + extra), seed=0, dtype=ops.dtype)
    matrices = [weights(ops, outputs, inputs, seed=2 * head + 1, fp8_block=fp8_block) for head in range(heads)]

    def run(backend: Ops, part: slice) -> Tensor:
        out = nans(ops, len(x[part]), heads * (outputs + extra), dtype=backend.activation_dtype)
        backend.head_linear(x[part].to(out.dtype), backend.stack(matrices), out)
        return out

    out = run(ops, slice(None))
    assert_close("head_linear", out, run(ReferenceOps(ops.device, torch.float64), slice(None)), ops.dtype)
    check_batch_invariance(ops, "head_linear", partial(run, ops), out)


def check_route(ops: Ops, rows: int, experts: int, top_k: int, groups: int = 1, group_best: int = 1) -> None:
    """Check DeepSeek V3's routing if `group_best` is 2. Otherwise it is V2's, or without groups Qwen's."""
    logits = 2 * noise(ops, rows, experts, seed=0)
    logits[::2] = logits[::2].round()  # ties, among experts and among groups
    bias = noise(ops, experts, seed=1).round() / 8 if group_best == 2 else None
    routing = Routing(group_best == 2, bias, groups, -(-groups // 2), group_best, groups == 1 or group_best == 2, 2.5)

    def run(backend: Ops, part: slice) -> Tensor:
        topk_weights = nans(ops, len(logits[part]), top_k)
        topk_ids = torch.full_like(topk_weights, -1, dtype=torch.int32)
        backend.route(logits[part], routing, topk_ids, topk_weights)
        return torch.stack((topk_ids, topk_weights), dim=1)

    out, expected = (run(backend, slice(None)) for backend in (ops, ReferenceOps(ops.device, ops.dtype)))
    assert_equal("experts", out[:, 0], expected[:, 0])
    assert_close("routing weights", out[:, 1], expected[:, 1], torch.float32)
    check_batch_invariance(ops, "route", partial(run, ops), out)
    logits[0], logits[1], logits[2, 1::2] = math.nan, -math.inf, math.nan  # as a padding row's may be
    topk_ids = run(ops, slice(3))[:, 0]
    if topk_ids.min() < 0 or topk_ids.max() >= experts or (topk_ids.diff() <= 0).any():
        raise AssertionError(f"logits that are not finite chose {topk_ids.tolist()}")


def check_experts(
    ops: Ops,
    rows: int,
    experts: int,
    top_k: int,
    width: int,
    intermediate_size: int,
    fp8_block: int = 0,
    kind: str = "",
    activation: Activation | None = None,  # with one, the experts have biases too
) -> None:
    """Check the fused MoE. Every row takes the last expert, and none takes the second."""
    x, before = noise(ops, 2, rows, width, seed=0, dtype=ops.dtype)
    scores = noise(ops, rows, experts, seed=1)
    scores[:, -1], scores[:, 1] = math.inf, -math.inf
    topk_ids, topk_weights = scores.topk(top_k).indices.sort().values.int(), noise(ops, rows, top_k, seed=2).sigmoid()
    known_ids, known_weights = topk_ids.clone(), topk_weights.clone()  # for the reference
    if ops.name == "triton":  # it skips a pair whose id is -1
        topk_ids[1::3, 0], known_weights[1::3, 0] = -1, 0

    def stack(backend: Ops, rows: int, inputs: int, seed: int, **options: Any) -> Matrix:
        matrices = [weights(ops, rows, inputs, 4 * expert + seed, fp8_block, kind) for expert in range(experts)]
        matrices = matrices if backend is ops else [as_multiplied(ops, each) for each in matrices]
        return backend.stack(matrices, activation and noise(ops, experts, rows, seed=seed, dtype=ops.dtype), **options)

    reference = ReferenceOps(ops.device, torch.float32)
    routes = {ops: (topk_ids, topk_weights), reference: (known_ids, known_weights)}
    stacks = {
        backend: (
            stack(backend, 2 * intermediate_size, width, 3, gated=True, activation=activation),
            stack(backend, width, intermediate_size, 5),
        )
        for backend in (ops, reference)
    }
    precision = ops.dtype
    if any(map(ops.quantizes_activations, stacks[ops])):  # the inputs of `down` cannot be rounded beforehand
        x, precision = round_to_fp8(x, fp8_block), torch.float8_e4m3fn

    def run(backend: Ops, add: bool, part: slice) -> Tensor:
        out: Tensor = before[part].to(backend.activation_dtype, copy=True).mul_(1 if add else math.nan)
        own_ids, own_weights = (each[part] for each in routes[backend])
        backend.experts(x[part].to(out.dtype), own_ids, own_weights, *stacks[backend], out, add=add)
        return out

    for add in (True, False):
        out = run(ops, add, slice(None))
        assert_close("experts", out, run(reference, add, slice(None)), precision)
    check_batch_invariance(ops, "experts", partial(run, ops, False), out)


def check_logsumexp(ops: Ops, rows: int, vocab_size: int) -> None:
    logits = 4 * noise(ops, rows, vocab_size, seed=0)
    logits[0] += 200  # whose exponential overflows
    logits[1, :-3] = -math.inf

    def run(part: slice) -> Tensor:
        out = nans(ops, len(logits[part]))
        ops.logsumexp(logits[part], out)
        return out

    out = run(slice(None))
    assert_close("logsumexp", out[:, None], logits.logsumexp(-1, keepdim=True), torch.float32)
    check_batch_invariance(ops, "logsumexp", run, out)


def check_sample(ops: Ops, rows: int, vocab_size: int) -> None:
    logits = 2 * noise(ops, rows, vocab_size, seed=0)
    logits[::3] = logits[::3].round()  # ties, at the top and at every threshold
    logits[::4, ::2] = -math.inf
    settings = [  # temperature, top_k, top_p, min_p
        (0, vocab_size, 1, 0),
        (1, vocab_size, 1, 0),
        (2, 5, 1, 0),
        (1.5, vocab_size, 0.3, 0),
        (2, vocab_size, 1, 0.5),
        (3, 40, 0.4, 0.1),
        (1e-4, vocab_size - 1, 0.9, 0),
    ]
    temperature, top_k, top_p, min_p = torch.tensor(list(islice(cycle(settings), rows))).T.to(ops.device)
    keys = (noise(ops, rows, seed=1).double() * 2**60).long() + torch.arange(rows, device=ops.device)

    def run(backend: Ops, part: slice) -> Tensor:
        fields = temperature, top_k.int(), top_p, min_p, keys
        out, cutoffs = integers(ops, [-1] * len(logits[part])), nans(ops, len(logits[part]))
        backend.sample(logits[part], SamplingBatch(*(field[part].contiguous() for field in fields)), out, cutoffs)
        kept = (logits[part] >= cutoffs[:, None]) & (logits[part] > -math.inf)
        is_sure = top_p[part] == 1  # under top-p, the order of a sum can change how many are kept
        return torch.stack((out, kept.sum(1, dtype=torch.int32) * is_sure), 1)

    out = run(ops, slice(None))
    assert_equal(
        "tokens, and the number that pass the filters", out, run(ReferenceOps(ops.device, ops.dtype), slice(None))
    )
    check_batch_invariance(ops, "tokens", partial(run, ops), out)
