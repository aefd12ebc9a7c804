"""MoE: top-k routing, and the experts' matmuls as one grouped matmul.

A *pair* is a row and one of its experts, numbered as in `topk_ids`. The device sorts the pairs by expert and cuts
each expert's pairs into tiles, so one launch serves all experts, and no grid depends on the routing. Each pair's
result is stored apart, and a last kernel sums each row's results in order. So a row's bits never depend on other rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.gpu.matmul import MatmulConfig, multiply
from shoal.kernels.gpu.scratch import split_scratch
from shoal.kernels.gpu.tiles import GpuInfo, ceil_div, matmul_tile, options, power_of_two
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


@triton.jit
def _grouped_matmul(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor | None,
    bias: tl.tensor | None,
    out: tl.tensor,  # a row for each pair
    order: tl.tensor,
    spans: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    CONFIG: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,  # how many pairs read one row of x
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program computes one tile of one expert's pairs. Programs beyond the last tile do nothing."""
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
    own_x, own_out = x + pairs // PAIRS_PER_ROW * inputs, out + pairs * outputs
    multiply(own_x, own_out, valid, weight, scales, bias, expert, first_output, outputs, inputs, CONFIG)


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


def _multiply_pairs(gpu: GpuInfo, x: Tensor, stack: Matrix, out: Tensor, order: Tensor, spans: Tensor) -> None:
    """Multiply each pair's input by its expert's matrix. x has a row for each token, or for each pair."""
    count, columns, _ = stack.data.shape
    pairs = out.shape[0]
    busy = min(pairs, count)
    tile = matmul_tile(gpu, x.dtype, ceil_div(pairs, busy), columns, matrices=busy)
    max_tiles = busy + (pairs - busy) // tile.rows  # when each busy expert's last tile has one row
    _grouped_matmul[(max_tiles * ceil_div(columns, tile.columns),)](
        x,
        stack.data,
        stack.scales,
        stack.bias,
        out,
        order,
        spans,
        stack.outputs,
        stack.inputs,
        CONFIG=MatmulConfig.of(stack, tile, x.dtype),
        PAIRS_PER_ROW=pairs // x.shape[0],
        EXPERTS=count,
        LANES=power_of_two(count),
        **tile.options(gpu.arch),
    )


def experts(
    gpu: GpuInfo,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    out: Tensor,
    scratch: Tensor,
    *,
    add: bool,
) -> None:
    """`Ops.experts`, in four launches for each chunk of rows that fits the scratch memory."""
    count, k = gate_up.data.shape[0], topk_ids.shape[1]
    spans, rest = scratch.tensor_split([64 * ceil_div(count, 8)])
    spans = spans.view(torch.int32)
    order, hidden, updates = split_scratch(
        rest, (k, torch.int32), (k * gate_up.outputs, x.dtype), (k * down.outputs, x.dtype)
    )
    for first in range(0, x.shape[0], order.shape[0]):
        rows = min(order.shape[0], x.shape[0] - first)
        chunk = slice(first, first + rows)
        own_hidden, own_updates = hidden[:rows].view(rows * k, -1), updates[:rows].view(rows * k, -1)
        _sort_pairs[(count,)](topk_ids[chunk], rows * k, order, spans, **options(warps=4))
        _multiply_pairs(gpu, x[chunk], gate_up, own_hidden, order, spans)
        _multiply_pairs(gpu, own_hidden, down, own_updates, order, spans)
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
