"""Phi-3 and Phi-4: Llama with fused projections, an optional sliding window, and optionally partial RoPE."""

from dataclasses import replace

from transformers import PreTrainedConfig

from shoal.worker.models import hf_config
from shoal.worker.models.decoder import DecoderConfig
from shoal.worker.models.registry import ModelFamily


def read_config(config: PreTrainedConfig) -> DecoderConfig:
    hf_config.require_activation(config.hidden_act, "silu")
    hf_config.require(config, "attention_bias", False)
    hf_config.require(config, "lm_head_bias", False)
    # Several checkpoints give a window as long as their context, which hides nothing.
    has_window = config.sliding_window is not None and config.sliding_window < config.max_position_embeddings
    layer_type = "sliding_attention" if has_window else "full_attention"
    attention = replace(hf_config.read_attention(config, layer_type, partial_rotary=True), fused_qkv=True)
    mlp = replace(hf_config.read_mlp(config), gate_name="gate_up_proj", up_name="gate_up_proj")
    return hf_config.read_decoder(config, [attention] * config.num_hidden_layers, [mlp] * config.num_hidden_layers)


FAMILIES = [ModelFamily("phi3", "Phi3ForCausalLM", read_config)]
