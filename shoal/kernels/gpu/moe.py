"""Mixtures of experts: the choice of each row's experts, and their matmuls.

A *pair* is a row and one of its experts, numbered as in `chosen`. The device sorts the pairs by expert and cuts each
expert's into tiles, so one launch serves all experts, and no grid depends on the choice. A pair's result goes to a
place of its own, and a last kernel sums each row's in order. So a row's bits never depend on the other rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.gpu.matmul import Product, multiply
from shoal.kernels.gpu.scratch import divide
from shoal.kernels.gpu.tiles import Chip, ceil_div, matmul_tile, options, power_of_two
from shoal.kernels.ops import Matrix, Routing

_BLOCK = tl.constexpr(1024)
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _best(merits: tl.tensor, free: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """A mask of the `count` best among the free ones. NaN is best, so that it reaches the output."""
    numbers = tl.arange(0, merits.shape[0])
    merits, left = tl.where(merits != merits, _INFINITY, merits), free
    for _ in range(count):
        best = tl.max(tl.where(left, merits, -_INFINITY))
        left &= numbers != tl.min(tl.where(left & (merits == best), numbers, merits.shape[0]))
    return free & ~left


@triton.jit
def _route(
    logits: tl.tensor,
    bias: tl.tensor | None,
    scale: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    CHOSEN: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALISE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    GROUP_BEST: tl.constexpr,
) -> None:
    row, numbers = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    real = numbers < EXPERTS
    x = tl.load(logits + row * EXPERTS + numbers, mask=real, other=-_INFINITY)
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-x))
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    merits = scores if bias is None else scores + tl.load(bias + numbers, mask=real, other=0.0)

    if KEPT_GROUPS < GROUPS:
        groups = tl.arange(0, GROUP_LANES)
        members = numbers[None, :] // (EXPERTS // GROUPS) == groups[:, None]
        by_group = tl.where(members, merits[None, :], -_INFINITY)
        group_merits = tl.max(by_group, 1)
        if GROUP_BEST == 2:
            best = by_group == group_merits[:, None]
            second = tl.max(tl.where(best, -_INFINITY, by_group), 1)
            group_merits += tl.where(tl.sum(best.to(tl.int32), 1) > 1, group_merits, second)
        kept = _best(group_merits, groups < GROUPS, KEPT_GROUPS)
        merits = tl.where(tl.max((members & kept[:, None]).to(tl.int32), 0) > 0, merits, -_INFINITY)

    taken = _best(merits, real, CHOSEN)
    if NORMALISE:
        scores /= tl.sum(tl.where(taken, scores, 0.0)) + 1e-20
    places = row * CHOSEN + tl.cumsum(taken.to(tl.int32)) - 1
    tl.store(chosen + places, numbers, mask=taken)
    tl.store(weights + places, scores * scale, mask=taken)


def route(logits: Tensor, routing: Routing, chosen: Tensor, weights: Tensor) -> None:
    rows, count = logits.shape
    _route[(rows,)](
        logits,
        routing.bias,
        float(routing.scale),
        chosen,
        weights,
        EXPERTS=count,
        LANES=power_of_two(count),
        CHOSEN=chosen.shape[1],
        SIGMOID=routing.sigmoid,
        NORMALISE=routing.normalise,
        GROUPS=routing.groups,
        GROUP_LANES=power_of_two(routing.groups),
        KEPT_GROUPS=routing.kept_groups,
        GROUP_BEST=routing.group_best,
        **options(warps=1),
    )


@triton.jit(do_not_specialize=["chosen", "pairs"])
def _sort_pairs(chosen: tl.tensor, pairs: tl.tensor, order: tl.tensor, spans: tl.tensor) -> None:
    """Each program lists one expert's pairs in `order`, and notes in `spans` where they start and how many they are."""
    expert, lanes = tl.program_id(0), tl.arange(0, _BLOCK)
    earlier = tl.full((_BLOCK,), 0, tl.int32)
    for first in range(0, pairs, _BLOCK):
        earlier += (tl.load(chosen + first + lanes, mask=first + lanes < pairs, other=expert) < expert).to(tl.int32)
    start = tl.sum(earlier)
    end = start
    for first in range(0, pairs, _BLOCK):
        own = (tl.load(chosen + first + lanes, mask=first + lanes < pairs, other=-1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(own) - 1, first + lanes, mask=own > 0)
        end += tl.sum(own)
    tl.store(spans + 2 * expert, start)
    tl.store(spans + 2 * expert + 1, end - start)


@triton.jit
def _grouped_matmul(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor | None,
    out: tl.tensor,  # a row for each pair
    order: tl.tensor,
    spans: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    PRODUCT: tl.constexpr,
    SHARING: tl.constexpr,  # how many pairs read one row of x
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    column_tiles = tl.cdiv(outputs, PRODUCT.outputs)
    tile, first_output = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles * PRODUCT.outputs
    numbers = tl.arange(0, LANES)
    tiles = (tl.load(spans + 2 * numbers + 1, mask=numbers < EXPERTS, other=0) + PRODUCT.rows - 1) // PRODUCT.rows
    earlier = tl.cumsum(tiles) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= EXPERTS:
        return

    within = (tile - tl.sum(tl.where(earlier, tiles, 0))) * PRODUCT.rows + tl.arange(0, PRODUCT.rows)[:, None]
    real = within < tl.load(spans + 2 * expert + 1)
    pairs = tl.load(order + tl.load(spans + 2 * expert) + within, mask=real, other=0).to(tl.int64)
    own_x, own_out = x + pairs // SHARING * inputs, out + pairs * outputs
    multiply(own_x, own_out, real, weight, scales, None, expert, first_output, outputs, inputs, PRODUCT)


@triton.jit(do_not_specialize=["weights"])
def _sum_pairs(
    updates: tl.tensor, weights: tl.tensor, out: tl.tensor, width: tl.tensor, CHOSEN: tl.constexpr, ADD: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    real, total = column < width, tl.full((_BLOCK,), 0, tl.float32)
    for place in tl.static_range(CHOSEN):
        pair = row * CHOSEN + place
        total += tl.load(updates + pair * width + column, mask=real, other=0.0).to(tl.float32) * tl.load(weights + pair)
    if ADD:
        total += tl.load(out + row * width + column, mask=real, other=0.0).to(tl.float32)
    tl.store(out + row * width + column, total, mask=real)


def _multiply_pairs(chip: Chip, x: Tensor, stack: Matrix, out: Tensor, order: Tensor, spans: Tensor) -> None:
    count, columns, _ = stack.data.shape
    pairs = out.shape[0]
    busy = min(pairs, count)
    tile = matmul_tile(chip, x.dtype, ceil_div(pairs, busy), columns, matrices=busy, scaled=stack.scales is not None)
    most_tiles = busy + (pairs - busy) // tile.rows  # when each busy expert's last tile has one row
    _grouped_matmul[(most_tiles * ceil_div(columns, tile.columns),)](
        x,
        stack.data,
        stack.scales,
        out,
        order,
        spans,
        stack.outputs,
        stack.inputs,
        PRODUCT=Product.of(stack, tile, x.dtype),
        SHARING=pairs // x.shape[0],
        EXPERTS=count,
        LANES=power_of_two(count),
        **tile.options(chip.family),
    )


def experts(
    chip: Chip,
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    out: Tensor,
    scratch: Tensor,
    *,
    add: bool,
) -> None:
    count, k = gate_up.data.shape[0], chosen.shape[1]
    spans, room = scratch.tensor_split([64 * ceil_div(count, 8)])
    spans = spans.view(torch.int32)
    order, hidden, updates = divide(room, (k, torch.int32), (k * gate_up.outputs, x.dtype), (k * down.outputs, x.dtype))
    for first in range(0, x.shape[0], order.shape[0]):
        rows = min(order.shape[0], x.shape[0] - first)
        turn = slice(first, first + rows)
        own_hidden, own_updates = hidden[:rows].view(rows * k, -1), updates[:rows].view(rows * k, -1)
        _sort_pairs[(count,)](chosen[turn], rows * k, order, spans, **options(warps=4))
        _multiply_pairs(chip, x[turn], gate_up, own_hidden, order, spans)
        _multiply_pairs(chip, own_hidden, down, own_updates, order, spans)
        _sum_pairs[(rows, ceil_div(down.outputs, _BLOCK.value))](
            updates, weights[turn], out[turn], down.outputs, CHOSEN=k, ADD=add, **options(warps=4)
        )
