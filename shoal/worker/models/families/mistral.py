"""Mistral: Llama with a sliding window, and never a bias in attention. Ministral 3 also scales queries by position."""

from dataclasses import replace

from transformers import PreTrainedConfig

from shoal.errors import ConfigError
from shoal.worker.layers.attention import AttentionConfig
from shoal.worker.layers.rope import QueryScaling
from shoal.worker.models import hf_config
from shoal.worker.models.decoder import DecoderConfig
from shoal.worker.models.registry import ModelFamily, Multimodal


def read_attention_layers(config: PreTrainedConfig) -> list[AttentionConfig]:
    return [
        replace(hf_config.read_attention(config, layer_type), qkv_bias=False, output_bias=False)
        for layer_type in hf_config.read_window_layer_types(config)
    ]


def read_config(config: PreTrainedConfig, query_scaling: QueryScaling | None = None) -> DecoderConfig:
    hf_config.require_activation(config.hidden_act, "silu")
    attention = [replace(layer, query_scaling=query_scaling) for layer in read_attention_layers(config)]
    return hf_config.read_decoder(config, attention, [hf_config.read_mlp(config)] * len(attention))


def read_ministral3_config(config: PreTrainedConfig) -> DecoderConfig:
    beta, period = map(config.rope_parameters.get, ("llama_4_scaling_beta", "original_max_position_embeddings"))
    if beta and not period:
        raise ConfigError("llama_4_scaling_beta needs original_max_position_embeddings, in rope_parameters")
    return read_config(config, QueryScaling(beta, period) if beta else None)


_MISTRAL3 = Multimodal("mistral3", "Mistral3ForConditionalGeneration")
FAMILIES = [
    ModelFamily("mistral", "MistralForCausalLM", read_config, multimodal=_MISTRAL3),
    ModelFamily("ministral", "MinistralForCausalLM", read_config),
    ModelFamily("ministral3", "Ministral3ForCausalLM", read_ministral3_config, multimodal=_MISTRAL3),
]
