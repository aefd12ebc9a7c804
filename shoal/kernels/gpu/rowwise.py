"""The small ops between the matmuls. Their tiles ignore the batch, so they are exact in either mode."""

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.gpu.tiles import ceil_div, options, power_of_two
from shoal.kernels.gpu.weights import dequantize
from shoal.kernels.ops import Matrix

_BLOCK = tl.constexpr(1024)


@triton.jit(do_not_specialize=["tokens"])
def _embed(
    tokens: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor | None,
    vocabulary: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    SCALE_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    token, real = tl.load(tokens + row).to(tl.int64), column < width
    embedding = tl.load(table + token * width + column, mask=real)
    if scales is not None:
        own_scales = tl.load(scales + column // SCALE_BLOCK * vocabulary + token, mask=real)
        embedding = dequantize(embedding, own_scales, tl.float32)
    tl.store(out + row * width + column, embedding.to(tl.float32) * scale, mask=real)


def embed(tokens: Tensor, table: Matrix, out: Tensor, scale: float) -> None:
    rows, width = out.shape
    _embed[(rows, ceil_div(width, _BLOCK.value))](
        tokens,
        table.data,
        table.scales,
        table.outputs,
        float(scale),
        out,
        width,
        SCALE_BLOCK=table.block,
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
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    offsets, real = tl.program_id(0).to(tl.int64) * width + column, column < width
    x = tl.load(residual + offsets, mask=real, other=0.0).to(tl.float32)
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
def _sigmoid_gate(x: tl.tensor, gate: tl.tensor, width: tl.tensor, SHARED: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    offsets, real = row * width + column, column < width
    gates = tl.load(gate + row) if SHARED else tl.load(gate + offsets, mask=real, other=0.0)
    values = tl.load(x + offsets, mask=real, other=0.0).to(tl.float32)
    tl.store(x + offsets, values / (1 + tl.exp(-gates.to(tl.float32))), mask=real)


def sigmoid_gate(x: Tensor, gate: Tensor) -> None:
    rows, width = x.shape
    grid = rows, ceil_div(width, _BLOCK.value)
    _sigmoid_gate[grid](x, gate, width, SHARED=gate.shape[1] == 1, **options(warps=2))
