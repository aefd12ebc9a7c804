"""The start-up check's comparisons: loose enough for a healthy GPU's rounding, and tight enough for a wrong kernel."""

import torch
from torch import Tensor

# Sums of thousands of float32 terms gather many roundings. TF32 is off by 4e-4, and fails.
_FLOAT32_STEP = 5e-5
# Rounding a matmul's inputs to FP8 moves its result by 2.7% overall, which is under one such step.
_STEPS = {torch.float32: _FLOAT32_STEP, torch.float8_e4m3fn: 1 / 32}
# In rounding steps of the type. A correct op is off by about half a step overall.
_MAX_OVERALL_STEPS = 2
_MAX_SINGLE_STEPS = 8


class MismatchError(Exception):
    """A result is further from the expected one than rounding explains."""


class BatchDependenceError(MismatchError):
    """In exact mode, a row has other bits alone than in a batch."""


def _rms(x: Tensor, dim: int | None = None) -> Tensor:
    return x.square().mean(dim, keepdim=True).sqrt()


def require_close(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """Compare two [rows, width] results of an op that rounds to `dtype`: as a whole, and then each value.

    A value is judged on the scale of itself, its row and its column. Trained weights have a few very large columns,
    and a sum that cancels to nearly zero still carries the rounding of its terms. Where the reference overflows or is
    NaN, the weights are to blame and not the kernel, so those values are left out.
    """
    step = _STEPS.get(dtype) or torch.finfo(dtype).eps
    floor = torch.finfo(dtype if dtype.itemsize > 1 else actual.dtype).smallest_normal
    left_out = ~(expected.abs() <= torch.finfo(actual.dtype).max / 2)
    actual, expected = (x.double().masked_fill_(left_out, 0) for x in (actual, expected))
    errors = (actual - expected).abs_()
    overall = (_rms(errors) / (_rms(expected) + floor)).item()
    single = errors.div_(expected.abs() + _rms(expected, 0) + _rms(expected, 1) + floor).max().item()
    for what, error, steps in (("its result", overall, _MAX_OVERALL_STEPS), ("a value", single, _MAX_SINGLE_STEPS)):
        if not error <= steps * step:  # NaN fails too
            raise MismatchError(
                f"{what} differs from the reference's by a relative error of {error:.2g}, "
                f"and at most {steps * step:.2g} is allowed"
            )


def describe_difference(actual: Tensor, expected: Tensor) -> str | None:
    """Say how far two tensors are from being equal, or return None if they are. NaN equals NaN."""
    differs = (actual != expected) & ~(actual.isnan() & expected.isnan())
    if not differs.any():
        return None
    largest = (actual[differs].double() - expected[differs].double()).abs().max().item()
    return f"{int(differs.sum())} of {differs.numel()} values differ, by up to {largest:.2g}"


def require_same_bits(alone: Tensor, in_batch: Tensor) -> None:
    if difference := describe_difference(alone, in_batch):
        raise BatchDependenceError(f"a row has other bits alone than in a batch ({difference})")
