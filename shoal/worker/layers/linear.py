"""Linear layers, named by how tensor parallelism divides their [out_features, in_features] weight.

    replicated        every shard has all of it
    column-parallel   a shard has some of the outputs, and needs the whole input
    row-parallel      a shard has some of the inputs, so its output is a partial sum, which an all-reduce completes

A column-parallel layer followed by a row-parallel one needs that one all-reduce and no other collective. Constructors
take the sizes of the whole model; a layer's `out_features` attribute is the width of this shard's output.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise
from typing import Any

import torch
from torch import Tensor

from shoal.kernels.ops import Activation, Matrix
from shoal.worker.layers.context import LayerContext
from shoal.worker.layers.matrix import LoadedWeight, MatrixWeight, can_share_matrix
from shoal.worker.layers.quant.method import MatrixShape, QuantMethod, WeightSlice
from shoal.worker.loading.weights import WeightSource


@dataclass(frozen=True)
class Projection:
    """One of a checkpoint's linear layers, or some of its outputs in a chosen order."""

    name: str  # without ".weight"
    out_features: int  # in the checkpoint
    rows: range | Tensor | None = None  # the rows of its weight that are used; None for all

    @property
    def _rows(self) -> range | Tensor:
        return range(self.out_features) if self.rows is None else self.rows

    @property
    def num_rows(self) -> int:
        return len(self._rows)

    @property
    def index(self) -> slice | Tensor:
        """The rows, as an index into the checkpoint's weight or bias."""
        rows = self._rows
        return slice(rows.start, rows.stop) if isinstance(rows, range) else rows

    def shard(self, rank: int, num_shards: int) -> "Projection":
        """One of `num_shards` equal runs of the rows."""
        length = self.num_rows // num_shards
        return replace(self, rows=self._rows[rank * length : (rank + 1) * length])


@dataclass(frozen=True)
class MatrixRun:
    """Adjacent projections of a linear layer that have one format, and so share a matrix."""

    projections: slice
    rows: slice  # of the layer
    method: QuantMethod[Any]
    matrix: Matrix


class Linear(MatrixWeight):
    """Base class of the linear layers: this shard's rows of some projections, joined into one matrix.

    The bias and the activation are fused into the multiplication. A `gated` layer has two projections, gate and up,
    and computes activation(gate) * up. In any other, projections of different formats get a matrix each.
    """

    takes_adapters = True  # its input has a row for each row of the forward pass

    def __init__(
        self,
        context: LayerContext,
        projections: Sequence[Projection],
        in_features: int,
        *,
        columns: slice = slice(None),
        bias: bool = False,
        gated: bool = False,
        activation: Activation | None = None,
        quantizable: bool = True,
    ) -> None:
        names = list(dict.fromkeys(projection.name for projection in projections))
        num_rows = sum(projection.num_rows for projection in projections)
        shape = MatrixShape(num_rows, len(range(in_features)[columns]), None, bias, gated, activation, in_features)
        super().__init__(context, " + ".join(names), shape, names if quantizable else ())
        self.out_features = num_rows // 2 if gated else num_rows
        self.projections = projections
        self.in_features = in_features
        self.columns = columns
        self.runs: list[MatrixRun] = []  # set by the first load
        self.adapters: Sequence[Callable[[Tensor, Tensor], None]] = ()  # with LoRA, a `MatrixAdapters` for each run

    @property
    def nbytes(self) -> int:
        if self._shape.gated:
            return super().nbytes
        runs = groupby(self.projections, lambda projection: self._configured_method(projection.name))
        sizes = [(method, sum(projection.num_rows for projection in run)) for method, run in runs]
        return sum(self._nbytes(method, replace(self._shape, num_rows=num_rows)) for method, num_rows in sizes)

    def load(self, source: WeightSource) -> None:
        sizes = {projection.name: projection.out_features for projection in self.projections}
        whole = {name: self._read(source, f"{name}.weight", (size, self.in_features)) for name, size in sizes.items()}
        parts = [whole[each.name].shard(WeightSlice(each.index, self.columns)) for each in self.projections]
        if not self.runs:
            self.runs = self._allocate_runs(parts)
            self.quant_method, self._matrix = self.runs[0].method, self.runs[0].matrix
        bias = self._read_bias(source) if self._shape.bias else None
        for run in self.runs:
            self._fill(run.method, run.matrix, parts[run.projections])
            if bias is not None:
                self._ops.load_bias(run.matrix, bias[run.rows])

    def tensors(self) -> list[Tensor]:
        """Those of every run. A tied LM head has no run."""
        return [tensor for run in self.runs for tensor in run.matrix.tensors.values()]

    def _allocate_runs(self, parts: Sequence[LoadedWeight]) -> list[MatrixRun]:
        inner = () if self._shape.gated else range(1, len(parts))
        edges = [0, *(i for i in inner if not can_share_matrix(parts[i - 1 : i + 1])), len(parts)]
        rows = [0, *accumulate(part.num_rows for part in parts)]
        runs = []
        for first, end in pairwise(edges):
            method, matrix = self._allocate(replace(self._shape, num_rows=rows[end] - rows[first]), parts[first:end])
            runs.append(MatrixRun(slice(first, end), slice(rows[first], rows[end]), method, matrix))
        return runs

    def _read_bias(self, source: WeightSource) -> Tensor:
        return torch.cat([source.get(f"{x.name}.bias", (x.out_features,))[x.index] for x in self.projections])

    def __call__(self, x: Tensor, out: Tensor) -> None:
        if self.adapters:
            for run, multiply in zip(self.runs, self.adapters, strict=True):
                multiply(x, out if len(self.runs) == 1 else out[:, run.rows])
            return None
        if len(self.runs) < 2:
            return self.quant_method.apply(self._ops, x, self.matrix, out, self._shape.gated)
        for run in self.runs:
            run.method.apply(self._ops, x, run.matrix, out[:, run.rows], False)


