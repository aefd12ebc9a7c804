"""Rotation, and the writes to blocks that go with it. The tiles ignore the batch, so they are exact in either mode."""

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.gpu.blocks import Layout, block_scales, copy, gather, write
from shoal.kernels.gpu.tiles import ceil_div, options, power_of_two
from shoal.kernels.ops import ForwardBatch, HeadNorm, PagedKvCache

_TILE = 1024  # values


@triton.jit
def _partners(dims: tl.tensor, START: tl.constexpr, TURNING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The element with which each turns, and whether it does."""
    return START + (dims - START + TURNING // 2) % TURNING, (dims >= START) & (dims < START + TURNING)


@triton.jit
def _turn(
    x: tl.tensor,
    partners: tl.tensor,  # their values
    angles: tl.tensor,  # points to each row's cosines
    within: tl.tensor,  # each element's number among those that turn
    turns: tl.tensor,
    TURNING: tl.constexpr,
) -> tl.tensor:
    HALF: tl.constexpr = TURNING // 2
    cos = tl.load(angles + within % HALF, mask=turns, other=1.0)
    sin = tl.load(angles + HALF + within % HALF, mask=turns, other=0.0)
    return x * cos + tl.where(within < HALF, -partners, partners) * sin


@triton.jit
def _load_head(
    heads: tl.tensor,  # [rows, 1]: pointers
    real: tl.tensor,
    norm: tl.tensor | None,
    eps: tl.tensor,
    rotary: tl.tensor | None,
    positions: tl.tensor,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    TURNING: tl.constexpr,
) -> tl.tensor:
    """[rows, DIMS] float32, normed and then rotated."""
    dims = tl.arange(0, DIMS)[None, :]
    x = tl.load(heads + dims, mask=real & (dims < HEAD_DIM), other=0.0).to(tl.float32)
    if norm is not None:
        inverse_rms = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + eps)
        x = x * inverse_rms * tl.load(norm + dims, mask=dims < HEAD_DIM, other=0.0)
    if rotary is not None:
        others, turns = _partners(dims, 0, TURNING)
        partners = tl.load(heads + others, mask=real & turns, other=0.0).to(tl.float32)
        if norm is not None:
            partners = partners * inverse_rms * tl.load(norm + others, mask=turns, other=0.0)
        x = _turn(x, partners, rotary + positions * TURNING, dims, real & turns, TURNING)
    return x


@triton.jit
def _overwrite(heads: tl.tensor, real: tl.tensor, x: tl.tensor, HEAD_DIM: tl.constexpr) -> None:
    dims = tl.arange(0, x.shape[1])[None, :]
    tl.debug_barrier()  # other threads may still need these values as partners
    tl.store(heads + dims, x, mask=real & (dims < HEAD_DIM))


@triton.jit(do_not_specialize=["rows", "positions", "seats", "table", "table_stride"])
def _rotate_and_store(
    qkv: tl.tensor,
    rows: tl.tensor,
    rotary: tl.tensor | None,
    query_norm: tl.tensor | None,
    key_norm: tl.tensor | None,
    eps: tl.tensor,
    positions: tl.tensor,
    seats: tl.tensor,
    pool: tl.tensor,
    slot_stride: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    LAYOUT: tl.constexpr,
    HEADS: tl.constexpr,
    TURNING: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One program takes some rows of one query head, or of one key head and its values."""
    KV_HEADS: tl.constexpr = LAYOUT.kv_heads
    HEAD_DIM: tl.constexpr = LAYOUT.head_dim
    head = tl.program_id(0) % (HEADS + KV_HEADS)
    row = (tl.program_id(0) // (HEADS + KV_HEADS) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    seat = tl.load(seats + row, mask=row < rows, other=-1).to(tl.int64)
    position = tl.load(positions + row, mask=row < rows, other=0).to(tl.int64)
    real = seat >= 0
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM

    if head < HEADS:
        if rotary is not None or query_norm is not None:
            queries = _load_head(source, real, query_norm, eps, rotary, position, HEAD_DIM, LAYOUT.dims, TURNING)
            _overwrite(source, real, queries, HEAD_DIM)
    else:
        slot = tl.load(table + seat * table_stride + position // LAYOUT.block, mask=real, other=0).to(tl.int64)
        sheets, offsets = pool + slot * slot_stride + (head - HEADS) * LAYOUT.sheet, position % LAYOUT.block
        keys = _load_head(source, real, key_norm, eps, rotary, position, HEAD_DIM, LAYOUT.dims, TURNING)
        write(sheets, offsets, real, keys, key_scale, LAYOUT)
        values = _load_head(source + KV_HEADS * HEAD_DIM, real, None, eps, None, position, HEAD_DIM, LAYOUT.dims, 0)
        write(sheets + KV_HEADS * LAYOUT.sheet, offsets, real, values, value_scale, LAYOUT)


def rotate_and_store(
    qkv: Tensor, rotary: Tensor | None, norm: HeadNorm | None, batch: ForwardBatch, blocks: PagedKvCache
) -> None:
    layout = Layout.of(blocks)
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
        blocks.data,
        blocks.data.stride(0),
        blocks.table,
        blocks.table.stride(0),
        *block_scales(blocks),
        LAYOUT=layout,
        HEADS=heads,
        TURNING=0 if rotary is None else rotary.shape[1],
        ROWS=tile_rows,
        **options(warps=4),
    )


@triton.jit(do_not_specialize=["positions", "seats", "table", "table_stride"])
def _rotate_and_store_latent(
    queries: tl.tensor,
    latents: tl.tensor,
    rotary: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    positions: tl.tensor,
    seats: tl.tensor,
    pool: tl.tensor,
    slot_stride: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    LAYOUT: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    HEAD_ROWS: tl.constexpr,
    END_DIMS: tl.constexpr,
) -> None:
    """A row's first program takes its latent, and each of the others some of its query heads."""
    TURNING: tl.constexpr = LAYOUT.head_dim - RANK
    row = tl.program_id(0).to(tl.int64)
    seat, position = tl.load(seats + row).to(tl.int64), tl.load(positions + row).to(tl.int64)
    if seat < 0:
        return

    if tl.program_id(1) == 0:
        source, dims = latents + row * LAYOUT.head_dim, tl.arange(0, LAYOUT.dims)[None, :]
        x = tl.load(source + dims, mask=dims < LAYOUT.head_dim, other=0.0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(tl.where(dims < RANK, x * x, 0.0), 1, keep_dims=True) / RANK + eps)
        x = tl.where(dims < RANK, x * inverse_rms * tl.load(norm + dims, mask=dims < RANK, other=0.0), x)
        others, turns = _partners(dims, RANK, TURNING)
        partners = tl.load(source + others, mask=turns, other=0.0).to(tl.float32)
        x = _turn(x, partners, rotary + position * TURNING, dims - RANK, turns, TURNING)
        slot = tl.load(table + seat * table_stride + position // LAYOUT.block).to(tl.int64)
        write(pool + slot * slot_stride, position % LAYOUT.block, tl.full((1, 1), True, tl.int1), x, scale, LAYOUT)
    else:
        heads = (tl.program_id(1) - 1) * HEAD_ROWS + tl.arange(0, HEAD_ROWS)[:, None]
        ends, real = queries + (row * HEADS + heads) * LAYOUT.head_dim + RANK, heads < HEADS
        rotated = _load_head(ends, real, None, eps, rotary, position + 0 * heads, TURNING, END_DIMS, TURNING)
        _overwrite(ends, real, rotated, TURNING)


def rotate_and_store_latent(
    queries: Tensor,
    latents: Tensor,
    rotary: Tensor,
    norm: Tensor,
    eps: float,
    batch: ForwardBatch,
    blocks: PagedKvCache,
) -> None:
    layout = Layout.of(blocks)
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
        blocks.data,
        blocks.data.stride(0),
        blocks.table,
        blocks.table.stride(0),
        block_scales(blocks)[0],
        LAYOUT=layout,
        HEADS=heads,
        RANK=norm.shape[0],
        HEAD_ROWS=head_rows,
        END_DIMS=end_dims,
        **options(warps=4),
    )


@triton.jit(do_not_specialize=["sources", "destinations", "tokens"])
def _shift(
    pool: tl.tensor,
    slot_stride: tl.tensor,
    sources: tl.tensor,
    destinations: tl.tensor,
    tokens: tl.tensor,
    turn: tl.tensor,
    scale: tl.tensor,
    LAYOUT: tl.constexpr,
    TURNING: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    START: tl.constexpr = LAYOUT.head_dim - TURNING if LAYOUT.latent else 0
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    real, head = token < tokens, pool + tl.program_id(1) * LAYOUT.sheet
    old = tl.load(sources + token, mask=real, other=0).to(tl.int64)
    new = tl.load(destinations + token, mask=real, other=0).to(tl.int64)
    sheets, offsets = head + old // LAYOUT.block * slot_stride, old % LAYOUT.block
    new_sheets, new_offsets = head + new // LAYOUT.block * slot_stride, new % LAYOUT.block

    dims = tl.arange(0, LAYOUT.dims)[None, :]
    others, turns = _partners(dims, START, TURNING)
    keys = gather(sheets, offsets, dims, real & (dims < LAYOUT.head_dim), scale, LAYOUT)
    partners = gather(sheets, offsets, others, real & turns, scale, LAYOUT)
    write(new_sheets, new_offsets, real, _turn(keys, partners, turn, dims - START, turns, TURNING), scale, LAYOUT)
    if not LAYOUT.latent:
        VALUES: tl.constexpr = LAYOUT.kv_heads * LAYOUT.sheet
        copy(sheets + VALUES, offsets, new_sheets + VALUES, new_offsets, real, LAYOUT)


def shift(blocks: PagedKvCache, sources: Tensor, destinations: Tensor, turn: Tensor) -> None:
    layout, tokens = Layout.of(blocks), sources.shape[0]
    tile_rows = ceil_div(_TILE, layout.dims)
    _shift[(ceil_div(tokens, tile_rows), layout.kv_heads)](
        blocks.data,
        blocks.data.stride(0),
        sources,
        destinations,
        tokens,
        turn,
        block_scales(blocks)[0],
        LAYOUT=layout,
        TURNING=turn.shape[0],
        ROWS=tile_rows,
        **options(warps=4),
    )
