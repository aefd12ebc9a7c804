"""Gemma 3: sliding-window and full layers with a RoPE each, sandwich norms, GELU and a scaled embedding."""

from dataclasses import replace

from transformers import PreTrainedConfig

from shoal.worker.models import hf_config
from shoal.worker.models.decoder import DecoderConfig
from shoal.worker.models.registry import ModelFamily, Multimodal


def read_config(config: PreTrainedConfig) -> DecoderConfig:
    hf_config.require_activation(config.hidden_activation, "gelu_pytorch_tanh")
    hf_config.require(config, "attn_logit_softcapping", None)
    hf_config.require(config, "final_logit_softcapping", None)
    attention = [
        replace(
            hf_config.read_attention(config, layer_type, rope_per_layer_type=True),
            scale=config.query_pre_attn_scalar**-0.5,
            qk_norm=True,
            zero_centered_norm=True,
        )
        for layer_type in hf_config.read_window_layer_types(config)
    ]
    mlp = replace(hf_config.read_mlp(config), activation="gelu")
    decoder = hf_config.read_decoder(config, attention, [mlp] * len(attention))
    return replace(decoder, embedding_scale=config.hidden_size**0.5, zero_centered_norm=True, sandwich_norm=True)


FAMILIES = [
    ModelFamily(
        "gemma3_text",
        "Gemma3ForCausalLM",
        read_config,
        overflows_float16=True,
        multimodal=Multimodal("gemma3", "Gemma3ForConditionalGeneration"),
        old_architectures=("Gemma3TextModel",),
    )
]
