"""Qwen2: Llama with a bias on queries, keys and values, and optional sliding windows."""

from dataclasses import replace

from transformers import PreTrainedConfig

from shoal.worker.models import hf_config
from shoal.worker.models.decoder import DecoderConfig
from shoal.worker.models.registry import ModelFamily


def read_config(config: PreTrainedConfig) -> DecoderConfig:
    hf_config.require_activation(config.hidden_act, "silu")
    attention = [
        replace(hf_config.read_attention(config, layer_type), qkv_bias=True, output_bias=False)
        for layer_type in hf_config.read_window_layer_types(config)
    ]
    return hf_config.read_decoder(config, attention, [hf_config.read_mlp(config)] * len(attention))


FAMILIES = [ModelFamily("qwen2", "Qwen2ForCausalLM", read_config)]
