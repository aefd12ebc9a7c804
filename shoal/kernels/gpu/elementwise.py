"""Small ops that change a tensor in place. Their tiles do not depend on the batch, so they are always exact."""

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.gpu.pdl import wait_for_inputs
from shoal.kernels.gpu.tiles import ceil_div, options, power_of_two

_TILE = 1024


@triton.jit
def _group_rms_norm(
    x: tl.tensor, stride: tl.tensor, weight: tl.tensor, eps: tl.tensor, size: tl.tensor, SIZE: tl.constexpr
) -> None:
    """One program normalises one group of one row."""
    wait_for_inputs()
    column = tl.arange(0, SIZE)
    own, valid = x + tl.program_id(0).to(tl.int64) * stride + tl.program_id(1) * size + column, column < size
    values = tl.load(own, mask=valid, other=0.0).to(tl.float32)
    gain = tl.load(weight + column, mask=valid, other=0.0)
    tl.store(own, values * tl.rsqrt(tl.sum(values * values) / size + eps) * gain, mask=valid)


def group_rms_norm(x: Tensor, weight: Tensor, eps: float) -> None:
    size, padded = len(weight), power_of_two(len(weight))
    warps = min(max(padded // 512, 1), 16)  # the update is in place, so no two warps may be given the same element
    _group_rms_norm[(len(x), x.shape[1] // size)](x, x.stride(0), weight, eps, size, SIZE=padded, **options(warps))


@triton.jit(do_not_specialize=["indices"])
def _update_rows(
    x: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    addend: tl.tensor | None,
    factors: tl.tensor | None,
    indices: tl.tensor | None,
    cap: tl.tensor | None,
    TILE: tl.constexpr,
) -> None:
    """One program adds to, scales or caps some columns of one row: whichever of those has its argument."""
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    own, valid = x + row * stride + column, column < width
    values = tl.load(own, mask=valid, other=0.0).to(tl.float32)
    if addend is not None:
        values += tl.load(addend + row * width + column, mask=valid, other=0.0).to(tl.float32)
    if factors is not None:
        if indices is not None:
            factors += tl.load(indices + row)
        values *= tl.load(factors)
    if cap is not None:
        # tanh(|u|) = (1 - e) / (1 + e), where e = exp(-2 |u|) cannot overflow.
        e = tl.exp(-2 * tl.abs(values) / cap)
        values = tl.where(values < 0, -cap, cap) * (1 - e) / (1 + e)
    tl.store(own, values, mask=valid)


def update_rows(
    x: Tensor,
    *,
    addend: Tensor | None = None,
    factors: Tensor | None = None,
    indices: Tensor | None = None,
    cap: float | None = None,
) -> None:
    """`Ops.add`, `Ops.scale` or `Ops.soft_cap`."""
    rows, width = x.shape
    _update_rows[(rows, ceil_div(width, _TILE))](
        x, x.stride(0), width, addend, factors, indices, cap, TILE=_TILE, **options(warps=2)
    )
