"""The split table of decode attention: which parts of which contexts are computed apart. A kernel fills it.

In exact mode a split is a segment. If the scratch memory cannot hold a partial for every segment, each sequence gets
an equal part of it, and its first split takes in all the segments that are left over. That split merges them from
left to right itself, so the order, and the bits, stay the same:

    segments   0   1   2   3   4   5
    splits    [0   1   2   3] [4] [5]        with room for three

Segments that lie wholly between the sinks and the window are not counted. A caller of `mla_decode` may choose the
number of each sequence's splits, and then the kernel only finds their edges.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.gpu.pdl import wait_for_inputs
from shoal.kernels.gpu.softmax import SEGMENT
from shoal.kernels.gpu.tiles import ceil_div, options
from shoal.kernels.ops import ForwardBatch, PagedKvCache

MAX_SEQUENCES = tl.constexpr(512)  # in one split table; a larger batch has several
WIDEST_TILE = tl.constexpr(64)  # in keys
_SHORTEST_SPLIT = tl.constexpr(128)  # outside exact mode
_LONGEST_GROUPED_SPLIT = 512  # outside exact mode. A split that reaches past a shared prefix cannot be grouped
# A split's fields: its sequence's row and request, its positions, and whether cascade.py has put it in a group.
ROW, REQ_INDEX, BEGIN, END, IS_GROUPED, SPLIT_FIELDS = map(tl.constexpr, range(6))


@dataclass(frozen=True)
class SplitTable:
    """The splits of a run of sequences whose partials fit the scratch memory together."""

    query_start_loc: Tensor  # [sequences + 1] int32: this run's part of the batch's
    split_starts: Tensor  # [sequences + 1] int32: sequence i has the splits from entry i to entry i + 1
    splits: Tensor  # [at least split_starts[-1], SPLIT_FIELDS] int32
    grid_width: int  # how many splits are computed side by side

    @property
    def sequences(self) -> int:
        return self.query_start_loc.shape[0] - 1


@triton.jit
def _store_splits(
    fields: tl.tensor, valid: tl.tensor, row: tl.tensor, req_index: tl.tensor, begin: tl.tensor, end: tl.tensor
) -> None:
    """Write entries of a split table."""
    tl.store(fields + ROW, row, mask=valid)
    tl.store(fields + REQ_INDEX, req_index, mask=valid)
    tl.store(fields + BEGIN, begin, mask=valid)
    tl.store(fields + END, end, mask=valid)
    tl.store(fields + IS_GROUPED, 0, mask=valid)


@triton.jit(
    do_not_specialize=[
        *("positions", "req_indices", "query_start_loc", "sequences"),
        *("lengths", "window", "sinks", "target_splits", "longest_split", "capacity"),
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
    longest_split: tl.tensor,  # outside exact mode, and unless the splits would not fit
    capacity: tl.tensor,  # how many fit the scratch memory: at least `sequences`
    split_starts: tl.tensor,
    splits: tl.tensor,
    EXACT: tl.constexpr,
) -> None:
    """Fill a split table. Every program counts the splits of all sequences, then writes those of its own."""
    wait_for_inputs()
    sequence = tl.program_id(0)
    lanes = tl.arange(0, MAX_SEQUENCES)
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
        units = tl.sum(tl.cdiv(seen, _SHORTEST_SPLIT))
        wanted = tl.minimum(tl.cdiv(units, target_splits), tl.cdiv(longest_split, _SHORTEST_SPLIT))
        span = tl.maximum(tl.maximum(wanted, tl.cdiv(units, capacity)), 1) * _SHORTEST_SPLIT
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
    for listed in range(0, count, MAX_SEQUENCES):
        index = listed + lanes
        begin = (left_over + index + tl.where(left_over + index < sink_spans, 0, gap)) * span
        fields, split_end = splits + (first + index) * SPLIT_FIELDS, tl.minimum(begin + span, end)
        _store_splits(fields, index < count, row, tl.load(req_indices + row), tl.where(index == 0, 0, begin), split_end)


@triton.jit(do_not_specialize=["positions", "split_starts"])
def _split_evenly(positions: tl.tensor, split_starts: tl.tensor, splits: tl.tensor) -> None:
    """Fill a split table with given numbers of splits. They are whole tiles, so the last ones may be empty."""
    wait_for_inputs()
    row = tl.program_id(0)
    first, end = tl.load(split_starts + row), tl.load(positions + row) + 1
    count = tl.load(split_starts + row + 1) - first
    span = tl.cdiv(end, count * WIDEST_TILE) * WIDEST_TILE
    for listed in range(0, count, MAX_SEQUENCES):
        index = listed + tl.arange(0, MAX_SEQUENCES)
        fields = splits + (first + index) * SPLIT_FIELDS
        _store_splits(fields, index < count, row, row, index * span, tl.minimum((index + 1) * span, end))


def plan_splits(
    batch: ForwardBatch,
    query_start_loc: Tensor,  # a part of the batch's, for at most `capacity` and MAX_SEQUENCES sequences
    kv_cache: PagedKvCache,
    target_splits: int,
    capacity: int,
    *,
    exact: bool,
    for_groups: bool,
) -> SplitTable:
    """Split the contexts of those sequences that have one row."""
    sequences, max_seq_len = query_start_loc.shape[0] - 1, kv_cache.block_table.shape[1] * kv_cache.data.shape[3]
    capacity = min(capacity, sequences * max(ceil_div(max_seq_len, _SHORTEST_SPLIT.value), 1))
    split_starts = query_start_loc.new_empty(sequences + 1)
    splits = split_starts.new_empty((capacity, SPLIT_FIELDS.value))
    _plan[(sequences,)](
        batch.positions,
        batch.req_indices,
        query_start_loc,
        sequences,
        kv_cache.lengths,
        kv_cache.window,
        kv_cache.sinks,
        target_splits,
        _LONGEST_GROUPED_SPLIT if for_groups else max_seq_len,
        capacity,
        split_starts,
        splits,
        EXACT=exact,
        **options(warps=4),
    )
    # Each sequence may add one short split. If the splits are as long as `target_splits` asks, a program has one.
    return SplitTable(query_start_loc, split_starts, splits, target_splits + sequences)


def split_evenly(batch: ForwardBatch, split_starts: Tensor, capacity: int, grid_width: int) -> SplitTable:
    """Split each context into as many equal parts as the caller chose, which is not exact. Row i must be request i."""
    splits = split_starts.new_empty((capacity, SPLIT_FIELDS.value))
    _split_evenly[(batch.positions.shape[0],)](batch.positions, split_starts, splits, **options(warps=4))
    return SplitTable(batch.query_start_loc, split_starts, splits, grid_width)
