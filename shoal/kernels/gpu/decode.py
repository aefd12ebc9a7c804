"""Decode attention (split-KV, or flash decoding), for the sequences that have one row in a step.

One query cannot fill a GPU, so its context is cut into *splits*. Once for each step and cache group, kernels plan the
splits (splits.py) and group those that several sequences share (cascade.py). For each layer, kernels then compute a
partial for each split (see softmax.py), and merge the partials from left to right. No grid depends on a context's
length, so all of them can be captured in a graph.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.gpu.cascade import SplitGroups, group_splits
from shoal.kernels.gpu.pdl import wait_for_inputs
from shoal.kernels.gpu.softmax import EMPTY_PEAK, UNSPECIALISED, AttentionCall, AttentionShape, attend, merge, normalise
from shoal.kernels.gpu.splits import (
    BEGIN,
    END,
    IS_GROUPED,
    MAX_SEQUENCES,
    REQ_INDEX,
    ROW,
    SPLIT_FIELDS,
    WIDEST_TILE,
    SplitTable,
    plan_splits,
    split_evenly,
)
from shoal.kernels.gpu.tiles import GpuInfo, Tile, ceil_div, options
from shoal.kernels.ops import ForwardBatch, PagedKvCache

_MAX_SPLITS = 1 << 16
_PROGRAMS_PER_SM = 8  # a few waves, so that the last, partly filled one costs little
_LATENT_PROGRAMS_PER_SM = 4  # their partials are large
_GROUP_PROGRAMS_PER_SM = 2  # one wave, since most steps have no groups
_MIN_GROUPED_SEQUENCES = 4  # in a smaller batch, groups seldom repay one more launch for each layer
_PARTIAL_EXTRA = tl.constexpr(8)  # floats after a partial's weighted values: peak, total, and alignment
_MERGE_UNROLL = tl.constexpr(8)


@triton.jit(do_not_specialize=[*UNSPECIALISED, "count"])
def _attend_splits(
    partials: tl.tensor,  # [splits, heads, value_dim + _PARTIAL_EXTRA]
    count: tl.tensor,  # points to the number of splits, or of groups
    splits: tl.tensor,
    members: tl.tensor | None,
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
    """Compute the partials of the splits that are in no group or, given `members`, of the groups.

    One program takes one KV head of a group; or of a split, and one tile of its query heads. Where those need several
    tiles, their programs start together, and so find the same keys in L2.
    """
    wait_for_inputs()
    tl.static_assert(WIDEST_TILE % KEYS == 0)
    MEMBERS: tl.constexpr = ROWS // HEADS.group
    kv_head = tl.program_id(0) % LAYOUT.kv_heads
    first_pair = tl.program_id(0) // LAYOUT.kv_heads * ROWS if members is None else 0
    pairs = first_pair + tl.arange(0, ROWS)[:, None]  # of a member and a query head
    member, heads = pairs // HEADS.group, kv_head * HEADS.group + (pairs if members is None else pairs % HEADS.group)
    dims = tl.arange(0, HEADS.dims)[None, :]

    # Addresses hoisted out of this loop would take the registers that the sums need.
    for item in tl.range(tl.program_id(1), tl.load(count), tl.num_programs(1), disable_licm=True):
        if members is None:
            fields, split, valid = splits + item * SPLIT_FIELDS, item, member == 0
            row = tl.load(fields + ROW)
        else:
            fields = splits + tl.load(members + item * MEMBERS) * SPLIT_FIELDS
            split = tl.load(members + item * MEMBERS + member, mask=member < MEMBERS, other=-1)
            valid = split >= 0
            row = tl.load(splits + split * SPLIT_FIELDS + ROW, mask=valid, other=0)
        req_index, begin, end = tl.load(fields + REQ_INDEX), tl.load(fields + BEGIN), tl.load(fields + END)
        # Every query sees all of its split, so without a window only a bias depends on the members' own positions.
        position = tl.load(positions + row) if members is None or bias is not None else end - 1
        if members is not None or tl.load(fields + IS_GROUPED) == 0:
            peak, total, weighted = attend(
                queries + row.to(tl.int64) * query_stride,
                heads,
                valid,
                tl.full((ROWS, 1), 0, tl.int32) + position,
                position if members is None else end - 1,
                begin,
                end,
                scale,
                pool + kv_head * LAYOUT.head_tile_size,
                block_stride,
                table + req_index.to(tl.int64) * table_stride,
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
    wait_for_inputs()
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


class DecodePlan(NamedTuple):
    """A split table, with its groups if they are looked for."""

    table: SplitTable
    num_splits: Tensor  # [1] int32: the last of its `split_starts`, sliced once for all layers
    groups: SplitGroups | None = None


class DecodeAttention:
    """Launches split-KV decode attention. The partials pass through `scratch`, whose address graphs may keep."""

    def __init__(self, gpu: GpuInfo, scratch: Tensor, *, exact: bool, max_splits: int = _MAX_SPLITS) -> None:
        self._gpu = gpu
        self._exact = exact
        self._partials = scratch.view(torch.float32)
        self._max_splits = max_splits

    def plan(self, shape: AttentionShape, batch: ForwardBatch, kv_cache: PagedKvCache) -> tuple[DecodePlan, ...]:
        """Split the contexts of the batch's one-row sequences. Most batches need one split table."""
        capacity = min(self._partials.shape[0] // split_floats(shape), self._max_splits)
        programs = _LATENT_PROGRAMS_PER_SM if shape.layout.latent else _PROGRAMS_PER_SM
        target_splits = ceil_div(programs * self._gpu.num_sms, self._programs_per_split(shape))
        seqs_per_table = min(capacity, MAX_SEQUENCES.value)
        max_members = self._group_tile(shape).rows // shape.heads.group if kv_cache.window is None else 1

        plans = []
        for first in range(0, batch.query_start_loc.shape[0] - 1, seqs_per_table):
            starts = batch.query_start_loc[first : first + seqs_per_table + 1]
            may_group = max_members > 1 and starts.shape[0] > _MIN_GROUPED_SEQUENCES
            table = plan_splits(
                batch, starts, kv_cache, target_splits, capacity, exact=self._exact, for_groups=may_group
            )
            groups = group_splits(table, kv_cache, max_members, exact=self._exact) if may_group else None
            plans.append(DecodePlan(table, table.split_starts[-1:], groups))
        return tuple(plans)

    def plan_evenly(self, batch: ForwardBatch, split_starts: Tensor) -> DecodePlan:
        """Split each context into as many equal parts as the caller chose: no more than `max_splits` in all."""
        table = split_evenly(batch, split_starts, self._max_splits, min(self._max_splits, _MAX_SPLITS - 1))
        return DecodePlan(table, split_starts[-1:])

    def _tile(self, shape: AttentionShape) -> Tile:
        return shape.tile(self._gpu.arch, decode=True, exact=self._exact)

    def _group_tile(self, shape: AttentionShape) -> Tile:
        """Exact mode's tile in either mode: it is the one with the most rows that suits a short run of keys."""
        return shape.tile(self._gpu.arch, decode=True, exact=True)

    def _programs_per_split(self, shape: AttentionShape) -> int:
        return shape.layout.kv_heads * ceil_div(shape.heads.group, self._tile(shape).rows)

    def run(self, call: AttentionCall, positions: Tensor, plan: DecodePlan) -> None:
        """Compute a partial for each of the plan's splits, then merge each sequence's partials into its output."""
        shape, (table, num_splits, groups) = call.shape, plan

        def attend_splits(grid: tuple[int, int], tile: Tile, count: Tensor, members: Tensor | None) -> None:
            _attend_splits[grid](
                self._partials,
                count,
                table.splits,
                members,
                positions,
                **call.arguments(),
                ROWS=tile.rows,
                KEYS=tile.columns,
                EXACT=self._exact and members is None,  # which matters only in a split of several segments
                **tile.options(self._gpu.arch),
            )

        if groups is not None:
            width = ceil_div(_GROUP_PROGRAMS_PER_SM * self._gpu.num_sms, shape.layout.kv_heads)
            attend_splits((shape.layout.kv_heads, width), self._group_tile(shape), *groups)
        attend_splits((self._programs_per_split(shape), table.grid_width), self._tile(shape), num_splits, None)
        _merge_splits[(shape.num_heads, table.sequences)](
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
