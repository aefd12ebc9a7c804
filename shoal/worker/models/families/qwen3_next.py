"""Qwen3-Next: a hybrid of gated delta nets and gated attention with partial RoPE, with MoE layers."""

from dataclasses import replace

from transformers import PreTrainedConfig

from shoal.worker.layers.delta_net import DeltaNetConfig
from shoal.worker.models import hf_config
from shoal.worker.models.decoder import AnyAttentionConfig, DecoderConfig
from shoal.worker.models.families import qwen3_moe
from shoal.worker.models.interface import MtpNames
from shoal.worker.models.registry import ModelFamily


def read_attention_layers(config: PreTrainedConfig, *, fused_projections: bool) -> list[AnyAttentionConfig]:
    """The delta nets and attention layers of this family and of Qwen3.5. See `DeltaNetConfig.fused_projections`."""
    # transformers ignores these two settings, but other engines follow them.
    hf_config.require(config, "attn_output_gate", True)
    hf_config.require(config, "output_gate_type", "swish", "silu", None)

    def read_layer(layer_type: str) -> AnyAttentionConfig:
        if layer_type == "full_attention":
            attention = hf_config.read_attention(config, partial_rotary=True)
            return replace(attention, qk_norm=True, zero_centered_norm=True, output_gate=True)
        hf_config.require_multiple(config, "linear_num_value_heads", "linear_num_key_heads")
        return DeltaNetConfig(
            hidden_size=config.hidden_size,
            num_key_heads=config.linear_num_key_heads,
            key_head_dim=config.linear_key_head_dim,
            num_value_heads=config.linear_num_value_heads,
            value_head_dim=config.linear_value_head_dim,
            conv_kernel_size=config.linear_conv_kernel_dim,
            rms_norm_eps=config.rms_norm_eps,
            fused_projections=fused_projections,
        )

    return [read_layer(each) for each in hf_config.read_layer_types(config, ("full_attention", "linear_attention"))]


def read_config(config: PreTrainedConfig) -> DecoderConfig:
    hf_config.require_activation(config.hidden_act, "silu")
    attention = read_attention_layers(config, fused_projections=True)
    shared_size = config.shared_expert_intermediate_size
    moe = qwen3_moe.read_moe(config, norm_topk_prob=config.norm_topk_prob, shared_expert_size=shared_size)
    mlps = qwen3_moe.read_mlps(config, moe)
    return replace(hf_config.read_decoder(config, attention, mlps), zero_centered_norm=True)


def mtp_names(_: PreTrainedConfig) -> MtpNames:
    """The MTP head of this family and of Qwen3.5."""
    return MtpNames("mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")


FAMILIES = [ModelFamily("qwen3_next", "Qwen3NextForCausalLM", read_config, mtp=mtp_names)]
