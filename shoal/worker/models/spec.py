"""What a checkpoint's config says about its model, and whether Shoal can run it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from shoal.errors import ConfigError
from shoal.worker.checkpoint import read_json
from shoal.worker.models.needs import Need, TokenNeed

_ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3")


@dataclass(frozen=True)
class ModelSpec:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    eps: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    head_norm: bool
    tied: bool
    eos_ids: list[int]
    max_len: int
    dtype: torch.dtype
    config: PreTrainedConfig
    decoder_start: int | None = None

    @classmethod
    def read(cls, folder: Path) -> "ModelSpec":
        config = _load_config(folder)
        qwen2, attention_bias = config.model_type == "qwen2", getattr(config, "attention_bias", False)
        return cls(
            layers=config.num_hidden_layers,
            hidden=config.hidden_size,
            intermediate=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            vocabulary=config.vocab_size,
            eps=config.rms_norm_eps,
            qkv_bias=qwen2 or attention_bias,
            output_bias=not qwen2 and attention_bias,
            mlp_bias=getattr(config, "mlp_bias", False),
            head_norm=config.model_type == "qwen3",
            tied=config.tie_word_embeddings,
            eos_ids=_eos_ids(folder, config),
            max_len=_longest_context(config),
            dtype=config.dtype if isinstance(config.dtype, torch.dtype) else torch.float32,
            config=config,
        )

    @property
    def needs(self) -> tuple[Need, ...]:
        return (TokenNeed(self.kv_heads, self.head_dim),) * self.layers

    @property
    def parameters(self) -> int:
        """In its matrices; norms and biases add next to nothing."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        embeddings = self.vocabulary * (1 if self.tied else 2)
        return self.hidden * (self.layers * (attention + 3 * self.intermediate) + embeddings)

    def context_length(self, wanted: int | None) -> int:
        if wanted is not None and wanted > self.max_len:
            raise ConfigError(f"max_model_len is {wanted}, but this model takes at most {self.max_len}")
        return wanted or self.max_len

    def rotary_table(self, length: int) -> Tensor:
        """[length, head_dim]: cosines, then sines.

        LongRoPE has one set of frequencies for short texts and one for long. A cached key cannot change as
        its text grows, so `length` chooses for every request.
        """
        rope = self.config.rope_parameters
        if rope["rope_type"] == "default":
            exponents = torch.arange(0, self.head_dim, 2).float() / self.head_dim
            frequencies, gain = 1.0 / rope["rope_theta"] ** exponents, 1.0
        else:
            frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](self.config, seq_len=length)
        angles = torch.outer(torch.arange(length).float(), frequencies).double().numpy()
        # Not torch's cosine: with MKL, its first threaded call now and then gives other last bits.
        return torch.from_numpy(np.hstack((np.cos(angles), np.sin(angles)))).float() * gain


def _load_config(folder: Path) -> PreTrainedConfig:
    raw = read_json(folder / "config.json")
    if not raw:
        raise ConfigError(f"{folder} has no config.json: a model is a folder in the transformers format")
    expected = _ARCHITECTURES.get(str(raw.get("model_type")))
    if expected is None or expected not in (raw.get("architectures") or [expected]):
        found = (raw.get("architectures") or [raw.get("model_type")])[0]
        raise ConfigError(f"architecture {found} is not supported; {', '.join(_ARCHITECTURES.values())} are")
    if raw.get("quantization_config"):
        raise ConfigError("quantised checkpoints are not supported: use this model's 16-bit original")
    try:
        config: PreTrainedConfig = AutoConfig.for_model(**raw)
    except Exception as error:  # its validators raise many kinds
        raise ConfigError(f"{folder / 'config.json'} is not valid: {' '.join(str(error).split())}") from None
    rope = config.rope_parameters
    if config.hidden_act != "silu":
        raise ConfigError(f"activation {config.hidden_act} is not supported; silu is")
    if rope["rope_type"] not in _ROPE_TYPES:
        raise ConfigError(f"RoPE type {rope['rope_type']} is not supported; {', '.join(_ROPE_TYPES)} are")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise ConfigError("a partial_rotary_factor other than 1 is not supported")
    return config


def _eos_ids(folder: Path, config: PreTrainedConfig) -> list[int]:
    sources = (read_json(folder / "generation_config.json").get("eos_token_id"), config.eos_token_id)
    listed = [token for ids in sources for token in (ids if isinstance(ids, list) else [ids])]
    return sorted({token for token in listed if token is not None and 0 <= token < config.vocab_size})


def _longest_context(config: PreTrainedConfig) -> int:
    rope, longest = config.rope_parameters, int(config.max_position_embeddings)
    if rope["rope_type"] == "yarn" and rope.get("factor"):
        longest = max(longest, int(rope["original_max_position_embeddings"] * rope["factor"]))
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        longest = min(longest, config.sliding_window)  # up to which a window changes nothing
    return longest
