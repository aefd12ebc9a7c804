"""What the group-quantised formats share. Each of them only reads its checkpoint's tensors into a `GroupWeight`."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shoal.errors import ConfigError
from shoal.kernels.grouped import GROUP_ALIGNMENT, INPUT_ALIGNMENT, GroupFormat, GroupWeight, pack_codes
from shoal.kernels.ops import Matrix, Ops
from shoal.worker.layers.quant.method import UNQUANTIZED, MatrixShape, QuantMethod, WeightSlice
from shoal.worker.loading.weights import WeightSource

SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def read_tensor(source: WeightSource, name: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> Tensor:
    """The tensor of that name, which must have that shape and one of those types."""
    if (tensor := source.get(name, shape)).dtype not in dtypes:
        raise ConfigError(f"{name} is of type {tensor.dtype}, but its config's quantisation calls for {dtypes[0]}")
    return tensor


def _shard_format(whole: GroupFormat, columns: range, total: int) -> GroupFormat:
    """The format of a run of a weight's `total` columns.

    A group that the run cuts is divided into smaller ones with the same scale, if the kernels take their size.
    Otherwise the run gets group ids. With act-order, any group may have inputs in the run, so it keeps them all.
    """
    if len(columns) == total or whole.has_group_ids:
        return whole
    if whole.num_groups == 1:
        return replace(whole, group_size=len(columns))
    if (size := math.gcd(whole.group_size, columns.start, len(columns))) % GROUP_ALIGNMENT == 0:
        return replace(whole, group_size=size, num_groups=len(columns) // size)
    count = columns[-1] // whole.group_size - columns[0] // whole.group_size + 1
    return replace(whole, num_groups=count, has_group_ids=True)


class GroupMethod(QuantMethod[GroupWeight]):
    """Base class of the formats whose weights are `GroupWeight`s. Activations are never quantised to 4 or 8 bits."""

    @abstractmethod
    def format(self, in_features: int, dtype: torch.dtype) -> GroupFormat:
        """The format that the config gives a whole weight, in a model of that dtype."""

    def nbytes(self, out_features: int, in_features: int, dtype: torch.dtype) -> int:
        return self.format(in_features, dtype).nbytes(out_features, in_features)

    def shard_nbytes(self, shape: MatrixShape, dtype: torch.dtype) -> int:
        if shape.num_columns % INPUT_ALIGNMENT:
            return UNQUANTIZED.shard_nbytes(shape, dtype)
        total = shape.total_columns or shape.num_columns
        own = _shard_format(self.format(total, dtype), range(shape.num_columns), total)
        return (shape.count or 1) * own.nbytes(shape.num_rows, shape.num_columns)

    def from_dummy(self, values: Tensor) -> GroupWeight:
        """Weights of about the same magnitude as the values, which are uniform."""
        *rows, columns = values.shape
        own, device = self.format(columns, values.dtype), values.device
        levels = 1 << own.bits
        codes = ((values.float() * (columns / 12) ** 0.5 + 0.5) * levels).clamp(0, levels - 1).to(torch.uint8)
        scale = 0.34 / columns**0.5 if own.code_type == "e2m1" else (12 / columns) ** 0.5 / levels
        stored = round(math.log2(scale)) + 127 if own.scale_dtype == torch.uint8 else 1 if own.has_row_scales else scale
        scales = torch.full((*rows, own.num_groups), stored, device=device).to(own.scale_dtype)
        group_ids = torch.arange(columns, dtype=torch.int32, device=device).flip(0) // own.group_size
        return GroupWeight(
            own.code_type,
            pack_codes(codes, own.code_type),
            scales,
            own.group_size,
            torch.full_like(scales, own.default_zero, dtype=torch.uint8) if own.has_zeros else None,
            torch.full(rows, scale, device=device) if own.has_row_scales else None,
            group_ids if own.has_group_ids else None,
        )

    def shard(self, weight: GroupWeight, part: WeightSlice) -> GroupWeight:
        weight = (weight if part.expert is None else weight.select_rows(part.expert)).select_rows(part.rows)
        whole, total = weight.format, weight.shape[1]
        if len(columns := range(total)[part.columns]) == total:
            return weight
        if len(columns) * whole.bits % 8:
            raise ConfigError(f"4-bit weights cannot be sharded into {len(columns)} columns: use fewer shards")
        own, first = _shard_format(whole, columns, total), columns.start // whole.group_size
        inputs = torch.arange(columns.start, columns.stop, dtype=torch.int32, device=weight.codes.device)
        groups: slice | Tensor
        if weight.group_ids is not None:
            groups, group_ids = slice(None), weight.group_ids[part.columns]
        elif own.has_group_ids:
            groups, group_ids = slice(first, first + own.num_groups), inputs // whole.group_size - first
        else:
            groups, group_ids = inputs[:: own.group_size] // whole.group_size, None
        return replace(
            weight,
            codes=weight.codes[:, columns.start * whole.bits // 8 : columns.stop * whole.bits // 8],
            scales=weight.scales[:, groups],
            zeros=None if weight.zeros is None else weight.zeros[:, groups],
            group_size=own.group_size,
            group_ids=group_ids,
        )

    def dequantize(self, weight: GroupWeight) -> Tensor:
        return weight.dequantize()

    def can_merge(self, weights: Sequence[GroupWeight]) -> bool:
        return weights[0].shape[1] % INPUT_ALIGNMENT == 0 and len({weight.format for weight in weights}) == 1

    def can_join(self, upper: GroupWeight, lower: GroupWeight) -> bool:
        return upper.group_ids is None or lower.group_ids is None or torch.equal(upper.group_ids, lower.group_ids)

    def allocate(self, ops: Ops, shape: MatrixShape, like: GroupWeight) -> Matrix:
        return shape.allocate(ops, group_format=like.format)

    def write(self, ops: Ops, matrix: Matrix, weight: GroupWeight, first_row: int, index: int | None) -> None:
        ops.load_matrix(matrix, weight, first_row=first_row, index=index)
