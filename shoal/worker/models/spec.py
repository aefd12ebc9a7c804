"""Reads a checkpoint's config files into a `ModelSpec`, and refuses a model that Shoal cannot run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from shoal.errors import ConfigError
from shoal.worker.layers.quant.config import QuantConfig
from shoal.worker.loading.checkpoint import Checkpoint, read_json
from shoal.worker.models.decoder import DecoderConfig
from shoal.worker.models.interface import EncoderCacheSpec, LayerCacheSpec, ModelConfig, MtpNames
from shoal.worker.models.refusals import refuse_unsupported_kinds
from shoal.worker.models.registry import ModelFamily, find_family

FamilyFinder = Callable[[dict[str, Any]], tuple[ModelFamily, dict[str, Any]]]


class DraftSpec(NamedTuple):
    """The model that drafts for another."""

    spec: "ModelSpec"
    checkpoint: Checkpoint  # for an MTP head, the other's


@dataclass(frozen=True)
class ModelSpec:
    """Everything that is known about a model before its weights are read."""

    config: ModelConfig
    cache_specs: tuple[LayerCacheSpec, ...]
    vocab_size: int
    max_model_len: int  # the longest sequence that the model supports
    eos_token_ids: list[int]
    decoder_start_token_id: int | None  # the decoder's first token if the prompt goes to an encoder; else None
    dtype: torch.dtype  # in which the model runs by default
    quant: QuantConfig | None
    mtp: MtpNames | None = None  # where its MTP head is, if its checkpoint has one
    draft: DraftSpec | None = None  # from the setting `speculative_model`

    @classmethod
    def read(cls, folder: Path, find_family: FamilyFinder = find_family) -> "ModelSpec":
        """Read config.json and generation_config.json. No code from the folder is run."""
        raw, generation = read_json(folder / "config.json"), read_json(folder / "generation_config.json")
        if not raw and (folder / "adapter_config.json").exists():
            raise ConfigError(
                f"{folder} holds only an adapter: merge it into its base model, or serve "
                "that model with enable_lora and lora_modules"
            )
        if not raw:
            raise ConfigError(f"{folder} has no config.json: a model is a folder in the transformers format")
        refuse_unsupported_kinds(raw)
        family, settings = find_family(raw)
        if family.model_type not in CONFIG_MAPPING:
            raise ConfigError(f"{family.model_type} models need a newer transformers than {transformers.__version__}")
        quantization = settings.pop("quantization_config", None)
        quant = QuantConfig.find(folder, quantization)
        try:
            hf_config: PreTrainedConfig = AutoConfig.for_model(**settings)
        except Exception as error:  # transformers' validators raise many types
            raise ConfigError(f"{folder / 'config.json'} is not valid: {' '.join(str(error).split())}") from None
        config = family.read_config(hf_config)
        if isinstance(config, DecoderConfig) and _is_embedder(folder, raw):
            config = replace(config, is_embedder=True)
        return cls(
            config=config,
            cache_specs=config.cache_specs(tp_size=1),
            vocab_size=config.vocab_size,
            max_model_len=config.max_model_len,
            eos_token_ids=_eos_ids(hf_config, generation, raw),
            decoder_start_token_id=_decoder_start_token_id(hf_config, generation, raw) if config.has_encoder else None,
            dtype=_default_dtype(hf_config, family),
            quant=quant,
            mtp=family.mtp(hf_config) if family.mtp else None,
        )

    @property
    def is_encoder_only(self) -> bool:
        """Whether the model only embeds: it reads each input whole, in both directions, and has no logits."""
        return isinstance(self.cache_specs[0], EncoderCacheSpec)

    def context_length(self, wanted: int | None) -> int:
        """The `max_model_len` to run with: the one that is wanted, if the model supports it, or else the model's."""
        if wanted is not None and wanted > self.max_model_len:
            reason = getattr(self.config, "max_model_len_reason", None)
            limit = f"{self.max_model_len}: {reason}" if reason else self.max_model_len
            raise ConfigError(f"max_model_len is {wanted}, but this model takes at most {limit}")
        return wanted or self.max_model_len


def _is_embedder(folder: Path, config_json: dict[str, Any]) -> bool:
    """Whether sentence-transformers saved the checkpoint, or it is of a base model, which has no LM head."""
    is_base_model = any(name.endswith("Model") for name in config_json.get("architectures") or ())
    return is_base_model or (folder / "modules.json").exists()


def _default_dtype(config: PreTrainedConfig, family: ModelFamily) -> torch.dtype:
    """The checkpoint's dtype; or bfloat16 if that is an 8-bit type, or is float16 and the family overflows it."""
    if not isinstance(stored := config.dtype, torch.dtype):
        return family.dtype_if_unset
    if stored.itemsize > 2:
        return torch.float32
    return stored if stored == torch.float16 and not family.overflows_float16 else torch.bfloat16


def _eos_ids(config: PreTrainedConfig, *files: dict[str, Any]) -> list[int]:
    """Every end-of-sequence token in the vocabulary that the config or any of the JSON files names."""
    sources = (getattr(config, "eos_token_id", None), *(file.get("eos_token_id") for file in files))
    listed = [token for ids in sources for token in (ids if isinstance(ids, list) else [ids])]
    return sorted({token for token in listed if token is not None and 0 <= token < config.vocab_size})


def _decoder_start_token_id(config: PreTrainedConfig, *files: dict[str, Any]) -> int:
    """The first `decoder_start_token_id` in the JSON files, or else the padding token."""
    named = (file.get("decoder_start_token_id") for file in files)
    token = next((token for token in named if token is not None), config.pad_token_id)
    if not isinstance(token, int) or not 0 <= token < config.vocab_size:
        raise ConfigError(f"decoder_start_token_id is {token}, which is not in the vocabulary")
    return token
