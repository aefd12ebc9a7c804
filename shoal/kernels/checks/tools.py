"""Inputs and comparisons that all the checks use."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from shoal.kernels.ops import ForwardBatch, Fp8Weight, Ops

Span = tuple[int, int, int]  # the rows of one sequence: request index, first position, end


def noise(ops: Ops, *shape: int, seed: int, dtype: torch.dtype = torch.float32) -> Tensor:
    generator = torch.Generator(ops.device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=ops.device).to(dtype)


def integers(ops: Ops, values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=ops.device)


def nans(ops: Ops, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return ops.empty(shape, dtype).fill_(math.nan)


def weights(ops: Ops, outputs: int, inputs: int, seed: int, fp8_block: int = 0) -> Tensor | Fp8Weight:
    """Random weights that preserve their inputs' magnitude. With `fp8_block` they are FP8, with unequal scales."""
    values = noise(ops, outputs, inputs, seed=seed)
    if not fp8_block:
        return (values / math.sqrt(inputs)).to(ops.dtype)
    scales = (noise(ops, outputs, -(-inputs // fp8_block), seed=seed + 1) / 2).exp() / (64 * math.sqrt(inputs))
    return Fp8Weight((64 * values).clamp(-448, 448).to(torch.float8_e4m3fn), scales, fp8_block)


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
