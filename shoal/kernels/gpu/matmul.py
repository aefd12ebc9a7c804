"""Linear layers: a matmul with one order over its inputs, and the activation for the vendor's matmul."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.gpu.dot import dot
from shoal.kernels.gpu.tiles import Chip, Tile, ceil_div, matmul_depth, matmul_tile, options, power_of_two
from shoal.kernels.gpu.weights import dequantize
from shoal.kernels.ops import Matrix

_BAND = tl.constexpr(8)  # row tiles that run side by side, so that they find the same weights in L2
_ACTIVATE_BLOCK = tl.constexpr(1024)
_GELU_SLOPE = tl.constexpr(1.5957691216057308)  # 2 * sqrt(2 / pi), since 1 + tanh(x) = 2 * sigmoid(2 * x)


@dataclass(frozen=True)
class Product:
    """What a matmul kernel knows at compile time."""

    gated: bool
    activation: str
    rows: int
    columns: int  # of the tile
    outputs: int  # that those columns make
    depth: int
    whole_steps: bool  # the depth divides the inputs
    scale_block: int  # for FP8 weights
    one_scale: bool  # a step never spans two blocks

    @staticmethod
    def of(matrix: Matrix, tile: Tile, dtype: torch.dtype) -> "Product":
        gated, depth = matrix.gated, matmul_depth(dtype)
        return Product(
            gated,
            matrix.activation or "none",
            tile.rows,
            tile.columns,
            tile.columns // 2 if gated else tile.columns,
            depth,
            matrix.inputs % depth == 0,
            matrix.block,
            matrix.block % depth == 0 or matrix.block >= matrix.inputs,
        )


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x = x / (1 + tl.exp(-x))
    elif ACTIVATION == "gelu":
        x = x / (1 + tl.exp(-(x + 0.044715 * x * x * x) * _GELU_SLOPE))
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)  # a maximum would drop a NaN
    return x


@triton.jit
def multiply(
    x: tl.tensor,  # [rows, 1]: points to each row's inputs
    out: tl.tensor,  # likewise, to its outputs
    real: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor | None,
    bias: tl.tensor | None,
    member: tl.tensor,  # of a stack of matrices
    first_output: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    PRODUCT: tl.constexpr,
) -> None:
    """One tile. It sums all of its inputs, first to last, in one float32 accumulator."""
    # When gated, columns alternate between gate and up, which puts each pair in one thread's registers.
    column = tl.arange(0, PRODUCT.columns)[None, :]
    output = first_output + (column // 2 if PRODUCT.gated else column)
    weight_row = output + column % 2 * outputs if PRODUCT.gated else output
    weight_rows = 2 * outputs if PRODUCT.gated else outputs
    first_row = tl.cast(member, tl.int64) * weight_rows

    depth = tl.arange(0, PRODUCT.depth)
    x_pointers = x + depth[None, :]
    weight_pointers = weight + (first_row + weight_row) * inputs + depth[:, None]
    if scales is not None:
        scales += first_row * tl.cdiv(inputs, PRODUCT.scale_block)
    sums = tl.full((PRODUCT.rows, PRODUCT.columns), 0, tl.float32)
    for start in range(0, inputs, PRODUCT.depth):
        x_mask, weight_mask = real, output < outputs
        if not PRODUCT.whole_steps:
            x_mask = x_mask & (depth[None, :] < inputs - start)
            weight_mask = weight_mask & (depth[:, None] < inputs - start)
        x_tile = tl.load(x_pointers, mask=x_mask, other=0.0)
        weight_tile = tl.load(weight_pointers, mask=weight_mask, other=0.0)
        if scales is not None:
            blocks = (start if PRODUCT.one_scale else start + depth[:, None]) // PRODUCT.scale_block
            scale_mask = output < outputs if PRODUCT.one_scale else weight_mask
            own_scales = tl.load(scales + blocks * weight_rows + weight_row, mask=scale_mask, other=0.0)
            weight_tile = dequantize(weight_tile, own_scales, x_tile.dtype)
        sums = dot(x_tile, weight_tile, sums)
        x_pointers += PRODUCT.depth
        weight_pointers += PRODUCT.depth

    if bias is not None:
        sums += tl.load(bias + weight_row, mask=output < outputs, other=0.0).to(tl.float32)
    if PRODUCT.gated:
        gate, up = tl.split(tl.reshape(sums, (PRODUCT.rows, PRODUCT.outputs, 2)))
        results = activate(gate, PRODUCT.activation) * up
    else:
        results = activate(sums, PRODUCT.activation)
    stored = first_output + tl.arange(0, PRODUCT.outputs)[None, :]
    tl.store(out + stored, results, mask=real & (stored < outputs))


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor | None,
    bias: tl.tensor | None,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    PRODUCT: tl.constexpr,
    HEADS: tl.constexpr,  # each has its own matrix, and its own part of every row
    EXTRA: tl.constexpr,  # values after a head's inputs, which pass as they are
    EXTRA_DIMS: tl.constexpr,
) -> None:
    band_programs = _BAND * tl.cdiv(outputs, PRODUCT.outputs)
    band, within = tl.program_id(0) // band_programs, tl.program_id(0) % band_programs
    band_height = tl.minimum(tl.cdiv(rows, PRODUCT.rows) - band * _BAND, _BAND)
    row = ((band * _BAND + within % band_height) * PRODUCT.rows + tl.arange(0, PRODUCT.rows)[:, None]).to(tl.int64)
    first_output = within // band_height * PRODUCT.outputs
    head = tl.program_id(1) if HEADS > 1 else 0
    own_x, own_out = x + (row * HEADS + head) * (inputs + EXTRA), out + (row * HEADS + head) * (outputs + EXTRA)

    if EXTRA > 0 and first_output == 0:
        extra = tl.arange(0, EXTRA_DIMS)[None, :]
        passed = (row < rows) & (extra < EXTRA)
        tl.store(own_out + outputs + extra, tl.load(own_x + inputs + extra, mask=passed), mask=passed)
    multiply(own_x, own_out, row < rows, weight, scales, bias, head, first_output, outputs, inputs, PRODUCT)


def ordered_linear(chip: Chip, x: Tensor, matrix: Matrix, out: Tensor) -> None:
    """Plain or gated, or for a stack, head by head."""
    rows, columns = x.shape[0], matrix.data.shape[-2]
    heads = matrix.data.shape[0] if matrix.data.ndim == 3 else 1
    extra = x.shape[1] // heads - matrix.inputs
    tile = matmul_tile(chip, x.dtype, rows, columns, matrices=heads, scaled=matrix.scales is not None)
    _matmul[(ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns), heads)](
        x,
        matrix.data,
        matrix.scales,
        matrix.bias,
        out,
        rows,
        matrix.outputs,
        matrix.inputs,
        PRODUCT=Product.of(matrix, tile, x.dtype),
        HEADS=heads,
        EXTRA=extra,
        EXTRA_DIMS=power_of_two(extra),
        **tile.options(chip.family),
    )


@triton.jit
def _activate_rows(
    sums: tl.tensor, out: tl.tensor, outputs: tl.tensor, ACTIVATION: tl.constexpr, GATED: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * _ACTIVATE_BLOCK + tl.arange(0, _ACTIVATE_BLOCK)
    real, own = column < outputs, sums + row * (2 * outputs if GATED else outputs) + column
    results = activate(tl.load(own, mask=real, other=0.0).to(tl.float32), ACTIVATION)
    if GATED:
        results *= tl.load(own + outputs, mask=real, other=0.0).to(tl.float32)
    tl.store(out + row * outputs + column, results, mask=real)


def vendor_linear(x: Tensor, matrix: Matrix, sums: Tensor, out: Tensor) -> None:
    """`sums` takes the product before its activation. It is `out` itself, unless the matrix is gated."""
    if matrix.bias is None:
        torch.mm(x, matrix.data.T, out=sums)
    else:
        torch.addmm(matrix.bias, x, matrix.data.T, out=sums)
    if matrix.activation is not None:
        _activate_rows[(x.shape[0], ceil_div(matrix.outputs, _ACTIVATE_BLOCK.value))](
            sums, out, matrix.outputs, ACTIVATION=matrix.activation, GATED=sums is not out, **options(warps=4)
        )


def vendor_gated_linear(x: Tensor, matrix: Matrix, out: Tensor, scratch: Tensor) -> None:
    """Gates and ups pass through the scratch memory, as many rows at a time as it holds."""
    room = scratch.view(x.dtype)
    turn = room.shape[0] // (2 * matrix.outputs)
    for first in range(0, x.shape[0], turn):
        rows = min(turn, x.shape[0] - first)
        vendor_linear(x[first : first + rows], matrix, room[: rows * 2 * matrix.outputs].view(rows, -1), out[first:])
