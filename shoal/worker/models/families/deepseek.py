"""DeepSeek V2 and V3: latent attention (MLA), and MoE layers with shared experts after some dense layers."""

from dataclasses import replace

from transformers import PreTrainedConfig

from shoal.errors import ConfigError
from shoal.kernels.ops import Routing
from shoal.worker.layers.mla import MlaConfig
from shoal.worker.layers.moe import MoeConfig
from shoal.worker.models import hf_config
from shoal.worker.models.decoder import DecoderConfig
from shoal.worker.models.registry import ModelFamily


def read_config(config: PreTrainedConfig) -> DecoderConfig:
    hf_config.require_activation(config.hidden_act, "silu")
    is_v3, num_layers = config.model_type == "deepseek_v3", config.num_hidden_layers
    attention = MlaConfig(
        hidden_size=config.hidden_size,
        num_heads=config.num_attention_heads,
        q_lora_rank=config.q_lora_rank,
        kv_lora_rank=config.kv_lora_rank,
        qk_nope_head_dim=config.qk_nope_head_dim,
        v_head_dim=config.v_head_dim,
        rope=hf_config.read_rope(config, config.qk_rope_head_dim),
        rope_interleaved=not is_v3 or bool(config.rope_interleave),
        bias=bool(config.attention_bias),
    )
    num_dense = config.first_k_dense_replace or 0
    mlps = [hf_config.read_mlp(config) if i < num_dense else _read_moe(config, is_v3) for i in range(num_layers)]
    return hf_config.read_decoder(config, [attention] * num_layers, mlps)


def _read_moe(config: PreTrainedConfig, is_v3: bool) -> MoeConfig:
    hf_config.require(config, "moe_layer_freq", 1)
    shared_size = config.moe_intermediate_size * config.n_shared_experts
    return MoeConfig(
        hidden_size=config.hidden_size,
        intermediate_size=config.moe_intermediate_size,
        num_experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        routing=_read_routing(config, is_v3),
        routing_bias=is_v3,
        shared_expert=replace(hf_config.read_mlp(config), intermediate_size=shared_size) if shared_size else None,
        shared_expert_name="shared_experts",
    )


def _read_routing(config: PreTrainedConfig, is_v3: bool) -> Routing:
    hf_config.require(config, "scoring_func", "sigmoid" if is_v3 else "softmax")
    hf_config.require(config, "topk_method", *(["noaux_tc"] if is_v3 else ["greedy", "group_limited_greedy"]))
    if not is_v3:
        hf_config.require(config, "norm_topk_prob", False, None)  # transformers ignores it; DeepSeek's code does not
        if config.topk_method == "greedy":
            return Routing(scale=config.routed_scaling_factor)
    hf_config.require_multiple(config, "n_routed_experts", "n_group")
    if not 1 <= (config.topk_group or 0) <= config.n_group:
        raise ConfigError(f"topk_group is {config.topk_group}, but there are {config.n_group} groups of experts")
    return Routing(
        sigmoid=is_v3,
        groups=config.n_group,
        kept_groups=config.topk_group,
        group_best=min(2 if is_v3 else 1, config.n_routed_experts // config.n_group),
        normalise=bool(config.norm_topk_prob),
        scale=config.routed_scaling_factor,
    )


FAMILIES = [
    ModelFamily("deepseek_v2", "DeepseekV2ForCausalLM", read_config),
    ModelFamily("deepseek_v3", "DeepseekV3ForCausalLM", read_config),
]
