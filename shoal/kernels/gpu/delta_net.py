"""Gated delta net (linear attention), as a token-by-token recurrence. That is exact, since decode and prefill share it.

Outside exact mode, a sequence with many rows takes the chunked form instead: see delta_chunks.py.

Only the recurrence must go in order, so the convolution before it and the norm after it take all rows at once. A step
that is too large for the scratch memory runs in *slices* of rows, which gives the bits of several smaller steps.

A head's state is stored as [value_dim, key_dim]: each value has a recurrence of its own, over adjacent floats.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.gpu.delta_chunks import CHUNK, MAX_KEY_DIM, MIN_ROWS, OperandLayout, prepare_chunks, scan_chunks
from shoal.kernels.gpu.matmul import activate
from shoal.kernels.gpu.pdl import wait_for_inputs
from shoal.kernels.gpu.scratch import split_scratch
from shoal.kernels.gpu.tiles import ceil_div, options, power_of_two
from shoal.kernels.ops import DeltaNetWeights, ForwardBatch, RecurrentStateCache

_TILE = 1024  # values, before and after the recurrence
_STATE_TILE = 2048
_CHUNK_VALUES = 64  # of a head, for one program of the chunked form: the rows of Hopper's fast matrix instruction
_CHANNEL_TILE = tl.constexpr(256)


@dataclass(frozen=True)
class _Sizes:
    """A gated delta net's sizes, which its kernels know at compile time."""

    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    keys: int  # channels of the queries, and of the keys
    values: int  # channels of the values
    channels: int  # of the convolution: 2 * keys + values
    width: int  # of a projected row
    history: int  # how many past inputs the convolution state holds
    dims: int  # the larger of a key and a value, padded for a tile


