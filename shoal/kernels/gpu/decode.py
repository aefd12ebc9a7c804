"""Decode attention (split-KV, or flash decoding), for the sequences that have one row in a step.

One query cannot fill a GPU, so its context is cut into *splits*. One launch for each step and cache group plans the
splits. Two launches for each layer compute a partial for each split (see softmax.py), and merge the partials from
left to right. No grid depends on a context's length, so all three can be captured in a graph.

In exact mode a split is a segment. If the scratch memory cannot hold a partial for every segment, each sequence gets
an equal part of it, and its first split takes in all the segments that are left over. That split merges them from
left to right itself, so the order, and the bits, stay the same:

    segments   0   1   2   3   4   5
    splits    [0   1   2   3] [4] [5]        with room for three

Segments that lie wholly between the sinks and the window are not counted. A caller of `mla_decode` may choose the
number of each sequence's splits, and then the first launch only finds their edges.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.gpu.softmax import (
    EMPTY_PEAK,
    SEGMENT,
    UNSPECIALISED,
    AttentionCall,
    AttentionShape,
    attend,
    merge,
    normalise,
)
from shoal.kernels.gpu.tiles import GpuInfo, ceil_div, options
from shoal.kernels.ops import ForwardBatch, PagedKvCache

_MAX_SEQUENCES = tl.constexpr(512)  # in one split table; a larger batch has several
_MAX_SPLITS = 1 << 16
_PROGRAMS_PER_SM = 8  # a few waves, so that the last, partly filled one costs little
_LATENT_PROGRAMS_PER_SM = 4  # their partials are large
_SHORTEST_SPLIT = tl.constexpr(128)  # outside exact mode
_WIDEST_TILE = tl.constexpr(64)  # in keys
_SPLIT_FIELDS = tl.constexpr(4)  # row, req_index, begin, end
_PARTIAL_EXTRA = tl.constexpr(8)  # floats after a partial's weighted values: peak, total, and alignment
_MERGE_UNROLL = tl.constexpr(8)


@triton.jit
def _store_splits(
    fields: tl.tensor, valid: tl.tensor, row: tl.tensor, req_index: tl.tensor, begin: tl.tensor, end: tl.tensor
) -> None:
    """Write entries of a split table."""
    tl.store(fields, row, mask=valid)
    tl.store(fields + 1, req_index, mask=valid)
    tl.store(fields + 2, begin, mask=valid)
    tl.store(fields + 3, end, mask=valid)


@triton.jit(
    do_not_specialize=[
        *("positions", "req_indices", "query_start_loc", "sequences"),
        *("lengths", "window", "sinks", "target_splits", "capacity"),
    ]
)
def _plan(
    positions: tl.tensor,
    req_indices: tl.tensor,
    query_start_loc: tl.tensor,
    sequences: tl.tensor,
    lengths: tl.tensor | None,
    window: tl.tensor | None,
    sinks: tl.tensor,
    target_splits: tl.tensor,  # about how many splits would fill the GPU
    capacity: tl.tensor,  # how many fit the scratch memory: at least `sequences`
    split_starts: tl.tensor,
    splits: tl.tensor,
    EXACT: tl.constexpr,
) -> None:
    """Fill a split table. Every program counts the splits of all sequences, then writes those of its own."""
    sequence = tl.program_id(0)
    lanes = tl.arange(0, _MAX_SEQUENCES)
    rows = tl.load(query_start_loc + lanes, mask=lanes < sequences, other=0)
    single = tl.load(query_start_loc + lanes + 1, mask=lanes < sequences, other=0) == rows + 1
    all_req_indices = tl.load(req_indices + rows, mask=single, other=-1)
    after = tl.load(positions + rows, mask=all_req_indices >= 0, other=-1) + 1
    ends = after if lengths is None else tl.load(lengths + all_req_indices, mask=all_req_indices >= 0, other=0)
    window_starts = 0 * ends if window is None else tl.minimum(tl.maximum(after - window, 0), ends)

    if EXACT:
        span = SEGMENT
    else:
        seen = ends - tl.maximum(window_starts - sinks, 0)
        span = tl.maximum(tl.cdiv(tl.sum(tl.cdiv(seen, _SHORTEST_SPLIT)), target_splits), 1) * _SHORTEST_SPLIT
    sink_spans = (sinks + span - 1) // span
    gaps = tl.maximum(window_starts // span - sink_spans, 0)
    spans = (ends + span - 1) // span - gaps
    counts = tl.where(tl.sum(spans) <= capacity, spans, tl.minimum(spans, capacity // sequences))
    own = lanes == sequence
    first, count = tl.sum(tl.where(lanes < sequence, counts, 0)), tl.sum(tl.where(own, counts, 0))
    tl.store(split_starts, 0, mask=sequence == 0)
    tl.store(split_starts + sequence + 1, first + count)

    row = tl.load(query_start_loc + sequence)
    end, gap = tl.sum(tl.where(own, ends, 0)), 0 if window is None else tl.sum(tl.where(own, gaps, 0))
    left_over = (end + span - 1) // span - gap - count
    for listed in range(0, count, _MAX_SEQUENCES):
        index = listed + lanes
        begin = (left_over + index + tl.where(left_over + index < sink_spans, 0, gap)) * span
        fields, split_end = splits + (first + index) * _SPLIT_FIELDS, tl.minimum(begin + span, end)
        _store_splits(fields, index < count, row, tl.load(req_indices + row), tl.where(index == 0, 0, begin), split_end)


@triton.jit(do_not_specialize=["positions", "split_starts"])
def _split_evenly(positions: tl.tensor, split_starts: tl.tensor, splits: tl.tensor) -> None:
    """Fill a split table with given numbers of splits. They are whole tiles, so the last ones may be empty."""
    row = tl.program_id(0)
    first, end = tl.load(split_starts + row), tl.load(positions + row) + 1
    count = tl.load(split_starts + row + 1) - first
    span = tl.cdiv(end, count * _WIDEST_TILE) * _WIDEST_TILE
    for listed in range(0, count, _MAX_SEQUENCES):
        index = listed + tl.arange(0, _MAX_SEQUENCES)
        fields = splits + (first + index) * _SPLIT_FIELDS
        _store_splits(fields, index < count, row, row, index * span, tl.minimum((index + 1) * span, end))


@triton.jit(do_not_specialize=[*UNSPECIALISED, "split_starts"])
def _attend_splits(
    partials: tl.tensor,  # [splits, heads, value_dim + _PARTIAL_EXTRA]
    split_starts: tl.tensor,
    splits: tl.tensor,
    sequences: tl.tensor,
    positions: tl.tensor,
    queries: tl.tensor,
    query_stride: tl.tensor,
    scale: tl.tensor,
    pool: tl.tensor,
    block_stride: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    lengths: tl.tensor | None,
    window: tl.tensor | None,
    sinks: tl.tensor,
    bias: tl.tensor | None,
    max_distance: tl.tensor,
    LAYOUT: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    EXACT: tl.constexpr,
) -> None:
    """Compute each split's partials. One program takes one split, and one tile of one KV head's query heads.

    Where those query heads need several tiles, their programs start together, and so find the same keys in L2.
    """
    tl.static_assert(_WIDEST_TILE % KEYS == 0)
    kv_head = tl.program_id(0) % LAYOUT.kv_heads
    group_heads = tl.program_id(0) // LAYOUT.kv_heads * ROWS + tl.arange(0, ROWS)[:, None]  # of the KV head's group
    heads, valid = kv_head * HEADS.group + group_heads, group_heads < HEADS.group
    dims = tl.arange(0, HEADS.dims)[None, :]

    # This loop seldom runs twice, and addresses hoisted out of it would take the registers that the sums need.
    for split in tl.range(tl.program_id(1), tl.load(split_starts + sequences), tl.num_programs(1), disable_licm=True):
        fields = splits + split * _SPLIT_FIELDS
        row, req_index = tl.load(fields).to(tl.int64), tl.load(fields + 1).to(tl.int64)
        position = tl.load(positions + row)
        peak, total, weighted = attend(
            queries + row * query_stride,
            heads,
            valid,
            tl.full((ROWS, 1), 0, tl.int32) + position,
            position,
            tl.load(fields + 2),
            tl.load(fields + 3),
            scale,
            pool + kv_head * LAYOUT.head_tile_size,
            block_stride,
            table + req_index * table_stride,
            window,
            sinks,
            bias,
            max_distance,
            lengths is None,
            LAYOUT,
            HEADS,
            KEYS,
            EXACT,
        )
        first_head = tl.cast(split, tl.int64) * LAYOUT.kv_heads * HEADS.group
        partial = partials + (first_head + heads) * (HEADS.value_dim + _PARTIAL_EXTRA.value)
        tl.store(partial + dims, weighted, mask=valid & (dims < HEADS.value_dim))
        tl.store(partial + HEADS.value_dim, peak, mask=valid)
        tl.store(partial + HEADS.value_dim + 1, total, mask=valid)


@triton.jit(do_not_specialize=["sink_logits", "query_start_loc", "split_starts"])
def _merge_splits(
    partials: tl.tensor,
    out: tl.tensor,
    value_scale: tl.tensor,
    sink_logits: tl.tensor | None,
    query_start_loc: tl.tensor,
    split_starts: tl.tensor,
    VALUE_DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """One program merges one sequence's partials for one head, from left to right, and writes the output."""
    head, heads, sequence = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    begin, end = tl.load(split_starts + sequence), tl.load(split_starts + sequence + 1)
    if begin == end:
        return

    dims = tl.arange(0, DIMS)
    peak, total = tl.full((), EMPTY_PEAK, tl.float32), tl.full((), 0, tl.float32)
    weighted = tl.full((DIMS,), 0, tl.float32)
    for first in range(begin, end, _MERGE_UNROLL):
        # Merges form a chain, but their loads do not: unrolling lets those wait for memory together.
        for step in tl.static_range(_MERGE_UNROLL):
            valid = first + step < end
            partial = partials + ((first + step) * heads.to(tl.int64) + head) * (VALUE_DIM + _PARTIAL_EXTRA)
            peak, total, weighted = merge(
                peak,
                total,
                weighted,
                tl.load(partial + VALUE_DIM, mask=valid, other=EMPTY_PEAK),
                tl.load(partial + VALUE_DIM + 1, mask=valid, other=0.0),
                tl.load(partial + dims, mask=dims < tl.where(valid, VALUE_DIM, 0), other=0.0),
            )
    row = tl.load(query_start_loc + sequence).to(tl.int64)
    own_out = out + (row * heads + head) * VALUE_DIM + dims
    tl.store(own_out, normalise(peak, total, weighted, value_scale, sink_logits, head), mask=dims < VALUE_DIM)


