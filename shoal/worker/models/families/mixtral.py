"""Mixtral: Mistral with MoE layers."""

from dataclasses import replace

from transformers import PreTrainedConfig

from shoal.kernels.ops import Routing
from shoal.worker.layers.experts import ExpertLayout
from shoal.worker.layers.moe import MoeConfig
from shoal.worker.models import hf_config
from shoal.worker.models.decoder import DecoderConfig
from shoal.worker.models.families import mistral
from shoal.worker.models.registry import ModelFamily

MLP_NAME = "block_sparse_moe"


def read_moe(config: PreTrainedConfig) -> MoeConfig:
    """Mixtral's MoE layer, in which a token's routing weights are the softmax of its chosen experts' logits."""
    return MoeConfig(
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        routing=Routing(normalise=True),
        layout=ExpertLayout(separate_names=("w1", "w3", "w2")),
    )


def read_config(config: PreTrainedConfig) -> DecoderConfig:
    hf_config.require_activation(config.hidden_act, "silu")
    attention = mistral.read_attention_layers(config)
    return replace(hf_config.read_decoder(config, attention, [read_moe(config)] * len(attention)), mlp_name=MLP_NAME)


FAMILIES = [ModelFamily("mixtral", "MixtralForCausalLM", read_config)]
