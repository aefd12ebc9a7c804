"""Inputs and comparisons that all the checks use."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.kernels.checks.groups import group_weight
from shoal.kernels.ops import ForwardBatch, Fp8Weight, Ops
from shoal.kernels.types import AnyWeight

Span = tuple[int, int, int]  # the rows of one sequence: request index, first position, end

# Rounding a matmul's inputs to FP8 moves its outputs by 2.7% overall, and the worst in a million by seven times that.
_MAX_FP8_ERROR, _MAX_FP8_SINGLE_ERROR = 0.04, 0.3


def noise(ops: Ops, *shape: int, seed: int, dtype: torch.dtype = torch.float32) -> Tensor:
    generator = torch.Generator(ops.device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=ops.device).to(dtype)


def integers(ops: Ops, values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=ops.device)


def nans(ops: Ops, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return ops.empty(shape, dtype).fill_(math.nan)


def weights(ops: Ops, outputs: int, inputs: int, seed: int, fp8_block: int = 0, kind: str = "") -> AnyWeight:
    """Random weights that preserve their inputs' magnitude.

    With `fp8_block` they are FP8, with unequal scales. With one of `groups.KINDS` they are group-quantised.
    """
    if kind:
        return group_weight(kind, outputs, inputs, seed)
    values = noise(ops, outputs, inputs, seed=seed)
    if not fp8_block:
        return (values / math.sqrt(inputs)).to(ops.dtype)
    scales = (noise(ops, outputs, -(-inputs // fp8_block), seed=seed + 1) / 2).exp() / (64 * math.sqrt(inputs))
    return Fp8Weight((64 * values).clamp(-448, 448).to(torch.float8_e4m3fn), scales, fp8_block)


def round_to_fp8(x: Tensor, scale_block: int) -> Tensor:
    """x [rows, n] after dynamic quantisation to FP8 and back. Quantising the result again loses nothing more."""
    block = min(scale_block, x.shape[1])
    blocks = F.pad(x.float(), (0, -x.shape[1] % block)).unflatten(1, (-1, block))
    largest = blocks.abs().amax(2, keepdim=True).clamp(min=2.0**-64)
    factors = torch.full_like(largest, 448) / largest  # a number over a tensor would go by the reciprocal
    rounded: Tensor = (blocks * factors).to(torch.float8_e4m3fn).float() / factors
    return rounded.flatten(1)[:, : x.shape[1]].to(x.dtype).contiguous()


def make_batch(ops: Ops, spans: Sequence[Span], padding: int) -> ForwardBatch:
    lengths = [end - first for _, first, end in spans] + [1] * padding
    return ForwardBatch(
        integers(ops, [p for _, first, end in spans for p in range(first, end)] + [0] * padding),
        integers(ops, [s for s, first, end in spans for _ in range(first, end)] + [-1] * padding),
        integers(ops, [0, *accumulate(lengths)]),
        max(lengths),
    )


def assert_close(what: str, actual: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """Allow three of `dtype`'s rounding steps, on the scale of the value and its row. TF32 would fail."""
    tolerance = 5e-5 if dtype == torch.float32 else 3 * torch.finfo(dtype).eps
    expected = expected.float()
    if dtype == torch.float8_e4m3fn:  # the op rounded some inputs to it
        tolerance, overall = _MAX_FP8_SINGLE_ERROR, (actual - expected).norm() / expected.norm()
        if overall > _MAX_FP8_ERROR:
            raise AssertionError(f"{what}: overall error {overall:.2e}, but at most {_MAX_FP8_ERROR} is allowed")
    scale = expected.abs() + expected.square().mean(-1, keepdim=True).sqrt()
    error = ((actual.float() - expected).abs() / scale).max().item()
    if not error <= tolerance:  # NaN fails too
        raise AssertionError(f"{what}: relative error {error:.2e}, but at most {tolerance:.2e} is allowed")


def assert_equal(what: str, actual: Tensor, expected: Tensor) -> None:
    if not torch.equal(actual, expected):
        raise AssertionError(f"{what}: {(actual != expected).sum()} of {expected.numel()} values differ")


def check_batch_invariance(ops: Ops, what: str, run: Callable[[slice], Tensor], together: Tensor) -> None:
    """On an exact backend, check that `run` gives some slices of the rows the bits that they have in `together`."""
    if ops.exact:
        rows = len(together)
        for part in (slice(0, 1), slice(rows - 1, rows), slice(1, rows // 8 + 3), slice(rows // 2, rows)):
            assert_equal(f"{what}, rows {part.start} to {part.stop} alone", run(part), together[part])
