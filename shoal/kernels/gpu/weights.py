"""Quantised weights, which keep their size in memory and are dequantised in registers. `Matrix` gives the layout."""

import triton
import triton.language as tl

from shoal.kernels.gpu.encoding import decode_fp4, decode_fp8


@triton.jit
def dequantize(codes: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """FP8 weights as DTYPE, with the bits that they would have had if they were dequantised at load time."""
    return (decode_fp8(codes).to(tl.float32) * scales).to(DTYPE)


@triton.jit
def _decode_scales(scales: tl.tensor, E8M0: tl.constexpr) -> tl.tensor:
    if E8M0:
        scales = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif scales.dtype == tl.uint8:
        scales = decode_fp8(scales)
    return scales.to(tl.float32)


@triton.jit
def _plus_power(codes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """2^BITS + codes, as float32. Writing a code into the mantissa is several times faster than converting it."""
    return (codes.to(tl.int32) << 23 - BITS | 127 + BITS << 23).to(tl.float32, bitcast=True)


@triton.jit
def dequantize_groups(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor | None, CODE_TYPE: tl.constexpr, E8M0: tl.constexpr
) -> tl.tensor:
    """Group-quantised weights as float32 [rows, n], from their bytes. Each of a row's scales covers an equal run."""
    BITS: tl.constexpr = 8 if CODE_TYPE == "int8" else 4
    ROWS: tl.constexpr = codes.shape[0]
    INPUTS: tl.constexpr = codes.shape[1] * 8 // BITS
    if BITS == 4:
        codes = tl.join(codes & 15, codes >> 4)
    runs = tl.reshape(codes, (ROWS, scales.shape[1], INPUTS // scales.shape[1]))
    scales = _decode_scales(scales, E8M0)
    if CODE_TYPE == "e2m1":
        values = decode_fp4(runs).to(tl.float32) * scales[:, :, None]
    else:
        offsets = scales * (-1.5 * (1 << BITS)) if zeros is None else -scales * _plus_power(zeros, BITS)
        values = tl.fma(_plus_power(runs, BITS), scales[:, :, None], offsets[:, :, None])
    return tl.reshape(values, (ROWS, INPUTS))