def split_floats(shape: AttentionShape) -> int:
    """How many floats the partials of one split take."""
    return shape.num_heads * (shape.heads.value_dim + int(_PARTIAL_EXTRA.value))


@dataclass(frozen=True)
class SplitTable:
    """The splits of a run of sequences whose partials fit the scratch memory together. A kernel fills it."""

    query_start_loc: Tensor  # [sequences + 1] int32: this run's part of the batch's
    split_starts: Tensor  # [sequences + 1] int32: sequence i has the splits from entry i to entry i + 1
    splits: Tensor  # [at least split_starts[-1], _SPLIT_FIELDS] int32
    grid_width: int  # how many splits are computed side by side


class DecodeAttention:
    """Launches split-KV decode attention. The partials pass through `scratch`, whose address graphs may keep."""

    def __init__(self, gpu: GpuInfo, scratch: Tensor, *, exact: bool, max_splits: int = _MAX_SPLITS) -> None:
        self._gpu = gpu
        self._exact = exact
        self._partials = scratch.view(torch.float32)
        self._max_splits = max_splits

    def plan(self, shape: AttentionShape, batch: ForwardBatch, kv_cache: PagedKvCache) -> tuple[SplitTable, ...]:
        """Split the contexts of the batch's one-row sequences. Most batches need one table, and so one launch."""
        capacity = min(self._partials.shape[0] // split_floats(shape), self._max_splits)
        programs = _LATENT_PROGRAMS_PER_SM if shape.layout.latent else _PROGRAMS_PER_SM
        target_splits = ceil_div(programs * self._gpu.num_sms, self._programs_per_split(shape))
        splits_per_seq = max(
            ceil_div(kv_cache.block_table.shape[1] * shape.layout.block_tokens, _SHORTEST_SPLIT.value), 1
        )  # at most
        seqs_per_table = min(capacity, _MAX_SEQUENCES.value)

        tables = []
        for first in range(0, batch.query_start_loc.shape[0] - 1, seqs_per_table):
            query_start_loc = batch.query_start_loc[first : first + seqs_per_table + 1]
            sequences = query_start_loc.shape[0] - 1
            split_starts = query_start_loc.new_empty(sequences + 1)
            splits = split_starts.new_empty((min(capacity, sequences * splits_per_seq), _SPLIT_FIELDS.value))
            _plan[(sequences,)](
                batch.positions,
                batch.req_indices,
                query_start_loc,
                sequences,
                kv_cache.lengths,
                kv_cache.window,
                kv_cache.sinks,
                target_splits,
                splits.shape[0],
                split_starts,
                splits,
                EXACT=self._exact,
                **options(warps=4),
            )
            # Each sequence may add one short split. Outside exact mode, that leaves one split to a program.
            tables.append(SplitTable(query_start_loc, split_starts, splits, target_splits + sequences))
        return tuple(tables)

    def plan_evenly(self, batch: ForwardBatch, split_starts: Tensor) -> SplitTable:
        """Split each context into as many equal parts as the caller chose, which is not exact.

        Row i must be request i, and there may be no more than `max_splits` splits in all.
        """
        splits = split_starts.new_empty((self._max_splits, _SPLIT_FIELDS.value))
        _split_evenly[(batch.positions.shape[0],)](batch.positions, split_starts, splits, **options(warps=4))
        return SplitTable(batch.query_start_loc, split_starts, splits, min(self._max_splits, _MAX_SPLITS - 1))

    def _programs_per_split(self, shape: AttentionShape) -> int:
        tile = shape.tile(self._gpu.arch, decode=True, exact=self._exact)
        return shape.layout.kv_heads * ceil_div(shape.heads.group, tile.rows)

    def run(self, call: AttentionCall, positions: Tensor, table: SplitTable) -> None:
        """Compute a partial for each of the table's splits, then merge each sequence's partials into its output."""
        shape, sequences = call.shape, table.query_start_loc.shape[0] - 1
        tile = shape.tile(self._gpu.arch, decode=True, exact=self._exact)
        _attend_splits[(self._programs_per_split(shape), table.grid_width)](
            self._partials,
            table.split_starts,
            table.splits,
            sequences,
            positions,
            **call.arguments(),
            ROWS=tile.rows,
            KEYS=tile.columns,
            EXACT=self._exact,
            **tile.options(self._gpu.arch),
        )
        _merge_splits[(shape.num_heads, sequences)](
            self._partials,
            call.out,
            call.value_scale,
            call.sink_logits,
            table.query_start_loc,
            table.split_starts,
            VALUE_DIM=shape.heads.value_dim,
            DIMS=shape.heads.dims,
            **options(warps=ceil_div(shape.heads.dims, 256)),
        )
