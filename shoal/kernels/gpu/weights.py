"""FP8 weights, which stay 8-bit in memory and are dequantised in registers.

Their `Matrix.data` is uint8, and `Matrix.scales` is [scale blocks, rows], so that a tile's scales are adjacent.
"""

import triton
import triton.language as tl

from shoal.kernels.gpu.encoding import decode_fp8


@triton.jit
def dequantize(codes: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """FP8 weights as DTYPE, with the bits that they would have had if they were dequantised at load time."""
    return (decode_fp8(codes).to(tl.float32) * scales).to(DTYPE)
