"""The arithmetic of attention (online softmax), which prefill and decode share.

Attention over some of the keys is a *partial*: for each query,

    peak      the largest score, in units of log2
    total     sum(2 ** (score - peak))
    weighted  sum(2 ** (score - peak) * value)

The empty partial is (EMPTY_PEAK, 0, 0). Merging it, or visiting keys that are all masked, multiplies by
exactly 1 and adds exactly 0. So a query is unaffected by how far the other queries of its tile reach, and
keys that have left the window may be skipped or visited alike.

An MLA latent is one key for all heads, and its start is also the value. So it is read once, in two parts that are
each a power of two wide: 512 values that serve both products, and a tail of 64 that only adds to the scores.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels import ops
from shoal.kernels.gpu.attention_tiles import attention_tile, latent_tile
from shoal.kernels.gpu.dot import dot
from shoal.kernels.gpu.kv_cache import BlockLayout, kv_scales, padded, read
from shoal.kernels.gpu.tiles import GpuArch, Tile

SEGMENT = tl.constexpr(ops.SEGMENT)
EMPTY_PEAK = tl.constexpr(-1e30)  # finite, because the difference of two infinite peaks is NaN
_LOG2_E = tl.constexpr(math.log2(math.e))
_MAX_SCALAR_BLOCKS = tl.constexpr(4)  # in a tile of keys, for their ids to be loaded one by one
# Arguments that vary from call to call, and whose alignment is of no use.
UNSPECIALISED = (
    "positions",
    "sequences",
    "table",
    "table_stride",
    "lengths",
    "window",
    "sinks",
    "bias",
    "max_distance",
)


@dataclass(frozen=True)
class HeadShape:
    """The sizes of a layer's query heads and output heads, which kernels know at compile time."""

    group: int  # query heads for each KV head
    value_dim: int
    dims: int  # value_dim, padded for a tile
    tail: int  # the rest of a key after its first `dims` values, padded likewise; or 0


