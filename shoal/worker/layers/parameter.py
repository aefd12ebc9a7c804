"""Weights that are not matrices: norms and other small float32 tensors, and the scales of a quantised KV cache."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from shoal.errors import ConfigError
from shoal.worker.layers.context import LayerContext, Weight
from shoal.worker.loading.weights import WeightSource

# Where quantisers store the scale of the keys ("k") or the values ("v"), under an attention layer's name.
_KV_SCALE_NAMES = ("{0}_scale", "{0}_proj.{0}_scale", "attn.{0}_scale", "{0}_proj.output_scale", "kv_scale")


class Parameter(Weight):
    """A small tensor that is kept in float32. `data` has its final address from construction on.

    `shape` is the tensor's shape in the checkpoint. `convert` takes it, as float32, to the form that an op needs,
    and selects this shard's part if it is sharded.
    """

    def __init__(
        self,
        context: LayerContext,
        name: str,
        shape: tuple[int, ...],
        convert: Callable[[Tensor], Tensor] = lambda x: x,
    ) -> None:
        super().__init__(context, name)
        self.data = torch.empty(convert(torch.zeros(shape)).shape, dtype=torch.float32, device=context.ops.device)
        self._shape = shape
        self._convert = convert

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def load(self, source: WeightSource) -> None:
        self.data.copy_(self._convert(source.get(self.name, self._shape).to("cpu", torch.float32)))

    def tensors(self) -> list[Tensor]:
        return [self.data]


def norm_weight(context: LayerContext, name: str, size: int, *, zero_centered: bool = False) -> Tensor:
    """The weight of the RMS norm `name`. A zero-centred norm multiplies by one plus what the checkpoint stores."""
    return Parameter(context, f"{name}.weight", (size,), lambda x: x + 1 if zero_centered else x).data


class KvScales(Weight):
    """The factors by which one attention layer's keys and values are divided in a quantised KV cache.

    They are ones unless the checkpoint has calibrated ones. Captured graphs hold them by value, so they are fixed
    by the first load.
    """

    def __init__(self, context: LayerContext, name: str) -> None:
        super().__init__(context, name)
        self.values = (1.0, 1.0)
        self._is_loaded = False

    @property
    def nbytes(self) -> int:
        return 0

    def load(self, source: WeightSource) -> None:
        values = self._read(source, "k"), self._read(source, "v")
        if self._is_loaded and values != self.values:
            raise ConfigError(
                f"the KV cache scales of {self.name} cannot change in place, from {self.values} to {values}"
            )
        self.values, self._is_loaded = values, True

    def _read(self, source: WeightSource, letter: str) -> float:
        found = (source.find(f"{self.name}.{name.format(letter)}") for name in _KV_SCALE_NAMES)
        largest = (float(scales.float().max()) for scales in found if scales is not None)  # some are per head
        return next((x for x in largest if 0 < x < math.inf), 1.0)  # a scale that was never calibrated is zero
