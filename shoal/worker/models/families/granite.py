"""Granite: Llama with multipliers on the embedding, the attention scores, each sublayer's output and the logits.

Its MoE forms have routed experts, a shared MLP, or both. Granite 4.0's hybrid form runs only if every layer is
attention, since Mamba-2 layers are not supported.
"""

from dataclasses import replace

from transformers import PreTrainedConfig

from shoal.errors import ConfigError
from shoal.worker.layers.attention import AttentionConfig
from shoal.worker.layers.experts import ExpertLayout
from shoal.worker.layers.mlp import MlpConfig
from shoal.worker.models import hf_config
from shoal.worker.models.decoder import AnyMlpConfig, DecoderConfig
from shoal.worker.models.families import mixtral
from shoal.worker.models.registry import ModelFamily


def _read_decoder(config: PreTrainedConfig, attention: AttentionConfig, mlp: AnyMlpConfig, name: str) -> DecoderConfig:
    hf_config.require_activation(config.hidden_act, "silu")
    for setting in ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"):
        if not getattr(config, setting):
            raise ConfigError(f"{setting} is {getattr(config, setting)}, but must be a number other than zero")
    attention, num_layers = replace(attention, scale=config.attention_multiplier), config.num_hidden_layers
    return replace(
        hf_config.read_decoder(config, [attention] * num_layers, [mlp] * num_layers),
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
        mlp_name=name,
    )


def read_dense_config(config: PreTrainedConfig) -> DecoderConfig:
    return _read_decoder(config, hf_config.read_attention(config), hf_config.read_mlp(config), "mlp")


def read_moe_config(config: PreTrainedConfig) -> DecoderConfig:
    attention = hf_config.read_attention(config)
    if config.model_type == "granitemoehybrid":
        hf_config.read_layer_types(config, ("attention", "full_attention"), default="mamba")
        hf_config.require(config, "normalization_function", "rmsnorm")
        if config.position_embedding_type != "rope":
            attention = replace(attention, rope=None)
    shared = MlpConfig(
        hidden_size=config.hidden_size,
        intermediate_size=getattr(config, "shared_intermediate_size", 0),
        gate_name="input_linear",
        up_name="input_linear",
        down_name="output_linear",
    )
    if not config.num_local_experts:
        return _read_decoder(config, attention, shared, "shared_mlp")
    moe = replace(
        mixtral.read_moe(config),
        layout=ExpertLayout(prefix="block_sparse_moe", stacked_names=("input_linear.weight", "output_linear.weight")),
        router_name="block_sparse_moe.router.layer",
        shared_expert=shared if shared.intermediate_size else None,
        shared_expert_name="shared_mlp",
    )
    return _read_decoder(config, attention, moe, "")


FAMILIES = [
    ModelFamily("granite", "GraniteForCausalLM", read_dense_config),
    ModelFamily("granitemoe", "GraniteMoeForCausalLM", read_moe_config),
    ModelFamily("granitemoeshared", "GraniteMoeSharedForCausalLM", read_moe_config),
    ModelFamily("granitemoehybrid", "GraniteMoeHybridForCausalLM", read_moe_config),
]
