"""The product of two tiles, as every Triton kernel here computes it."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """sums + left @ right, in float32 and never TF32. A row's bits do not depend on its index in the tile."""
    if INTERPRETED:
        # The interpreter calls a BLAS that sums some rows in another order. float64 hides that.
        left, right = left.to(tl.float32).to(tl.float64), right.to(tl.float32).to(tl.float64)
        return sums + tl.dot(left, right, out_dtype=tl.float64).to(tl.float32)
    else:
        return tl.dot(left, right, sums, input_precision="ieee")
