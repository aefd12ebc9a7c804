"""Qwen3.5, dense and MoE: the layers of Qwen3-Next, with a separate tensor for each delta-net projection."""

from dataclasses import replace

from transformers import PreTrainedConfig

from shoal.worker.models import hf_config
from shoal.worker.models.decoder import AnyMlpConfig, DecoderConfig
from shoal.worker.models.families import qwen3_moe, qwen3_next
from shoal.worker.models.registry import ModelFamily, Multimodal


def _read_config(config: PreTrainedConfig, mlp: AnyMlpConfig) -> DecoderConfig:
    hf_config.require_activation(config.hidden_act, "silu")
    attention = qwen3_next.read_attention_layers(config, fused_projections=False)
    return replace(hf_config.read_decoder(config, attention, [mlp] * len(attention)), zero_centered_norm=True)


def read_dense_config(config: PreTrainedConfig) -> DecoderConfig:
    return _read_config(config, hf_config.read_mlp(config))


def read_moe_config(config: PreTrainedConfig) -> DecoderConfig:
    moe = qwen3_moe.read_moe(config, norm_topk_prob=True, shared_expert_size=config.shared_expert_intermediate_size)
    return _read_config(config, moe)


FAMILIES = [
    ModelFamily(
        "qwen3_5_text",
        "Qwen3_5ForCausalLM",
        read_dense_config,
        multimodal=Multimodal("qwen3_5", "Qwen3_5ForConditionalGeneration"),
        mtp=qwen3_next.mtp_names,
    ),
    ModelFamily(
        "qwen3_5_moe_text",
        "Qwen3_5MoeForCausalLM",
        read_moe_config,
        multimodal=Multimodal("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"),
        mtp=qwen3_next.mtp_names,
    ),
]
