"""Qwen3: Llama with an RMS norm on each query and key head, and optional sliding windows."""

from dataclasses import replace

from transformers import PreTrainedConfig

from shoal.worker.layers.attention import AttentionConfig
from shoal.worker.models import hf_config
from shoal.worker.models.decoder import DecoderConfig
from shoal.worker.models.registry import ModelFamily


def read_attention_layers(config: PreTrainedConfig) -> list[AttentionConfig]:
    return [
        replace(hf_config.read_attention(config, layer_type), qk_norm=True)
        for layer_type in hf_config.read_window_layer_types(config)
    ]


def read_config(config: PreTrainedConfig) -> DecoderConfig:
    hf_config.require_activation(config.hidden_act, "silu")
    attention = read_attention_layers(config)
    return hf_config.read_decoder(config, attention, [hf_config.read_mlp(config)] * len(attention))


FAMILIES = [ModelFamily("qwen3", "Qwen3ForCausalLM", read_config)]
