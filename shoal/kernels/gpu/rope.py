"""RoPE, fused with the writes to the KV cache. The tiles do not depend on the batch, so it is always exact."""

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.gpu.kv_cache import BlockLayout, copy, gather, kv_scales, write
from shoal.kernels.gpu.pdl import wait_for_inputs
from shoal.kernels.gpu.tiles import ceil_div, options, power_of_two
from shoal.kernels.ops import ForwardBatch, PagedKvCache, QkNorm

_TILE = 1024  # values


@triton.jit
def _partners(dims: tl.tensor, START: tl.constexpr, ROTARY_DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For each element of a head: the element with which RoPE pairs it, and whether it is rotated at all."""
    return START + (dims - START + ROTARY_DIM // 2) % ROTARY_DIM, (dims >= START) & (dims < START + ROTARY_DIM)


@triton.jit
def _rotate(
    x: tl.tensor,
    partners: tl.tensor,  # their values
    angles: tl.tensor,  # points to each row's cosines
    within: tl.tensor,  # each element's index among those that are rotated
    rotated_mask: tl.tensor,
    ROTARY_DIM: tl.constexpr,
) -> tl.tensor:
    """Apply RoPE to the elements of x where `rotated_mask` is set."""
    HALF: tl.constexpr = ROTARY_DIM // 2
    cos = tl.load(angles + within % HALF, mask=rotated_mask, other=1.0)
    sin = tl.load(angles + HALF + within % HALF, mask=rotated_mask, other=0.0)
    return x * cos + tl.where(within < HALF, -partners, partners) * sin


@triton.jit
def _load_head(
    heads: tl.tensor,  # [rows, 1]: pointers
    valid: tl.tensor,
    norm: tl.tensor | None,
    eps: tl.tensor,
    rotary: tl.tensor | None,
    positions: tl.tensor,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
) -> tl.tensor:
    """Load one head of each row as [rows, DIMS] float32, after QK norm and RoPE if they are given."""
    dims = tl.arange(0, DIMS)[None, :]
    x = tl.load(heads + dims, mask=valid & (dims < HEAD_DIM), other=0.0).to(tl.float32)
    if norm is not None:
        inverse_rms = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + eps)
        x = x * inverse_rms * tl.load(norm + dims, mask=dims < HEAD_DIM, other=0.0)
    if rotary is not None:
        others, rotated_mask = _partners(dims, 0, ROTARY_DIM)
        partners = tl.load(heads + others, mask=valid & rotated_mask, other=0.0).to(tl.float32)
        if norm is not None:
            partners = partners * inverse_rms * tl.load(norm + others, mask=rotated_mask, other=0.0)
        x = _rotate(x, partners, rotary + positions * ROTARY_DIM, dims, valid & rotated_mask, ROTARY_DIM)
    return x


@triton.jit
def _overwrite(heads: tl.tensor, valid: tl.tensor, x: tl.tensor, HEAD_DIM: tl.constexpr) -> None:
    """Store rotated heads where they were loaded from."""
    dims = tl.arange(0, x.shape[1])[None, :]
    tl.debug_barrier()  # other threads may still need these values as partners
    tl.store(heads + dims, x, mask=valid & (dims < HEAD_DIM))


@triton.jit(do_not_specialize=["rows", "positions", "req_indices", "table", "table_stride"])
def _rotate_and_store(
    qkv: tl.tensor,
    rows: tl.tensor,
    rotary: tl.tensor | None,
    query_norm: tl.tensor | None,
    key_norm: tl.tensor | None,
    eps: tl.tensor,
    positions: tl.tensor,
    req_indices: tl.tensor,
    pool: tl.tensor,
    block_stride: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    LAYOUT: tl.constexpr,
    HEADS: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One program takes some rows of one query head, or of one key head and its values."""
    wait_for_inputs()
    KV_HEADS: tl.constexpr = LAYOUT.kv_heads
    HEAD_DIM: tl.constexpr = LAYOUT.head_dim
    head = tl.program_id(0) % (HEADS + KV_HEADS)
    row = (tl.program_id(0) // (HEADS + KV_HEADS) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    req_index = tl.load(req_indices + row, mask=row < rows, other=-1).to(tl.int64)
    position = tl.load(positions + row, mask=row < rows, other=0).to(tl.int64)
    valid = req_index >= 0
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM

    if head < HEADS:
        if rotary is not None or query_norm is not None:
            queries = _load_head(source, valid, query_norm, eps, rotary, position, HEAD_DIM, LAYOUT.dims, ROTARY_DIM)
            _overwrite(source, valid, queries, HEAD_DIM)
    else:
        block_id = tl.load(table + req_index * table_stride + position // LAYOUT.block_tokens, mask=valid, other=0).to(
            tl.int64
        )
        head_tiles, offsets = (
            pool + block_id * block_stride + (head - HEADS) * LAYOUT.head_tile_size,
            position % LAYOUT.block_tokens,
        )
        keys = _load_head(source, valid, key_norm, eps, rotary, position, HEAD_DIM, LAYOUT.dims, ROTARY_DIM)
        write(head_tiles, offsets, valid, keys, key_scale, LAYOUT)
        values = _load_head(source + KV_HEADS * HEAD_DIM, valid, None, eps, None, position, HEAD_DIM, LAYOUT.dims, 0)
        write(head_tiles + KV_HEADS * LAYOUT.head_tile_size, offsets, valid, values, value_scale, LAYOUT)


def rotate_and_store(
    qkv: Tensor, rotary: Tensor | None, norm: QkNorm | None, batch: ForwardBatch, kv_cache: PagedKvCache
) -> None:
    layout = BlockLayout.of(kv_cache)
    rows, width = qkv.shape
    heads = width // layout.head_dim - 2 * layout.kv_heads
    tile_rows = ceil_div(_TILE, layout.dims)
    _rotate_and_store[(ceil_div(rows, tile_rows) * (heads + layout.kv_heads),)](
        qkv,
        rows,
        rotary,
        *((None, None, 0.0) if norm is None else (norm.query, norm.key, norm.eps)),
        batch.positions,
        batch.req_indices,
        kv_cache.data,
        kv_cache.data.stride(0),
        kv_cache.block_table,
        kv_cache.block_table.stride(0),
        *kv_scales(kv_cache),
        LAYOUT=layout,
        HEADS=heads,
        ROTARY_DIM=0 if rotary is None else rotary.shape[1],
        ROWS=tile_rows,
        **options(warps=4),
    )


@triton.jit(do_not_specialize=["positions", "req_indices", "table", "table_stride"])
def _rotate_and_store_latent(
    queries: tl.tensor,
    latents: tl.tensor,
    rotary: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    positions: tl.tensor,
    req_indices: tl.tensor,
    pool: tl.tensor,
    block_stride: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    LAYOUT: tl.constexpr,
    HEADS: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    HEAD_ROWS: tl.constexpr,
    END_DIMS: tl.constexpr,
) -> None:
    """A row's first program takes its latent, and each of the others some of its query heads."""
    wait_for_inputs()
    ROTARY_DIM: tl.constexpr = LAYOUT.head_dim - LATENT_DIM
    row = tl.program_id(0).to(tl.int64)
    req_index, position = tl.load(req_indices + row).to(tl.int64), tl.load(positions + row).to(tl.int64)
    if req_index < 0:
        return

    if tl.program_id(1) == 0:
        source, dims = latents + row * LAYOUT.head_dim, tl.arange(0, LAYOUT.dims)[None, :]
        x = tl.load(source + dims, mask=dims < LAYOUT.head_dim, other=0.0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(tl.where(dims < LATENT_DIM, x * x, 0.0), 1, keep_dims=True) / LATENT_DIM + eps)
        x = tl.where(dims < LATENT_DIM, x * inverse_rms * tl.load(norm + dims, mask=dims < LATENT_DIM, other=0.0), x)
        others, rotated_mask = _partners(dims, LATENT_DIM, ROTARY_DIM)
        partners = tl.load(source + others, mask=rotated_mask, other=0.0).to(tl.float32)
        x = _rotate(x, partners, rotary + position * ROTARY_DIM, dims - LATENT_DIM, rotated_mask, ROTARY_DIM)
        block_id = tl.load(table + req_index * table_stride + position // LAYOUT.block_tokens).to(tl.int64)
        write(
            pool + block_id * block_stride,
            position % LAYOUT.block_tokens,
            tl.full((1, 1), True, tl.int1),
            x,
            scale,
            LAYOUT,
        )
    else:
        heads = (tl.program_id(1) - 1) * HEAD_ROWS + tl.arange(0, HEAD_ROWS)[:, None]
        ends, valid = queries + (row * HEADS + heads) * LAYOUT.head_dim + LATENT_DIM, heads < HEADS
        rotated = _load_head(ends, valid, None, eps, rotary, position + 0 * heads, ROTARY_DIM, END_DIMS, ROTARY_DIM)
        _overwrite(ends, valid, rotated, ROTARY_DIM)


def rotate_and_store_latent(
    queries: Tensor,
    latents: Tensor,
    rotary: Tensor,
    norm: Tensor,
    eps: float,
    batch: ForwardBatch,
    kv_cache: PagedKvCache,
) -> None:
    layout = BlockLayout.of(kv_cache)
    heads, end_dims = queries.shape[1] // layout.head_dim, power_of_two(rotary.shape[1])
    head_rows = ceil_div(_TILE, end_dims)
    _rotate_and_store_latent[(queries.shape[0], 1 + ceil_div(heads, head_rows))](
        queries,
        latents,
        rotary,
        norm,
        eps,
        batch.positions,
        batch.req_indices,
        kv_cache.data,
        kv_cache.data.stride(0),
        kv_cache.block_table,
        kv_cache.block_table.stride(0),
        kv_scales(kv_cache)[0],
        LAYOUT=layout,
        HEADS=heads,
        LATENT_DIM=norm.shape[0],
        HEAD_ROWS=head_rows,
        END_DIMS=end_dims,
        **options(warps=4),
    )


@triton.jit(do_not_specialize=["positions"])
def _rotate_head_ends(
    queries: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    HEAD_ROWS: tl.constexpr,
    END_DIMS: tl.constexpr,
) -> None:
    """One program takes some heads of one row."""
    wait_for_inputs()
    row, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEAD_ROWS + tl.arange(0, HEAD_ROWS)[:, None]
    ends, valid = queries + (row * HEADS + heads + 1) * HEAD_DIM - ROTARY_DIM, heads < HEADS
    position = tl.load(positions + row).to(tl.int64) + 0 * heads
    rotated = _load_head(ends, valid, None, 0.0, rotary, position, ROTARY_DIM, END_DIMS, ROTARY_DIM)
    _overwrite(ends, valid, rotated, ROTARY_DIM)


def rotate_head_ends(queries: Tensor, rotary: Tensor, positions: Tensor) -> None:
    """Apply RoPE in place to the last `rotary_dim` values of each head of queries [rows, heads, head_dim]."""
    (rows, heads, head_dim), end_dims = queries.shape, power_of_two(rotary.shape[1])
    head_rows = ceil_div(_TILE, end_dims)
    _rotate_head_ends[(rows, ceil_div(heads, head_rows))](
        queries,
        rotary,
        positions,
        HEADS=heads,
        HEAD_DIM=head_dim,
        ROTARY_DIM=rotary.shape[1],
        HEAD_ROWS=head_rows,
        END_DIMS=end_dims,
        **options(warps=4),
    )


@triton.jit(do_not_specialize=["sources", "destinations", "tokens"])
def _shift(
    pool: tl.tensor,
    block_stride: tl.tensor,
    sources: tl.tensor,
    destinations: tl.tensor,
    tokens: tl.tensor,
    cos_sin: tl.tensor,
    scale: tl.tensor,
    LAYOUT: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One program copies some tokens of one KV head: see `Ops.shift`."""
    wait_for_inputs()
    START: tl.constexpr = LAYOUT.head_dim - ROTARY_DIM if LAYOUT.latent else 0
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    valid, head = token < tokens, pool + tl.program_id(1) * LAYOUT.head_tile_size
    old = tl.load(sources + token, mask=valid, other=0).to(tl.int64)
    new = tl.load(destinations + token, mask=valid, other=0).to(tl.int64)
    head_tiles, offsets = head + old // LAYOUT.block_tokens * block_stride, old % LAYOUT.block_tokens
    new_head_tiles, new_offsets = head + new // LAYOUT.block_tokens * block_stride, new % LAYOUT.block_tokens

    dims = tl.arange(0, LAYOUT.dims)[None, :]
    others, rotated_mask = _partners(dims, START, ROTARY_DIM)
    keys = gather(head_tiles, offsets, dims, valid & (dims < LAYOUT.head_dim), scale, LAYOUT)
    partners = gather(head_tiles, offsets, others, valid & rotated_mask, scale, LAYOUT)
    write(
        new_head_tiles,
        new_offsets,
        valid,
        _rotate(keys, partners, cos_sin, dims - START, rotated_mask, ROTARY_DIM),
        scale,
        LAYOUT,
    )
    if not LAYOUT.latent:
        VALUES: tl.constexpr = LAYOUT.kv_heads * LAYOUT.head_tile_size
        copy(head_tiles + VALUES, offsets, new_head_tiles + VALUES, new_offsets, valid, LAYOUT)


def shift(kv_cache: PagedKvCache, sources: Tensor, destinations: Tensor, cos_sin: Tensor) -> None:
    layout, tokens = BlockLayout.of(kv_cache), sources.shape[0]
    tile_rows = ceil_div(_TILE, layout.dims)
    _shift[(ceil_div(tokens, tile_rows), layout.kv_heads)](
        kv_cache.data,
        kv_cache.data.stride(0),
        sources,
        destinations,
        tokens,
        cos_sin,
        kv_scales(kv_cache)[0],
        LAYOUT=layout,
        ROTARY_DIM=cos_sin.shape[0],
        ROWS=tile_rows,
        **options(warps=4),
    )
