"""The registry of model families. It imports every module in `families/`, and reads that module's `FAMILIES`."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig

from shoal.errors import ConfigError
from shoal.worker.models import families
from shoal.worker.models.interface import ModelConfig, MtpNames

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
    old_architectures: tuple[str, ...] = ()  # other names of `architecture`


@dataclass(frozen=True)
class ModelFamily:
    """One `model_type` of transformers that Shoal can run."""

    model_type: str
    architecture: str  # the class that config.json lists in `architectures`
    read_config: Callable[[PreTrainedConfig], ModelConfig]  # raises ConfigError for a setting that it cannot honour
    overflows_float16: bool = False  # if so, a float16 checkpoint runs in bfloat16 by default
    dtype_if_unset: torch.dtype = torch.float32  # for a config.json that gives none
    multimodal: Multimodal | None = None
    old_architectures: tuple[str, ...] = ()  # other names of `architecture`, in old checkpoints
    other_model_types: tuple[str, ...] = ()  # of models that are this family under another name
    per_layer_settings: tuple[str, ...] = ()  # those that `read_config` honours in a config's `per_layer_config`
    mtp: Callable[[PreTrainedConfig], MtpNames | None] | None = None  # if its checkpoints may have an MTP head

    @property
    def architectures(self) -> dict[str, tuple[str, ...]]:
        """For each model type that the family runs, the classes that config.json may list, the usual one first."""
        base_model = self.architecture.replace("ForCausalLM", "Model")  # without an LM head, as embedders are saved
        classes = (self.architecture, base_model, *self.old_architectures)
        found = dict.fromkeys((self.model_type, *self.other_model_types), classes)
        if (wrapper := self.multimodal) is not None:
            found[wrapper.model_type] = (wrapper.architecture, *wrapper.old_architectures)
        return found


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
    model_type, named = str(settings.get("model_type")), settings.get("architectures") or []
    matches = [family for family in all_families().values() if model_type in family.architectures]
    if not matches or (named and not set(named) & set(matches[0].architectures[model_type])):
        raise _not_found(model_type, named, is_known_type=bool(matches))
    family = matches[0]
    if family.multimodal is not None and model_type == family.multimodal.model_type:
        settings = language_model_settings(settings)
        family = _language_model_family(settings.get("model_type"), matches)
    for overrides in (settings.get("per_layer_config") or {}).values():
        if unsupported := set(overrides) - set(family.per_layer_settings):
            raise NotNativeError(f"{min(unsupported)} in per_layer_config is not supported for {family.model_type}")
    return family, {**settings, "model_type": family.model_type}


def _not_found(model_type: str, named: list[str], *, is_known_type: bool) -> NotNativeError:
    supported = {name: classes[0] for each in all_families().values() for name, classes in each.architectures.items()}
    architectures = list(dict.fromkeys(supported.values()))
    if not is_known_type and (not named or named[0] in architectures):
        return NotNativeError(f"model_type {model_type} is not supported; {', '.join(supported)} are")
    return NotNativeError(f"architecture {named[0]} is not supported; {', '.join(architectures)} are")


def language_model_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """A multimodal config's `text_config`. Older configs have those settings at their top level instead."""
    flat = {name: value for name, value in settings.items() if name not in ("model_type", "vision_config")}
    top_level = {name: settings[name] for name in _TOP_LEVEL_SETTINGS if settings.get(name) is not None}
    return {**(settings.get("text_config") or flat), **top_level}


def _language_model_family(text_type: str | None, candidates: list[ModelFamily]) -> ModelFamily:
    """Of the families that a multimodal model may hold, the one that its `text_config` names, or else the first."""
    if text_type is None:
        return candidates[0]
    if family := next((each for each in candidates if text_type in each.architectures), None):
        return family
    supported = " or ".join(each.model_type for each in candidates)
    raise NotNativeError(f"a text_config of model_type {text_type} is not supported: it must be {supported}")
