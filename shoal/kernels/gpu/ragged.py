"""Dividing a ragged batch into tiles, none of which spans two sequences, without reading its lengths on the host.

A row has GROUP items, and a tile has ROWS items. A batch has at most `rows * GROUP // ROWS + sequences` tiles.
"""

import triton
import triton.language as tl

_SEARCH_WIDTH = tl.constexpr(256)


@triton.jit
def first_tile(first_row: tl.tensor, sequence: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """The index of a sequence's first tile. Allowing each sequence one spare tile avoids a running sum."""
    return first_row * GROUP // ROWS + sequence


@triton.jit
def sequence_of_tile(
    tile: tl.tensor,
    query_start_loc: tl.tensor,
    sequences: tl.tensor,
    skipped_rows: tl.tensor,  # the batch is taken to begin after these
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """The sequence that a tile belongs to: the last one whose first tile is not after it."""
    started = 0
    for first in range(0, sequences, _SEARCH_WIDTH):
        candidates = first + tl.arange(0, _SEARCH_WIDTH)
        valid = candidates < sequences
        first_rows = tl.maximum(tl.load(query_start_loc + candidates, mask=valid, other=0) - skipped_rows, 0)
        started += tl.sum((valid & (first_tile(first_rows, candidates, GROUP, ROWS) <= tile)).to(tl.int32))
    return started - 1
