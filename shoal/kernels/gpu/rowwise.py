"""Embedding, RMS norm and sigmoid gate. Their tiles do not depend on the batch, so they are always exact."""

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.gpu.pdl import wait_for_inputs
from shoal.kernels.gpu.tiles import ceil_div, options, power_of_two
from shoal.kernels.gpu.weights import dequantize
from shoal.kernels.ops import Matrix

_TILE = tl.constexpr(1024)


@triton.jit(do_not_specialize=["tokens"])
def _embed(
    tokens: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor | None,
    vocab_size: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    SCALE_BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * _TILE + tl.arange(0, _TILE)
    token, valid = tl.load(tokens + row).to(tl.int64), column < width
    embedding = tl.load(table + token * width + column, mask=valid)
    if scales is not None:
        own_scales = tl.load(scales + column // SCALE_BLOCK * vocab_size + token, mask=valid)
        embedding = dequantize(embedding, own_scales, tl.float32)
    tl.store(out + row * width + column, embedding.to(tl.float32) * scale, mask=valid)


def embed(tokens: Tensor, table: Matrix, out: Tensor, scale: float) -> None:
    rows, width = out.shape
    _embed[(rows, ceil_div(width, _TILE.value))](
        tokens,
        table.data,
        table.scales,
        table.outputs,
        float(scale),
        out,
        width,
        SCALE_BLOCK=table.scale_block,
        **options(warps=2),
    )


@triton.jit
def _add_rms_norm(
    residual: tl.tensor,
    delta: tl.tensor | None,
    weight: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    wait_for_inputs()
    column = tl.arange(0, WIDTH)
    offsets, valid = tl.program_id(0).to(tl.int64) * width + column, column < width
    x = tl.load(residual + offsets, mask=valid, other=0.0).to(tl.float32)
    gain = tl.load(weight + column, mask=valid, other=0.0)
    if delta is not None:
        x += tl.load(delta + offsets, mask=valid, other=0.0).to(tl.float32)
        tl.store(residual + offsets, x, mask=valid)
    tl.store(out + offsets, x * tl.rsqrt(tl.sum(x * x) / width + eps) * gain, mask=valid)


def add_rms_norm(residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float, out: Tensor) -> None:
    rows, width = residual.shape
    padded = power_of_two(width)
    # The update is in place, so no two warps may be given the same element: keep them few for a short row.
    warps = min(max(padded // 512, 1), 16)
    _add_rms_norm[(rows,)](residual, delta, weight, eps, out, width, WIDTH=padded, **options(warps))


@triton.jit
def _sigmoid_gate(x: tl.tensor, gate: tl.tensor, width: tl.tensor, SHARED: tl.constexpr) -> None:
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * _TILE + tl.arange(0, _TILE)
    offsets, valid = row * width + column, column < width
    gates = tl.load(gate + row) if SHARED else tl.load(gate + offsets, mask=valid, other=0.0)
    values = tl.load(x + offsets, mask=valid, other=0.0).to(tl.float32)
    tl.store(x + offsets, values / (1 + tl.exp(-gates.to(tl.float32))), mask=valid)


def sigmoid_gate(x: Tensor, gate: Tensor) -> None:
    rows, width = x.shape
    grid = rows, ceil_div(width, _TILE.value)
    _sigmoid_gate[grid](x, gate, width, SHARED=gate.shape[1] == 1, **options(warps=2))
