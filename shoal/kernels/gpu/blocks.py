"""Where a token lies in its block, and how it is read and written in each encoding.

A *sheet* is one head's keys, values or latents in one block: [tokens_per_block, width]. Its tokens are its rows,
except in NVFP4. There all the codes come first and then all the steps, which keeps each token's codes aligned.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from shoal.kernels.gpu.encoding import NVFP4_GROUP, decode_fp4, decode_fp8, decode_nvfp4, encode_fp8, encode_nvfp4
from shoal.kernels.gpu.tiles import power_of_two
from shoal.kernels.ops import PagedKvCache


@dataclass(frozen=True)
class Layout:
    """A layer's blocks, as kernels know them at compile time. It has only fields: they are the compiler's cache key."""

    latent: bool
    encoding: str
    kv_heads: int
    block: int  # tokens
    head_dim: int
    dims: int  # head_dim, padded for a tile
    width: int  # a token's share of a sheet
    sheet: int

    @staticmethod
    def of(blocks: PagedKvCache) -> "Layout":
        _, halves, kv_heads, block, width = blocks.data.shape
        head_dim = blocks.head_dim
        return Layout(halves == 1, blocks.encoding, kv_heads, block, head_dim, padded(head_dim), width, block * width)


def padded(size: int) -> int:
    """Products and NVFP4's groups both need 16 values."""
    return max(16, power_of_two(size))


@triton.jit
def _nvfp4_starts(offsets: tl.tensor, LAYOUT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where in a sheet these tokens' codes start, and their steps."""
    CODES: tl.constexpr = LAYOUT.head_dim // 2
    return offsets * CODES, LAYOUT.block * CODES + offsets * (LAYOUT.width - CODES)


@triton.jit
def read(
    sheets: tl.tensor,  # [tokens, 1]: pointers
    offsets: tl.tensor,  # [tokens, 1]: within the block
    real: tl.tensor,  # [tokens, 1]
    FIRST: tl.constexpr,  # a multiple of 16
    COUNT: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """[tokens, COUNT] values from FIRST on, without the layer's scale. What is not real or not in the head is 0."""
    if LAYOUT.encoding == "nvfp4":
        codes, steps = _nvfp4_starts(offsets, LAYOUT)
        pairs = FIRST // 2 + tl.arange(0, COUNT // 2)[None, :]
        groups = FIRST // NVFP4_GROUP + tl.arange(0, COUNT // NVFP4_GROUP)[None, :]
        values = decode_nvfp4(
            tl.load(sheets + codes + pairs, mask=real & (pairs < LAYOUT.head_dim // 2), other=0),
            tl.load(sheets + steps + groups, mask=real & (groups < LAYOUT.width - LAYOUT.head_dim // 2), other=0),
        )
    else:
        dims = FIRST + tl.arange(0, COUNT)[None, :]
        values = tl.load(sheets + offsets * LAYOUT.width + dims, mask=real & (dims < LAYOUT.head_dim), other=0.0)
        if LAYOUT.encoding == "fp8":
            values = decode_fp8(values)
    return values


@triton.jit
def gather(
    sheets: tl.tensor, offsets: tl.tensor, dims: tl.tensor, real: tl.tensor, scale: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    """Any of a head's values, in float32 and with the scale. It is slower than `read`."""
    if LAYOUT.encoding == "nvfp4":
        codes, steps = _nvfp4_starts(offsets, LAYOUT)
        values = decode_fp4(tl.load(sheets + codes + dims // 2, mask=real, other=0) >> (dims % 2 * 4).to(tl.uint8))
        values *= decode_fp8(tl.load(sheets + steps + dims // NVFP4_GROUP, mask=real, other=0))
    else:
        values = tl.load(sheets + offsets * LAYOUT.width + dims, mask=real, other=0.0)
        if LAYOUT.encoding == "fp8":
            values = decode_fp8(values)
    return values.to(tl.float32) * scale


@triton.jit
def write(
    sheets: tl.tensor, offsets: tl.tensor, real: tl.tensor, x: tl.tensor, scale: tl.tensor, LAYOUT: tl.constexpr
) -> None:
    """x is [tokens, LAYOUT.dims] float32."""
    if LAYOUT.encoding == "nvfp4":
        codes, steps = _nvfp4_starts(offsets, LAYOUT)
        new_codes, new_steps = encode_nvfp4(tl.div_rn(x, scale))
        pairs, groups = tl.arange(0, new_codes.shape[1])[None, :], tl.arange(0, new_steps.shape[1])[None, :]
        tl.store(sheets + codes + pairs, new_codes, mask=real & (pairs < LAYOUT.head_dim // 2))
        tl.store(sheets + steps + groups, new_steps, mask=real & (groups < LAYOUT.width - LAYOUT.head_dim // 2))
    else:
        dims = tl.arange(0, LAYOUT.dims)[None, :]
        stored = encode_fp8(tl.div_rn(x, scale)) if LAYOUT.encoding == "fp8" else x
        tl.store(sheets + offsets * LAYOUT.width + dims, stored, mask=real & (dims < LAYOUT.head_dim))


@triton.jit
def _places(offsets: tl.tensor, items: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    if LAYOUT.encoding == "nvfp4":
        codes, steps = _nvfp4_starts(offsets, LAYOUT)
        return tl.where(items < LAYOUT.head_dim // 2, codes, steps - LAYOUT.head_dim // 2) + items
    else:
        return offsets * LAYOUT.width + items


@triton.jit
def copy(
    sheets: tl.tensor,
    offsets: tl.tensor,
    new_sheets: tl.tensor,
    new_offsets: tl.tensor,
    real: tl.tensor,
    LAYOUT: tl.constexpr,
) -> None:
    """Move tokens as they are stored."""
    items = tl.arange(0, LAYOUT.dims)[None, :]
    stored = real & (items < LAYOUT.width)
    moved = tl.load(sheets + _places(offsets, items, LAYOUT), mask=stored)
    tl.store(new_sheets + _places(new_offsets, items, LAYOUT), moved, mask=stored)


def block_scales(blocks: PagedKvCache) -> tuple[float, float]:
    """Of the keys and of the values. Plain blocks have none, and a latent is both."""
    key, value = (1.0, 1.0) if blocks.encoding == "auto" else map(float, blocks.scales)
    return key, key if blocks.data.shape[1] == 1 else value