class ReplicatedLinear(Linear):
    """A linear layer that every shard holds whole."""

    def __init__(
        self,
        context: LayerContext,
        projection: Projection,
        in_features: int,
        *,
        bias: bool = False,
        quantizable: bool = True,
    ) -> None:
        super().__init__(context, [projection], in_features, bias=bias, quantizable=quantizable)


class MergedColumnParallelLinear(Linear):
    """Several column-parallel projections of one input, as one multiplication. Each is divided on its own."""

    def __init__(
        self,
        context: LayerContext,
        projections: Sequence[Projection],
        in_features: int,
        *,
        bias: bool = False,
        gated: bool = False,
        activation: Activation | None = None,
    ) -> None:
        own = [projection.shard(context.tp_rank, context.tp_size) for projection in projections]
        super().__init__(context, own, in_features, bias=bias, gated=gated, activation=activation)


class ColumnParallelLinear(MergedColumnParallelLinear):
    """A linear layer whose outputs are divided among the shards."""

    def __init__(self, context: LayerContext, projection: Projection, in_features: int, *, bias: bool = False) -> None:
        super().__init__(context, [projection], in_features, bias=bias)


class QkvParallelLinear(Linear):
    """The query, key and value projections as one multiplication, divided by head.

    With fewer KV heads than shards, each KV head is replicated on the shards whose query heads use it.
    """

    def __init__(
        self,
        context: LayerContext,
        qkv: Sequence[Projection],
        in_features: int,
        num_kv_heads: int,
        *,
        bias: bool = False,
    ) -> None:
        query, key, value = qkv
        num_kv_shards = min(context.tp_size, num_kv_heads)
        kv_shard = context.tp_rank * num_kv_shards // context.tp_size, num_kv_shards
        own = [query.shard(context.tp_rank, context.tp_size), key.shard(*kv_shard), value.shard(*kv_shard)]
        super().__init__(context, own, in_features, bias=bias)


class RowParallelLinear(Linear):
    """A linear layer whose inputs are divided among the shards. It all-reduces its output.

    With `reduce_results=False` the output stays a partial sum, and the caller must all-reduce it.
    """

    def __init__(
        self,
        context: LayerContext,
        projection: Projection,
        in_features: int,
        *,
        bias: bool = False,
        reduce_results: bool = True,
    ) -> None:
        super().__init__(context, [projection], in_features, columns=context.tp_slice(in_features), bias=bias)
        self._tp_group = context.groups.tp
        self._adds_bias = context.tp_rank == 0  # so that the sum over the shards has it once
        self._reduce_results = reduce_results

    def _read_bias(self, source: WeightSource) -> Tensor:
        bias = super()._read_bias(source)
        return bias if self._adds_bias else torch.zeros_like(bias)

    def __call__(self, x: Tensor, out: Tensor) -> None:
        super().__call__(x, out)
        if self._reduce_results:
            self._tp_group.all_reduce(out, in_rank_order=self._ops.exact)
