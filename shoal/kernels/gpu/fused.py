"""Long prefills by torch's fused attention, on keys and values that are gathered into the scratch memory.

It takes one sequence at a time, needs its lengths on the host, and sums in an order of its own. So it serves neither
captured steps nor exact mode.
"""

import warnings

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from shoal.kernels.attention import MAX_UNABSORBED_DIM, LatentProjections, LongPrefill
from shoal.kernels.gpu.kv_cache import BlockLayout, kv_scales, read
from shoal.kernels.gpu.pdl import wait_for_inputs
from shoal.kernels.gpu.rope import rotate_head_ends
from shoal.kernels.gpu.tiles import ceil_div, options
from shoal.kernels.ops import ForwardBatch, PagedKvCache

# cuDNN builds a kernel for each new pair of lengths, and torch's unfused attention holds all the scores at once.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
_TILE = 4096  # values
_ALIGNMENT = 64  # values


@triton.jit(do_not_specialize=["tokens", "req_index", "table", "table_stride"])
def _gather(
    dense: tl.tensor,  # [tokens, halves * kv_heads, head_dim]
    tokens: tl.tensor,
    req_index: tl.tensor,  # points to it
    pool: tl.tensor,
    block_stride: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One program dequantises and copies some tokens of one key head or value head."""
    wait_for_inputs()
    HEADS: tl.constexpr = 1 if LAYOUT.latent else 2 * LAYOUT.kv_heads
    token, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1)
    valid, dims = token < tokens, tl.arange(0, LAYOUT.dims)[None, :]
    own_table = table + tl.load(req_index).to(tl.int64) * table_stride
    block_ids = tl.load(own_table + token // LAYOUT.block_tokens, mask=valid, other=0).to(tl.int64)
    head_tiles = pool + block_ids * block_stride + head * LAYOUT.head_tile_size
    x = read(head_tiles, token % LAYOUT.block_tokens, valid, 0, LAYOUT.dims, LAYOUT)
    if LAYOUT.encoding != "auto":
        x = x.to(tl.float32) * tl.where(head < LAYOUT.kv_heads, key_scale, value_scale)
    tl.store(dense + (token * HEADS + head) * LAYOUT.head_dim + dims, x, mask=valid & (dims < LAYOUT.head_dim))


def _attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Causal attention on [heads, tokens, head_dim] tensors, whose queries are those of the last tokens."""
    from torch.nn.attention.bias import causal_lower_right  # which imports torch's compiler, and so takes seconds

    mask = causal_lower_right(1, 1)  # its constructor allocates eight unused bytes for each pair of a query and a key
    mask.seq_len_q, mask.seq_len_kv = queries.shape[1], keys.shape[1]
    is_grouped = len(queries) != len(keys)
    with sdpa_kernel(_BACKENDS):
        return F.scaled_dot_product_attention(
            queries[None], keys[None], values[None], mask, scale=scale, enable_gqa=is_grouped
        )[0]


class FusedPrefill:
    """Runs long prefills by torch's fused attention. `scratch` is used only within a call."""

    def __init__(self, dtype: torch.dtype, scratch: Tensor) -> None:
        self._scratch = scratch[: len(scratch) // dtype.itemsize * dtype.itemsize].view(dtype)

    def max_seq_len(self, kv_cache: PagedKvCache) -> int:
        """The longest sequence that fits the scratch memory; or 0 for a layer that is not plain causal attention."""
        if kv_cache.window is not None or kv_cache.lengths is not None:
            return 0
        _, halves, kv_heads, _, _ = kv_cache.data.shape
        one_head = 2 * MAX_UNABSORBED_DIM if kv_cache.is_latent else 0
        return (len(self._scratch) - _ALIGNMENT) // (halves * kv_heads * kv_cache.head_dim + one_head)

    def has_kernel(self, kv_cache: PagedKvCache, num_heads: int) -> bool:
        """Whether torch has a fused kernel for this layer on this device, both for a first chunk and for later ones."""
        kv_heads = num_heads if kv_cache.is_latent else kv_cache.data.shape[2]
        head_dim = MAX_UNABSORBED_DIM if kv_cache.is_latent else kv_cache.head_dim
        queries, keys = (self._scratch.new_zeros(heads, 16, head_dim) for heads in (num_heads, kv_heads))
        try:
            with warnings.catch_warnings(action="ignore"):  # one for each kernel that it rules out
                for rows in (16, 8):
                    _attend(queries[:, :rows], keys, keys, 1.0)
        except RuntimeError:
            return False
        return True

    def run(
        self, prefill: LongPrefill, batch: ForwardBatch, qkv: Tensor, kv_cache: PagedKvCache, out: Tensor, scale: float
    ) -> None:
        """`AttentionBackend.run`, for one sequence."""
        keys, values = self._gather(prefill, batch, kv_cache).transpose(0, 1).chunk(2)
        queries, attended = (x[prefill.rows, : out.shape[1]].unflatten(1, (-1, kv_cache.head_dim)) for x in (qkv, out))
        attended.copy_(_attend(queries.transpose(0, 1), keys, values, scale).transpose(0, 1))

    def run_unabsorbed(
        self,
        prefill: LongPrefill,
        batch: ForwardBatch,
        queries: Tensor,
        projections: LatentProjections,
        kv_cache: PagedKvCache,
        out: Tensor,
        scale: float,
    ) -> None:
        """`AttentionBackend.run_unabsorbed`, for one sequence and for as many heads at a time as fit."""
        w_uk, w_uv, rotary = projections
        (num_heads, value_dim, latent_dim), nope_dim = w_uv.shape, w_uk.shape[2]
        queries, out = (x[prefill.rows].unflatten(1, (num_heads, -1)) for x in (queries, out))
        rotate_head_ends(queries, rotary, batch.positions[prefill.rows])
        cached = self._gather(prefill, batch, kv_cache)
        latents, key_ends = cached[:, 0].tensor_split([latent_dim], dim=1)

        # FlashAttention wants values as wide as keys. Whatever their surplus holds reaches only the output's surplus.
        free = self._scratch[cached.numel() + -cached.numel() % _ALIGNMENT :]
        shape = 2, prefill.seq_len, queries.shape[2]
        head_size = shape[0] * shape[1] * shape[2]
        at_once = ceil_div(num_heads, ceil_div(num_heads, len(free) // head_size))
        for first in range(0, num_heads, at_once):
            heads, count = slice(first, first + at_once), min(at_once, num_heads - first)
            keys, values = free[: count * head_size].view(count, *shape).unbind(1)
            torch.bmm(latents.expand(count, -1, -1), w_uk[heads], out=keys[..., :nope_dim])
            keys[..., nope_dim:] = key_ends
            torch.bmm(latents.expand(count, -1, -1), w_uv[heads].mT, out=values[..., :value_dim])
            attended = _attend(queries[:, heads].transpose(0, 1), keys, values, scale)
            out[:, heads] = attended[..., :value_dim].transpose(0, 1)

    def _gather(self, prefill: LongPrefill, batch: ForwardBatch, kv_cache: PagedKvCache) -> Tensor:
        """The sequence's key heads and then its value heads, [seq_len, halves * kv_heads, head_dim], in the scratch."""
        layout = BlockLayout.of(kv_cache)
        heads, tile_rows = kv_cache.data.shape[1] * layout.kv_heads, ceil_div(_TILE, layout.dims)
        dense = self._scratch[: prefill.seq_len * heads * layout.head_dim].view(prefill.seq_len, heads, -1)
        _gather[(ceil_div(prefill.seq_len, tile_rows), heads)](
            dense,
            prefill.seq_len,
            batch.req_indices[prefill.rows],
            kv_cache.data,
            kv_cache.data.stride(0),
            kv_cache.block_table,
            kv_cache.block_table.stride(0),
            *kv_scales(kv_cache),
            LAYOUT=layout,
            ROWS=tile_rows,
            **options(warps=4),
        )
        return dense
