"""What all layers with a weight matrix share: reading it in whichever format it has, and writing it in place."""

from collections.abc import Sequence
from dataclasses import dataclass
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


class MatrixWeight(Weight):
    """Base class of the layers that hold one matrix, or one stack of matrices.

    The checkpoint's tensors decide the matrix's format, so the first load allocates it and sets `quant_method`. Until
    then the method follows the config: quantised if the config quantises all of the checkpoint layers `config_names`.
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
        shape, dtype = self._shape, self._ops.dtype
        bias_bytes = shape.num_rows * dtype.itemsize if shape.bias else 0
        return self.quant_method.nbytes((shape.count or 1) * shape.num_rows, shape.num_columns, dtype) + bias_bytes

    def _configured_method(self, *layers: str) -> QuantMethod[Any]:
        if self._is_quantizable and self._quant is not None and all(map(self._quant.applies_to, layers)):
            return self._quant.method
        return UNQUANTIZED

    def _is_in(self, source: WeightSource, name: str) -> bool:
        """Whether the source has the weight `name`, quantised or not."""
        return name in source or (self._quant is not None and self._quant.method.is_stored(source, name))

    def _read(self, source: WeightSource, name: str, shape: tuple[int, ...]) -> LoadedWeight:
        """Read the whole tensor `name`, in the format that the source has it in."""
        if source.is_dummy:
            method = self._configured_method(name.removesuffix(".weight"))
            return LoadedWeight(method, method.from_dummy(source.get(name, shape)), shape[-2])
        quant = self._quant
        method = quant.method if quant is not None and quant.method.is_stored(source, name) else UNQUANTIZED
        return LoadedWeight(method, method.load(source, name, shape), shape[-2])

    def _write(self, parts: Sequence[LoadedWeight]) -> None:
        """Fill the matrix, or a stack's matrices in turn, with these consecutive runs of rows.

        The matrix is quantised only if all of the parts are, in one way.
        """
        if self._matrix is None:
            method = parts[0].method
            is_uniform = all(part.method is method for part in parts) and method.can_merge([x.data for x in parts])
            self.quant_method = method if is_uniform else UNQUANTIZED
            self._matrix = self.quant_method.allocate(self._ops, self._shape, parts[0].data)
        row = 0
        for part in parts:
            weight = part if part.method is self.quant_method else part.dequantized()
            index, first_row = divmod(row, self._shape.num_rows)
            try:
                weight.method.write(
                    self._ops, self._matrix, weight.data, first_row, index if self._shape.count else None
                )
            except ValueError as error:  # a later checkpoint is quantised differently from the first
                raise ConfigError(f"{self.name} cannot be replaced in place: {error}") from error
            row += part.num_rows
