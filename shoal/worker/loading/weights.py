"""The sources from which `Model.load_weights` reads tensors by name: safetensors files, or random numbers."""

import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shoal.errors import ConfigError

# A multimodal checkpoint keeps its language model under a prefix, which has had several spellings. Some
# releases of transformers repeat it when they save a fine-tuned Qwen3.5.
_LM_HEAD_PREFIX = re.compile(r"^language_model\.(?=lm_head\.)")
_BODY_PREFIX = re.compile(r"^(model\.)?(language_model\.)+(model\.)?")
_SAVED_KIMI_LAYERS = re.compile(r"^language_model\.model\.blocks\.")  # as transformers saves Kimi K2.5


def _text_only_name(key: str) -> str:
    """The name that a checkpoint of the language model alone has for this tensor."""
    return _BODY_PREFIX.sub("model.", _LM_HEAD_PREFIX.sub("", _SAVED_KIMI_LAYERS.sub("model.layers.", key)))


class WeightSource(ABC):
    """A model's whole, unsharded tensors, under the names that transformers' text-only checkpoints use."""

    is_dummy = False  # it makes up unquantised values for any name, so the config decides what is quantised

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def find(self, name: str) -> Tensor | None:
        """The tensor of that name, whatever its shape; or None. The caller must not write to it."""

    def names(self) -> list[str]:
        """Each stored tensor's name, once. A source that makes its tensors up has none."""
        return []

    def get(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """The tensor of that name, which must exist and have that shape."""
        if (tensor := self.find(name)) is None:
            raise ConfigError(f"the checkpoint has no tensor {name}, which its config calls for")
        if tensor.shape != shape:
            raise ConfigError(f"{name} has shape {tuple(tensor.shape)}, but the config calls for {shape}")
        return tensor


class SafetensorsWeights(WeightSource):
    """A checkpoint's safetensors files. They are memory-mapped, so a shard reads only the parts that it selects."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._locations: dict[str, tuple[Any, str]] = {}  # by name: the open file, and the tensor's key in it
        for path in files:
            try:
                file = safe_open(path, framework="pt")
            except SafetensorError as error:
                raise ConfigError(f"{path} is damaged ({error}): fetch it again") from None
            keys = file.keys()
            self._locations |= {_text_only_name(key): (file, key) for key in keys}
        self._names = list(self._locations)
        if "embed_tokens.weight" in self._locations:  # a base model, as embedders are saved, has no prefix
            self._locations |= {f"model.{name}": location for name, location in self._locations.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    def names(self) -> list[str]:
        return self._names

    def find(self, name: str) -> Tensor | None:
        if name not in self._locations:
            return None
        file, key = self._locations[name]
        tensor: Tensor = file.get_tensor(key)
        return tensor


class DummyWeights(WeightSource):
    """Random weights, seeded by their names, so that all workers with the same kind of device get the same ones."""

    is_dummy = True

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype

    def __contains__(self, name: str) -> bool:
        return True

    def find(self, name: str) -> Tensor | None:
        """None: optional tensors, whose shape the caller does not know, are not made up."""
        return None

    def get(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        if "norm" in name:
            return tensor.fill_(1)
        bound = (3 / shape[-1]) ** 0.5  # keeps the activations' variance
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        return tensor.uniform_(-bound, bound, generator=generator)