@dataclass(frozen=True)
class AttentionShape:
    """The sizes and types of an attention layer, which choose its kernels and their tiles."""

    layout: BlockLayout
    heads: HeadShape
    dtype: torch.dtype  # of the queries

    @staticmethod
    def of(kv_cache: ops.PagedKvCache, dtype: torch.dtype, num_heads: int, value_dim: int) -> "AttentionShape":
        layout, dims = BlockLayout.of(kv_cache), padded(value_dim)
        tail = padded(layout.head_dim - dims) if layout.head_dim > dims else 0
        return AttentionShape(layout, HeadShape(num_heads // layout.kv_heads, value_dim, dims, tail), dtype)

    @property
    def num_heads(self) -> int:
        return self.layout.kv_heads * self.heads.group

    def tile(self, arch: GpuArch, *, decode: bool, exact: bool) -> Tile:
        dtype, heads = self.dtype, self.heads
        if self.layout.latent:
            return latent_tile(arch, dtype, heads.value_dim, heads.group, decode=decode, exact=exact)
        return attention_tile(arch, dtype, heads.value_dim, decode=decode, exact=exact)


@dataclass(frozen=True)
class AttentionCall:
    """The arguments of one layer's attention, apart from its batch."""

    shape: AttentionShape
    queries: Tensor
    scale: float
    kv_cache: ops.PagedKvCache
    out: Tensor
    bias: Tensor | None = None
    sink_logits: Tensor | None = None

    @property
    def value_scale(self) -> float:
        return kv_scales(self.kv_cache)[1]

    def arguments(self) -> dict[str, object]:
        """The keyword arguments that the prefill kernel and the decode kernel both take."""
        kv_cache = self.kv_cache
        return {
            "queries": self.queries,
            "query_stride": self.queries.stride(0),
            "scale": self.scale * kv_scales(kv_cache)[0] * _LOG2_E.value,
            "pool": kv_cache.data,
            "block_stride": kv_cache.data.stride(0),
            "table": kv_cache.block_table,
            "table_stride": kv_cache.block_table.stride(0),
            "lengths": kv_cache.lengths,
            "window": kv_cache.window,
            "sinks": kv_cache.sinks,
            "bias": self.bias,
            "max_distance": 0 if self.bias is None else self.bias.shape[1] // 2,
            "LAYOUT": self.shape.layout,
            "HEADS": self.shape.heads,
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
    """Merge two partials. It is elementwise, so its bits do not depend on the shapes it is given."""
    joint_peak = tl.maximum(peak, next_peak)
    rescale, next_rescale = tl.exp2(peak - joint_peak), tl.exp2(next_peak - joint_peak)
    total = total * rescale + next_total * next_rescale
    return joint_peak, total, weighted * rescale + next_weighted * next_rescale


@triton.jit
def normalise(
    peak: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
    value_scale: tl.tensor,
    sink_logits: tl.tensor | None,
    heads: tl.tensor,
) -> tl.tensor:
    """Attention's output for those heads, from the partial over all of the keys. The empty partial gives zeros."""
    if sink_logits is not None:  # the partial of a learned sink is (its logit, 1, 0)
        _, total, weighted = merge(peak, total, weighted, tl.load(sink_logits + heads) * _LOG2_E, 1.0, 0.0)
    return weighted * (value_scale / tl.where(total == 0, 1.0, total))


@triton.jit
def _load_queries(
    queries: tl.tensor, valid: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    dims = FIRST + tl.arange(0, COUNT)[None, :]
    return tl.load(queries + dims, mask=valid & (dims < HEAD_DIM), other=0.0)


@triton.jit
def _block_offsets(
    block_table: tl.tensor,
    block_stride: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    BLOCK_TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """[KEYS]: where in the pool the block of each token from `start` on lies. It multiplies once for each block."""
    own_table, blocks = block_table + start // BLOCK_TOKENS, tl.arange(0, KEYS) // BLOCK_TOKENS
    first_id = tl.load(own_table)
    offsets = tl.full((KEYS,), 0, tl.int64) + first_id.to(tl.int64) * block_stride
    for block in tl.static_range(1, KEYS // BLOCK_TOKENS):
        block_id = tl.load(own_table + block, mask=start + block * BLOCK_TOKENS < end, other=0)
        # Given `tl.where`, Triton 3.9 would not pipeline the loads of the keys.
        offsets += (blocks == block).to(tl.int64) * ((block_id - first_id).to(tl.int64) * block_stride)
    return offsets


@triton.jit
def attend(
    queries: tl.tensor,  # [ROWS, 1]: points to each one's row
    heads: tl.tensor,  # [ROWS, 1]
    valid: tl.tensor,  # [ROWS, 1]
    positions: tl.tensor,  # [ROWS, 1], none before `first_position`. With a window, rising by at most 1 a row
    first_position: tl.tensor,
    begin: tl.tensor,  # a multiple of KEYS, and of SEGMENT if EXACT
    end: tl.tensor,  # nothing is read for keys from here on, not even their block ids
    scale: tl.tensor,  # positive, and multiplied by log2(e)
    pool: tl.tensor,  # points to this KV head's keys in block 0
    block_stride: tl.tensor,
    block_table: tl.tensor,  # points to this sequence's row
    window: tl.tensor | None,
    sinks: tl.tensor,
    bias: tl.tensor | None,
    max_distance: tl.tensor,
    CAUSAL: tl.constexpr,
    LAYOUT: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    EXACT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The partial of keys `begin` to `end`, as [ROWS, 1], [ROWS, 1] and [ROWS, HEADS.dims]. Values lack their scale."""
    tl.static_assert(SEGMENT % KEYS == 0)
    ROWS: tl.constexpr = heads.shape[0]
    HAS_FEW_BLOCKS: tl.constexpr = KEYS % LAYOUT.block_tokens == 0 and _MAX_SCALAR_BLOCKS * LAYOUT.block_tokens >= KEYS
    query_tile = _load_queries(queries + heads * LAYOUT.head_dim, valid, 0, HEADS.dims, LAYOUT.head_dim)
    if HEADS.tail > 0:
        query_tails = _load_queries(queries + heads * LAYOUT.head_dim, valid, HEADS.dims, HEADS.tail, LAYOUT.head_dim)
    empty_peak = tl.full((ROWS, 1), EMPTY_PEAK, tl.float32)
    peak = empty_peak
    total, weighted = tl.full((ROWS, 1), 0, tl.float32), tl.full(query_tile.shape, 0, tl.float32)
    past_peak, past_total, past_weighted = peak, total, weighted  # of the segments before the current one
    segment = begin // SEGMENT

    last_keys = tl.minimum(positions, end - 1) if CAUSAL else end - 1
    seen_by_all = tl.minimum(first_position + 1, end) if CAUSAL else end
    stop = end
    if window is not None:  # the loop jumps the whole tiles between the sinks and the first query's window
        window_start = tl.maximum(first_position + 1 - window, 0)
        gap_start = tl.maximum((sinks + KEYS - 1) // KEYS * KEYS, begin)
        gap = tl.maximum(window_start // KEYS * KEYS - gap_start, 0)
        stop = tl.maximum(end - gap, tl.minimum(end, gap_start))

    for visited in range(begin, stop, KEYS):
        start = visited if window is None else visited + tl.where(visited < gap_start, 0, gap)
        tokens = tl.multiple_of(start, KEYS) + tl.arange(0, KEYS)
        # Other values must be masked as they are loaded: a weight of zero would not cancel a NaN.
        written, partly_seen = tokens < end, start + KEYS > seen_by_all
        if window is not None:
            written &= (tokens >= window_start) | (tokens < sinks)
            partly_seen |= start < first_position + ROWS - window
        if HAS_FEW_BLOCKS and LAYOUT.encoding == "auto":  # quantised blocks would spill
            blocks = _block_offsets(block_table, block_stride, start, end, LAYOUT.block_tokens, KEYS)
            offsets = tl.arange(0, KEYS) % LAYOUT.block_tokens
        else:
            block_ids = tl.load(block_table + tokens // LAYOUT.block_tokens, mask=written, other=0)
            blocks = block_ids.to(tl.int64) * block_stride
            offsets = tokens % LAYOUT.block_tokens
        head_tiles, offsets = (pool + blocks)[:, None], offsets[:, None]
        keys = read(head_tiles, offsets, written[:, None], 0, HEADS.dims, LAYOUT).to(query_tile.dtype)
        if LAYOUT.latent:
            values = keys
        else:
            value_tiles = head_tiles + LAYOUT.kv_heads * LAYOUT.head_tile_size
            values = read(value_tiles, offsets, written[:, None], 0, HEADS.dims, LAYOUT).to(query_tile.dtype)

        # The mask is what the product is added to. A branch on the scores would hide from the compiler that
        # one product feeds the other, and it would then pass the weights through shared memory.
        scores = tl.full((ROWS, KEYS), 0, tl.float32)
        if partly_seen:
            seen = tokens[None, :] <= last_keys
            if window is not None:
                seen &= (tokens[None, :] > positions - window) | (tokens[None, :] < sinks)
            scores = tl.where(seen, scores, float("-inf"))
        if bias is not None:
            distances = tl.minimum(tl.maximum(tokens[None, :] - positions, -max_distance), max_distance)
            biases = tl.load(bias + heads * (2 * max_distance + 1) + max_distance + distances, mask=valid, other=0.0)
            scores += biases * (_LOG2_E / scale)
        if HEADS.tail > 0:
            key_tails = read(head_tiles, offsets, written[:, None], HEADS.dims, HEADS.tail, LAYOUT).to(query_tile.dtype)
            scores = dot(query_tails, tl.trans(key_tails), scores)
        scores = dot(query_tile, tl.trans(keys), scores)

        # One flat loop, not one for each segment, keeps the pipeline of loads full. Close a segment here and
        # not at the loop's end: Hopper is still computing `weighted` there, and would serialise its products.
        if EXACT and start // SEGMENT.value != segment:
            past_peak, past_total, past_weighted = merge(past_peak, past_total, past_weighted, peak, total, weighted)
            peak = empty_peak  # enough to start afresh, since the old sums now are rescaled by 0
        segment = tl.cast(start // SEGMENT.value, tl.int32)

        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True) * scale)
        weights = tl.exp2(tl.fma(scores, scale, -new_peak))
        rescale = tl.exp2(peak - new_peak)
        peak = new_peak
        total = total * rescale + tl.sum(weights, 1, keep_dims=True)
        weighted = dot(weights.to(values.dtype), values, weighted * rescale)

    if EXACT:
        peak, total, weighted = merge(past_peak, past_total, past_weighted, peak, total, weighted)
    return peak, total, weighted
