"""GLM-4.5 to GLM-4.7: attention with partial RoPE and an optional QK norm, and DeepSeek V3's MoE layers."""

from dataclasses import replace

from transformers import PreTrainedConfig

from shoal.worker.models import hf_config
from shoal.worker.models.decoder import DecoderConfig
from shoal.worker.models.families import deepseek
from shoal.worker.models.registry import ModelFamily


def read_config(config: PreTrainedConfig) -> DecoderConfig:
    hf_config.require_activation(config.hidden_act, "silu")
    attention = hf_config.read_attention(config, partial_rotary=True)
    attention = replace(attention, qk_norm=config.use_qk_norm, output_bias=False)
    mlps = deepseek.read_mlps(config, is_v3=True)
    return hf_config.read_decoder(config, [attention] * len(mlps), mlps)


FAMILIES = [ModelFamily("glm4_moe", "Glm4MoeForCausalLM", read_config, mtp=deepseek.mtp_names)]
