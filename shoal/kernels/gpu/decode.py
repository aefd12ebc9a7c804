"""Attention for the sequences that have one row in a step.

One query cannot fill a GPU, so its context is cut into *splits*. Three launches, whose grids depend only on
the number of sequences, plan the splits, compute a partial for each, and merge the partials left to right.

In exact mode a split is a segment. If the scratch memory cannot hold a partial for every segment, each
sequence gets an equal share of it, and its first split takes in all the segments that are left over. That
split merges them left to right itself, so the order, and the bits, stay the same:

    segments   0   1   2   3   4   5
    splits    [0   1   2   3] [4] [5]        with room for three

Segments that lie wholly between the sinks and the window are not counted. A caller of `mla_decode` brings the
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
from shoal.kernels.gpu.tiles import Chip, ceil_div, options
from shoal.kernels.ops import ForwardBatch, PagedKvCache

_MOST_SEQUENCES = tl.constexpr(512)  # in one plan; a larger batch takes turns
_MOST_SPLITS = 1 << 16
_PROGRAMS_PER_PROCESSOR = 8  # a few waves, so that the last, partly filled one costs little
_LATENT_PROGRAMS_PER_PROCESSOR = 4  # their partials are large
_SHORTEST_SPLIT = tl.constexpr(128)  # outside exact mode
_WIDEST_TILE = tl.constexpr(64)  # in keys
_SPLIT_FIELDS = tl.constexpr(4)  # row, seat, begin, end
_PARTIAL_EXTRA = tl.constexpr(8)  # floats after a partial's weighted values: peak, total, and alignment
_MERGE_UNROLL = tl.constexpr(8)


@triton.jit
def _list(
    fields: tl.tensor, real: tl.tensor, row: tl.tensor, seat: tl.tensor, begin: tl.tensor, end: tl.tensor
) -> None:
    tl.store(fields, row, mask=real)
    tl.store(fields + 1, seat, mask=real)
    tl.store(fields + 2, begin, mask=real)
    tl.store(fields + 3, end, mask=real)


@triton.jit(
    do_not_specialize=[
        *("positions", "seats", "query_start_loc", "sequences"),
        *("lengths", "window", "sinks", "wanted", "capacity"),
    ]
)
def _plan(
    positions: tl.tensor,
    seats: tl.tensor,
    query_start_loc: tl.tensor,
    sequences: tl.tensor,
    lengths: tl.tensor | None,
    window: tl.tensor | None,
    sinks: tl.tensor,
    wanted: tl.tensor,  # about how many splits would fill the GPU
    capacity: tl.tensor,  # how many fit the scratch memory: at least `sequences`
    split_starts: tl.tensor,
    splits: tl.tensor,
    EXACT: tl.constexpr,
) -> None:
    """Every program sizes the splits of all sequences alike, then lists those of its own."""
    sequence = tl.program_id(0)
    everyone = tl.arange(0, _MOST_SEQUENCES)
    rows = tl.load(query_start_loc + everyone, mask=everyone < sequences, other=0)
    single = tl.load(query_start_loc + everyone + 1, mask=everyone < sequences, other=0) == rows + 1
    all_seats = tl.load(seats + rows, mask=single, other=-1)
    after = tl.load(positions + rows, mask=all_seats >= 0, other=-1) + 1
    ends = after if lengths is None else tl.load(lengths + all_seats, mask=all_seats >= 0, other=0)
    window_starts = 0 * ends if window is None else tl.minimum(tl.maximum(after - window, 0), ends)

    if EXACT:
        span = SEGMENT
    else:
        seen = ends - tl.maximum(window_starts - sinks, 0)
        span = tl.maximum(tl.cdiv(tl.sum(tl.cdiv(seen, _SHORTEST_SPLIT)), wanted), 1) * _SHORTEST_SPLIT
    sink_spans = (sinks + span - 1) // span
    gaps = tl.maximum(window_starts // span - sink_spans, 0)
    spans = (ends + span - 1) // span - gaps
    counts = tl.where(tl.sum(spans) <= capacity, spans, tl.minimum(spans, capacity // sequences))
    own = everyone == sequence
    first, count = tl.sum(tl.where(everyone < sequence, counts, 0)), tl.sum(tl.where(own, counts, 0))
    tl.store(split_starts, 0, mask=sequence == 0)
    tl.store(split_starts + sequence + 1, first + count)

    row = tl.load(query_start_loc + sequence)
    end, gap = tl.sum(tl.where(own, ends, 0)), 0 if window is None else tl.sum(tl.where(own, gaps, 0))
    left_over = (end + span - 1) // span - gap - count
    for listed in range(0, count, _MOST_SEQUENCES):
        index = listed + everyone
        begin = (left_over + index + tl.where(left_over + index < sink_spans, 0, gap)) * span
        fields, split_end = splits + (first + index) * _SPLIT_FIELDS, tl.minimum(begin + span, end)
        _list(fields, index < count, row, tl.load(seats + row), tl.where(index == 0, 0, begin), split_end)


@triton.jit(do_not_specialize=["positions", "split_starts"])
def _cut_evenly(positions: tl.tensor, split_starts: tl.tensor, splits: tl.tensor) -> None:
    """Sequence i is row i in seat i. Its splits are whole tiles, so the last ones may be empty."""
    row = tl.program_id(0)
    first, end = tl.load(split_starts + row), tl.load(positions + row) + 1
    count = tl.load(split_starts + row + 1) - first
    span = tl.cdiv(end, count * _WIDEST_TILE) * _WIDEST_TILE
    for listed in range(0, count, _MOST_SEQUENCES):
        index = listed + tl.arange(0, _MOST_SEQUENCES)
        fields = splits + (first + index) * _SPLIT_FIELDS
        _list(fields, index < count, row, row, index * span, tl.minimum((index + 1) * span, end))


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
    slot_stride: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    lengths: tl.tensor | None,
    window: tl.tensor | None,
    sinks: tl.tensor,
    bias: tl.tensor | None,
    reach: tl.tensor,
    LAYOUT: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    EXACT: tl.constexpr,
) -> None:
    """A group that needs several tiles gets programs that start together, and so find the same keys in L2."""
    tl.static_assert(_WIDEST_TILE % KEYS == 0)
    kv_head = tl.program_id(0) % LAYOUT.kv_heads
    members = tl.program_id(0) // LAYOUT.kv_heads * ROWS + tl.arange(0, ROWS)[:, None]  # of the KV head's group
    heads, real = kv_head * HEADS.group + members, members < HEADS.group
    dims = tl.arange(0, HEADS.dims)[None, :]

    # This loop seldom runs twice, and addresses hoisted out of it would take the registers that the sums need.
    for split in tl.range(tl.program_id(1), tl.load(split_starts + sequences), tl.num_programs(1), disable_licm=True):
        fields = splits + split * _SPLIT_FIELDS
        row, seat = tl.load(fields).to(tl.int64), tl.load(fields + 1).to(tl.int64)
        position = tl.load(positions + row)
        peak, total, weighted = attend(
            queries + row * query_stride,
            heads,
            real,
            tl.full((ROWS, 1), 0, tl.int32) + position,
            position,
            tl.load(fields + 2),
            tl.load(fields + 3),
            scale,
            pool + kv_head * LAYOUT.sheet,
            slot_stride,
            table + seat * table_stride,
            window,
            sinks,
            bias,
            reach,
            lengths is None,
            LAYOUT,
            HEADS,
            KEYS,
            EXACT,
        )
        first_head = tl.cast(split, tl.int64) * LAYOUT.kv_heads * HEADS.group
        partial = partials + (first_head + heads) * (HEADS.value_dim + _PARTIAL_EXTRA.value)
        tl.store(partial + dims, weighted, mask=real & (dims < HEADS.value_dim))
        tl.store(partial + HEADS.value_dim, peak, mask=real)
        tl.store(partial + HEADS.value_dim + 1, total, mask=real)


@triton.jit(do_not_specialize=["query_start_loc", "split_starts"])
def _merge_splits(
    partials: tl.tensor,
    out: tl.tensor,
    value_scale: tl.tensor,
    query_start_loc: tl.tensor,
    split_starts: tl.tensor,
    VALUE_DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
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
            real = first + step < end
            partial = partials + ((first + step) * heads.to(tl.int64) + head) * (VALUE_DIM + _PARTIAL_EXTRA)
            peak, total, weighted = merge(
                peak,
                total,
                weighted,
                tl.load(partial + VALUE_DIM, mask=real, other=EMPTY_PEAK),
                tl.load(partial + VALUE_DIM + 1, mask=real, other=0.0),
                tl.load(partial + dims, mask=dims < tl.where(real, VALUE_DIM, 0), other=0.0),
            )
    row = tl.load(query_start_loc + sequence).to(tl.int64)
    own_out = out + (row * heads + head) * VALUE_DIM + dims
    tl.store(own_out, normalise(total, weighted, value_scale), mask=dims < VALUE_DIM)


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

    def __init__(self, chip: Chip, scratch: Tensor, *, exact: bool, most_splits: int = _MOST_SPLITS) -> None:
        self._chip = chip
        self._exact = exact
        self._partials = scratch.view(torch.float32)
        self._most_splits = most_splits

    def plan(self, shape: AttentionShape, batch: ForwardBatch, blocks: PagedKvCache) -> tuple[SplitTable, ...]:
        """Split the contexts of the batch's one-row sequences. Most batches need one table, and so one launch."""
        capacity = min(self._partials.shape[0] // split_floats(shape), self._most_splits)
        programs = _LATENT_PROGRAMS_PER_PROCESSOR if shape.layout.latent else _PROGRAMS_PER_PROCESSOR
        wanted = ceil_div(programs * self._chip.processors, self._programs_per_split(shape))
        splits_per_seq = max(ceil_div(blocks.table.shape[1] * shape.layout.block, _SHORTEST_SPLIT.value), 1)  # at most
        seqs_per_table = min(capacity, _MOST_SEQUENCES.value)

        tables = []
        for first in range(0, batch.query_start_loc.shape[0] - 1, seqs_per_table):
            query_start_loc = batch.query_start_loc[first : first + seqs_per_table + 1]
            sequences = query_start_loc.shape[0] - 1
            split_starts = torch.empty_like(query_start_loc)
            splits = split_starts.new_empty((min(capacity, sequences * splits_per_seq), _SPLIT_FIELDS.value))
            _plan[(sequences,)](
                batch.positions,
                batch.req_indices,
                query_start_loc,
                sequences,
                blocks.lengths,
                blocks.window,
                blocks.sinks,
                wanted,
                splits.shape[0],
                split_starts,
                splits,
                EXACT=self._exact,
                **options(warps=4),
            )
            # Each sequence may add one short split. Outside exact mode, that leaves one split to a program.
            tables.append(SplitTable(query_start_loc, split_starts, splits, wanted + sequences))
        return tuple(tables)

    def plan_evenly(self, batch: ForwardBatch, split_starts: Tensor) -> SplitTable:
        """Split each context into as many equal parts as the caller chose, which is not exact.

        Row i must be request i, and there may be no more than `most_splits` splits in all.
        """
        splits = split_starts.new_empty((self._most_splits, _SPLIT_FIELDS.value))
        _cut_evenly[(batch.positions.shape[0],)](batch.positions, split_starts, splits, **options(warps=4))
        return SplitTable(batch.query_start_loc, split_starts, splits, min(self._most_splits, _MOST_SPLITS - 1))

    def _programs_per_split(self, shape: AttentionShape) -> int:
        tile = shape.tile(self._chip.family, decode=True, exact=self._exact)
        return shape.layout.kv_heads * ceil_div(shape.heads.group, tile.rows)

    def run(self, call: AttentionCall, positions: Tensor, table: SplitTable) -> None:
        """Compute a partial for each of the table's splits, then merge each sequence's partials into its output."""
        shape, sequences = call.shape, table.query_start_loc.shape[0] - 1
        tile = shape.tile(self._chip.family, decode=True, exact=self._exact)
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
            **tile.options(self._chip.family),
        )
        _merge_splits[(shape.num_heads, sequences)](
            self._partials,
            call.out,
            call.value_scale,
            table.query_start_loc,
            table.split_starts,
            VALUE_DIM=shape.heads.value_dim,
            DIMS=shape.heads.dims,
            **options(warps=ceil_div(shape.heads.dims, 256)),
        )
