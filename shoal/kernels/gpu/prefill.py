"""Prefill attention, for the sequences that have several rows in a step.

A tile's rows are consecutive (token, query head) pairs of one sequence and one KV head. So each key is read
once for its whole group of query heads, and a group of any size fills the tile.
"""

from collections.abc import Sequence

import triton
import triton.language as tl

from shoal.kernels.attention import LongPrefill
from shoal.kernels.gpu.pdl import wait_for_inputs
from shoal.kernels.gpu.ragged import first_tile, sequence_of_tile
from shoal.kernels.gpu.softmax import UNSPECIALISED, AttentionCall, attend, normalise
from shoal.kernels.gpu.tiles import GpuInfo
from shoal.kernels.ops import ForwardBatch


@triton.jit(
    do_not_specialize=[*UNSPECIALISED, "sink_logits", "req_indices", "query_start_loc", "long_rows", "long_seq_len"]
)
def _prefill(
    out: tl.tensor,
    value_scale: tl.tensor,
    sink_logits: tl.tensor | None,
    positions: tl.tensor,
    req_indices: tl.tensor,
    query_start_loc: tl.tensor,
    sequences: tl.tensor,
    long_rows: tl.tensor,  # a sequence with at least these rows and at most `long_seq_len` tokens is skipped
    long_seq_len: tl.tensor,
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
    """One program computes one tile for one KV head."""
    wait_for_inputs()
    GROUP: tl.constexpr = HEADS.group
    # Late tiles see the most keys, so they start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, kv_head = program // LAYOUT.kv_heads, program % LAYOUT.kv_heads
    sequence = sequence_of_tile(tile, query_start_loc, sequences, 0, GROUP, ROWS)
    first_row = tl.load(query_start_loc + sequence)
    length = tl.load(query_start_loc + sequence + 1) - first_row
    first_pair = (tile - first_tile(first_row, sequence, GROUP, ROWS)) * ROWS
    is_own = (length > 1) & (first_pair < length * GROUP)  # a single row is left to decode
    req_index = tl.load(req_indices + first_row, mask=is_own, other=-1).to(tl.int64)
    cached = tl.load(positions + first_row, mask=is_own, other=0)
    if (req_index < 0) | ((length >= long_rows) & (cached + length <= long_seq_len)):
        return

    pairs = first_pair + tl.arange(0, ROWS)[:, None]
    tokens, heads = pairs // GROUP, kv_head * GROUP + pairs % GROUP
    rows = (first_row + tokens).to(tl.int64)
    if lengths is None:
        end = cached + tl.minimum((first_pair + ROWS - 1) // GROUP + 1, length)
    else:
        end = tl.load(lengths + req_index)
    peak, total, weighted = attend(
        queries + rows * query_stride,
        heads,
        tokens < length,
        cached + tokens,
        cached + first_pair // GROUP,
        tl.full((), 0, tl.int32),
        end,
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
    dims = tl.arange(0, HEADS.dims)[None, :]
    own_out = out + (rows * GROUP * LAYOUT.kv_heads + heads) * HEADS.value_dim + dims
    attended = normalise(peak, total, weighted, value_scale, sink_logits, heads)
    tl.store(own_out, attended, mask=(tokens < length) & (dims < HEADS.value_dim))


def prefill(
    gpu: GpuInfo, call: AttentionCall, batch: ForwardBatch, skipped: Sequence[LongPrefill], *, exact: bool
) -> None:
    """Launch attention for the sequences that have several rows. It leaves the other rows of the output alone.

    `skipped` must be all the sequences that have at least some number of rows and at most some number of tokens.
    """
    sequences = batch.query_start_loc.shape[0] - 1
    tile = call.shape.tile(gpu.arch, decode=False, exact=exact)
    tiles = call.out.shape[0] * call.shape.heads.group // tile.rows + sequences
    _prefill[(tiles * call.shape.layout.kv_heads,)](
        call.out,
        call.value_scale,
        call.sink_logits,
        batch.positions,
        batch.req_indices,
        batch.query_start_loc,
        sequences,
        min((each.rows.stop - each.rows.start for each in skipped), default=0),
        max((each.seq_len for each in skipped), default=0),
        **call.arguments(),
        ROWS=tile.rows,
        KEYS=tile.columns,
        EXACT=exact,
        **tile.options(gpu.arch),
    )
