"""The interface of a weight format, and the unquantised format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch
from torch import Tensor

from shoal.errors import ConfigError
from shoal.kernels.ops import Activation, GroupFormat, Matrix, Ops
from shoal.worker.loading.weights import WeightSource

W = TypeVar("W")


@dataclass(frozen=True)
class WeightSlice:
    """The part of a checkpoint's [out_features, in_features] weight that one shard keeps."""

    rows: slice | Tensor = field(default_factory=lambda: slice(None))  # a tensor of indices also reorders them
    columns: slice = field(default_factory=lambda: slice(None))
    expert: int | None = None  # the index into a first axis, if the checkpoint stacks a layer's experts

    def select_rows(self, x: Tensor) -> Tensor:
        return (x if self.expert is None else x[self.expert])[self.rows]


@dataclass(frozen=True)
class MatrixShape:
    """The sizes of one shard's matrix, and what is fused into its multiplication."""

    num_rows: int  # of a gated matrix: the gate's, then the up projection's
    num_columns: int
    count: int | None = None  # makes it a stack of matrices: one for each expert, or for each head
    bias: bool = False
    gated: bool = False
    activation: Activation | None = None
    total_columns: int | None = None  # in the checkpoint, if the shards divide them
    lookup_only: bool = False  # an embedding table that no LM head shares

    def allocate(self, ops: Ops, fp8_block: int | None = None, group_format: GroupFormat | None = None) -> Matrix:
        return ops.allocate_matrix(
            self.num_rows,
            self.num_columns,
            bias=self.bias,
            gated=self.gated,
            activation=self.activation,
            fp8_block=fp8_block,
            group_format=group_format,
            count=self.count,
            lookup_only=self.lookup_only,
        )


class QuantMethod(ABC, Generic[W]):
    """One format of a linear layer's weights: how they are counted, loaded, sharded, stored and multiplied.

    `W` is the format's own record of a weight between the checkpoint and the backend's `Matrix`:

        checkpoint --load--> W --shard--> W --write--> Matrix --apply--> output

    By default `allocate` and `write` dequantise, which works on every backend. A format with kernels overrides them.
    """

    @abstractmethod
    def nbytes(self, out_features: int, in_features: int, dtype: torch.dtype) -> int:
        """The size of a matrix in this format, in a model whose unquantised weights have that dtype."""

    def shard_nbytes(self, shape: MatrixShape, dtype: torch.dtype) -> int:
        """The size of one shard's matrix or stack, without its bias."""
        return self.nbytes((shape.count or 1) * shape.num_rows, shape.num_columns, dtype)

    @abstractmethod
    def is_stored(self, source: WeightSource, name: str) -> bool:
        """Whether the checkpoint holds the weight `name` in this format."""

    @abstractmethod
    def load(self, source: WeightSource, name: str, shape: tuple[int, ...]) -> W:
        """Read a whole weight, of shape [out_features, in_features] or [num_experts, out_features, in_features]."""

    @abstractmethod
    def from_dummy(self, values: Tensor) -> W:
        """Convert random weights to this format, for `load_format="dummy"`."""

    @abstractmethod
    def shard(self, weight: W, part: WeightSlice) -> W:
        """Select a part of a loaded weight. The result is one matrix."""

    @abstractmethod
    def dequantize(self, weight: W) -> Tensor: ...

    def can_merge(self, weights: Sequence[W]) -> bool:
        """Whether these weights can share one matrix, or one stack, in this format."""
        return True

    def can_join(self, upper: W, lower: W) -> bool:
        """Whether two weights that can share a stack can also be rows of the same matrix."""
        return True

    def allocate(self, ops: Ops, shape: MatrixShape, like: W) -> Matrix:
        """Device memory for a matrix whose parts are quantised as `like` is."""
        return shape.allocate(ops)

    def write(self, ops: Ops, matrix: Matrix, weight: W, first_row: int, index: int | None) -> None:
        """Copy a weight into a matrix's rows from `first_row` on. `index` picks the matrix of a stack."""
        ops.load_matrix(matrix, self.dequantize(weight), first_row=first_row, index=index)

    def apply(self, ops: Ops, x: Tensor, matrix: Matrix, out: Tensor, gated: bool) -> None:
        """Multiply x [num_tokens, in_features] by the matrix, with its bias and activation."""
        (ops.gated_linear if gated else ops.linear)(x, matrix, out)


class UnquantizedMethod(QuantMethod[Tensor]):
    """Weights of 16 or more bits, which are converted to the model's dtype."""

    def nbytes(self, out_features: int, in_features: int, dtype: torch.dtype) -> int:
        return out_features * in_features * dtype.itemsize

    def is_stored(self, source: WeightSource, name: str) -> bool:
        return (values := source.find(name)) is not None and _is_unquantized(values)

    def load(self, source: WeightSource, name: str, shape: tuple[int, ...]) -> Tensor:
        if not _is_unquantized(values := source.get(name, shape)):
            raise ConfigError(f"{name} is of type {values.dtype}, which its config's quantisation does not call for")
        return values

    def from_dummy(self, values: Tensor) -> Tensor:
        return values

    def shard(self, weight: Tensor, part: WeightSlice) -> Tensor:
        return part.select_rows(weight)[:, part.columns]

    def dequantize(self, weight: Tensor) -> Tensor:
        return weight


UNQUANTIZED = UnquantizedMethod()


def _is_unquantized(values: Tensor) -> bool:
    return values.is_floating_point() and values.itemsize > 1


def unsupported(what: str) -> ConfigError:
    """The error for a checkpoint that is quantised in a way that no method reads."""
    return ConfigError(
        f"checkpoints quantised with {what} are not supported: use this model's 16-bit original, or one in "
        "FP8, AWQ, GPTQ, W4A16, NVFP4 or MXFP4"
    )
