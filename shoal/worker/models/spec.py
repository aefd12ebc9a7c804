"""What a checkpoint's config says about its model, and whether Shoal can run it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig

from shoal.errors import ConfigError
from shoal.worker.layers.quant import Fp8Scheme
from shoal.worker.loading.checkpoint import read_json
from shoal.worker.models.decoder import DecoderShape
from shoal.worker.models.families import FAMILIES, WITH_VISION, read_shape
from shoal.worker.models.interface import LayerCacheSpec
from shoal.worker.models.t5 import T5Shape

_SAID_OF_THE_WHOLE = ("dtype", "torch_dtype", "tie_word_embeddings", "quantization_config")
_OLD_NAMES = {"T5WithLMHeadModel": "T5ForConditionalGeneration"}


@dataclass(frozen=True)
class ModelSpec:
    shape: DecoderShape | T5Shape
    cache_specs: tuple[LayerCacheSpec, ...]
    vocabulary: int
    max_len: int
    eos_ids: list[int]
    decoder_start: int | None  # an answer's first input, for a model whose prompt goes to an encoder
    dtype: torch.dtype
    fp8: Fp8Scheme | None

    @classmethod
    def read(cls, folder: Path) -> "ModelSpec":
        raw, generation = read_json(folder / "config.json"), read_json(folder / "generation_config.json")
        if not raw:
            raise ConfigError(f"{folder} has no config.json: a model is a folder in the transformers format")
        settings = _text_settings(raw)
        quantisation = settings.pop("quantization_config", None)
        fp8 = Fp8Scheme.read(quantisation) if quantisation else None
        try:
            config: PreTrainedConfig = AutoConfig.for_model(**settings)
        except Exception as error:  # its validators raise many kinds
            raise ConfigError(f"{folder / 'config.json'} is not valid: {' '.join(str(error).split())}") from None
        shape = read_shape(config)
        return cls(
            shape=shape,
            cache_specs=shape.cache_specs,
            vocabulary=shape.vocabulary,
            max_len=shape.max_len,
            eos_ids=_eos_ids(config, generation, raw),
            decoder_start=_decoder_start(config, generation, raw) if isinstance(shape, T5Shape) else None,
            dtype=_default_dtype(config),
            fp8=fp8,
        )

    def context_length(self, wanted: int | None) -> int:
        if wanted is not None and wanted > self.max_len:
            raise ConfigError(f"max_model_len is {wanted}, but this model takes at most {self.max_len}")
        return wanted or self.max_len


def _text_settings(raw: dict[str, Any]) -> dict[str, Any]:
    architectures = {name: family.architecture for name, family in FAMILIES.items()} | WITH_VISION
    kind = str(raw.get("model_type"))
    named = [_OLD_NAMES.get(name, name) for name in raw.get("architectures") or [architectures.get(kind, kind)]]
    if kind not in architectures and named[0] in architectures.values():
        raise ConfigError(f"model_type {kind} is not supported; {', '.join(architectures)} are")
    if architectures.get(kind) not in named:
        raise ConfigError(f"architecture {named[0]} is not supported; {', '.join(architectures.values())} are")
    if kind not in WITH_VISION:
        return dict(raw)
    whole = {name: raw[name] for name in _SAID_OF_THE_WHOLE if raw.get(name) is not None}
    return {**(raw.get("text_config") or {}), **whole, "model_type": f"{kind}_text"}


def _default_dtype(config: PreTrainedConfig) -> torch.dtype:
    """The checkpoint's own, where the model can compute in it."""
    if not isinstance(stored := config.dtype, torch.dtype) or stored.itemsize > 2:
        return torch.float32
    return stored if stored == torch.float16 and not FAMILIES[config.model_type].overflows_float16 else torch.bfloat16


def _eos_ids(config: PreTrainedConfig, *files: dict[str, Any]) -> list[int]:
    sources = (config.eos_token_id, *(file.get("eos_token_id") for file in files))
    listed = [token for ids in sources for token in (ids if isinstance(ids, list) else [ids])]
    return sorted({token for token in listed if token is not None and 0 <= token < config.vocab_size})


def _decoder_start(config: PreTrainedConfig, *files: dict[str, Any]) -> int:
    named = (file.get("decoder_start_token_id") for file in files)
    token = next((token for token in named if token is not None), config.pad_token_id)
    if not isinstance(token, int) or not 0 <= token < config.vocab_size:
        raise ConfigError(f"decoder_start_token_id is {token}, which is not in the vocabulary")
    return token
