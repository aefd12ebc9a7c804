"""Refuses, by name, the models and settings that no implementation would run correctly."""

import logging
from typing import Any

from transformers import PreTrainedConfig

from shoal.errors import ConfigError

logger = logging.getLogger(__name__)

_ATTENTION_TYPES = {"attention", "full_attention"}
_MAMBA_SETTINGS = ("mamba_d_state", "mamba_state_dim", "ssm_state_size", "ssm_cfg")
_SPARSE_ATTENTION_SETTINGS = ("index_topk", "index_n_heads", "sparse_attention_config")

# Settings with which some architectures change their arithmetic, each with the value at which it changes nothing.
_NEUTRAL_VALUES: dict[str, object] = {
    "alibi": False,
    "attention_multiplier": None,
    "attn_logit_softcapping": None,
    "clip_qkv": None,
    "embedding_multiplier": 1,
    "final_logit_softcapping": None,
    "logit_scale": 1,
    "logits_scaling": 1,
    "qk_layernorm": False,
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "scale_depth": None,
    "scale_emb": 1,
    "swiglu_limit": None,
    "use_parallel_residual": False,
}


def refuse_unsupported_kinds(config_json: dict[str, Any]) -> None:
    """Refuse a decoder whose attention is not causal or is sparse, or that has Mamba layers."""
    settings = {**(config_json.get("text_config") or {}), **config_json}
    model_type = settings.get("model_type")
    if not settings.get("is_causal", True):
        raise _not_causal("is_causal", settings["is_causal"])
    if settings.get("use_bidirectional_attention") not in (None, False, "vision"):  # "vision" concerns only images
        raise _not_causal("use_bidirectional_attention", settings["use_bidirectional_attention"])
    if sparse := next((name for name in _SPARSE_ATTENTION_SETTINGS if settings.get(name)), None):
        raise ConfigError(f"sparse attention is not supported, and this {model_type} model has it: it sets {sparse}")
    if _has_mamba_layers(settings):
        raise ConfigError(f"Mamba and Mamba-2 layers are not supported, and this {model_type} model has them")


def _not_causal(name: str, value: object) -> ConfigError:
    return ConfigError(f"{name} {value} is not supported: a decoder's attention must be causal")


def _has_mamba_layers(settings: dict[str, Any]) -> bool:
    """Whether the config describes Mamba layers, unless, as some of Granite's do, it then lists only attention."""
    describes_them = any(name in settings for name in _MAMBA_SETTINGS)
    layer_types = settings.get("layer_types") or settings.get("layers_block_type")
    lists_only_attention = isinstance(layer_types, list) and all(str(each) in _ATTENTION_TYPES for each in layer_types)
    return (describes_them or "mamba" in str(settings.get("model_type"))) and not lists_only_attention


def check_foreign_settings(config: PreTrainedConfig) -> None:
    """Report each setting that changes the arithmetic of other architectures, and that this family does not have."""
    for name, neutral in _NEUTRAL_VALUES.items():
        if not hasattr(type(config), name) and (value := getattr(config, name, None)) not in (None, neutral):
            report_foreign_setting(config, name, value)


def report_foreign_setting(config: PreTrainedConfig, name: str, value: object) -> None:
    """Refuse a setting that transformers ignores if the checkpoint has code of its own, which may follow it.

    Any other checkpoint is defined by transformers' code, and gets a warning: converters leave such settings behind.
    """
    reason = f"{config.model_type} models have no such setting"
    if getattr(config, "auto_map", None):
        raise ConfigError(
            f"{name} {value} is not supported: {reason}, but this checkpoint's own code (auto_map) may follow it. "
            "Remove it from config.json if the model was trained without it"
        )
    logger.warning("%s %s is ignored, as in transformers: %s", name, value, reason)


def foreign_window(config: PreTrainedConfig) -> tuple[int, str] | None:
    """The length of an attention window that this family does not have, and why a sequence must stay within it.

    Up to there it changes nothing. Beyond, transformers has no one answer: its masks ignore it and its cache does not.
    """
    names = ["attention_chunk_size", *(["sliding_window"] if getattr(config, "use_sliding_window", True) else [])]
    sizes = [(getattr(config, name, None), name) for name in names if not hasattr(type(config), name)]
    if not (windows := [(size, name) for size, name in sizes if isinstance(size, int) and size > 0]):
        return None
    size, name = min(windows)
    return size, (
        f"its {name}, which is not supported for {config.model_type}. "
        "Remove it from config.json if the model was trained without it"
    )
