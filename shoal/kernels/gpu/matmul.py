"""Linear layers: an exact matmul, which sums its inputs in one fixed order, and the faster path by torch's matmul."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.gpu.dot import dot
from shoal.kernels.gpu.tiles import GpuInfo, Tile, ceil_div, matmul_depth, matmul_tile, options, power_of_two
from shoal.kernels.gpu.weights import dequantize
from shoal.kernels.ops import Matrix

_BAND = tl.constexpr(8)  # row tiles that run side by side, so that they find the same weights in L2
_ACTIVATE_TILE = tl.constexpr(1024)
_GELU_SLOPE = tl.constexpr(1.5957691216057308)  # 2 * sqrt(2 / pi), since 1 + tanh(x) = 2 * sigmoid(2 * x)
_SWIGLU_ALPHA, _SWIGLU_LIMIT = tl.constexpr(1.702), tl.constexpr(7.0)  # as in kernels/types.py


@dataclass(frozen=True)
class MatmulConfig:
    """A matmul's tile and options, which its kernel knows at compile time."""

    gated: bool
    activation: str
    rows: int  # of the tile
    columns: int  # of the tile
    outputs: int  # that those columns make
    depth: int  # inputs that one step of the loop sums
    whole_steps: bool  # the depth divides the inputs
    scale_block: int  # inputs that have one scale, for FP8 weights
    one_scale: bool  # a step never spans two scale blocks

    @staticmethod
    def of(matrix: Matrix, tile: Tile, dtype: torch.dtype) -> "MatmulConfig":
        gated, depth = matrix.gated, matmul_depth(dtype)
        return MatmulConfig(
            gated,
            matrix.activation or "none",
            tile.rows,
            tile.columns,
            tile.columns // 2 if gated else tile.columns,
            depth,
            matrix.inputs % depth == 0,
            matrix.scale_block,
            matrix.scale_block % depth == 0 or matrix.scale_block >= matrix.inputs,
        )


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x = x / (1 + tl.exp(-x))
    elif ACTIVATION == "gelu":
        x = x / (1 + tl.exp(-(x + 0.044715 * x * x * x) * _GELU_SLOPE))
    elif ACTIVATION == "gelu_erf":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)  # a maximum would drop a NaN
    elif ACTIVATION == "clamped_swiglu":
        x = tl.where(x > _SWIGLU_LIMIT, _SWIGLU_LIMIT, x)
        x = x / (1 + tl.exp(-x * _SWIGLU_ALPHA))
    return x


