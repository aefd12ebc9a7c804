"""The arithmetic of attention, which prefill and decode share.

Attention over some of the keys is a *partial*: for each query,

    peak      the largest score, in units of log2
    total     sum(2 ** (score - peak))
    weighted  sum(2 ** (score - peak) * value)

The empty partial is (EMPTY_PEAK, 0, 0). Merging it, or visiting keys that are all masked, multiplies by
exactly 1 and adds exactly 0. So a query is unaffected by how far the other queries of its tile reach.
"""

import math

import triton
import triton.language as tl

from shoal.kernels import ops
from shoal.kernels.gpu.dot import dot
from shoal.kernels.gpu.tiles import power_of_two

SEGMENT = tl.constexpr(ops.SEGMENT)
EMPTY_PEAK = tl.constexpr(-1e30)  # finite, because the difference of two infinite peaks is NaN
LOG2_E = math.log2(math.e)


def head_constants(pages: ops.Pages, width: int) -> dict[str, int]:
    """The compile-time sizes of attention whose output has `width` columns."""
    _, _, kv_heads, tokens_per_block, head_dim = pages.data.shape
    return {
        "KV_HEADS": kv_heads,
        "GROUP": width // (kv_heads * head_dim),
        "PAGE": tokens_per_block,
        "HEAD_DIM": head_dim,
        "DIMS": max(16, power_of_two(head_dim)),
    }


@triton.jit
def merge(
    peak: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
    next_peak: tl.tensor,
    next_total: tl.tensor,
    next_weighted: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Join two partials. It is elementwise, so its bits do not depend on the shapes it is given."""
    joint_peak = tl.maximum(peak, next_peak)
    share, next_share = tl.exp2(peak - joint_peak), tl.exp2(next_peak - joint_peak)
    total = total * share + next_total * next_share
    return joint_peak, total, weighted * share + next_weighted * next_share


@triton.jit
def normalise(total: tl.tensor, weighted: tl.tensor) -> tl.tensor:
    return weighted * (1.0 / total)


@triton.jit
def attend(
    queries: tl.tensor,  # [ROWS, DIMS], zero past HEAD_DIM
    positions: tl.tensor,  # [ROWS, 1]: the last key that each query sees
    seen_by_all: tl.tensor,  # keys before this one need no mask
    begin: tl.tensor,  # a multiple of KEYS, and of SEGMENT if EXACT
    end: tl.tensor,  # nothing is read for keys from here on, not even their slots
    scale: tl.tensor,  # positive, and multiplied by LOG2_E
    pool: tl.tensor,  # points to this KV head's keys in slot 0
    slot_stride: tl.tensor,
    page_table: tl.tensor,  # points to this sequence's row
    KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    EXACT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The partial of keys `begin` to `end`, as [ROWS, 1], [ROWS, 1] and [ROWS, DIMS]."""
    tl.static_assert(SEGMENT % KEYS == 0)
    dims = tl.arange(0, queries.shape[1])[None, :]
    empty_peak = tl.full(positions.shape, EMPTY_PEAK, tl.float32)
    peak = empty_peak
    total, weighted = tl.full(positions.shape, 0, tl.float32), tl.full(queries.shape, 0, tl.float32)
    past_peak, past_total, past_weighted = peak, total, weighted  # of the segments before the current one

    for start in range(begin, end, KEYS):
        tokens = tl.multiple_of(start, KEYS) + tl.arange(0, KEYS)
        slots = tl.load(page_table + tokens // PAGE, mask=tokens < end, other=0)
        key_pointers = pool + (slots.to(tl.int64) * slot_stride + tokens % PAGE * HEAD_DIM)[:, None] + dims
        # Unwritten values must be masked as they are loaded: a weight of zero would not cancel a NaN.
        written = (tokens < end)[:, None] & (dims < HEAD_DIM)
        keys = tl.load(key_pointers, mask=written, other=0.0)
        values = tl.load(key_pointers + KV_HEADS * PAGE * HEAD_DIM, mask=written, other=0.0)

        # The mask is what the product is added to. A branch on the scores would hide from the compiler that
        # one product feeds the other, and it would then pass the weights through shared memory.
        mask = tl.full((queries.shape[0], KEYS), 0, tl.float32)
        if start + KEYS > seen_by_all:
            mask = tl.where(tokens[None, :] <= positions, 0.0, float("-inf"))
        scores = dot(queries, tl.trans(keys), mask)

        # One flat loop, not one for each segment, keeps the pipeline of loads full. Close a segment here and
        # not at the loop's end: Hopper is still computing `weighted` there, and would serialise its products.
        if EXACT and start % SEGMENT.value == 0:
            past_peak, past_total, past_weighted = merge(past_peak, past_total, past_weighted, peak, total, weighted)
            peak = empty_peak  # enough to start afresh, since the old sums now get a share of 0

        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True) * scale)
        weights = tl.exp2(tl.fma(scores, scale, -new_peak))
        share = tl.exp2(peak - new_peak)
        peak = new_peak
        total = total * share + tl.sum(weights, 1, keep_dims=True)
        weighted = dot(weights.to(values.dtype), values, weighted * share)

    if EXACT:
        peak, total, weighted = merge(past_peak, past_total, past_weighted, peak, total, weighted)
    return peak, total, weighted
