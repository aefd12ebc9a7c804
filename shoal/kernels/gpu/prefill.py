"""Attention for the sequences that have several rows in a step.

A tile's rows are consecutive (token, query head) pairs of one sequence and one KV head. So each key is read
once for its whole group of query heads, and a group of any size fills the tile.
"""

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.gpu.softmax import LOG2_E, attend, head_constants, normalise
from shoal.kernels.gpu.tiles import Chip, attention_tile
from shoal.kernels.ops import Batch, Pages

_SEARCH_WIDTH = tl.constexpr(256)


@triton.jit
def _first_tile(first_row: tl.tensor, sequence: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """Allowing each sequence one spare tile numbers the tiles without a running sum."""
    return first_row * GROUP // ROWS + sequence


@triton.jit
def _owner(
    tile: tl.tensor, query_starts: tl.tensor, sequences: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """The last sequence that starts at or before this tile."""
    started = 0
    for first in range(0, sequences, _SEARCH_WIDTH):
        candidates = first + tl.arange(0, _SEARCH_WIDTH)
        real = candidates < sequences
        first_rows = tl.load(query_starts + candidates, mask=real, other=0)
        started += tl.sum((real & (_first_tile(first_rows, candidates, GROUP, ROWS) <= tile)).to(tl.int32))
    return started - 1


@triton.jit(do_not_specialize=["positions", "seats", "query_starts", "sequences", "table", "table_stride"])
def _prefill(
    qkv: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    positions: tl.tensor,
    seats: tl.tensor,
    query_starts: tl.tensor,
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
    # Late tiles see the most keys, so they start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, kv_head = program // KV_HEADS, program % KV_HEADS
    sequence = _owner(tile, query_starts, sequences, GROUP, ROWS)
    first_row = tl.load(query_starts + sequence)
    length = tl.load(query_starts + sequence + 1) - first_row
    first_pair = (tile - _first_tile(first_row, sequence, GROUP, ROWS)) * ROWS
    if (length == 1) | (first_pair >= length * GROUP):  # a single row is padding, or is left to decode
        return

    pairs = first_pair + tl.arange(0, ROWS)[:, None]
    tokens, heads = pairs // GROUP, kv_head * GROUP + pairs % GROUP
    rows = (first_row + tokens).to(tl.int64)
    dims = tl.arange(0, DIMS)[None, :]
    real = (tokens < length) & (dims < HEAD_DIM)
    queries = tl.load(qkv + (rows * (GROUP + 2) * KV_HEADS + heads) * HEAD_DIM + dims, mask=real, other=0.0)

    cached = tl.load(positions + first_row)
    _, total, weighted = attend(
        queries,
        cached + tokens,
        cached + first_pair // GROUP + 1,
        0,
        cached + tl.minimum((first_pair + ROWS - 1) // GROUP + 1, length),
        scale,
        pool + kv_head * PAGE * HEAD_DIM,
        slot_stride,
        table + tl.load(seats + first_row).to(tl.int64) * table_stride,
        KV_HEADS,
        PAGE,
        HEAD_DIM,
        KEYS,
        EXACT,
    )
    tl.store(out + (rows * GROUP * KV_HEADS + heads) * HEAD_DIM + dims, normalise(total, weighted), mask=real)


def prefill(chip: Chip, qkv: Tensor, scale: float, batch: Batch, pages: Pages, out: Tensor, *, exact: bool) -> None:
    rows, width = out.shape
    sequences = batch.query_starts.shape[0] - 1
    heads = head_constants(pages, width)
    tile = attention_tile(chip.family, qkv.dtype, heads["HEAD_DIM"], decode=False, exact=exact)
    tiles = rows * heads["GROUP"] // tile.rows + sequences
    _prefill[(tiles * heads["KV_HEADS"],)](
        qkv,
        out,
        scale * LOG2_E,
        batch.positions,
        batch.seats,
        batch.query_starts,
        sequences,
        pages.data,
        pages.data.stride(0),
        pages.table,
        pages.table.stride(0),
        ROWS=tile.rows,
        KEYS=tile.columns,
        EXACT=exact,
        **heads,
        **tile.options(chip.family),
    )
