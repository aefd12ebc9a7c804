"""The gated delta net. Prefill and decode are one token-by-token recurrence, so it is exact in either mode.

Only the recurrence must go in order, so all else is done before and after it, for all rows at once. A step too
large for the scratch memory takes turns, which is the same as being cut into smaller steps.

A head's state is held as [value_dim, key_dim]: each value has a recurrence of its own, over adjacent floats.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.gpu.matmul import activate
from shoal.kernels.gpu.scratch import divide
from shoal.kernels.gpu.tiles import ceil_div, options, power_of_two
from shoal.kernels.ops import DeltaRule, ForwardBatch, RecurrentStateCache

_TILE = 1024  # values, before and after the recurrence
_STATE_TILE = 2048
_CHANNEL_BLOCK = tl.constexpr(256)


@dataclass(frozen=True)
class _Sizes:
    """What the kernels know at compile time."""

    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    keys: int  # channels of the queries, and of the keys
    values: int
    channels: int
    width: int  # of a projected row
    past: int  # inputs that the convolution keeps
    dims: int  # the larger of a key and a value, padded for a tile


@triton.jit(do_not_specialize=["first_row", "end_row", "positions", "seats", "table", "table_stride"])
def _prepare(
    projected: tl.tensor,
    first_row: tl.tensor,
    end_row: tl.tensor,
    positions: tl.tensor,
    seats: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    pasts: tl.tensor,
    past_stride: tl.tensor,
    convolution: tl.tensor,
    decay_rate: tl.tensor,
    decay_bias: tl.tensor,
    mixed: tl.tensor,  # [rows, channels]: unit queries and keys, and the values
    shares: tl.tensor,  # [rows, value_heads, 2]: the strength of the update, and how much of the state is kept
    SIZES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One program convolves some rows of one query, key or value head."""
    own_row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)  # within the turn
    row, value_head = first_row + own_row, tl.program_id(1) - 2 * SIZES.key_heads
    seat = tl.load(seats + row, mask=row < end_row, other=-1)
    real, dims = seat >= 0, tl.arange(0, SIZES.dims)[None, :]
    start = tl.where(value_head < 0, tl.program_id(1) * SIZES.key_dim, 2 * SIZES.keys + value_head * SIZES.value_dim)
    channels, in_head = start + dims, dims < tl.where(value_head < 0, SIZES.key_dim, SIZES.value_dim)

    earlier = tl.full((ROWS, 1), 0, tl.int32)  # rows of the same sequence in this turn, as far as they matter
    for back in tl.static_range(1, SIZES.past + 1):
        earlier += (tl.load(seats + row - back, mask=real & (own_row >= back), other=-1) == seat).to(tl.int32)
    continued = tl.load(positions + row, mask=real, other=0) > earlier
    past = pasts + tl.load(table + seat * table_stride, mask=real, other=0).to(tl.int64) * past_stride + channels

    sums = tl.full((ROWS, SIZES.dims), 0, tl.float32)
    for tap in tl.static_range(SIZES.past + 1):
        in_turn, source = tap + earlier >= SIZES.past, projected + (row + tap - SIZES.past) * SIZES.width + channels
        fresh = tl.load(source, mask=real & in_turn & in_head, other=0.0).to(pasts.dtype.element_ty)
        kept = tl.load(past + (tap + earlier) * SIZES.channels, mask=continued & ~in_turn & in_head, other=0.0)
        weight = tl.load(convolution + tap * SIZES.channels + channels, mask=in_head, other=0.0)
        sums += tl.where(in_turn, fresh, kept).to(tl.float32) * weight
    x = activate(sums, "silu")

    if value_head < 0:
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + 1e-6)
    else:
        raw = projected + row * SIZES.width + SIZES.channels + SIZES.values + value_head
        strength = tl.load(raw, mask=real, other=0.0).to(tl.float32)
        decay = tl.load(raw + SIZES.value_heads, mask=real, other=0.0).to(tl.float32) + tl.load(decay_bias + value_head)
        softplus = tl.maximum(decay, 0.0) + tl.log(1 + tl.exp(-tl.abs(decay)))
        own_shares = shares + (own_row * SIZES.value_heads + value_head) * 2
        tl.store(own_shares, 1 / (1 + tl.exp(-strength)), mask=real)
        tl.store(own_shares + 1, tl.exp(tl.load(decay_rate + value_head) * softplus), mask=real)
    tl.store(mixed + own_row * SIZES.channels + channels, x, mask=real & in_head)


