"""4-bit float (E2M1) weights: NVFP4 and MXFP4. Every library packs two codes into a byte, the first in its low bits."""

from dataclasses import dataclass

import torch

from shoal.errors import ConfigError
from shoal.kernels.ops import NVFP4_GROUP, GroupFormat, GroupWeight
from shoal.worker.layers.quant.grouped import SCALE_DTYPES, GroupMethod, read_tensor
from shoal.worker.loading.weights import WeightSource

MXFP4_GROUP = 32


@dataclass(frozen=True)
class Nvfp4Method(GroupMethod):
    """NVFP4: an FP8 scale for every 16 inputs, and a float32 scale for the whole tensor.

    ModelOpt multiplies by that, as `weight_scale_2`. compressed-tensors divides by it, as `weight_global_scale`.
    """

    def format(self, in_features: int, dtype: torch.dtype) -> GroupFormat:
        count = -(-in_features // NVFP4_GROUP)
        return GroupFormat("e2m1", NVFP4_GROUP, count, torch.float8_e4m3fn, has_row_scales=True)

    def is_stored(self, source: WeightSource, name: str) -> bool:
        return f"{name}_scale_2" in source or f"{name}_global_scale" in source

    def load(self, source: WeightSource, name: str, shape: tuple[int, ...]) -> GroupWeight:
        *experts, rows, columns = shape
        is_modelopt = f"{name}_scale_2" in source
        codes_name, scale_name = (
            (name, f"{name}_scale_2") if is_modelopt else (f"{name}_packed", f"{name}_global_scale")
        )
        codes = read_tensor(source, codes_name, (*experts, rows, columns // 2), torch.uint8)
        scales = read_tensor(source, f"{name}_scale", (*experts, rows, -(-columns // NVFP4_GROUP)), torch.float8_e4m3fn)
        scale = source.find(scale_name)
        if scale is None or scale.dtype not in SCALE_DTYPES or scale.numel() not in (1, *experts):
            raise ConfigError(f"{scale_name} must be one number for each matrix")
        scale = scale.float().reshape(-1, 1) if experts else scale.float().reshape(1)
        row_scales = (scale if is_modelopt else 1 / scale).expand(*experts, rows)
        return GroupWeight("e2m1", codes, scales, NVFP4_GROUP, row_scales=row_scales)


@dataclass(frozen=True)
class Mxfp4Method(GroupMethod):
    """MXFP4: a power of two for every 32 inputs. gpt-oss stores `_blocks`, and compressed-tensors `_packed`."""

    def format(self, in_features: int, dtype: torch.dtype) -> GroupFormat:
        return GroupFormat("e2m1", MXFP4_GROUP, -(-in_features // MXFP4_GROUP), torch.uint8)

    def is_stored(self, source: WeightSource, name: str) -> bool:
        scales = source.find(f"{name}_scale") if f"{name}_packed" in source else None
        return f"{name}_blocks" in source or (scales is not None and scales.dtype == torch.uint8)

    def load(self, source: WeightSource, name: str, shape: tuple[int, ...]) -> GroupWeight:
        *rows, columns = shape
        groups = (*rows, -(-columns // MXFP4_GROUP))
        if f"{name}_blocks" in source:
            blocks = read_tensor(source, f"{name}_blocks", (*groups, MXFP4_GROUP // 2), torch.uint8)
            codes, scales_name = blocks.flatten(-2)[..., : columns // 2], f"{name}_scales"
        else:
            codes = read_tensor(source, f"{name}_packed", (*rows, columns // 2), torch.uint8)
            scales_name = f"{name}_scale"
        return GroupWeight("e2m1", codes, read_tensor(source, scales_name, groups, torch.uint8), MXFP4_GROUP)
