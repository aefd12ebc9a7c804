"""The sources from which `Model.load_weights` reads tensors by name: files, host memory, or random numbers."""

import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shoal.errors import ConfigError

# A multimodal checkpoint keeps its language model under a prefix, which has had several spellings. Some
# releases of transformers repeat it when they save a fine-tuned Qwen3.5.
_LM_HEAD_PREFIX = re.compile(r"^language_model\.(?=lm_head\.)")
_BODY_PREFIX = re.compile(r"^(model\.)?(language_model\.)+(model\.)?")
_SAVED_KIMI_LAYERS = re.compile(r"^language_model\.model\.blocks\.")  # as transformers saves Kimi K2.5


def text_only_name(key: str) -> str:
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

    def note_unused(self, names: Iterable[str]) -> None:  # noqa: B027
        """Note that the model has no use for these tensors, although it has read them."""

    def get(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """The tensor of that name, which must exist and have that shape."""
        if (tensor := self.find(name)) is None:
            raise ConfigError(f"the checkpoint has no tensor {name}, which its config calls for")
        if tensor.shape != shape:
            raise ConfigError(f"{name} has shape {tuple(tensor.shape)}, but the config calls for {shape}")
        return tensor


class NamedWeights(WeightSource):
    """Tensors under a checkpoint's keys. `readers` has, for each key, a function that returns its tensor."""

    def __init__(self, readers: Mapping[str, Callable[[], Tensor]]) -> None:
        self._readers = {text_only_name(key): read for key, read in readers.items()}
        self._names = list(self._readers)
        if "embed_tokens.weight" in self._readers:  # a base model, as embedders are saved, has no prefix
            self._readers |= {f"model.{name}": read for name, read in self._readers.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def names(self) -> list[str]:
        return self._names

    def find(self, name: str) -> Tensor | None:
        return self._readers[name]() if name in self._readers else None


def open_safetensors(files: Sequence[Path]) -> dict[str, Callable[[], Tensor]]:
    """For each key in the files, a function that returns its tensor, memory-mapped."""
    readers: dict[str, Callable[[], Tensor]] = {}
    for path in files:
        try:
            file = safe_open(path, framework="pt")
        except SafetensorError as error:
            raise ConfigError(f"{path} is damaged ({error}): fetch it again") from None
        keys = file.keys()
        readers |= {key: partial(file.get_tensor, key) for key in keys}
    return readers


class SafetensorsWeights(NamedWeights):
    """A checkpoint's safetensors files. They are memory-mapped, so a shard reads only the parts that it selects."""

    def __init__(self, files: Sequence[Path]) -> None:
        super().__init__(open_safetensors(files))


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
