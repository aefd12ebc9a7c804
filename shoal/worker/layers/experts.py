"""The weights of an MoE layer's routed experts, and the ways in which checkpoints store them."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from shoal.kernels.ops import Activation
from shoal.worker.layers.context import LayerContext
from shoal.worker.layers.matrix import LoadedWeight, MatrixWeight
from shoal.worker.layers.quant.method import MatrixShape, WeightSlice
from shoal.worker.loading.weights import WeightSource

_QUANTIZED_SUFFIXES = ("_blocks", "_packed")  # of a stacked tensor's name


@dataclass(frozen=True, kw_only=True)
class ExpertLayout:
    """Where a checkpoint has a layer's experts. It has either of two forms, under `prefix`.

        separate   a linear layer for each expert and projection: `{expert}.{name}.weight`
        stacked    two tensors, with the experts on their first axis: gate and up together, and down

    A stacked tensor is [experts, outputs, inputs]. If `transposed` it is [experts, inputs, outputs], and with
    "by_shape" the shapes of the two tensors say which it is.
    """

    prefix: str = "experts"
    separate_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    stacked_names: tuple[str, str] = ("gate_up_proj", "down_proj")
    transposed: bool | Literal["by_shape"] = False
    interleaved: bool = False  # in the stacked tensor, gate and up outputs alternate; otherwise the gate's come first


class ExpertMatrices(MatrixWeight):
    """One matrix for each of this worker's experts, as a stack: gate and up if it has an activation, or else down.

    `size` is the [outputs, inputs] of one projection. Tensor parallelism divides the outputs of gate and up, and the
    inputs of down.
    """

    def __init__(
        self,
        context: LayerContext,
        prefix: str,
        layout: ExpertLayout,
        num_experts: int,
        size: tuple[int, int],
        *,
        bias: bool,
        activation: Activation | None = None,
    ) -> None:
        parallel, gated = context.groups.parallel, activation is not None
        num_local = num_experts // parallel.ep_size
        self._prefix = f"{prefix}.{layout.prefix}"
        self._layout = layout
        self._projections = layout.separate_names[:2] if gated else layout.separate_names[2:]
        self._expert_ids = range(parallel.ep_rank * num_local, (parallel.ep_rank + 1) * num_local)
        self._size = size
        self._stacked_shape = (num_experts, len(self._projections) * size[0], size[1])
        self._rows = context.tp_slice(size[0]) if gated else slice(0, size[0])
        self._columns = slice(None) if gated else context.tp_slice(size[1])
        self._adds_bias = gated or context.tp_rank == 0  # so that the sum over the shards has down's bias once
        num_rows, num_columns = len(range(size[0])[self._rows]), len(range(size[1])[self._columns])
        num_rows *= len(self._projections)
        shape = MatrixShape(num_rows, num_columns, num_local, bias, gated, activation, total_columns=size[1])
        name = f"{self._prefix}.{layout.stacked_names[not gated]}"
        super().__init__(context, name, shape, [f"{self._prefix}.0.{each}" for each in self._projections])

    def load(self, source: WeightSource) -> None:
        has_separate = f"{self._prefix}.0.{self._projections[0]}.weight" in source
        is_stacked = not has_separate and any(self.name + suffix in source for suffix in ("", *_QUANTIZED_SUFFIXES))
        self._write(self._read_stacked(source) if is_stacked else self._read_separate(source))
        if self._shape.bias:
            biases = self._read_stacked_biases(source) if is_stacked else self._read_separate_biases(source)
            for index, bias in enumerate(biases):
                self._ops.load_bias(self.matrix, bias if self._adds_bias else torch.zeros_like(bias), index=index)

    def _separate_layers(self) -> list[str]:
        return [f"{self._prefix}.{expert}.{name}" for expert in self._expert_ids for name in self._projections]

    def _read_separate(self, source: WeightSource) -> list[LoadedWeight]:
        own = WeightSlice(self._rows, self._columns)
        return [self._read(source, f"{layer}.weight", self._size).shard(own) for layer in self._separate_layers()]

    def _read_separate_biases(self, source: WeightSource) -> Tensor:
        biases = [source.get(f"{layer}.bias", self._size[:1])[self._rows] for layer in self._separate_layers()]
        return torch.cat(biases).view(len(self._expert_ids), -1)

    def _stacked_rows(self) -> list[slice | Tensor]:
        """For each projection, this shard's rows of one expert in the stacked tensor."""
        count, start, stop = len(self._projections), self._rows.start, self._rows.stop
        if self._layout.interleaved and count == 2:
            return [2 * torch.arange(start, stop) + i for i in range(count)]
        return [slice(i * self._size[0] + start, i * self._size[0] + stop) for i in range(count)]

    def _is_transposed(self, source: WeightSource) -> bool:
        if self.name not in source:  # a packed format has its own names and its own order of axes
            return False
        gate_up, down = (source.find(f"{self._prefix}.{name}") for name in self._layout.stacked_names)
        if self._layout.transposed == "by_shape" and gate_up is not None and down is not None:
            return gate_up.shape[-1] != down.shape[-2]  # either tensor alone may be square
        return self._layout.transposed is True

    def _read_stacked(self, source: WeightSource) -> list[LoadedWeight]:
        source = _Stack(source, self.name, self._stacked_shape[0], is_transposed=self._is_transposed(source))
        whole, own = self._read(source, self.name, self._stacked_shape), self._stacked_rows()
        return [whole.shard(WeightSlice(rows, self._columns, expert)) for expert in self._expert_ids for rows in own]

    def _read_stacked_biases(self, source: WeightSource) -> Tensor:
        whole = source.get(f"{self.name}_bias", self._stacked_shape[:2])[self._expert_ids.start : self._expert_ids.stop]
        return torch.cat([whole[:, rows] for rows in self._stacked_rows()], dim=1)


class _Stack(WeightSource):
    """The stacked tensor `name` of another source, and its scales, as the quantisation methods expect them.

    They get [experts, outputs, inputs], with scales for each expert under `{name}_scale`. ModelOpt instead writes
    `{name}_weight_scale`, which may be one number for the whole stack.
    """

    def __init__(self, source: WeightSource, name: str, num_experts: int, *, is_transposed: bool) -> None:
        self._source = source
        self._name = name
        self._num_experts = num_experts
        self._is_transposed = is_transposed

    def _stored_name(self, name: str) -> str:
        return name if name in self._source else name.replace(self._name, f"{self._name}_weight", 1)

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self._source

    def find(self, name: str) -> Tensor | None:
        if (tensor := self._source.find(self._stored_name(name))) is None:
            return None
        if tensor.ndim == 0:
            return tensor.expand(self._num_experts)
        return tensor.mT if self._is_transposed and tensor.ndim == 3 else tensor
