"""MoE: top-k routing, and the experts' matmuls as one grouped matmul.

A *pair* is a row and one of its experts, numbered as in `topk_ids`. The device sorts the pairs by expert and cuts
each expert's pairs into tiles, so one launch serves all experts, and no grid depends on the routing. Each pair's
result is stored apart, and a last kernel sums each row's results in order. So a row's bits never depend on other rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.gpu.linear import Matmuls
from shoal.kernels.gpu.matmul import MatmulConfig, matrix_arguments, multiply
from shoal.kernels.gpu.matmul_inputs import MatmulInputs, input_buffers, prepare_inputs
from shoal.kernels.gpu.matmul_tiles import Loop, MatmulShape
from shoal.kernels.gpu.pdl import wait_for_inputs
from shoal.kernels.gpu.scratch import row_chunks
from shoal.kernels.gpu.tiles import GpuInfo, Tile, ceil_div, options, power_of_two
from shoal.kernels.ops import Matrix, Routing

_TILE = tl.constexpr(1024)
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _top_mask(priorities: tl.tensor, free: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """A mask of the `count` highest priorities among the `free` ones. NaN is highest, so that it reaches the output."""
    ids = tl.arange(0, priorities.shape[0])
    priorities, left = tl.where(priorities != priorities, _INFINITY, priorities), free
    for _ in range(count):
        best = tl.max(tl.where(left, priorities, -_INFINITY))
        left &= ids != tl.min(tl.where(left & (priorities == best), ids, priorities.shape[0]))
    return free & ~left


@triton.jit
def _route(
    logits: tl.tensor,
    bias: tl.tensor | None,
    scale: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALISE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    GROUP_BEST: tl.constexpr,
) -> None:
    """One program routes one row: see `Routing`."""
    wait_for_inputs()
    row, ids = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    valid = ids < EXPERTS
    x = tl.load(logits + row * EXPERTS + ids, mask=valid, other=-_INFINITY)
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-x))
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    priorities = scores if bias is None else scores + tl.load(bias + ids, mask=valid, other=0.0)

    if KEPT_GROUPS < GROUPS:
        groups = tl.arange(0, GROUP_LANES)
        members = ids[None, :] // (EXPERTS // GROUPS) == groups[:, None]
        by_group = tl.where(members, priorities[None, :], -_INFINITY)
        group_priorities = tl.max(by_group, 1)
        if GROUP_BEST == 2:
            best = by_group == group_priorities[:, None]
            second = tl.max(tl.where(best, -_INFINITY, by_group), 1)
            group_priorities += tl.where(tl.sum(best.to(tl.int32), 1) > 1, group_priorities, second)
        kept = _top_mask(group_priorities, groups < GROUPS, KEPT_GROUPS)
        priorities = tl.where(tl.max((members & kept[:, None]).to(tl.int32), 0) > 0, priorities, -_INFINITY)

    taken = _top_mask(priorities, valid, TOP_K)
    if NORMALISE:
        scores /= tl.sum(tl.where(taken, scores, 0.0)) + 1e-20
    offsets = row * TOP_K + tl.cumsum(taken.to(tl.int32)) - 1
    tl.store(topk_ids + offsets, ids, mask=taken)
    tl.store(topk_weights + offsets, scores * scale, mask=taken)


def route(logits: Tensor, routing: Routing, topk_ids: Tensor, topk_weights: Tensor) -> None:
    rows, count = logits.shape
    _route[(rows,)](
        logits,
        routing.bias,
        float(routing.scale),
        topk_ids,
        topk_weights,
        EXPERTS=count,
        LANES=power_of_two(count),
        TOP_K=topk_ids.shape[1],
        SIGMOID=routing.sigmoid,
        NORMALISE=routing.normalise,
        GROUPS=routing.groups,
        GROUP_LANES=power_of_two(routing.groups),
        KEPT_GROUPS=routing.kept_groups,
        GROUP_BEST=routing.group_best,
        **options(warps=1),
    )


@triton.jit(do_not_specialize=["topk_ids", "pairs"])
def _sort_pairs(topk_ids: tl.tensor, pairs: tl.tensor, order: tl.tensor, spans: tl.tensor) -> None:
    """Each program lists one expert's pairs in `order`, and notes in `spans` where they start and how many they are."""
    wait_for_inputs()
    expert, lanes = tl.program_id(0), tl.arange(0, _TILE)
    earlier = tl.full((_TILE,), 0, tl.int32)
    for first in range(0, pairs, _TILE):
        earlier += (tl.load(topk_ids + first + lanes, mask=first + lanes < pairs, other=expert) < expert).to(tl.int32)
    start = tl.sum(earlier)
    end = start
    for first in range(0, pairs, _TILE):
        own = (tl.load(topk_ids + first + lanes, mask=first + lanes < pairs, other=-1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(own) - 1, first + lanes, mask=own > 0)
        end += tl.sum(own)
    tl.store(spans + 2 * expert, start)
    tl.store(spans + 2 * expert + 1, end - start)


@triton.jit(do_not_specialize=["num_scales"])
def _grouped_matmul(
    x: tl.tensor,
    x_scales: tl.tensor | None,
    out: tl.tensor,  # a row for each pair
    order: tl.tensor,
    spans: tl.tensor,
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
    PAIRS_PER_ROW: tl.constexpr,  # how many pairs read one row of x
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program computes one tile of one expert's pairs. Programs beyond the last tile do nothing."""
    wait_for_inputs()
    column_tiles = tl.cdiv(outputs, CONFIG.outputs)
    tile, first_output = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles * CONFIG.outputs
    ids = tl.arange(0, LANES)
    tiles = (tl.load(spans + 2 * ids + 1, mask=ids < EXPERTS, other=0) + CONFIG.rows - 1) // CONFIG.rows
    earlier = tl.cumsum(tiles) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= EXPERTS:
        return

    within = (tile - tl.sum(tl.where(earlier, tiles, 0))) * CONFIG.rows + tl.arange(0, CONFIG.rows)[:, None]
    valid = within < tl.load(spans + 2 * expert + 1)
    pairs = tl.load(order + tl.load(spans + 2 * expert) + within, mask=valid, other=0).to(tl.int64)
    row = pairs // PAIRS_PER_ROW
    own_scales = None if x_scales is None else x_scales + row * num_scales
    multiply(
        x + row * inputs, own_scales, out + pairs * outputs, valid, expert, first_output,
        weight, scales, zeros, row_scales, group_ids, bias, num_scales, row_length, outputs, inputs, CONFIG,
    )  # fmt: skip


@triton.jit(do_not_specialize=["topk_ids", "topk_weights"])
def _sum_pairs(
    updates: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """One program sums some columns of one row's pairs, by their routing weights."""
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * _TILE + tl.arange(0, _TILE)
    valid, total = column < width, tl.full((_TILE,), 0, tl.float32)
    for k in tl.static_range(TOP_K):
        pair = row * TOP_K + k
        computed = tl.load(topk_ids + pair) >= 0
        update = tl.load(updates + pair * width + column, mask=column < tl.where(computed, width, 0), other=0.0)
        total += update.to(tl.float32) * tl.where(computed, tl.load(topk_weights + pair), 0.0)
    if ADD:
        total += tl.load(out + row * width + column, mask=valid, other=0.0).to(tl.float32)
    tl.store(out + row * width + column, total, mask=valid)


def _multiply_pairs(
    gpu: GpuInfo, x: MatmulInputs, stack: Matrix, loop: Loop, tile: Tile, out: Tensor, order: Tensor, spans: Tensor
) -> None:
    """Multiply each pair's input by its expert's matrix. x has a row for each token, or for each pair."""
    count, pairs = len(stack.data), len(out)
    busy = min(pairs, count)
    max_tiles = busy + (pairs - busy) // tile.rows  # when each busy expert's last tile has one row
    _grouped_matmul[(max_tiles * ceil_div(stack.rows, tile.columns),)](
        *x,
        out,
        order,
        spans,
        *matrix_arguments(stack),
        CONFIG=MatmulConfig.of(gpu, stack, loop, tile, x.values.dtype),
        PAIRS_PER_ROW=pairs // len(x.values),
        EXPERTS=count,
        LANES=power_of_two(count),
        **tile.options(gpu.arch),
    )


def experts(
    matmuls: Matmuls,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    out: Tensor,
    *,
    add: bool,
) -> None:
    """`Ops.experts`, in four to six launches for each chunk of rows that fits the scratch memory."""
    gpu, count, k = matmuls.gpu, len(gate_up.data), topk_ids.shape[1]
    spans, rest = matmuls.scratch.tensor_split([64 * ceil_div(count, 8)])
    spans = spans.view(torch.int32)
    first, second = (MatmulShape.of(stack, matmuls.loop(stack), x, out, k) for stack in (gate_up, down))
    first_needs = input_buffers(gate_up, first.loop, x.dtype, 1 if gate_up.input_order is None else k)
    needs = [(k, torch.int32), (k * gate_up.outputs, x.dtype), (k * down.outputs, x.dtype), *first_needs]
    needs += input_buffers(down, second.loop, x.dtype, k)
    for chunk, (order, hidden, updates, *buffers) in row_chunks(rest, len(x), *needs):
        rows, ids = len(order), topk_ids[chunk]
        hidden, updates = hidden.view(rows * k, -1), updates.view(rows * k, -1)
        _sort_pairs[(count,)](ids, rows * k, order, spans, **options(warps=4))
        for shape, stack, source, own_buffers, result in (
            (first, gate_up, x[chunk], buffers[: len(first_needs)], hidden),
            (second, down, hidden, buffers[len(first_needs) :], updates),
        ):
            inputs = prepare_inputs(gpu, source, stack, shape.loop, own_buffers, ids)
            tile = matmuls.tiles.choose(shape, rows, (gate_up, down))
            _multiply_pairs(gpu, inputs, stack, shape.loop, tile, result, order, spans)
        _sum_pairs[(rows, ceil_div(down.outputs, _TILE.value))](
            updates,
            topk_ids[chunk],
            topk_weights[chunk],
            out[chunk],
            down.outputs,
            TOP_K=k,
            ADD=add,
            **options(warps=4),
        )
