"""The small ops between the matmuls. Their tiles ignore the batch, so they are exact in either mode."""

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.gpu.tiles import ceil_div, options, power_of_two
from shoal.kernels.ops import Batch, HeadNorm, Matrix, Pages

_EMBED_BLOCK = 1024
# Pairs of values. No fewer than a program has threads, or one could read what another has already rotated.
_ROTATE_TILE = 1024


@triton.jit(do_not_specialize=["tokens"])
def _embed(tokens: tl.tensor, table: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(tokens + row).to(tl.int64)
    embedding = tl.load(table + token * width + column, mask=column < width)
    tl.store(out + row * width + column, embedding, mask=column < width)


def embed(tokens: Tensor, table: Matrix, out: Tensor) -> None:
    rows, width = out.shape
    grid = rows, ceil_div(width, _EMBED_BLOCK)
    _embed[grid](tokens, table.data, out, width, BLOCK=_EMBED_BLOCK, **options(warps=2))


@triton.jit
def _add_rms_norm(
    residual: tl.tensor,
    delta: tl.tensor | None,
    weight: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    offsets, real = tl.program_id(0).to(tl.int64) * width + column, column < width
    x = tl.load(residual + offsets, mask=real, other=0.0)
    gain = tl.load(weight + column, mask=real, other=0.0)
    if delta is not None:
        x += tl.load(delta + offsets, mask=real, other=0.0).to(tl.float32)
        tl.store(residual + offsets, x, mask=real)
    tl.store(out + offsets, x * tl.rsqrt(tl.sum(x * x) / width + eps) * gain, mask=real)


def add_rms_norm(residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float, out: Tensor) -> None:
    rows, width = residual.shape
    block = power_of_two(width)
    # The update is in place, so no two warps may be given the same element: keep them few for a short row.
    warps = min(max(block // 512, 1), 16)
    _add_rms_norm[(rows,)](residual, delta, weight, eps, out, width, BLOCK=block, **options(warps))


@triton.jit
def _rotate(
    source: tl.tensor,  # [rows, half]: pointers to the first half of one head
    target: tl.tensor,
    angles: tl.tensor,  # likewise, to the cosines
    real: tl.tensor,
    norm: tl.tensor | None,
    eps: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    first = tl.load(source, mask=real, other=0.0).to(tl.float32)
    second = tl.load(source + HALF, mask=real, other=0.0).to(tl.float32)
    cos, sin = tl.load(angles, mask=real, other=0.0), tl.load(angles + HALF, mask=real, other=0.0)
    if norm is not None:
        dims = tl.arange(0, source.shape[1])[None, :]
        squares = tl.sum(first * first + second * second, 1, keep_dims=True)
        inverse_rms = tl.rsqrt(squares / (2 * HALF) + eps)
        first = first * inverse_rms * tl.load(norm + dims, mask=dims < HALF, other=0.0)
        second = second * inverse_rms * tl.load(norm + HALF + dims, mask=dims < HALF, other=0.0)
    tl.store(target, first * cos - second * sin, mask=real)
    tl.store(target + HALF, second * cos + first * sin, mask=real)


@triton.jit(do_not_specialize=["rows", "positions", "seats", "table", "table_stride"])
def _rotate_and_store(
    qkv: tl.tensor,
    rows: tl.tensor,
    rotary: tl.tensor,
    query_norm: tl.tensor | None,
    key_norm: tl.tensor | None,
    eps: tl.tensor,
    positions: tl.tensor,
    seats: tl.tensor,
    pool: tl.tensor,
    slot_stride: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """One program takes some rows of one query head, or of one key head and its values."""
    HALF: tl.constexpr = HEAD_DIM // 2
    head = tl.program_id(0) % (HEADS + KV_HEADS)
    row = (tl.program_id(0) // (HEADS + KV_HEADS) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    seat = tl.load(seats + row, mask=row < rows, other=-1).to(tl.int64)
    position = tl.load(positions + row, mask=row < rows, other=0).to(tl.int64)
    dims = tl.arange(0, DIMS)[None, :]
    real = (seat >= 0) & (dims < HALF)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM + dims
    angles = rotary + position * HEAD_DIM + dims

    if head < HEADS:
        _rotate(source, source, angles, real, query_norm, eps, HALF)
    else:
        slot = tl.load(table + seat * table_stride + position // PAGE, mask=seat >= 0, other=0).to(tl.int64)
        target = pool + slot * slot_stride + ((head - HEADS) * PAGE + position % PAGE) * HEAD_DIM + dims
        _rotate(source, target, angles, real, key_norm, eps, HALF)
        for half in tl.static_range(2):
            values = tl.load(source + KV_HEADS * HEAD_DIM + half * HALF, mask=real)
            tl.store(target + KV_HEADS * PAGE * HEAD_DIM + half * HALF, values, mask=real)


def rotate_and_store(qkv: Tensor, rotary: Tensor, norm: HeadNorm | None, batch: Batch, pages: Pages) -> None:
    _, _, kv_heads, tokens_per_block, head_dim = pages.data.shape
    rows, width = qkv.shape
    heads = width // head_dim - 2 * kv_heads
    dims = power_of_two(head_dim // 2)
    tile_rows = _ROTATE_TILE // dims
    _rotate_and_store[(ceil_div(rows, tile_rows) * (heads + kv_heads),)](
        qkv,
        rows,
        rotary,
        *((None, None, 0.0) if norm is None else (norm.query, norm.key, norm.eps)),
        batch.positions,
        batch.seats,
        pages.data,
        pages.data.stride(0),
        pages.table,
        pages.table.stride(0),
        HEADS=heads,
        KV_HEADS=kv_heads,
        PAGE=tokens_per_block,
        HEAD_DIM=head_dim,
        ROWS=tile_rows,
        DIMS=dims,
        **options(warps=4),
    )
