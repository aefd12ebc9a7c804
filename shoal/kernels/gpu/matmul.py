"""Linear layers: a matmul with one order over its inputs, and the activation for the vendor's matmul."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.gpu.dot import dot
from shoal.kernels.gpu.tiles import Chip, ceil_div, matmul_depth, matmul_tile, options
from shoal.kernels.ops import Matrix

_BAND = tl.constexpr(8)  # row tiles that run side by side, so that they find the same weights in L2
_GATE_BLOCK = 1024


@triton.jit
def _gate(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate / (1 + tl.exp(-gate)) * up


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,  # DEPTH divides the inputs
) -> None:
    """One program sums all the inputs of its tile, first to last, in one float32 accumulator."""
    OUTPUTS: tl.constexpr = COLUMNS // 2 if GATED else COLUMNS
    band_programs = _BAND * tl.cdiv(outputs, OUTPUTS)
    band, within = tl.program_id(0) // band_programs, tl.program_id(0) % band_programs
    band_height = tl.minimum(tl.cdiv(rows, ROWS) - band * _BAND, _BAND)
    row = ((band * _BAND + within % band_height) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    first_output = within // band_height * OUTPUTS

    # When gated, columns alternate between gate and up, which puts each pair in one thread's registers.
    column = tl.arange(0, COLUMNS)[None, :]
    output = first_output + (column // 2 if GATED else column)
    weight_row = output + column % 2 * outputs if GATED else output

    depth = tl.arange(0, DEPTH)
    x_pointers = x + row * inputs + depth[None, :]
    weight_pointers = weight + weight_row.to(tl.int64) * inputs + depth[:, None]
    sums = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for start in range(0, inputs, DEPTH):
        x_mask, weight_mask = row < rows, output < outputs
        if not WHOLE_STEPS:
            x_mask = x_mask & (depth[None, :] < inputs - start)
            weight_mask = weight_mask & (depth[:, None] < inputs - start)
        x_tile = tl.load(x_pointers, mask=x_mask, other=0.0)
        weight_tile = tl.load(weight_pointers, mask=weight_mask, other=0.0)
        sums = dot(x_tile, weight_tile, sums)
        x_pointers += DEPTH
        weight_pointers += DEPTH

    if bias is not None:
        sums += tl.load(bias + weight_row, mask=output < outputs, other=0.0).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(sums, (ROWS, OUTPUTS, 2)))
        sums = _gate(gate, up)
    stored = first_output + tl.arange(0, OUTPUTS)[None, :]
    tl.store(out + row * outputs + stored, sums, mask=(row < rows) & (stored < outputs))


@triton.jit
def _gate_halves(stacked: tl.tensor, out: tl.tensor, outputs: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = column < outputs
    gate = tl.load(stacked + 2 * row * outputs + column, mask=real, other=0.0).to(tl.float32)
    up = tl.load(stacked + (2 * row + 1) * outputs + column, mask=real, other=0.0).to(tl.float32)
    tl.store(out + row * outputs + column, _gate(gate, up), mask=real)


def ordered_linear(chip: Chip, x: Tensor, matrix: Matrix, out: Tensor, *, gated: bool) -> None:
    rows, columns = x.shape[0], matrix.data.shape[0]
    tile, depth = matmul_tile(chip, x.dtype, rows, columns), matmul_depth(x.dtype)
    _matmul[(ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns),)](
        x,
        matrix.data,
        matrix.bias,
        out,
        rows,
        matrix.outputs,
        matrix.inputs,
        GATED=gated,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=depth,
        WHOLE_STEPS=matrix.inputs % depth == 0,
        **tile.options(chip.family),
    )


def vendor_linear(x: Tensor, matrix: Matrix, out: Tensor) -> None:
    if matrix.bias is None:
        torch.mm(x, matrix.data.T, out=out)
    else:
        torch.addmm(matrix.bias, x, matrix.data.T, out=out)


def vendor_gated_linear(x: Tensor, matrix: Matrix, out: Tensor, scratch: Tensor) -> None:
    """Gates and ups pass through the scratch memory, as many rows at a time as it holds."""
    room = scratch.view(x.dtype)
    turn = room.shape[0] // (2 * matrix.outputs)
    for first in range(0, x.shape[0], turn):
        rows = min(turn, x.shape[0] - first)
        stacked = room[: rows * 2 * matrix.outputs].view(rows, -1)
        vendor_linear(x[first : first + rows], matrix, stacked)
        _gate_halves[(rows, ceil_div(matrix.outputs, _GATE_BLOCK))](
            stacked, out[first:], matrix.outputs, BLOCK=_GATE_BLOCK, **options(warps=4)
        )
