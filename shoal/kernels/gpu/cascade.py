"""Cascade attention: decoding sequences that share a prefix read its keys and values once.

Splits (see decode.py) that cover the same positions of the same blocks form *groups*. One program computes a whole
group, with its members' query heads as the rows of one tile. Each member's partial goes where it would have gone alone,
so the merge is the same, and in exact mode so are the bits.

    sequence 0   [A] [B] [c]         groups   A: sequences 0, 1, 2
    sequence 1   [A] [B] [d] [e]              B: sequences 0, 1
    sequence 2   [A] [f]             alone    c, d, e, f

The groups are found on the device, once for each step, from the block table alone.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.gpu.pdl import wait_for_inputs
from shoal.kernels.gpu.softmax import SEGMENT
from shoal.kernels.gpu.splits import BEGIN, END, IS_GROUPED, MAX_SEQUENCES, REQ_INDEX, SPLIT_FIELDS, SplitTable
from shoal.kernels.gpu.tiles import options, power_of_two
from shoal.kernels.ops import PagedKvCache

_PROGRAMS_PER_SEQUENCE = 8


class SplitGroups(NamedTuple):
    """The groups of a split table. Their order may vary from run to run, and changes no result."""

    num_groups: Tensor  # [1] int32
    members: Tensor  # [at least num_groups, the most members] int32: splits, and then -1


@triton.jit(do_not_specialize=["split_starts", "sequences", "table", "table_stride"])
def _group_splits(
    split_starts: tl.tensor,
    splits: tl.tensor,
    sequences: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    num_groups: tl.tensor,
    members: tl.tensor,
    BLOCK_TOKENS: tl.constexpr,
    MEMBERS: tl.constexpr,
    MEMBER_LANES: tl.constexpr,
    EXACT: tl.constexpr,
) -> None:
    """One program compares some splits of one sequence with every sequence's split of the same index.

    Equal splits are grouped in the order of their sequences, and a group's first member lists it.
    """
    wait_for_inputs()
    sequence, lanes = tl.program_id(0), tl.arange(0, MAX_SEQUENCES)
    firsts = tl.load(split_starts + lanes, mask=lanes < sequences, other=0)
    counts = tl.load(split_starts + lanes + 1, mask=lanes < sequences, other=0) - firsts
    own_first = tl.load(split_starts + sequence)
    for index in range(tl.program_id(1), tl.load(split_starts + sequence + 1) - own_first, tl.num_programs(1)):
        own, others = splits + (own_first + index) * SPLIT_FIELDS, splits + (firsts + index) * SPLIT_FIELDS
        begin, end = tl.load(own + BEGIN), tl.load(own + END)
        same = tl.load(others + BEGIN, mask=index < counts, other=-1) == begin
        same &= tl.load(others + END, mask=index < counts, other=-1) == end
        own_table = table + tl.load(own + REQ_INDEX).to(tl.int64) * table_stride
        tables = table + tl.load(others + REQ_INDEX, mask=index < counts, other=0).to(tl.int64) * table_stride
        last_block = (end - 1) // BLOCK_TOKENS
        same &= tl.load(tables + last_block, mask=same, other=-1) == tl.load(own_table + last_block)
        # Most splits are ruled out by their last block. A group's program has no registers to merge segments in.
        if tl.sum(same.to(tl.int32)) > 1 and (not EXACT or end - begin <= SEGMENT):
            is_candidate = same
            for block in range(begin // BLOCK_TOKENS, last_block):
                same &= tl.load(tables + block, mask=is_candidate, other=-1) == tl.load(own_table + block)
            ranks = tl.cumsum(same.to(tl.int32)) - 1
            own_rank = tl.sum(tl.where(lanes == sequence, ranks, 0))
            is_member = same & (ranks // MEMBERS == own_rank // MEMBERS)
            size = tl.sum(is_member.to(tl.int32))
            if (size > 1) & (own_rank % MEMBERS == 0):
                group = members + tl.atomic_add(num_groups, 1, sem="relaxed") * MEMBERS
                tl.store(group + ranks - own_rank, firsts + index, mask=is_member)
                unused = tl.arange(0, MEMBER_LANES)
                tl.store(group + unused, -1, mask=(unused >= size) & (unused < MEMBERS))
                tl.store(others + IS_GROUPED, 1, mask=is_member)


def group_splits(table: SplitTable, kv_cache: PagedKvCache, max_members: int, *, exact: bool) -> SplitGroups:
    """Find the table's groups, and mark their members in it. The layer must have no sliding window."""
    groups = SplitGroups(table.splits.new_zeros(1), table.splits.new_empty((len(table.splits) // 2, max_members)))
    _group_splits[(table.sequences, _PROGRAMS_PER_SEQUENCE)](
        table.split_starts,
        table.splits,
        table.sequences,
        kv_cache.block_table,
        kv_cache.block_table.stride(0),
        *groups,
        BLOCK_TOKENS=kv_cache.data.shape[3],
        MEMBERS=max_members,
        MEMBER_LANES=power_of_two(max_members),
        EXACT=exact,
        **options(warps=4),
    )
    return groups