@triton.jit(do_not_specialize=["first_row", "end_row", "positions", "req_indices", "table", "table_stride"])
def _convolve(
    projected: tl.tensor,
    first_row: tl.tensor,
    end_row: tl.tensor,
    positions: tl.tensor,
    req_indices: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    conv_states: tl.tensor,
    conv_stride: tl.tensor,
    convolution: tl.tensor,
    decay_rate: tl.tensor,
    decay_bias: tl.tensor,
    mixed: tl.tensor,  # [rows, channels]: L2-normalised queries and keys, and the values
    gates: tl.tensor,  # [rows, value_heads, 2]: beta (the size of the update), and the decay of the old state
    SIZES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One program convolves some rows of one query, key or value head."""
    wait_for_inputs()
    own_row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)  # within the slice
    row, value_head = first_row + own_row, tl.program_id(1) - 2 * SIZES.key_heads
    req_index = tl.load(req_indices + row, mask=row < end_row, other=-1)
    valid, dims = req_index >= 0, tl.arange(0, SIZES.dims)[None, :]
    start = tl.where(value_head < 0, tl.program_id(1) * SIZES.key_dim, 2 * SIZES.keys + value_head * SIZES.value_dim)
    channels, in_head = start + dims, dims < tl.where(value_head < 0, SIZES.key_dim, SIZES.value_dim)

    earlier = tl.full((ROWS, 1), 0, tl.int32)  # rows of the same sequence in this slice, as far as they matter
    for back in tl.static_range(1, SIZES.history + 1):
        earlier += (tl.load(req_indices + row - back, mask=valid & (own_row >= back), other=-1) == req_index).to(
            tl.int32
        )
    continued = tl.load(positions + row, mask=valid, other=0) > earlier
    conv_state = (
        conv_states
        + tl.load(table + req_index * table_stride, mask=valid, other=0).to(tl.int64) * conv_stride
        + channels
    )

    sums = tl.full((ROWS, SIZES.dims), 0, tl.float32)
    for tap in tl.static_range(SIZES.history + 1):
        in_slice, source = (
            tap + earlier >= SIZES.history,
            projected + (row + tap - SIZES.history) * SIZES.width + channels,
        )
        fresh = tl.load(source, mask=valid & in_slice & in_head, other=0.0).to(conv_states.dtype.element_ty)
        kept = tl.load(conv_state + (tap + earlier) * SIZES.channels, mask=continued & ~in_slice & in_head, other=0.0)
        weight = tl.load(convolution + tap * SIZES.channels + channels, mask=in_head, other=0.0)
        sums += tl.where(in_slice, fresh, kept).to(tl.float32) * weight
    x = activate(sums, "silu")

    if value_head < 0:
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + 1e-6)
    else:
        raw = projected + row * SIZES.width + SIZES.channels + SIZES.values + value_head
        beta = tl.load(raw, mask=valid, other=0.0).to(tl.float32)
        decay = tl.load(raw + SIZES.value_heads, mask=valid, other=0.0).to(tl.float32) + tl.load(
            decay_bias + value_head
        )
        softplus = tl.maximum(decay, 0.0) + tl.log(1 + tl.exp(-tl.abs(decay)))
        own_gates = gates + (own_row * SIZES.value_heads + value_head) * 2
        tl.store(own_gates, 1 / (1 + tl.exp(-beta)), mask=valid)
        tl.store(own_gates + 1, tl.exp(tl.load(decay_rate + value_head) * softplus), mask=valid)
    tl.store(mixed + own_row * SIZES.channels + channels, x, mask=valid & in_head)


@triton.jit
def _update_conv_state(
    projected: tl.tensor,  # points to the sequence's first row
    rows: tl.tensor,
    conv_state: tl.tensor,
    continued: tl.tensor,
    SIZES: tl.constexpr,
    STATE_ROWS: tl.constexpr,
) -> None:
    """Shift a sequence's new rows into its convolution state. The sequence's programs divide the channels."""
    taps = tl.arange(0, STATE_ROWS)[:, None]
    sources = (taps + rows - SIZES.history).to(tl.int64)  # negative in the old inputs
    for first in range(tl.program_id(1) * _CHANNEL_TILE, SIZES.channels, tl.num_programs(1) * _CHANNEL_TILE):
        channels = tl.multiple_of(first, _CHANNEL_TILE) + tl.arange(0, _CHANNEL_TILE)[None, :]
        valid, own = (taps < SIZES.history) & (channels < SIZES.channels), conv_state + taps * SIZES.channels + channels
        fresh = tl.load(projected + sources * SIZES.width + channels, mask=valid & (sources >= 0), other=0.0)
        kept = tl.load(own + rows * SIZES.channels, mask=valid & (sources < 0) & continued, other=0.0)
        tl.debug_barrier()  # the old inputs move up in place
        tl.store(own, tl.where(sources >= 0, fresh.to(kept.dtype), kept), mask=valid)


@triton.jit(
    do_not_specialize=[
        *("first_row", "end_row", "positions", "req_indices"),
        *("query_start_loc", "chunked_rows", "table", "table_stride"),
    ]
)
def _recurrence(
    projected: tl.tensor,
    first_row: tl.tensor,
    end_row: tl.tensor,
    positions: tl.tensor,
    req_indices: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    conv_states: tl.tensor,
    conv_stride: tl.tensor,
    query_start_loc: tl.tensor,
    chunked_rows: tl.tensor,  # of a sequence with this many rows or more, only the convolution state is updated
    states: tl.tensor,
    state_stride: tl.tensor,
    mixed: tl.tensor,
    gates: tl.tensor,
    outputs: tl.tensor,  # [rows, values]
    SIZES: tl.constexpr,
    VALUES: tl.constexpr,
    KEYS: tl.constexpr,
    STATE_ROWS: tl.constexpr,
) -> None:
    """One program keeps some values of one head of one sequence in registers, from its first row to its last."""
    wait_for_inputs()
    begin = tl.maximum(tl.load(query_start_loc + tl.program_id(0)), first_row)
    end = tl.minimum(tl.load(query_start_loc + tl.program_id(0) + 1), end_row)
    req_index = tl.load(req_indices + begin, mask=begin < end, other=-1)
    if req_index < 0:
        return

    block_id = tl.load(table + req_index * table_stride).to(tl.int64)
    continued = tl.load(positions + begin) > tl.full((1, 1), 0, tl.int32)
    own_rows = projected + begin.to(tl.int64) * SIZES.width
    _update_conv_state(own_rows, end - begin, conv_states + block_id * conv_stride, continued, SIZES, STATE_ROWS)
    if end - begin >= chunked_rows:
        return

    head, part = tl.program_id(1) % SIZES.value_heads, tl.program_id(1) // SIZES.value_heads
    within, dims = part * VALUES + tl.arange(0, VALUES)[:, None], tl.arange(0, KEYS)[None, :]
    is_value, is_key = within < SIZES.value_dim, dims < SIZES.key_dim
    values, keys = (
        head * SIZES.value_dim + within,
        head // (SIZES.value_heads // SIZES.key_heads) * SIZES.key_dim + dims,
    )
    own_state = states + block_id * state_stride + values * SIZES.key_dim + dims
    state = tl.load(own_state, mask=is_value & is_key & continued, other=0.0)
    for row in tl.range(begin - first_row, end - first_row, num_stages=3):
        own, own_gates = mixed + row * SIZES.channels, gates + (row * SIZES.value_heads + head) * 2
        query = tl.load(own + keys, mask=is_key, other=0.0)
        key = tl.load(own + SIZES.keys + keys, mask=is_key, other=0.0)
        value = tl.load(own + 2 * SIZES.keys + values, mask=is_value, other=0.0)
        state *= tl.load(own_gates + 1)
        state += key * ((value - tl.sum(state * key, 1, keep_dims=True)) * tl.load(own_gates))
        tl.store(outputs + row * SIZES.values + values, tl.sum(state * query, 1, keep_dims=True), mask=is_value)
    tl.store(own_state, state, mask=is_value & is_key)


@triton.jit(do_not_specialize=["first_row", "end_row", "req_indices"])
def _gated_norm(
    projected: tl.tensor,
    first_row: tl.tensor,
    end_row: tl.tensor,
    req_indices: tl.tensor,
    outputs: tl.tensor,
    scale: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    SIZES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One program applies the output's RMS norm and SiLU gate to some rows of one value head."""
    wait_for_inputs()
    own_row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    row, dims = first_row + own_row, tl.arange(0, SIZES.dims)[None, :]
    valid = (tl.load(req_indices + row, mask=row < end_row, other=-1) >= 0) & (dims < SIZES.value_dim)
    values = tl.program_id(1) * SIZES.value_dim + dims
    x = tl.load(outputs + own_row * SIZES.values + values, mask=valid, other=0.0) * scale
    gate = tl.load(projected + row * SIZES.width + SIZES.channels + values, mask=valid, other=0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZES.value_dim + eps)
    x *= tl.load(norm + dims, mask=dims < SIZES.value_dim, other=0.0)
    tl.store(out + row * SIZES.values + values, x * activate(gate, "silu"), mask=valid)


def _sizes(projected: Tensor, rule: DeltaNetWeights, states: RecurrentStateCache) -> _Sizes:
    _, heads, key_dim, value_dim = states.recurrent.shape
    _, history, channels = states.convolution.shape
    keys, values, dims = rule.key_heads * key_dim, heads * value_dim, power_of_two(max(key_dim, value_dim))
    return _Sizes(rule.key_heads, key_dim, heads, value_dim, keys, values, channels, projected.shape[1], history, dims)


def delta_net(
    projected: Tensor,
    rule: DeltaNetWeights,
    batch: ForwardBatch,
    states: RecurrentStateCache,
    out: Tensor,
    scratch: Tensor,
    *,
    exact: bool,
) -> None:
    """`Ops.delta_net`, in three launches for each slice of rows, or five if it may have sequences to run in chunks."""
    sizes = _sizes(projected, rule, states)
    heads, key_lanes, tile_rows = sizes.value_heads, power_of_two(sizes.key_dim), ceil_div(_TILE, sizes.dims)
    tile_values = min(ceil_div(_STATE_TILE, key_lanes), power_of_two(sizes.value_dim))
    parts = [(size, torch.float32) for size in (sizes.channels, 2 * heads, sizes.values)]
    can_chunk = not exact and out.dtype != torch.float32 and sizes.key_dim <= MAX_KEY_DIM  # it rounds to 16 bits
    if is_chunked := can_chunk and batch.max_query_len >= MIN_ROWS.value:
        operands = OperandLayout.of(sizes.key_dim, sizes.value_dim)
        parts += [(heads * operands.width, torch.float16), (heads, torch.float32), (heads, torch.float32)]
    mixed, gates, outputs, *chunk_scratch = split_scratch(scratch, *parts)
    batch_fields = batch.positions, batch.req_indices, states.block_table, states.block_table.stride(0)
    conv_states = states.convolution, states.convolution.stride(0)

    for first in range(0, len(projected), len(mixed)):
        end = min(first + len(mixed), len(projected))
        own_rows, row_tiles = (projected, first, end), ceil_div(end - first, tile_rows)
        _convolve[(row_tiles, 2 * rule.key_heads + heads)](
            *own_rows,
            *batch_fields,
            *conv_states,
            *(rule.convolution, rule.decay_rate, rule.decay_bias),
            *(mixed, gates),
            SIZES=sizes,
            ROWS=tile_rows,
            **options(warps=4),
        )
        _recurrence[(len(batch.query_start_loc) - 1, heads * ceil_div(sizes.value_dim, tile_values))](
            *own_rows,
            *batch_fields,
            *conv_states,
            batch.query_start_loc,
            MIN_ROWS.value if is_chunked else len(projected) + 1,
            *(states.recurrent, states.recurrent.stride(0)),
            *(mixed, gates, outputs),
            SIZES=sizes,
            VALUES=tile_values,
            KEYS=key_lanes,
            STATE_ROWS=power_of_two(sizes.history),
            **options(warps=4),
        )
        if is_chunked:
            _run_chunks(sizes, range(first, end), batch, states, (mixed, gates), chunk_scratch, outputs)
        _gated_norm[(row_tiles, heads)](
            *own_rows,
            batch.req_indices,
            outputs,
            sizes.key_dim**-0.5,
            *(rule.norm, rule.eps),
            out,
            SIZES=sizes,
            ROWS=tile_rows,
            **options(warps=4),
        )


def _run_chunks(
    sizes: _Sizes,
    rows: range,
    batch: ForwardBatch,
    states: RecurrentStateCache,
    convolved: Sequence[Tensor],  # `mixed` and `gates`
    scratch: Sequence[Tensor],  # `operands`, `chunk_decays` and `chunk_squares`
    outputs: Tensor,
) -> None:
    """Launch the chunked form for the sequences that `_recurrence` has skipped in this slice."""
    operands, sequences = OperandLayout.of(sizes.key_dim, sizes.value_dim), len(batch.query_start_loc) - 1
    prepare_chunks[((len(rows) // CHUNK.value + sequences) * sizes.value_heads,)](
        *(rows.start, rows.stop),
        *(batch.req_indices, batch.query_start_loc, sequences),
        *convolved,
        *scratch,
        SIZES=sizes,
        OPERANDS=operands,
        **options(warps=8),
    )
    tile_values = min(_CHUNK_VALUES, operands.value_dims)
    scan_chunks[(sizes.value_heads * ceil_div(sizes.value_dim, tile_values), sequences)](
        *(rows.start, rows.stop),
        *(batch.positions, batch.req_indices, states.block_table, states.block_table.stride(0)),
        batch.query_start_loc,
        *(states.recurrent, states.recurrent.stride(0)),
        *scratch,
        outputs,
        SIZES=sizes,
        OPERANDS=operands,
        VALUES=tile_values,
        **options(warps=4),
    )
