"""Random group-quantised weights, of every kind that a loader gives the kernels."""

import torch

from shoal.kernels.grouped import CodeType, GroupWeight, code_bits

KINDS: dict[str, tuple[CodeType, int, torch.dtype, str]] = {
    # the codes, the group size (0 for a whole row), the scales' type, and the optional parts
    "awq": ("int4", 128, torch.float16, "zeros"),
    "w4a16": ("int4", 32, torch.bfloat16, ""),
    "w4a16-by-row": ("int4", 0, torch.float32, ""),
    "int8": ("int8", 64, torch.float16, "zeros"),
    "int8-by-row": ("int8", 0, torch.bfloat16, ""),
    "nvfp4": ("e2m1", 16, torch.float8_e4m3fn, "row_scales"),
    "mxfp4": ("e2m1", 32, torch.uint8, ""),
    "act-order": ("int4", 32, torch.float16, "zeros group_ids"),
    "act-order-shard": ("int4", 32, torch.float16, "zeros group_ids shard"),  # groups of any size, even empty
    "int8-act-order-shard": ("int8", 256, torch.float16, "group_ids shard"),
}


def group_weight(kind: str, rows: int, inputs: int, seed: int = 0) -> GroupWeight:
    """Weights that roughly preserve their inputs' magnitude. They are on the host."""
    code_type, size, scale_dtype, parts = KINDS[kind]
    generator, bits, size = torch.Generator().manual_seed(seed), code_bits(code_type), size or inputs
    whole = 4 * inputs if "shard" in parts else inputs
    shape = (rows, -(-whole // size))
    scales = (torch.randn(shape, generator=generator) / 2).exp()
    factor = 2.0 ** (2 - bits) / inputs**0.5
    row_scales = factor * (0.5 + torch.rand(rows, generator=generator)) if "row_scales" in parts else None
    scales = scales if "row_scales" in parts else scales * factor
    zeros = torch.randint(1 << bits, shape, generator=generator, dtype=torch.uint8)
    return GroupWeight(
        code_type,
        torch.randint(256, (rows, inputs * bits // 8), generator=generator, dtype=torch.uint8),
        (scales.log2().round() + 127 if scale_dtype == torch.uint8 else scales).to(scale_dtype),
        size,
        zeros if "zeros" in parts else None,
        row_scales,
        (torch.randperm(whole, generator=generator)[:inputs] // size).int() if "group_ids" in parts else None,
    )
