"""The Triton matmul, which sums its inputs in one fixed order, and the bias and activation that follow any matmul."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.gpu.matmul_inputs import MatmulInputs
from shoal.kernels.gpu.matmul_loops import sum_fp8, sum_groups, sum_plain
from shoal.kernels.gpu.matmul_tiles import Loop, matmul_depth
from shoal.kernels.gpu.pdl import prefetch_rows, wait_for_inputs
from shoal.kernels.gpu.tiles import GpuInfo, Tile, ceil_div, options, power_of_two
from shoal.kernels.ops import Matrix

_BAND = tl.constexpr(8)  # row tiles that run side by side, so that they find the same weights in L2
_MAX_PREFETCHING_ROWS = tl.constexpr(64)  # of a tile. A larger one is not bound by reading its weights
_ACTIVATE_TILE = tl.constexpr(1024)
_GELU_SLOPE = tl.constexpr(1.5957691216057308)  # 2 * sqrt(2 / pi), since 1 + tanh(x) = 2 * sigmoid(2 * x)
_SWIGLU_ALPHA, _SWIGLU_LIMIT = tl.constexpr(1.702), tl.constexpr(7.0)  # as in kernels/types.py


@dataclass(frozen=True)
class MatmulConfig:
    """A matmul's tile and options, which its kernel knows at compile time."""

    loop: Loop
    gated: bool
    activation: str
    rows: int  # of the tile
    columns: int  # of the tile
    outputs: int  # that those columns make
    stages: int  # of the tile's pipeline
    depth: int  # inputs that one step of the loop sums
    whole_steps: bool  # the depth divides the inputs
    scale_block: int  # inputs that have one scale: a scale block of FP8 weights, or a group
    scale_run: int  # a step's inputs form runs of this many, none of which spans two scale blocks
    fnuz: bool  # the FP8 loop is for AMD's variant of E4M3
    code_type: str  # of group-quantised weights
    e8m0_scales: bool

    @staticmethod
    def of(gpu: GpuInfo, matrix: Matrix, loop: Loop, tile: Tile, dtype: torch.dtype) -> "MatmulConfig":
        depth, groups = tile.depth or matmul_depth(matrix, loop, dtype), matrix.group_format
        block = matrix.scale_block if groups is None else groups.group_size
        run = depth if block >= matrix.inputs else math.gcd(block, depth)
        if groups is not None:
            # Given one scale for a step, the compiler would move the weights to its layout, through shared memory.
            run = 1 if _has_ragged_groups(matrix) else min(run, depth // 2)
        return MatmulConfig(
            loop,
            matrix.gated,
            matrix.activation or "none",
            tile.rows,
            tile.columns,
            tile.columns // 2 if matrix.gated else tile.columns,
            tile.stages,
            depth,
            matrix.inputs % depth == 0,
            block,
            run,
            loop == "fp8" and gpu.fp8 == "fnuz",
            "none" if groups is None else groups.code_type,
            groups is not None and groups.scale_dtype == torch.uint8,
        )


def _has_ragged_groups(matrix: Matrix) -> bool:
    """Whether its groups differ in size, as in a tensor-parallel shard of act-order weights."""
    groups = matrix.group_format
    return groups is not None and groups.has_group_ids and matrix.inputs != groups.num_groups * groups.group_size


def matrix_arguments(matrix: Matrix) -> tuple[Tensor | int | None, ...]:
    """A matrix as the arguments of `multiply`, from `weight` to `inputs`."""
    group_ids = matrix.group_ids if _has_ragged_groups(matrix) else None
    num_scales = 0 if matrix.scales is None else matrix.scales.shape[-2]
    tensors = matrix.data, matrix.scales, matrix.zeros, matrix.row_scales, group_ids, matrix.bias
    return *tensors, num_scales, matrix.data.shape[-1], matrix.outputs, matrix.inputs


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
    x_scales: tl.tensor | None,  # likewise, to the scales of FP8 inputs
    out: tl.tensor,  # and to its outputs
    valid: tl.tensor,
    stack_index: tl.tensor,  # which matrix of a stack
    first_output: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    row_scales: tl.tensor | None,
    group_ids: tl.tensor | None,
    bias: tl.tensor | None,
    num_scales: tl.tensor,  # that a row of weights has
    row_length: tl.tensor,  # of `weight`, in its own elements
    outputs: tl.tensor,
    inputs: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Compute one tile of a matmul. It sums its inputs, first to last, in one float32 accumulator."""
    # When gated, columns alternate between gate and up, which puts each pair in one thread's registers.
    column = tl.arange(0, CONFIG.columns)
    output = first_output + (column // 2 if CONFIG.gated else column)
    weight_row = output + column % 2 * outputs if CONFIG.gated else output
    weight_rows = 2 * outputs if CONFIG.gated else outputs
    first_row, present = tl.cast(stack_index, tl.int64) * weight_rows, output < outputs

    own_weights = weight + (first_row + weight_row) * row_length
    own_scales = None if scales is None else scales + first_row * num_scales + weight_row
    if CONFIG.loop == "plain":
        sums = sum_plain(x, valid, own_weights, present, own_scales, weight_rows, inputs, CONFIG)
    elif CONFIG.loop == "fp8":
        sums = sum_fp8(x, x_scales, valid, own_weights, present, own_scales, weight_rows, inputs, CONFIG)
    else:
        own_zeros = None if zeros is None else zeros + first_row * num_scales + weight_row
        own_ids = None if group_ids is None else group_ids + stack_index * inputs
        sums = sum_groups(
            x, valid, own_weights, present, own_scales, own_zeros, own_ids, weight_rows, row_length, inputs, CONFIG
        )

    if row_scales is not None:
        sums *= tl.load(row_scales + first_row + weight_row, mask=present, other=0.0)[None, :]
    if bias is not None:
        sums += tl.load(bias + first_row + weight_row, mask=present, other=0.0).to(tl.float32)[None, :]
    ACTIVATION: tl.constexpr = CONFIG.activation  # Triton 3.6 cannot pass a bare string to a function
    if CONFIG.gated:
        gate, up = tl.split(tl.reshape(sums, (CONFIG.rows, CONFIG.outputs, 2)))
        results = activate(gate, ACTIVATION) * activate_up(up, ACTIVATION)
    else:
        results = activate(sums, ACTIVATION)
    stored = first_output + tl.arange(0, CONFIG.outputs)[None, :]
    tl.store(out + stored, results, mask=valid & (stored < outputs))


@triton.jit(do_not_specialize=["rows", "num_scales"])
def _matmul(
    x: tl.tensor,
    x_scales: tl.tensor | None,
    out: tl.tensor,
    out_stride: tl.tensor,
    rows: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    row_scales: tl.tensor | None,
    group_ids: tl.tensor | None,
    bias: tl.tensor | None,
    num_scales: tl.tensor,
    row_length: tl.tensor,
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
    own_x = x + (row * HEADS + head) * (inputs + EXTRA)
    own_out = out + row * out_stride + (head + tl.program_id(2)) * (outputs + EXTRA)  # heads, or splits
    own_scales = None if x_scales is None else x_scales + row * num_scales

    if HEADS == 1 and CONFIG.rows <= _MAX_PREFETCHING_ROWS:
        column = tl.arange(0, CONFIG.columns)
        weight_row = (
            tl.minimum(first_output + column % CONFIG.outputs, outputs - 1) + column // CONFIG.outputs * outputs
        )
        prefetch_rows(weight + weight_row.to(tl.int64) * row_length, row_length)
    wait_for_inputs()
    if EXTRA > 0 and first_output == 0:
        extra = tl.arange(0, EXTRA_DIMS)[None, :]
        passed = (row < rows) & (extra < EXTRA)
        tl.store(own_out + outputs + extra, tl.load(own_x + inputs + extra, mask=passed), mask=passed)
    multiply(
        own_x, own_scales, own_out, row < rows, head, first_output,
        weight, scales, zeros, row_scales, group_ids, bias, num_scales, row_length, outputs, inputs, CONFIG,
    )  # fmt: skip


def ordered_matmul(
    gpu: GpuInfo, x: MatmulInputs, matrix: Matrix, loop: Loop, tile: Tile, out: Tensor, splits: int = 1
) -> None:
    """The Triton matmul, for a plain or gated matrix, or for a stack with one matrix for each head.

    With `splits`, which only the loop for groups takes, a row of `out` has that many partial sums side by side.
    """
    (rows, width), heads = x.values.shape, matrix.count or 1
    extra = width // heads - matrix.inputs
    _matmul[(ceil_div(rows, tile.rows) * ceil_div(matrix.rows, tile.columns), heads, splits)](
        *x,
        out,
        out.stride(0),
        rows,
        *matrix_arguments(matrix),
        CONFIG=MatmulConfig.of(gpu, matrix, loop, tile, x.values.dtype),
        HEADS=heads,
        EXTRA=extra,
        EXTRA_DIMS=power_of_two(extra),
        **tile.options(gpu.arch),
    )


@triton.jit
def _add_splits(
    sums: tl.tensor, bias: tl.tensor | None, column: tl.tensor, valid: tl.tensor, width: tl.tensor, SPLITS: tl.constexpr
) -> tl.tensor:
    total = tl.load(sums + column, mask=valid, other=0.0).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(sums + split * width + column, mask=valid, other=0.0)
    if bias is not None:
        total += tl.load(bias + column, mask=valid, other=0.0).to(tl.float32)
    return total


@triton.jit
def _finish_rows(
    sums: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    out_stride: tl.tensor,
    outputs: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    wait_for_inputs()
    row, width = tl.program_id(0).to(tl.int64), 2 * outputs if GATED else outputs
    column = tl.program_id(1) * _ACTIVATE_TILE + tl.arange(0, _ACTIVATE_TILE)
    valid, own = column < outputs, sums + row * SPLITS * width
    results = activate(_add_splits(own, bias, column, valid, width, SPLITS), ACTIVATION)
    if GATED:
        results *= activate_up(_add_splits(own, bias, outputs + column, valid, width, SPLITS), ACTIVATION)
    tl.store(out + row * out_stride + column, results, mask=valid)


def finish_rows(sums: Tensor, matrix: Matrix, bias: Tensor | None, out: Tensor) -> None:
    """Add up the partial products in sums [rows, splits * matrix.rows], then apply a bias and the activation."""
    _finish_rows[(len(out), ceil_div(matrix.outputs, _ACTIVATE_TILE.value))](
        sums,
        bias,
        out,
        out.stride(0),
        matrix.outputs,
        ACTIVATION=matrix.activation or "none",
        GATED=matrix.gated,
        SPLITS=sums.shape[1] // matrix.rows,
        **options(warps=4),
    )
