"""LoRA: the two small matmuls that add each row's own adapter to a linear layer's sums. See `Lora` in types.py.

A program takes one tile of rows and one slot, and leaves out the rows that have another. So no grid depends on which
adapters a step has, and a graph serves them all. The tiles are fixed, so a row's bits depend on no other row.
"""

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.gpu.dot import dot
from shoal.kernels.gpu.pdl import wait_for_inputs
from shoal.kernels.gpu.tiles import GpuInfo, Tile, ceil_div
from shoal.kernels.ops import RANK_STEP, Lora, LoraBatch

_RANK_STEP = tl.constexpr(RANK_STEP)
_SHRINK_TILE = Tile(rows=32, columns=RANK_STEP, warps=2, stages=3)
_EXPAND_TILE = Tile(rows=32, columns=128, warps=4, stages=1)
_SHRINK_DEPTH_BYTES = 256


@triton.jit
def _rows_in_slot(
    req_indices: tl.tensor, request_slots: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's [ROWS, 1] rows, and a mask of those that have its slot."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    request = tl.load(req_indices + row, mask=row < rows, other=-1)
    return row, tl.load(request_slots + request, mask=request >= 0, other=-1) == tl.program_id(2)


@triton.jit(do_not_specialize=["req_indices", "rows"])
def _lora_shrink(
    x: tl.tensor,
    a: tl.tensor,
    shrunk: tl.tensor,
    shrunk_stride: tl.tensor,
    req_indices: tl.tensor,
    request_slots: tl.tensor,
    ranks: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    max_rank: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One program multiplies its rows of x by RANK_STEP rows of its slot's A."""
    wait_for_inputs()
    slot, first = tl.program_id(2), tl.program_id(1) * _RANK_STEP
    row, own = _rows_in_slot(req_indices, request_slots, rows, ROWS)
    if (first % max_rank >= tl.load(ranks + slot)) | (tl.max(own.to(tl.int32)) == 0):
        return
    column = first + tl.arange(0, _RANK_STEP)[None, :]
    weights = a + (slot.to(tl.int64) * tl.num_programs(1) * _RANK_STEP + column) * inputs
    sums = tl.full((ROWS, _RANK_STEP), 0, tl.float32)
    for start in range(0, inputs, DEPTH):
        k = start + tl.arange(0, DEPTH)
        left = tl.load(x + row * inputs + k[None, :], mask=own & (k[None, :] < inputs), other=0.0)
        sums = dot(left, tl.load(weights + k[:, None], mask=k[:, None] < inputs, other=0.0), sums)
    tl.store(shrunk + row * shrunk_stride + column, sums, mask=own)


@triton.jit(do_not_specialize=["req_indices", "rows"])
def _lora_expand(
    shrunk: tl.tensor,
    shrunk_stride: tl.tensor,
    b: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    req_indices: tl.tensor,
    request_slots: tl.tensor,
    ranks: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    max_rank: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program adds its slot's terms to some columns of its rows, for each projection that those columns span."""
    wait_for_inputs()
    slot, first = tl.program_id(2), tl.program_id(1) * COLUMNS
    row, own = _rows_in_slot(req_indices, request_slots, rows, ROWS)
    rank = tl.load(ranks + slot)
    if (rank == 0) | (tl.max(own.to(tl.int32)) == 0):
        return
    column, k = first + tl.arange(0, COLUMNS)[None, :], tl.arange(0, _RANK_STEP)
    own_offsets = tl.load(offsets + column, mask=column < outputs, other=-1)
    weights = b + (slot.to(tl.int64) * outputs + column) * max_rank + k[:, None]
    sums = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for projection in range(tl.load(offsets + first) // max_rank, tl.max(own_offsets) // max_rank + 1):
        offset = projection * max_rank
        for start in range(0, rank, _RANK_STEP):
            left = tl.load(shrunk + row * shrunk_stride + offset + start + k[None, :], mask=own, other=0.0)
            sums = dot(left, tl.load(weights + start, mask=own_offsets == offset, other=0.0), sums)
    own_out, valid = out + row * out_stride + column, own & (column < outputs)
    tl.store(own_out, tl.load(own_out, mask=valid, other=0.0).to(tl.float32) + sums, mask=valid)


def shrink(gpu: GpuInfo, x: Tensor, lora: Lora, batch: LoraBatch) -> None:
    """batch.shrunk = x @ A.T, for each row that has an adapter, as far as its rank."""
    tile = _SHRINK_TILE
    _lora_shrink[(ceil_div(len(x), tile.rows), lora.a.rows // RANK_STEP, len(lora.ranks))](
        x,
        lora.a.data,
        batch.shrunk,
        batch.shrunk.stride(0),
        batch.req_indices,
        batch.request_slots,
        lora.ranks,
        len(x),
        lora.a.inputs,
        lora.max_rank,
        ROWS=tile.rows,
        DEPTH=_SHRINK_DEPTH_BYTES // x.itemsize,
        **tile.options(gpu.arch),
    )


def expand(gpu: GpuInfo, lora: Lora, batch: LoraBatch, rows: slice, sums: Tensor) -> None:
    """sums += batch.shrunk[rows] @ B.T, in its first `lora.b.rows` columns. A row without an adapter is not written."""
    tile = _EXPAND_TILE
    _lora_expand[(ceil_div(len(sums), tile.rows), ceil_div(lora.b.rows, tile.columns), len(lora.ranks))](
        batch.shrunk[rows],
        batch.shrunk.stride(0),
        lora.b.data,
        lora.offsets,
        sums,
        sums.stride(0),
        batch.req_indices[rows],
        batch.request_slots,
        lora.ranks,
        len(sums),
        lora.b.rows,
        lora.max_rank,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        **tile.options(gpu.arch),
    )
