"""What all layers with a weight matrix share: reading it in whichever format it has, and writing it in place."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor

from shoal.errors import ConfigError
from shoal.kernels.ops import Matrix
from shoal.worker.layers.context import LayerContext, Weight
from shoal.worker.layers.quant.method import UNQUANTIZED, MatrixShape, QuantMethod, WeightSlice
from shoal.worker.loading.weights import WeightSource


@dataclass(frozen=True)
class LoadedWeight:
    """A weight between the checkpoint and the backend: a quantisation method, and that method's record of it."""

    method: QuantMethod[Any]
    data: Any
    num_rows: int

    def shard(self, part: WeightSlice) -> "LoadedWeight":
        rows = part.rows if isinstance(part.rows, Tensor) else range(self.num_rows)[part.rows]
        return LoadedWeight(self.method, self.method.shard(self.data, part), len(rows))

    def dequantized(self) -> "LoadedWeight":
        return LoadedWeight(UNQUANTIZED, self.method.dequantize(self.data), self.num_rows)


def can_share_matrix(parts: Sequence[LoadedWeight], num_rows: int | None = None) -> bool:
    """Whether these consecutive runs of rows keep their format in one matrix, or in a stack of `num_rows` each."""
    method = parts[0].method
    if any(part.method != method for part in parts) or not method.can_merge([part.data for part in parts]):
        return False
    edges = zip(accumulate(part.num_rows for part in parts), pairwise(parts), strict=False)
    return all(method.can_join(a.data, b.data) for row, (a, b) in edges if num_rows is None or row % num_rows)


class MatrixWeight(Weight):
    """Base class of the layers that hold one matrix, or one stack of matrices.

    The checkpoint's tensors decide the matrix's format, so the first load allocates it and sets `quant_method`. Until
    then the method follows the config: quantised if the config quantises the checkpoint layers `config_names` alike.
    Those are empty for a layer that quantisers leave alone whether or not they say so.
    """

    def __init__(self, context: LayerContext, name: str, shape: MatrixShape, config_names: Sequence[str] = ()) -> None:
        super().__init__(context, name)
        self._ops = context.ops
        self._quant = context.quant
        self._shape = shape
        self._is_quantizable = bool(config_names)
        self._matrix: Matrix | None = None
        self.quant_method = self._configured_method(*config_names)

    @property
    def matrix(self) -> Matrix:
        if self._matrix is None:
            raise RuntimeError(f"{self.name} has no weights: call the model's load_weights first")
        return self._matrix

    @property
    def nbytes(self) -> int:
        return self._nbytes(self.quant_method, self._shape)

    @property
    def dense_matrix_bytes(self) -> int:
        is_dense = self._shape.count is None and self.nbytes == self._nbytes(UNQUANTIZED, self._shape)
        return self.nbytes if is_dense and not self._shape.lookup_only else 0

    def tensors(self) -> list[Tensor]:
        return list(self.matrix.tensors.values())

    def _nbytes(self, method: QuantMethod[Any], shape: MatrixShape) -> int:
        bias_bytes = (shape.count or 1) * shape.num_rows * self._ops.dtype.itemsize if shape.bias else 0
        return method.shard_nbytes(shape, self._ops.dtype) + bias_bytes

    def _configured_method(self, *layers: str) -> QuantMethod[Any]:
        if not self._is_quantizable or self._quant is None:
            return UNQUANTIZED
        first, *others = map(self._quant.configured_method, layers)
        return first if all(method == first for method in others) else UNQUANTIZED

    def _stored_method(self, source: WeightSource, name: str) -> QuantMethod[Any]:
        return UNQUANTIZED if self._quant is None else self._quant.stored_method(source, name)

    def _is_in(self, source: WeightSource, name: str) -> bool:
        """Whether the source has the weight `name`, quantised or not."""
        return name in source or self._stored_method(source, name) is not UNQUANTIZED

    def _read(self, source: WeightSource, name: str, shape: tuple[int, ...]) -> LoadedWeight:
        """Read the whole tensor `name`, in the format that the source has it in."""
        if source.is_dummy:
            method = self._configured_method(name.removesuffix(".weight"))
            return LoadedWeight(method, method.from_dummy(source.get(name, shape)), shape[-2])
        method = self._stored_method(source, name)
        return LoadedWeight(method, method.load(source, name, shape), shape[-2])

    def _write(self, parts: Sequence[LoadedWeight]) -> None:
        """Fill the matrix, or a stack's matrices in turn, with these consecutive runs of rows."""
        if self._matrix is None:
            self.quant_method, self._matrix = self._allocate(self._shape, parts)
        self._fill(self.quant_method, self._matrix, parts)

    def _allocate(self, shape: MatrixShape, parts: Sequence[LoadedWeight]) -> tuple[QuantMethod[Any], Matrix]:
        """A matrix for these parts, and its method. It is quantised only if all of them are, in one way."""
        method = parts[0].method if can_share_matrix(parts, shape.num_rows) else UNQUANTIZED
        return method, method.allocate(self._ops, shape, parts[0].data)

    def _fill(self, method: QuantMethod[Any], matrix: Matrix, parts: Sequence[LoadedWeight]) -> None:
        is_kept, row = parts[0].method == method and can_share_matrix(parts, matrix.rows), 0
        for part in parts:
            weight = part if is_kept else part.dequantized()
            index, first_row = divmod(row, matrix.rows)
            try:
                weight.method.write(self._ops, matrix, weight.data, first_row, index if matrix.count else None)
            except ValueError as error:  # a later checkpoint is quantised differently from the first
                raise ConfigError(f"{self.name} cannot be replaced in place: {error}") from error
            row += part.num_rows
