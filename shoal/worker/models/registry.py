"""The registry of model families. Each module in `families/` lists its own in `FAMILIES`, and is found by itself."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

from shoal.errors import ConfigError
from shoal.worker.models import families
from shoal.worker.models.interface import ModelConfig

# Settings that a multimodal config has at its top level, although they concern its language model too.
_TOP_LEVEL_SETTINGS = ("dtype", "torch_dtype", "tie_word_embeddings", "quantization_config")


class NotNativeError(ConfigError):
    """No family of Shoal's own runs this model, or its family lacks a feature. transformers' code may still run it.

    Any other `ConfigError` from a family refuses the model outright.
    """


class Multimodal(NamedTuple):
    """A multimodal model whose `text_config` is of a supported family. Only its language model is loaded."""

    model_type: str
    architecture: str


@dataclass(frozen=True)
class ModelFamily:
    """One `model_type` of transformers that Shoal can run."""

    model_type: str
    architecture: str  # the class that config.json lists in `architectures`
    read_config: Callable[[PreTrainedConfig], ModelConfig]  # raises ConfigError for a setting that it cannot honour
    overflows_float16: bool = False  # its activations do, so a float16 checkpoint runs in bfloat16 by default
    multimodal: Multimodal | None = None
    old_architectures: tuple[str, ...] = ()  # other names of `architecture`, in old checkpoints


@cache
def all_families() -> dict[str, ModelFamily]:
    """Every family, by model type."""
    found: dict[str, ModelFamily] = {}
    for module in pkgutil.iter_modules(families.__path__, f"{families.__name__}."):
        for family in import_module(module.name).FAMILIES:
            if found.setdefault(family.model_type, family) is not family:
                raise ValueError(f"{module.name} defines the model type {family.model_type} a second time")
    return found


def find_family(settings: dict[str, Any]) -> tuple[ModelFamily, dict[str, Any]]:
    """The family of the model with this config.json, and the settings of its language model."""
    supported = {name: (family.architecture, family) for name, family in all_families().items()}
    supported |= {
        x.multimodal.model_type: (x.multimodal.architecture, x) for x in all_families().values() if x.multimodal
    }
    architectures = [architecture for architecture, _ in supported.values()]
    model_type = str(settings.get("model_type"))
    expected, family = supported.get(model_type, (model_type, None))
    renamed = {old: each.architecture for each in all_families().values() for old in each.old_architectures}
    named = [renamed.get(name, name) for name in settings.get("architectures") or [expected]]
    if family is None and named[0] in architectures:
        raise NotNativeError(f"model_type {model_type} is not supported; {', '.join(supported)} are")
    if family is None or expected not in named:
        raise NotNativeError(f"architecture {named[0]} is not supported; {', '.join(architectures)} are")
    if model_type == family.model_type:
        return family, dict(settings)
    top_level = {name: settings[name] for name in _TOP_LEVEL_SETTINGS if settings.get(name) is not None}
    return family, {**(settings.get("text_config") or {}), **top_level, "model_type": family.model_type}
