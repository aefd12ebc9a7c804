"""Where a model's tensors come from. A model asks for each by name and shape."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shoal.errors import ConfigError


class Weights(Protocol):
    def __call__(self, name: str, *shape: int) -> Tensor: ...


class StoredWeights:
    def __init__(self, files: Sequence[Path]) -> None:
        self._holders: dict[str, Any] = {}
        for file in files:
            try:
                holder = safe_open(file, framework="pt")
            except SafetensorError as error:
                raise ConfigError(f"{file} is damaged ({error}): fetch it again") from None
            self._holders |= dict.fromkeys(holder.keys(), holder)

    def __call__(self, name: str, *shape: int) -> Tensor:
        if name not in self._holders:
            raise ConfigError(f"the checkpoint has no tensor {name}, which its config calls for")
        tensor: Tensor = self._holders[name].get_tensor(name)
        if tensor.shape != shape:
            raise ConfigError(f"{name} has shape {tuple(tensor.shape)}, but the config calls for {shape}")
        return tensor


class DummyWeights:
    """Random, but the same on every worker with one kind of device."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype

    def __call__(self, name: str, *shape: int) -> Tensor:
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        if "norm" in name:
            return tensor.fill_(1)
        bound = (3 / shape[-1]) ** 0.5  # keeps the activations' variance
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        return tensor.uniform_(-bound, bound, generator=generator)
