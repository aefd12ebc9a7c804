"""Chooses between a model's native family and transformers' code, and refuses what the latter cannot do."""

from functools import partial
from pathlib import Path
from typing import Any

import transformers

from shoal.config import EngineConfig
from shoal.errors import ConfigError
from shoal.worker.distributed.parallel_config import ParallelConfig
from shoal.worker.models.registry import ModelFamily, NotNativeError, language_model_settings
from shoal.worker.models.spec import ModelSpec
from shoal.worker.models.transformers_impl.config import TransformersConfig


def read_spec(folder: Path, model_impl: str) -> ModelSpec:
    """Read a model for the implementation that the setting `model_impl` asks for. No code from the folder is run."""
    if model_impl == "transformers":
        return ModelSpec.read(folder, find_family=_find_causal_lm)
    try:
        return ModelSpec.read(folder)
    except NotNativeError as error:
        if model_impl == "shoal":
            raise ConfigError(str(error)) from None
        native_reason = str(error)
    try:
        return ModelSpec.read(folder, find_family=partial(_find_causal_lm, native_reason=native_reason))
    except ConfigError as error:
        raise ConfigError(f"{error}. Shoal's own model code does not run it either: {native_reason}") from None


def implementation_of(spec: ModelSpec) -> str:
    """Whose code runs the model: "shoal" or "transformers"."""
    return "transformers" if isinstance(spec.config, TransformersConfig) else "shoal"


def refuse_unsupported_settings(config: EngineConfig, spec: ModelSpec, parallel: ParallelConfig) -> None:
    """Refuse the settings that do not work with transformers' model code, if that is what runs the model."""
    if not isinstance(model := spec.config, TransformersConfig):
        return
    subject = f"this model runs on transformers' code ({model.architecture})"
    if config.exact:
        raise ConfigError(f"{subject}, whose torch ops are not batch-invariant: leave out exact")
    if config.kv_cache_config.cache_reuse:
        raise ConfigError(f"{subject}, whose keys cannot be moved to other positions: leave out cache_reuse")
    if config.expert_parallel or parallel.ep_size > 1:
        raise ConfigError(f"{subject}, whose experts cannot be divided: leave out expert_parallel")
    if config.enable_lora:
        raise ConfigError(f"{subject}, whose layers take no adapters: leave out enable_lora, and merge the adapter")
    if spec.quant is not None and (stacked := model.trace(1).stacked_weight):
        raise ConfigError(
            f"{subject}, where only linear layers can be quantised, and not the experts in {stacked}: "
            "use a 16-bit checkpoint"
        )
    if parallel.tp_size > 1 and (reason := model.trace(1).tp_obstacle):
        raise ConfigError(f"{subject}, and {reason}: leave out tensor_parallel_size")


def _find_causal_lm(settings: dict[str, Any], native_reason: str | None = None) -> tuple[ModelFamily, dict[str, Any]]:
    """`registry.find_family` for transformers' causal language models. Of a multimodal model it takes the text part."""
    from transformers.models.auto import modeling_auto

    causal_lms, model_type = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, str(settings.get("model_type"))
    version = f"transformers {transformers.__version__}"
    if model_type not in transformers.CONFIG_MAPPING:
        remote = ", and code from a checkpoint is never run" if settings.get("auto_map") else ""
        raise ConfigError(f"{version} does not know the model_type {model_type}{remote}")
    generators = [causal_lms.get(model_type), modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(model_type)]
    known = [name for name in generators if isinstance(name, str)]
    named = [str(name) for name in settings.get("architectures") or known]
    if not {name.lower() for name in named} & {name.lower() for name in known}:
        raise ConfigError(f"{(*named, model_type)[0]} is not one of the causal language models of {version}")
    if isinstance(text := settings.get("text_config"), dict) and text.get("model_type") in causal_lms:
        settings, model_type = language_model_settings(settings), text["model_type"]
    elif model_type not in causal_lms or text:
        raise ConfigError(f"{version} has no causal language model for the text of {model_type} alone")
    architecture = causal_lms[model_type]
    read_config = partial(TransformersConfig, architecture=architecture, native_reason=native_reason)
    return ModelFamily(model_type, architecture, read_config), dict(settings)
