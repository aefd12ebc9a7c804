"""FP8 weights, which stay 8-bit in memory and are widened in registers.

Their `Matrix.data` is uint8, and `Matrix.scales` is [blocks, rows], so that a tile's scales are adjacent.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.gpu.encoding import decode_fp8
from shoal.kernels.ops import Fp8Weight, Matrix


@triton.jit
def dequantize(codes: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The bits that the weights would have if they had been widened when they were loaded."""
    return (decode_fp8(codes).to(tl.float32) * scales).to(DTYPE)


def pack_scaled(weight: Fp8Weight, plain: Matrix) -> Matrix:
    """`plain` was packed from none of the weight's inputs, and gives all the rest."""
    return replace(
        plain,
        data=weight.values.view(torch.uint8).to(plain.data.device).contiguous(),
        inputs=weight.values.shape[1],
        scales=weight.scales.T.to(plain.data.device, torch.float32).contiguous(),
        block=weight.block,
    )


def stacked(parts: Sequence[Matrix]) -> Matrix:
    scales: list[Tensor] = [part.scales for part in parts if part.scales is not None]
    data = torch.stack([part.data for part in parts])
    return replace(parts[0], data=data, scales=torch.stack(scales) if scales else None)