@triton.jit
def _keep_inputs(
    projected: tl.tensor,  # points to the sequence's first row
    rows: tl.tensor,
    past: tl.tensor,
    continued: tl.tensor,
    SIZES: tl.constexpr,
    PAST_ROWS: tl.constexpr,
) -> None:
    """The sequence's programs divide the channels among them."""
    places = tl.arange(0, PAST_ROWS)[:, None]
    sources = (places + rows - SIZES.past).to(tl.int64)  # negative in the old inputs
    for first in range(tl.program_id(1) * _CHANNEL_BLOCK, SIZES.channels, tl.num_programs(1) * _CHANNEL_BLOCK):
        channels = tl.multiple_of(first, _CHANNEL_BLOCK) + tl.arange(0, _CHANNEL_BLOCK)[None, :]
        real, own = (places < SIZES.past) & (channels < SIZES.channels), past + places * SIZES.channels + channels
        fresh = tl.load(projected + sources * SIZES.width + channels, mask=real & (sources >= 0), other=0.0)
        kept = tl.load(own + rows * SIZES.channels, mask=real & (sources < 0) & continued, other=0.0)
        tl.debug_barrier()  # the old inputs move up in place
        tl.store(own, tl.where(sources >= 0, fresh.to(kept.dtype), kept), mask=real)


@triton.jit(do_not_specialize=["first_row", "end_row", "positions", "seats", "query_starts", "table", "table_stride"])
def _recur(
    projected: tl.tensor,
    first_row: tl.tensor,
    end_row: tl.tensor,
    positions: tl.tensor,
    seats: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    pasts: tl.tensor,
    past_stride: tl.tensor,
    query_start_loc: tl.tensor,
    states: tl.tensor,
    state_stride: tl.tensor,
    mixed: tl.tensor,
    shares: tl.tensor,
    answers: tl.tensor,  # [rows, values]
    SIZES: tl.constexpr,
    VALUES: tl.constexpr,
    KEYS: tl.constexpr,
    PAST_ROWS: tl.constexpr,
) -> None:
    """One program keeps some values of one head of one sequence in registers, from its first row to its last."""
    begin = tl.maximum(tl.load(query_start_loc + tl.program_id(0)), first_row)
    end = tl.minimum(tl.load(query_start_loc + tl.program_id(0) + 1), end_row)
    seat = tl.load(seats + begin, mask=begin < end, other=-1)
    if seat < 0:
        return

    slot = tl.load(table + seat * table_stride).to(tl.int64)
    continued = tl.load(positions + begin) > tl.full((1, 1), 0, tl.int32)
    own_rows = projected + begin.to(tl.int64) * SIZES.width
    _keep_inputs(own_rows, end - begin, pasts + slot * past_stride, continued, SIZES, PAST_ROWS)

    head, part = tl.program_id(1) % SIZES.value_heads, tl.program_id(1) // SIZES.value_heads
    within, dims = part * VALUES + tl.arange(0, VALUES)[:, None], tl.arange(0, KEYS)[None, :]
    is_value, is_key = within < SIZES.value_dim, dims < SIZES.key_dim
    values, keys = (
        head * SIZES.value_dim + within,
        head // (SIZES.value_heads // SIZES.key_heads) * SIZES.key_dim + dims,
    )
    own_state = states + slot * state_stride + values * SIZES.key_dim + dims
    state = tl.load(own_state, mask=is_value & is_key & continued, other=0.0)
    for row in tl.range(begin - first_row, end - first_row, num_stages=3):
        own, own_shares = mixed + row * SIZES.channels, shares + (row * SIZES.value_heads + head) * 2
        query = tl.load(own + keys, mask=is_key, other=0.0)
        key = tl.load(own + SIZES.keys + keys, mask=is_key, other=0.0)
        value = tl.load(own + 2 * SIZES.keys + values, mask=is_value, other=0.0)
        state *= tl.load(own_shares + 1)
        state += key * ((value - tl.sum(state * key, 1, keep_dims=True)) * tl.load(own_shares))
        tl.store(answers + row * SIZES.values + values, tl.sum(state * query, 1, keep_dims=True), mask=is_value)
    tl.store(own_state, state, mask=is_value & is_key)