@triton.jit
def activate_up(up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """What a gated layer's activated gate is multiplied by."""
    if ACTIVATION == "clamped_swiglu":
        up = tl.where(up > _SWIGLU_LIMIT, _SWIGLU_LIMIT, tl.where(up < -_SWIGLU_LIMIT, -_SWIGLU_LIMIT, up)) + 1
    return up


@triton.jit
def multiply(
    x: tl.tensor,  # [rows, 1]: points to each row's inputs
    out: tl.tensor,  # likewise, to its outputs
    valid: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor | None,
    bias: tl.tensor | None,
    stack_index: tl.tensor,  # which matrix of a stack
    first_output: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Compute one tile of a matmul. It sums all of its inputs, first to last, in one float32 accumulator."""
    # When gated, columns alternate between gate and up, which puts each pair in one thread's registers.
    column = tl.arange(0, CONFIG.columns)[None, :]
    output = first_output + (column // 2 if CONFIG.gated else column)
    weight_row = output + column % 2 * outputs if CONFIG.gated else output
    weight_rows = 2 * outputs if CONFIG.gated else outputs
    first_row = tl.cast(stack_index, tl.int64) * weight_rows

    depth = tl.arange(0, CONFIG.depth)
    x_pointers = x + depth[None, :]
    weight_pointers = weight + (first_row + weight_row) * inputs + depth[:, None]
    if scales is not None:
        scales += first_row * tl.cdiv(inputs, CONFIG.scale_block)
    sums = tl.full((CONFIG.rows, CONFIG.columns), 0, tl.float32)
    for start in range(0, inputs, CONFIG.depth):
        x_mask, weight_mask = valid, output < outputs
        if not CONFIG.whole_steps:
            x_mask = x_mask & (depth[None, :] < inputs - start)
            weight_mask = weight_mask & (depth[:, None] < inputs - start)
        x_tile = tl.load(x_pointers, mask=x_mask, other=0.0)
        weight_tile = tl.load(weight_pointers, mask=weight_mask, other=0.0)
        if scales is not None:
            scale_block = (start if CONFIG.one_scale else start + depth[:, None]) // CONFIG.scale_block
            scale_mask = output < outputs if CONFIG.one_scale else weight_mask
            own_scales = tl.load(scales + scale_block * weight_rows + weight_row, mask=scale_mask, other=0.0)
            weight_tile = dequantize(weight_tile, own_scales, x_tile.dtype)
        sums = dot(x_tile, weight_tile, sums)
        x_pointers += CONFIG.depth
        weight_pointers += CONFIG.depth

    if bias is not None:
        sums += tl.load(bias + first_row + weight_row, mask=output < outputs, other=0.0).to(tl.float32)
    if CONFIG.gated:
        gate, up = tl.split(tl.reshape(sums, (CONFIG.rows, CONFIG.outputs, 2)))
        results = activate(gate, CONFIG.activation) * activate_up(up, CONFIG.activation)
    else:
        results = activate(sums, CONFIG.activation)
    stored = first_output + tl.arange(0, CONFIG.outputs)[None, :]
    tl.store(out + stored, results, mask=valid & (stored < outputs))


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
    CONFIG: tl.constexpr,
    HEADS: tl.constexpr,  # each has its own matrix, and its own part of every row
    EXTRA: tl.constexpr,  # values after a head's inputs, which are copied through
    EXTRA_DIMS: tl.constexpr,
) -> None:
    band_programs = _BAND * tl.cdiv(outputs, CONFIG.outputs)
    band, within = tl.program_id(0) // band_programs, tl.program_id(0) % band_programs
    band_height = tl.minimum(tl.cdiv(rows, CONFIG.rows) - band * _BAND, _BAND)
    row = ((band * _BAND + within % band_height) * CONFIG.rows + tl.arange(0, CONFIG.rows)[:, None]).to(tl.int64)
    first_output = within // band_height * CONFIG.outputs
    head = tl.program_id(1) if HEADS > 1 else 0
    own_x, own_out = x + (row * HEADS + head) * (inputs + EXTRA), out + (row * HEADS + head) * (outputs + EXTRA)

    if EXTRA > 0 and first_output == 0:
        extra = tl.arange(0, EXTRA_DIMS)[None, :]
        passed = (row < rows) & (extra < EXTRA)
        tl.store(own_out + outputs + extra, tl.load(own_x + inputs + extra, mask=passed), mask=passed)
    multiply(own_x, own_out, row < rows, weight, scales, bias, head, first_output, outputs, inputs, CONFIG)


def ordered_linear(gpu: GpuInfo, x: Tensor, matrix: Matrix, out: Tensor) -> None:
    """The exact matmul, for a plain or gated matrix, or for a stack with one matrix for each head."""
    rows, columns = x.shape[0], matrix.data.shape[-2]
    heads = matrix.data.shape[0] if matrix.data.ndim == 3 else 1
    extra = x.shape[1] // heads - matrix.inputs
    tile = matmul_tile(gpu, x.dtype, rows, columns, matrices=heads)
    _matmul[(ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns), heads)](
        x,
        matrix.data,
        matrix.scales,
        matrix.bias,
        out,
        rows,
        matrix.outputs,
        matrix.inputs,
        CONFIG=MatmulConfig.of(matrix, tile, x.dtype),
        HEADS=heads,
        EXTRA=extra,
        EXTRA_DIMS=power_of_two(extra),
        **tile.options(gpu.arch),
    )


@triton.jit
def _activate_rows(
    sums: tl.tensor, out: tl.tensor, outputs: tl.tensor, ACTIVATION: tl.constexpr, GATED: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * _ACTIVATE_TILE + tl.arange(0, _ACTIVATE_TILE)
    valid, own = column < outputs, sums + row * (2 * outputs if GATED else outputs) + column
    results = activate(tl.load(own, mask=valid, other=0.0).to(tl.float32), ACTIVATION)
    if GATED:
        results *= activate_up(tl.load(own + outputs, mask=valid, other=0.0).to(tl.float32), ACTIVATION)
    tl.store(out + row * outputs + column, results, mask=valid)


def vendor_linear(x: Tensor, matrix: Matrix, sums: Tensor, out: Tensor) -> None:
    """torch's matmul, then the activation. `sums` takes the product: it is `out`, unless the matrix is gated."""
    if matrix.bias is None:
        torch.mm(x, matrix.data.T, out=sums)
    else:
        torch.addmm(matrix.bias, x, matrix.data.T, out=sums)
    if matrix.activation is not None:
        _activate_rows[(x.shape[0], ceil_div(matrix.outputs, _ACTIVATE_TILE.value))](
            sums, out, matrix.outputs, ACTIVATION=matrix.activation, GATED=sums is not out, **options(warps=4)
        )


def vendor_gated_linear(x: Tensor, matrix: Matrix, out: Tensor, scratch: Tensor) -> None:
    """torch's matmul for a gated matrix. Gate and up pass through the scratch memory, in chunks of rows that fit."""
    buffer = scratch.view(x.dtype)
    chunk_rows = buffer.shape[0] // (2 * matrix.outputs)
    for first in range(0, x.shape[0], chunk_rows):
        rows = min(chunk_rows, x.shape[0] - first)
        vendor_linear(x[first : first + rows], matrix, buffer[: rows * 2 * matrix.outputs].view(rows, -1), out[first:])
