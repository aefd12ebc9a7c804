"""Layer normalisation after the addition to the residual (post-norm). A program takes one row, so it is exact."""

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.gpu.pdl import wait_for_inputs
from shoal.kernels.gpu.tiles import options, power_of_two


@triton.jit
def _add_layer_norm(
    residual: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    wait_for_inputs()
    column = tl.arange(0, WIDTH)
    offsets, valid = tl.program_id(0).to(tl.int64) * width + column, column < width
    x = tl.load(residual + offsets, mask=valid, other=0.0)
    x += tl.load(delta + offsets, mask=valid, other=0.0).to(tl.float32)
    x = tl.where(valid, x - tl.sum(x) / width, 0.0)
    x *= tl.rsqrt(tl.sum(x * x) / width + eps)
    x = x * tl.load(weight + column, mask=valid, other=0.0) + tl.load(bias + column, mask=valid, other=0.0)
    tl.store(residual + offsets, x, mask=valid)
    tl.store(out + offsets, x, mask=valid)


def add_layer_norm(residual: Tensor, delta: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor) -> None:
    rows, width = residual.shape
    padded = power_of_two(width)
    # The update is in place, so no two warps may be given the same element: keep them few for a short row.
    warps = min(max(padded // 512, 1), 16)
    _add_layer_norm[(rows,)](residual, delta, weight, bias, eps, out, width, WIDTH=padded, **options(warps))
