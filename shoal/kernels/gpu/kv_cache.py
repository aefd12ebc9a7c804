"""The paged KV cache in Triton: where a token lies in its block, and how it is read and written in each encoding.

A *head tile* is one head's keys, values or latents in one block: [tokens_per_block, width]. Its tokens are its rows,
except in NVFP4. There all the codes come first and then all the scales, which keeps each token's codes aligned.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from shoal.kernels.gpu.encoding import NVFP4_GROUP, decode_fp4, decode_fp8, decode_nvfp4, encode_fp8, encode_nvfp4
from shoal.kernels.gpu.tiles import power_of_two
from shoal.kernels.ops import PagedKvCache


@dataclass(frozen=True)
class BlockLayout:
    """The layout of a layer's blocks, which kernels know at compile time. Its fields are the compiler's cache key."""

    latent: bool
    encoding: str
    kv_heads: int
    block_tokens: int  # tokens per block
    head_dim: int
    dims: int  # head_dim, padded for a tile
    width: int  # stored items for one head of one token
    head_tile_size: int  # block_tokens * width

    @staticmethod
    def of(kv_cache: PagedKvCache) -> "BlockLayout":
        _, halves, kv_heads, block_tokens, width = kv_cache.data.shape
        head_dim = kv_cache.head_dim
        return BlockLayout(
            halves == 1,
            kv_cache.encoding,
            kv_heads,
            block_tokens,
            head_dim,
            padded(head_dim),
            width,
            block_tokens * width,
        )


def padded(size: int) -> int:
    """A size rounded up for a tile: a power of two, and at least the 16 that `tl.dot` and NVFP4 groups need."""
    return max(16, power_of_two(size))


@triton.jit
def _nvfp4_starts(offsets: tl.tensor, LAYOUT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where in a head tile these tokens' codes start, and where their scales start."""
    CODES: tl.constexpr = LAYOUT.head_dim // 2
    return offsets * CODES, LAYOUT.block_tokens * CODES + offsets * (LAYOUT.width - CODES)


@triton.jit
def read(
    head_tiles: tl.tensor,  # [tokens, 1]: pointers
    offsets: tl.tensor,  # [tokens, 1]: within the block
    valid: tl.tensor,  # [tokens, 1]
    FIRST: tl.constexpr,  # a multiple of 16
    COUNT: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Load [tokens, COUNT] values from FIRST on, without the layer's scale. What is not valid or in the head is 0."""
    if LAYOUT.encoding == "nvfp4":
        codes, scales = _nvfp4_starts(offsets, LAYOUT)
        pairs = FIRST // 2 + tl.arange(0, COUNT // 2)[None, :]
        groups = FIRST // NVFP4_GROUP + tl.arange(0, COUNT // NVFP4_GROUP)[None, :]
        values = decode_nvfp4(
            tl.load(head_tiles + codes + pairs, mask=valid & (pairs < LAYOUT.head_dim // 2), other=0),
            tl.load(head_tiles + scales + groups, mask=valid & (groups < LAYOUT.width - LAYOUT.head_dim // 2), other=0),
        )
    else:
        dims = FIRST + tl.arange(0, COUNT)[None, :]
        values = tl.load(head_tiles + offsets * LAYOUT.width + dims, mask=valid & (dims < LAYOUT.head_dim), other=0.0)
        if LAYOUT.encoding == "fp8":
            values = decode_fp8(values)
    return values


@triton.jit
def gather(
    head_tiles: tl.tensor, offsets: tl.tensor, dims: tl.tensor, valid: tl.tensor, scale: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    """Load any of a head's values, in float32 and with the layer's scale. It is slower than `read`."""
    if LAYOUT.encoding == "nvfp4":
        codes, scales = _nvfp4_starts(offsets, LAYOUT)
        values = decode_fp4(tl.load(head_tiles + codes + dims // 2, mask=valid, other=0) >> (dims % 2 * 4).to(tl.uint8))
        values *= decode_fp8(tl.load(head_tiles + scales + dims // NVFP4_GROUP, mask=valid, other=0))
    else:
        values = tl.load(head_tiles + offsets * LAYOUT.width + dims, mask=valid, other=0.0)
        if LAYOUT.encoding == "fp8":
            values = decode_fp8(values)
    return values.to(tl.float32) * scale


@triton.jit
def write(
    head_tiles: tl.tensor, offsets: tl.tensor, valid: tl.tensor, x: tl.tensor, scale: tl.tensor, LAYOUT: tl.constexpr
) -> None:
    """Store x [tokens, LAYOUT.dims] float32, quantised if the layout says so."""
    if LAYOUT.encoding == "nvfp4":
        codes, scales = _nvfp4_starts(offsets, LAYOUT)
        new_codes, new_scales = encode_nvfp4(tl.div_rn(x, scale))
        pairs, groups = tl.arange(0, new_codes.shape[1])[None, :], tl.arange(0, new_scales.shape[1])[None, :]
        tl.store(head_tiles + codes + pairs, new_codes, mask=valid & (pairs < LAYOUT.head_dim // 2))
        tl.store(head_tiles + scales + groups, new_scales, mask=valid & (groups < LAYOUT.width - LAYOUT.head_dim // 2))
    else:
        dims = tl.arange(0, LAYOUT.dims)[None, :]
        stored = encode_fp8(tl.div_rn(x, scale)) if LAYOUT.encoding == "fp8" else x
        tl.store(head_tiles + offsets * LAYOUT.width + dims, stored, mask=valid & (dims < LAYOUT.head_dim))


@triton.jit
def _stored_offsets(offsets: tl.tensor, items: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Where in a head tile each of these tokens' stored items lies."""
    if LAYOUT.encoding == "nvfp4":
        codes, scales = _nvfp4_starts(offsets, LAYOUT)
        return tl.where(items < LAYOUT.head_dim // 2, codes, scales - LAYOUT.head_dim // 2) + items
    else:
        return offsets * LAYOUT.width + items


@triton.jit
def copy(
    head_tiles: tl.tensor,
    offsets: tl.tensor,
    new_head_tiles: tl.tensor,
    new_offsets: tl.tensor,
    valid: tl.tensor,
    LAYOUT: tl.constexpr,
) -> None:
    """Copy tokens as they are stored, without quantising them again."""
    items = tl.arange(0, LAYOUT.dims)[None, :]
    stored = valid & (items < LAYOUT.width)
    moved = tl.load(head_tiles + _stored_offsets(offsets, items, LAYOUT), mask=stored)
    tl.store(new_head_tiles + _stored_offsets(new_offsets, items, LAYOUT), moved, mask=stored)


def kv_scales(kv_cache: PagedKvCache) -> tuple[float, float]:
    """The scales of a layer's keys and of its values: 1 if they are not quantised. A latent is both."""
    key, value = (1.0, 1.0) if kv_cache.encoding == "auto" else map(float, kv_cache.scales)
    return key, key if kv_cache.is_latent else value