@triton.jit(do_not_specialize=["first_row", "end_row", "seats"])
def _gated_norm(
    projected: tl.tensor,
    first_row: tl.tensor,
    end_row: tl.tensor,
    seats: tl.tensor,
    answers: tl.tensor,
    scale: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    SIZES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    own_row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    row, dims = first_row + own_row, tl.arange(0, SIZES.dims)[None, :]
    real = (tl.load(seats + row, mask=row < end_row, other=-1) >= 0) & (dims < SIZES.value_dim)
    values = tl.program_id(1) * SIZES.value_dim + dims
    x = tl.load(answers + own_row * SIZES.values + values, mask=real, other=0.0) * scale
    gate = tl.load(projected + row * SIZES.width + SIZES.channels + values, mask=real, other=0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZES.value_dim + eps)
    x *= tl.load(norm + dims, mask=dims < SIZES.value_dim, other=0.0)
    tl.store(out + row * SIZES.values + values, x * activate(gate, "silu"), mask=real)


def delta_net(
    projected: Tensor, rule: DeltaRule, batch: ForwardBatch, states: RecurrentStateCache, out: Tensor, scratch: Tensor
) -> None:
    _, heads, key_dim, value_dim = states.recurrent.shape
    _, past, channels = states.convolution.shape
    (rows, width), dims, key_lanes = projected.shape, power_of_two(max(key_dim, value_dim)), power_of_two(key_dim)
    keys, values = rule.key_heads * key_dim, heads * value_dim
    sizes = _Sizes(rule.key_heads, key_dim, heads, value_dim, keys, values, channels, width, past, dims)
    tile_rows, tile_values = ceil_div(_TILE, dims), min(ceil_div(_STATE_TILE, key_lanes), power_of_two(value_dim))
    mixed, shares, answers = divide(scratch, *((size, torch.float32) for size in (channels, 2 * heads, values)))
    slots = batch.positions, batch.req_indices, states.table, states.table.stride(0)
    pasts = states.convolution, states.convolution.stride(0)

    for first in range(0, rows, mixed.shape[0]):
        end = min(first + mixed.shape[0], rows)
        turn, row_tiles = (projected, first, end), ceil_div(end - first, tile_rows)
        _prepare[(row_tiles, 2 * rule.key_heads + heads)](
            *turn,
            *slots,
            *pasts,
            rule.convolution,
            rule.decay_rate,
            rule.decay_bias,
            mixed,
            shares,
            SIZES=sizes,
            ROWS=tile_rows,
            **options(warps=4),
        )
        _recur[(batch.query_start_loc.shape[0] - 1, heads * ceil_div(value_dim, tile_values))](
            *turn,
            *slots,
            *pasts,
            batch.query_start_loc,
            states.recurrent,
            states.recurrent.stride(0),
            mixed,
            shares,
            answers,
            SIZES=sizes,
            VALUES=tile_values,
            KEYS=key_lanes,
            PAST_ROWS=power_of_two(past),
            **options(warps=4),
        )
        _gated_norm[(row_tiles, heads)](
            *turn,
            batch.req_indices,
            answers,
            key_dim**-0.5,
            rule.norm,
            rule.eps,
            out,
            SIZES=sizes,
            ROWS=tile_rows,
            **options(warps=4),
        )
