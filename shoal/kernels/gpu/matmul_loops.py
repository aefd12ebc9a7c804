"""The inner loops of the Triton matmuls, one for each way of holding weights.

Each sums some inputs of one tile from first to last, `CONFIG.depth` at a time, and returns [rows, columns] float32.
They share these arguments:

    x, valid          [rows, 1]   points to each row's first input; whether the row exists
    weight, present   [columns]   points to each column's first weight; whether the column exists
    scales            [columns]   points to each column's first scale. Its next is `weight_rows` further on
"""

import triton
import triton.language as tl

from shoal.kernels.gpu.dot import dot
from shoal.kernels.gpu.weights import dequantize, dequantize_groups


@triton.jit
def sum_plain(
    x: tl.tensor,
    valid: tl.tensor,
    weight: tl.tensor,
    present: tl.tensor,
    scales: tl.tensor | None,
    weight_rows: tl.tensor,
    inputs: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """The loop for unquantised weights, and for FP8 weights that are dequantised to the type of x."""
    depth = tl.arange(0, CONFIG.depth)
    x_pointers, weight_pointers = x + depth[None, :], weight[None, :] + depth[:, None]
    sums = tl.full((CONFIG.rows, CONFIG.columns), 0, tl.float32)
    for start in range(0, inputs, CONFIG.depth):
        x_mask, weight_mask = valid, present[None, :]
        if not CONFIG.whole_steps:
            x_mask = x_mask & (depth[None, :] < inputs - start)
            weight_mask = weight_mask & (depth[:, None] < inputs - start)
        x_tile = tl.load(x_pointers, mask=x_mask, other=0.0)
        weight_tile = tl.load(weight_pointers, mask=weight_mask, other=0.0)
        if scales is not None:
            scale_block = (start if CONFIG.scale_run == CONFIG.depth else start + depth[:, None]) // CONFIG.scale_block
            scale_mask = present[None, :] if CONFIG.scale_run == CONFIG.depth else weight_mask
            own_scales = tl.load(scales[None, :] + scale_block * weight_rows, mask=scale_mask, other=0.0)
            weight_tile = dequantize(weight_tile, own_scales, x_tile.dtype)
        sums = dot(x_tile, weight_tile, sums)
        x_pointers += CONFIG.depth
        weight_pointers += CONFIG.depth
    return sums


@triton.jit
def sum_fp8(
    x: tl.tensor,
    x_scales: tl.tensor,  # [rows, 1]: points to each row's scales, of which it has one for each scale block
    valid: tl.tensor,
    weight: tl.tensor,
    present: tl.tensor,
    scales: tl.tensor,
    weight_rows: tl.tensor,
    inputs: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """The loop that multiplies FP8 activations by FP8 weights.

    Each step starts from zero, and is scaled and added in float32: the matrix units keep only about 14 bits of an FP8
    sum. Read as AMD's FNUZ type, an E4M3 code other than -0 stands for half of its value.
    """
    FP8: tl.constexpr = tl.float8e4b8 if CONFIG.fnuz else tl.float8e4nv
    depth = tl.arange(0, CONFIG.depth)
    # Casting the pointers, and not the tiles, lets Hopper multiply straight from shared memory.
    x_pointers = x.to(tl.pointer_type(FP8)) + depth[None, :]
    weight_pointers = weight.to(tl.pointer_type(FP8))[None, :] + depth[:, None]
    zeros = tl.full((CONFIG.rows, CONFIG.columns), 0, tl.float32)
    sums = zeros
    for start in tl.range(0, inputs, CONFIG.depth, num_stages=CONFIG.stages):  # which prefetches the scales too
        x_mask, weight_mask = valid, present[None, :]
        if not CONFIG.whole_steps:
            x_mask = x_mask & (depth[None, :] < inputs - start)
            weight_mask = weight_mask & (depth[:, None] < inputs - start)
        x_tile = tl.load(x_pointers, mask=x_mask, other=0.0)
        weight_tile = tl.load(weight_pointers, mask=weight_mask, other=0.0)
        scale_block = start // CONFIG.scale_block
        row_scales = tl.load(x_scales + scale_block, mask=valid, other=0.0)
        column_scales = tl.load(scales + scale_block * weight_rows, mask=present, other=0.0)
        sums = tl.fma(dot(x_tile, weight_tile, zeros) * row_scales, column_scales[None, :], sums)
        x_pointers += CONFIG.depth
        weight_pointers += CONFIG.depth
    return 4 * sums if CONFIG.fnuz else sums


@triton.jit
def _load_by_group(
    values: tl.tensor,  # [columns]: points to each column's first scale, or zero point
    present: tl.tensor,
    group_ids: tl.tensor | None,
    start: tl.tensor,
    weight_rows: tl.tensor,
    inputs: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """[columns, runs]: the value for each run of the step that begins at input `start`, or 0 past the last input."""
    first = start + tl.arange(0, CONFIG.depth // CONFIG.scale_run)[None, :] * CONFIG.scale_run
    if group_ids is None:
        group = first // CONFIG.scale_block
    else:
        group = tl.load(group_ids + first, mask=first < inputs, other=0)
    return tl.load(values[:, None] + group * weight_rows, mask=present[:, None] & (first < inputs), other=0)


@triton.jit
def sum_groups(
    x: tl.tensor,
    valid: tl.tensor,
    weight: tl.tensor,
    present: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor | None,  # like `scales`
    group_ids: tl.tensor | None,  # each input's group, if the groups are not equal runs
    weight_rows: tl.tensor,
    row_bytes: tl.tensor,
    inputs: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """The loop for group-quantised weights. Programs along the grid's third axis divide the inputs among them.

    It computes the transpose, weights @ x.T. Hopper's matrix instruction takes only its left operand from registers,
    where the weights are dequantised, and needs 64 rows of that operand, which a decode step's x does not have.
    """
    CODE_TYPE: tl.constexpr = CONFIG.code_type
    PER_BYTE: tl.constexpr = 1 if CODE_TYPE == "int8" else 2
    depth, byte = tl.arange(0, CONFIG.depth)[None, :], tl.arange(0, CONFIG.depth // PER_BYTE)[None, :]
    steps = tl.cdiv(inputs, CONFIG.depth)
    first, end = steps * tl.program_id(2) // tl.num_programs(2), steps * (tl.program_id(2) + 1) // tl.num_programs(2)
    tl.assume(first < end)  # given a path that skips the loop, ptxas waits after every matrix instruction
    sums = tl.full((CONFIG.columns, CONFIG.rows), 0, tl.float32)
    # Scales are too narrow for the compiler's pipeline, so each step loads those of the next.
    next_scales = _load_by_group(scales, present, group_ids, first * CONFIG.depth, weight_rows, inputs, CONFIG)
    if zeros is not None:
        next_zeros = _load_by_group(zeros, present, group_ids, first * CONFIG.depth, weight_rows, inputs, CONFIG)
    for step in range(first, end):
        start, x_mask, code_mask = step * CONFIG.depth, valid, present[:, None]
        if not CONFIG.whole_steps:
            x_mask = x_mask & (depth < inputs - start)
            code_mask = code_mask & (byte < row_bytes - step * (CONFIG.depth // PER_BYTE))
        x_tile = tl.load(x + start + depth, mask=x_mask, other=0.0)
        codes = tl.load(weight[:, None] + step * (CONFIG.depth // PER_BYTE) + byte, mask=code_mask, other=0)
        own_scales, own_zeros = next_scales, None
        next_scales = _load_by_group(scales, present, group_ids, start + CONFIG.depth, weight_rows, inputs, CONFIG)
        if zeros is not None:
            own_zeros = next_zeros
            next_zeros = _load_by_group(zeros, present, group_ids, start + CONFIG.depth, weight_rows, inputs, CONFIG)
        weight_tile = dequantize_groups(codes, own_scales, own_zeros, CODE_TYPE, CONFIG.e8m0_scales)
        sums = dot(weight_tile.to(x_tile.dtype), tl.trans(x_tile), sums)
    return tl.trans(sums)
