"""Where a model's tensors come from. A loader asks for each by name and shape."""

import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shoal.errors import ConfigError
from shoal.kernels.ops import Fp8Weight
from shoal.worker.layers.quant import Fp8Scheme

# A model that also sees pictures keeps its text part under a prefix, which has had several spellings.
_TEXT_HEAD = re.compile(r"^language_model\.(?=lm_head\.)")
_TEXT_BODY = re.compile(r"^(model\.)?language_model\.(model\.)?")


class Weights(Protocol):
    def __call__(self, name: str, *shape: int) -> Tensor: ...

    def matrix(self, name: str, *shape: int, fp8: Fp8Scheme | None) -> Tensor | Fp8Weight:
        """[outputs, inputs], or a stack of those."""

    def find(self, name: str) -> Tensor | None:
        """A tensor that a model can do without, in whatever shape it has."""

    def omits(self, name: str) -> bool:
        """Whether asking for it would fail."""


class StoredWeights:
    def __init__(self, files: Sequence[Path]) -> None:
        self._places: dict[str, tuple[Any, str]] = {}
        for file in files:
            try:
                holder = safe_open(file, framework="pt")
            except SafetensorError as error:
                raise ConfigError(f"{file} is damaged ({error}): fetch it again") from None
            keys = holder.keys()
            self._places |= {_TEXT_BODY.sub("model.", _TEXT_HEAD.sub("", key)): (holder, key) for key in keys}

    def __call__(self, name: str, *shape: int) -> Tensor:
        if (tensor := self.find(name)) is None:
            raise ConfigError(f"the checkpoint has no tensor {name}, which its config calls for")
        if tensor.shape != shape:
            raise ConfigError(f"{name} has shape {tuple(tensor.shape)}, but the config calls for {shape}")
        return tensor

    def matrix(self, name: str, *shape: int, fp8: Fp8Scheme | None) -> Tensor | Fp8Weight:
        """The file says which matrices are FP8: a config's list of the others is often incomplete."""
        values = self(name, *shape)
        if values.is_floating_point() and values.itemsize > 1:
            return values
        if values.dtype != torch.float8_e4m3fn or fp8 is None:
            raise ConfigError(f"{name} is of type {values.dtype}, which its config's quantisation does not call for")
        for scale_name in (f"{name}_scale_inv", f"{name}_scale"):  # despite its name, the first multiplies too
            if (scales := self.find(scale_name)) is not None:
                return fp8.scaled(name, values, scales)
        raise ConfigError(f"{name} is FP8, but the checkpoint has neither {name}_scale nor {name}_scale_inv")

    def find(self, name: str) -> Tensor | None:
        if self.omits(name):
            return None
        holder, key = self._places[name]
        tensor: Tensor = holder.get_tensor(key)
        return tensor

    def omits(self, name: str) -> bool:
        return name not in self._places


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

    def matrix(self, name: str, *shape: int, fp8: Fp8Scheme | None) -> Tensor | Fp8Weight:
        values = self(name, *shape)
        if fp8 is None or not fp8.covers(name):
            return values
        block, scale = fp8.run(shape[-1]), shape[-1] ** -0.5
        scales = torch.full((*shape[:-1], -(-shape[-1] // block)), scale, device=self._device)
        return Fp8Weight((values / scale).to(torch.float8_e4m3fn), scales, block)

    def find(self, name: str) -> Tensor | None:
        return None

    def omits(self, name: str) -> bool:
        return False
