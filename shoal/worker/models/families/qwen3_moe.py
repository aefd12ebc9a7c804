"""Qwen3-MoE: Qwen3 with MoE layers in place of some or all of its MLPs."""

from transformers import PreTrainedConfig

from shoal.kernels.ops import Routing
from shoal.worker.layers.mlp import MlpConfig
from shoal.worker.layers.moe import MoeConfig
from shoal.worker.models import hf_config
from shoal.worker.models.decoder import AnyMlpConfig, DecoderConfig
from shoal.worker.models.families import qwen3
from shoal.worker.models.registry import ModelFamily


def read_moe(config: PreTrainedConfig, *, norm_topk_prob: bool, shared_expert_size: int = 0) -> MoeConfig:
    """The MoE layer of every Qwen family: softmax routing, and a gated shared expert if it has a size."""
    shared = MlpConfig(hidden_size=config.hidden_size, intermediate_size=shared_expert_size)
    return MoeConfig(
        hidden_size=config.hidden_size,
        intermediate_size=config.moe_intermediate_size,
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        routing=Routing(normalise=norm_topk_prob),
        shared_expert=shared if shared_expert_size else None,
        shared_expert_gate=True,
    )


def read_mlps(config: PreTrainedConfig, moe: MoeConfig) -> list[AnyMlpConfig]:
    """The MoE layer at every `decoder_sparse_step`, except in `mlp_only_layers`; a dense MLP elsewhere."""

    def is_dense(index: int) -> bool:
        return (
            not config.num_experts or index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step != 0
        )

    return [hf_config.read_mlp(config) if is_dense(index) else moe for index in range(config.num_hidden_layers)]


def read_config(config: PreTrainedConfig) -> DecoderConfig:
    hf_config.require_activation(config.hidden_act, "silu")
    mlps = read_mlps(config, read_moe(config, norm_topk_prob=config.norm_topk_prob))
    return hf_config.read_decoder(config, qwen3.read_attention_layers(config), mlps)


FAMILIES = [ModelFamily("qwen3_moe", "Qwen3MoeForCausalLM", read_config)]
