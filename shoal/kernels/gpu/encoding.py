"""KV cache quantisation to FP8 (E4M3) and NVFP4 (E2M1), by bit operations: most GPUs have no such types.

Rounding is as in `reference.encode`. Every decoded value is exact in float16 and in bfloat16.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from shoal.kernels import ops
from shoal.kernels.gpu.dot import INTERPRETED

NVFP4_GROUP = tl.constexpr(ops.NVFP4_GROUP)
_ALL_BUT_SIGN = tl.constexpr(0x7FFFFFFF)


@triton.jit
def encode_fp8(x: tl.tensor) -> tl.tensor:
    """Quantise float32 to FP8 codes, as uint8."""
    magnitude = tl.minimum(tl.abs(x), 448.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 15  # at 2^14, float32 counts in steps of 2^-9
    code = tl.where(x != x, 0x7F, tl.where(magnitude < 0.015625, subnormal, normal))
    return (code | x.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.uint8)


@triton.jit
def decode_fp8(codes: tl.tensor) -> tl.tensor:
    """Convert FP8 codes (uint8) to float16."""
    if not INTERPRETED and cuda_capability_geq(8, 9):
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # Moved into float16's fields, a code stands for 2^-8 of its value. NaN alone carries into the top bit.
        wide = codes.to(tl.uint16)
        magnitude = wide & 0x7F
        bits = (wide & 0x80) << 8 | (magnitude | (magnitude + 1) & 0x80) << 7
        return bits.to(tl.float16, bitcast=True) * 256.0


@triton.jit
def encode_nvfp4(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Quantise float32 [rows, n] to uint8: pairs of codes [rows, n / 2], and each group's scale [rows, n / 16]."""
    groups = tl.reshape(x, (x.shape[0], x.shape[1] // NVFP4_GROUP, NVFP4_GROUP))
    # As integers, magnitudes keep their order and NaN is the largest. A maximum of floats would drop it.
    largest = tl.max(groups.to(tl.int32, bitcast=True) & _ALL_BUT_SIGN, 2).to(tl.float32, bitcast=True)
    scales = encode_fp8(tl.div_rn(largest, 6.0))
    magnitudes = tl.div_rn(tl.abs(groups), decode_fp8(scales).to(tl.float32)[:, :, None])
    codes = (magnitudes > 0.25).to(tl.uint8) + (magnitudes >= 0.75) + (magnitudes > 1.25) + (magnitudes >= 1.75)
    codes = codes + (magnitudes > 2.5) + (magnitudes >= 3.5) + (magnitudes > 5.0) | (groups < 0).to(tl.uint8) << 3
    low, high = tl.split(tl.reshape(codes, (x.shape[0], x.shape[1] // 2, 2)))
    return low | high << 4, scales


@triton.jit
def decode_fp4(codes: tl.tensor) -> tl.tensor:
    """Convert FP4 codes (the low four bits of uint8) to float16."""
    wide = codes.to(tl.uint16)
    return ((wide & 8) << 12 | (wide & 7) << 9).to(tl.float16, bitcast=True) * 16384.0


@triton.jit
def decode_nvfp4(pairs: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Convert the result of `encode_nvfp4` to float16 [rows, n]."""
    values = tl.join(decode_fp4(pairs), decode_fp4(pairs >> 4))
    groups = tl.reshape(values, (scales.shape[0], scales.shape[1], NVFP4_GROUP)) * decode_fp8(scales)[:, :, None]
    return tl.reshape(groups, (pairs.shape[0], 2 * pairs.shape[1]))
