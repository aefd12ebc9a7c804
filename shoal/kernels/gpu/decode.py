"""Attention for the sequences that have one row in a step.

One query cannot fill a GPU, so its context is cut into *splits*. Three launches, whose grids depend only on
the number of sequences, plan the splits, compute a partial for each, and merge the partials left to right.

In exact mode a split is a segment. If the scratch memory cannot hold a partial for every segment, each
sequence gets an equal share of it, and its first split takes in all the segments that are left over. That
split merges them left to right itself, so the order, and the bits, stay the same:

    segments   0   1   2   3   4   5
    splits    [0   1   2   3] [4] [5]        with room for three
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.gpu.softmax import EMPTY_PEAK, LOG2_E, SEGMENT, attend, head_constants, merge, normalise
from shoal.kernels.gpu.tiles import Chip, attention_tile, ceil_div, options
from shoal.kernels.ops import Batch, Pages

_MOST_SEQUENCES = tl.constexpr(512)  # in one plan; a larger batch takes turns
_MOST_SPLITS = 1 << 16
_PROGRAMS_PER_PROCESSOR = 8  # a few waves, so that the last, partly filled one costs little
_SHORTEST_SPLIT = tl.constexpr(128)  # outside exact mode
_SPLIT_FIELDS = tl.constexpr(4)  # row, seat, begin, end
_PARTIAL_EXTRA = tl.constexpr(8)  # floats after a partial's weighted values: peak, total, and alignment
_MERGE_UNROLL = tl.constexpr(8)


@triton.jit(do_not_specialize=["positions", "seats", "query_starts", "sequences", "wanted", "capacity"])
def _plan(
    positions: tl.tensor,
    seats: tl.tensor,
    query_starts: tl.tensor,
    sequences: tl.tensor,
    wanted: tl.tensor,  # about how many splits would fill the GPU
    capacity: tl.tensor,  # how many fit the scratch memory: at least `sequences`
    split_starts: tl.tensor,
    splits: tl.tensor,
    EXACT: tl.constexpr,
) -> None:
    """Every program sizes the splits of all sequences alike, then lists those of its own."""
    sequence = tl.program_id(0)
    everyone = tl.arange(0, _MOST_SEQUENCES)
    rows = tl.load(query_starts + everyone, mask=everyone < sequences, other=0)
    single = tl.load(query_starts + everyone + 1, mask=everyone < sequences, other=0) == rows + 1
    decoding = tl.load(seats + rows, mask=single, other=-1) >= 0
    lengths = tl.load(positions + rows, mask=decoding, other=-1) + 1

    if EXACT:
        span = SEGMENT
    else:
        span = tl.maximum(tl.cdiv(tl.sum(tl.cdiv(lengths, _SHORTEST_SPLIT)), wanted), 1) * _SHORTEST_SPLIT
    counts = tl.cdiv(lengths, span)
    counts = tl.where(tl.sum(counts) <= capacity, counts, tl.minimum(counts, capacity // sequences))
    first = tl.sum(tl.where(everyone < sequence, counts, 0))
    count = tl.sum(tl.where(everyone == sequence, counts, 0))
    tl.store(split_starts + sequence + 1, first + count)

    row = tl.load(query_starts + sequence)
    seat, length = tl.load(seats + row), tl.load(positions + row) + 1
    left_over = tl.cdiv(length, span) - count
    for listed in range(0, count, _MOST_SEQUENCES):
        index = listed + everyone
        fields = splits + (first + index) * _SPLIT_FIELDS
        tl.store(fields, row, mask=index < count)
        tl.store(fields + 1, seat, mask=index < count)
        tl.store(fields + 2, tl.where(index == 0, 0, (left_over + index) * span), mask=index < count)
        tl.store(fields + 3, tl.minimum((left_over + index + 1) * span, length), mask=index < count)


@triton.jit(do_not_specialize=["sequences", "table", "table_stride"])
def _attend_splits(
    qkv: tl.tensor,
    partials: tl.tensor,  # [splits, heads, HEAD_DIM + _PARTIAL_EXTRA]
    scale: tl.tensor,
    split_starts: tl.tensor,
    splits: tl.tensor,
    sequences: tl.tensor,
    pool: tl.tensor,
    slot_stride: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    EXACT: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0)
    members = tl.program_id(2) * ROWS + tl.arange(0, ROWS)[:, None]  # of the KV head's group
    heads = kv_head * GROUP + members
    dims = tl.arange(0, DIMS)[None, :]
    real = (members < GROUP) & (dims < HEAD_DIM)

    for split in range(tl.program_id(1), tl.load(split_starts + sequences), tl.num_programs(1)):
        fields = splits + split * _SPLIT_FIELDS
        row, seat = tl.load(fields).to(tl.int64), tl.load(fields + 1).to(tl.int64)
        begin, end = tl.load(fields + 2), tl.load(fields + 3)
        own_qkv = qkv + row * (GROUP + 2) * KV_HEADS * HEAD_DIM
        peak, total, weighted = attend(
            tl.load(own_qkv + heads * HEAD_DIM + dims, mask=real, other=0.0),
            tl.full((ROWS, 1), -1, tl.int32) + end,
            end,
            begin,
            end,
            scale,
            pool + kv_head * PAGE * HEAD_DIM,
            slot_stride,
            table + seat * table_stride,
            KV_HEADS,
            PAGE,
            HEAD_DIM,
            KEYS,
            EXACT,
        )
        partial = partials + (split * KV_HEADS * GROUP + heads) * (HEAD_DIM + _PARTIAL_EXTRA)
        tl.store(partial + dims, weighted, mask=real)
        tl.store(partial + HEAD_DIM, peak, mask=members < GROUP)
        tl.store(partial + HEAD_DIM + 1, total, mask=members < GROUP)


@triton.jit(do_not_specialize=["query_starts"])
def _merge_splits(
    partials: tl.tensor,
    out: tl.tensor,
    query_starts: tl.tensor,
    split_starts: tl.tensor,
    HEAD_DIM: tl.constexpr,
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
            partial = partials + ((first + step) * heads + head) * (HEAD_DIM + _PARTIAL_EXTRA)
            peak, total, weighted = merge(
                peak,
                total,
                weighted,
                tl.load(partial + HEAD_DIM, mask=real, other=EMPTY_PEAK),
                tl.load(partial + HEAD_DIM + 1, mask=real, other=0.0),
                tl.load(partial + dims, mask=dims < tl.where(real, HEAD_DIM, 0), other=0.0),
            )
    row = tl.load(query_starts + sequence).to(tl.int64)
    tl.store(out + (row * heads + head) * HEAD_DIM + dims, normalise(total, weighted), mask=dims < HEAD_DIM)


class Decoder:
    """Launches decode attention. Its memory never moves or grows, so graphs may hold on to it."""

    def __init__(self, chip: Chip, scratch: Tensor, *, exact: bool) -> None:
        self._chip = chip
        self._exact = exact
        self._partials = scratch.view(torch.float32)
        # Sequence i has the splits from split_starts[i] to split_starts[i + 1]. Entry 0 stays zero.
        self._split_starts = scratch.new_zeros(_MOST_SEQUENCES.value + 1, dtype=torch.int32)
        self._splits = scratch.new_empty((_MOST_SPLITS, _SPLIT_FIELDS.value), dtype=torch.int32)

    def __call__(self, qkv: Tensor, scale: float, batch: Batch, pages: Pages, out: Tensor) -> None:
        sizes = head_constants(pages, out.shape[1])
        kv_heads, group, head_dim = sizes["KV_HEADS"], sizes["GROUP"], sizes["HEAD_DIM"]
        tile = attention_tile(self._chip.family, qkv.dtype, head_dim, decode=True, exact=self._exact)
        split_floats = kv_heads * group * (head_dim + _PARTIAL_EXTRA.value)
        capacity = min(self._partials.shape[0] // split_floats, _MOST_SPLITS)
        wanted = ceil_div(_PROGRAMS_PER_PROCESSOR * self._chip.processors, kv_heads)
        turn = min(capacity, _MOST_SEQUENCES.value)

        for first in range(0, batch.query_starts.shape[0] - 1, turn):
            query_starts = batch.query_starts[first : first + turn + 1]
            sequences = query_starts.shape[0] - 1
            _plan[(sequences,)](
                batch.positions,
                batch.seats,
                query_starts,
                sequences,
                wanted,
                capacity,
                self._split_starts,
                self._splits,
                EXACT=self._exact,
                **options(warps=4),
            )
            # Each sequence may add one short split. Outside exact mode, that leaves one split to a program.
            _attend_splits[(kv_heads, wanted + sequences, ceil_div(group, tile.rows))](
                qkv,
                self._partials,
                scale * LOG2_E,
                self._split_starts,
                self._splits,
                sequences,
                pages.data,
                pages.data.stride(0),
                pages.table,
                pages.table.stride(0),
                ROWS=tile.rows,
                KEYS=tile.columns,
                EXACT=self._exact,
                **sizes,
                **tile.options(self._chip.family),
            )
            _merge_splits[(kv_heads * group, sequences)](
                self._partials,
                out,
                query_starts,
                self._split_starts,
                HEAD_DIM=head_dim,
                DIMS=sizes["DIMS"],
                **options(warps=1),
            )
