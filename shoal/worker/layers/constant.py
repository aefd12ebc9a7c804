"""Float32 tensors that follow from a model's config, and not from its checkpoint."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from shoal.worker.layers.context import LayerContext, Weight
from shoal.worker.loading.weights import WeightSource


class _Constant(Weight):
    """A vector that is computed when the weights load, and is counted with them."""

    def __init__(self, context: LayerContext, name: str, size: int, compute: Callable[[int], Tensor]) -> None:
        super().__init__(context, name)
        self.data = torch.empty(size, dtype=torch.float32, device=context.ops.device)
        self._compute = compute

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def load(self, source: WeightSource) -> None:
        self.data.copy_(self._compute(len(self.data)))


def constant(context: LayerContext, name: str, size: int, compute: Callable[[int], Tensor]) -> Tensor:
    """The [size] vector `compute(size)`. Layers that give the same name share it, so the name must describe it."""
    known = (weight for weight in context.weights if isinstance(weight, _Constant) and weight.name == name)
    return (next(known, None) or _Constant(context, name, size, compute)).data


def filled(context: LayerContext, value: float, size: int = 1) -> Tensor:
    """A vector of one value: a factor for `Ops.scale`, or the ones of a norm that has no weight."""
    return constant(context, f"{size} times {value}", size, partial(_full, value))


def _full(value: float, size: int) -> Tensor:
    return torch.full((size,), float(value))
