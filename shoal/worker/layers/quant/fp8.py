"""FP8 (E4M3) weights, with per-tensor, per-channel or block scales. A checkpoint's activation scales are not used."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.errors import ConfigError
from shoal.kernels.ops import Fp8Weight, Matrix, Ops
from shoal.worker.layers.quant.method import UNQUANTIZED, MatrixShape, QuantMethod, WeightSlice, unsupported
from shoal.worker.loading.weights import WeightSource

_GROUP_ALIGNMENT = 16  # the kernels need a multiple of this many columns under one scale, or else a whole row


@dataclass(frozen=True)
class Fp8Method(QuantMethod[Fp8Weight]):
    """FP8 weights. Every row is given its own copy of its scales, so rows can be joined and reordered freely."""

    weight_block_size: tuple[int, int] | None  # the rows and columns that share a scale; None if whole rows do

    def __post_init__(self) -> None:
        size = self.weight_block_size
        if size is not None and (len(size) != 2 or min(size) < 1 or size[1] % _GROUP_ALIGNMENT):
            raise unsupported(f"blocks of {list(size)}, whose width is no multiple of {_GROUP_ALIGNMENT},")

    def _group_size(self, in_features: int) -> int:
        """How many columns of a row share a scale."""
        return in_features if self.weight_block_size is None else min(self.weight_block_size[1], in_features)

    def nbytes(self, out_features: int, in_features: int, dtype: torch.dtype) -> int:
        return out_features * (in_features + 4 * -(-in_features // self._group_size(in_features)))

    def shard_nbytes(self, shape: MatrixShape, dtype: torch.dtype) -> int:
        columns, total = shape.num_columns, shape.total_columns or shape.num_columns
        if columns == total or (whole := self._group_size(total)) == total:
            return super().shard_nbytes(shape, dtype)
        if (group_size := math.gcd(whole, columns)) % _GROUP_ALIGNMENT and group_size != columns:  # see `shard`
            return UNQUANTIZED.shard_nbytes(shape, dtype)
        return (shape.count or 1) * shape.num_rows * (columns + 4 * columns // group_size)

    def is_stored(self, source: WeightSource, name: str) -> bool:
        return (values := source.find(name)) is not None and values.dtype == torch.float8_e4m3fn

    def load(self, source: WeightSource, name: str, shape: tuple[int, ...]) -> Fp8Weight:
        values = source.get(name, shape)
        for scale_name in (f"{name}_scale_inv", f"{name}_scale"):  # despite its name, the first multiplies too
            if (scales := source.find(scale_name)) is not None:
                return self._with_row_scales(name, values, scales)
        raise ConfigError(f"{name} is FP8, but the checkpoint has neither {name}_scale nor {name}_scale_inv")

    def _with_row_scales(self, name: str, values: Tensor, scales: Tensor) -> Fp8Weight:
        *experts, rows, columns = values.shape
        if not scales.is_floating_point():
            raise unsupported(f"scales of type {scales.dtype}")
        scales, size = scales.float(), self.weight_block_size
        if size is not None and scales.shape == (*experts, -(-rows // size[0]), -(-columns // size[1])):
            return Fp8Weight(values, scales.repeat_interleave(size[0], -2)[..., :rows, :], self._group_size(columns))
        if scales.shape in [(*experts, *each) for each in ((), (1,), (1, 1), (rows,), (rows, 1))]:
            return Fp8Weight(values, scales.reshape(*experts, -1, 1).expand(*experts, rows, 1), columns)
        raise ConfigError(f"the scales of {name} have shape {tuple(scales.shape)}, which its config does not explain")

    def from_dummy(self, values: Tensor) -> Fp8Weight:
        *rows, columns = values.shape
        group_size, scale = self._group_size(columns), columns**-0.5
        scales = torch.full((*rows, -(-columns // group_size)), scale, device=values.device)
        return Fp8Weight((values / scale).to(torch.float8_e4m3fn), scales, group_size)

    def shard(self, weight: Fp8Weight, part: WeightSlice) -> Fp8Weight:
        values, scales, group_size = (
            part.select_rows(weight.values),
            part.select_rows(weight.scales),
            weight.scale_block,
        )
        columns = range(values.shape[1])[part.columns]
        if scales.shape[1] == 1:
            group_size = len(columns)
        elif len(columns) < values.shape[1]:
            group_size = math.gcd(weight.scale_block, len(columns))  # a shard may begin inside a group
            scales = scales[:, torch.arange(columns.start, columns.stop, group_size) // weight.scale_block]
        return Fp8Weight(values[:, part.columns], scales, group_size)

    def dequantize(self, weight: Fp8Weight) -> Tensor:
        return weight.dequantize()

    def can_merge(self, weights: Sequence[Fp8Weight]) -> bool:
        group_size, columns = weights[0].scale_block, weights[0].values.shape[1]
        is_aligned = group_size % _GROUP_ALIGNMENT == 0 or group_size == columns
        return is_aligned and all(weight.scale_block == group_size for weight in weights)

    def allocate(self, ops: Ops, shape: MatrixShape, like: Fp8Weight) -> Matrix:
        """A matrix that stays 8-bit if the backend `keeps_fp8`. Other backends dequantise what is written to it."""
        return shape.allocate(ops, fp8_block=like.scale_block)

    def write(self, ops: Ops, matrix: Matrix, weight: Fp8Weight, first_row: int, index: int | None) -> None:
        ops.load_matrix(matrix, weight, first_row=first_row, index=index)
