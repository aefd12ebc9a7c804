"""DeepSeek V2 and V3: latent attention (MLA), and MoE layers with shared experts after some dense layers.

Kimi K2 is V3 under another name, and Kimi K2.5 holds it. GLM-4.7-Flash is V3 with a list of its dense layers.
"""

from dataclasses import replace

from transformers import PreTrainedConfig

from shoal.errors import ConfigError
from shoal.kernels.ops import Routing
from shoal.worker.layers.mla import MlaConfig
from shoal.worker.layers.moe import MoeConfig
from shoal.worker.models import hf_config
from shoal.worker.models.decoder import AnyMlpConfig, DecoderConfig
from shoal.worker.models.interface import MtpNames
from shoal.worker.models.registry import ModelFamily, Multimodal


def read_config(config: PreTrainedConfig) -> DecoderConfig:
    hf_config.require_activation(config.hidden_act, "silu")
    is_v3, num_layers = config.model_type != "deepseek_v2", config.num_hidden_layers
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
    return hf_config.read_decoder(config, [attention] * num_layers, read_mlps(config, is_v3=is_v3))


def read_mlps(config: PreTrainedConfig, *, is_v3: bool) -> list[AnyMlpConfig]:
    """Each layer's MLP: dense or MoE as `mlp_layer_types` says, or else dense in the first `first_k_dense_replace`."""
    if config.model_type == "glm4_moe_lite":
        is_dense = [layer_type != "sparse" for layer_type in config.mlp_layer_types]
    else:
        is_dense = [index < (config.first_k_dense_replace or 0) for index in range(config.num_hidden_layers)]
    return [hf_config.read_mlp(config) if dense else _read_moe(config, is_v3) for dense in is_dense]


def _read_moe(config: PreTrainedConfig, is_v3: bool) -> MoeConfig:
    hf_config.require(config, "moe_layer_freq", 1)
    shared_size = config.moe_intermediate_size * config.n_shared_experts
    return MoeConfig(
        hidden_size=config.hidden_size,
        intermediate_size=config.moe_intermediate_size,
        num_experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        routing=_read_routing(config, is_v3),
        routing_bias_name="gate.e_score_correction_bias" if is_v3 else None,
        shared_expert=replace(hf_config.read_mlp(config), intermediate_size=shared_size) if shared_size else None,
        shared_expert_name="shared_experts",
    )


def _read_routing(config: PreTrainedConfig, is_v3: bool) -> Routing:
    hf_config.require(config, "scoring_func", "sigmoid" if is_v3 else "softmax")
    hf_config.require(config, "topk_method", *(["noaux_tc"] if is_v3 else ["greedy", "group_limited_greedy"]))
    if not is_v3:
        if config.norm_topk_prob:  # transformers ignores it; DeepSeek's code does not
            raise ConfigError(f"norm_topk_prob True is not supported for {config.model_type}")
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


def mtp_names(config: PreTrainedConfig) -> MtpNames | None:
    """The MTP head of V3 and of GLM, which is stored as one more layer."""
    if getattr(config, "num_nextn_predict_layers", None) == 0:
        return None
    layer = f"model.layers.{config.num_hidden_layers}"
    return MtpNames(layer, f"{layer}.enorm", f"{layer}.hnorm", f"{layer}.eh_proj", f"{layer}.shared_head.norm")


FAMILIES = [
    ModelFamily("deepseek_v2", "DeepseekV2ForCausalLM", read_config),
    ModelFamily(
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
        read_config,
        multimodal=Multimodal("kimi_k25", "KimiK25ForConditionalGeneration", ("Kimi_K25ForConditionalGeneration",)),
        other_model_types=("kimi_k2",),
        mtp=mtp_names,
    ),
    ModelFamily("glm4_moe_lite", "Glm4MoeLiteForCausalLM", read_config, mtp=mtp_names),
]
