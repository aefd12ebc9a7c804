"""What some matmuls need done to their inputs first, in scratch memory: quantising to FP8, or reordering.

FP8 activations are quantised dynamically. Each row has its own scale for each of the weights' scale blocks, so no row
affects another, and a padding row may hold anything.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from shoal.kernels.gpu.dot import INTERPRETED
from shoal.kernels.gpu.encoding import encode_fp8
from shoal.kernels.gpu.matmul_tiles import Loop
from shoal.kernels.gpu.pdl import wait_for_inputs
from shoal.kernels.gpu.tiles import GpuInfo, ceil_div, options, power_of_two
from shoal.kernels.ops import Matrix

_TILE = tl.constexpr(2048)
_FP8_MAX = tl.constexpr(448.0)
_ALL_BUT_SIGN = tl.constexpr(0x7FFFFFFF)
_LEAST_MAXIMUM = tl.constexpr(127 - 64 << 23)  # 2^-64 as float32's bits, so that a block of zeros divides by no zero


class MatmulInputs(NamedTuple):
    """The left side of a matmul, as its kernel reads it."""

    values: Tensor  # [rows, inputs]; uint8 if they are FP8
    scales: Tensor | None = None  # [rows, scale blocks] float32, for FP8


@triton.jit
def _to_fp8(x: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    if not INTERPRETED and cuda_capability_geq(8, 9):
        codes = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        codes = encode_fp8(x)
    if FNUZ:
        codes = tl.where(codes == 0x80, 0, codes)  # there, the bits of -0 mean NaN
    return codes


@triton.jit
def _quantize_rows(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    inputs: tl.tensor,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    FNUZ: tl.constexpr,
) -> None:
    """One program quantises some scale blocks of one row. A NaN or an infinity makes its block's scale one too."""
    wait_for_inputs()
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)[None, :]
    block = tl.program_id(1) * (_TILE // LANES) + tl.arange(0, _TILE // LANES)
    column = block[:, None] * BLOCK + lane
    # As integers, magnitudes keep their order and NaN is the largest. A maximum of floats would drop it.
    bits = tl.full(column.shape, _LEAST_MAXIMUM, tl.int32)
    for first in range(0, BLOCK, LANES):
        valid = (first + lane < BLOCK) & (first + column < inputs)
        values = tl.load(x + row * inputs + first + column, mask=valid, other=0.0).to(tl.float32)
        bits = tl.maximum(bits, values.to(tl.int32, bitcast=True) & _ALL_BUT_SIGN)
    largest = tl.max(bits, 1).to(tl.float32, bitcast=True)
    blocks = tl.cdiv(inputs, BLOCK)
    tl.store(scales + row * blocks + block, tl.div_rn(largest, _FP8_MAX), mask=block < blocks)

    factors = tl.div_rn(_FP8_MAX, largest)[:, None]
    for first in range(0, BLOCK, LANES):
        valid = (first + lane < BLOCK) & (first + column < inputs)
        values = tl.load(x + row * inputs + first + column, mask=valid, other=0.0).to(tl.float32)
        tl.store(codes + row * inputs + first + column, _to_fp8(values * factors, FNUZ), mask=valid)


@triton.jit(do_not_specialize=["experts"])
def _reorder_rows(
    x: tl.tensor,
    input_order: tl.tensor,
    experts: tl.tensor | None,  # for each row of `out`, whose order it takes
    out: tl.tensor,
    inputs: tl.tensor,
    COPIES: tl.constexpr,  # the rows of `out` that come from one row of x
) -> None:
    wait_for_inputs()
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * _TILE + tl.arange(0, _TILE)
    if experts is not None:
        input_order += tl.maximum(tl.load(experts + row), 0) * inputs  # a pair that is skipped has -1
    source = tl.load(input_order + column, mask=column < inputs, other=0)
    tl.store(out + row * inputs + column, tl.load(x + row // COPIES * inputs + source), mask=column < inputs)


def input_buffers(matrix: Matrix, loop: Loop, dtype: torch.dtype, rows: int = 1) -> list[tuple[int, torch.dtype]]:
    """The width and type of each buffer that `prepare_inputs` needs, in order to write so many rows."""
    if loop == "fp8":
        return [
            (rows * matrix.inputs, torch.uint8),
            (rows * ceil_div(matrix.inputs, matrix.scale_block), torch.float32),
        ]
    return [] if matrix.input_order is None else [(rows * matrix.inputs, dtype)]


def prepare_inputs(
    gpu: GpuInfo, x: Tensor, matrix: Matrix, loop: Loop, buffers: Sequence[Tensor], topk_ids: Tensor | None = None
) -> MatmulInputs:
    """x as the matrix's kernel reads it. Each expert has its own order, so reordering gives a row for each pair."""
    rows, inputs = x.shape[0], matrix.inputs
    if loop == "fp8":
        codes, scales = (buffer.view(rows, -1) for buffer in buffers)
        block = min(matrix.scale_block, inputs)
        lanes = min(power_of_two(block), _TILE.value)
        _quantize_rows[(rows, ceil_div(scales.shape[1], _TILE.value // lanes))](
            x, codes, scales, inputs, BLOCK=block, LANES=lanes, FNUZ=gpu.fp8 == "fnuz", **options(warps=4)
        )
        return MatmulInputs(codes, scales)
    if matrix.input_order is None:
        return MatmulInputs(x)
    reordered = buffers[0].view(-1, inputs)
    _reorder_rows[(len(reordered), ceil_div(inputs, _TILE.value))](
        x, matrix.input_order, topk_ids, reordered, inputs, COPIES=len(reordered) // rows, **options(warps=4)
    )
    return MatmulInputs(reordered)
