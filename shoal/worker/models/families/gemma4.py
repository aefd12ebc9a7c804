"""Gemma 4: Gemma 3 with normalised values, wider heads in its full layers, capped logits and a scalar on each layer.

In its MoE form each layer has routed experts beside the dense MLP. The small models' per-layer embeddings and shared
KV caches are left to transformers' code.
"""

import copy
from dataclasses import dataclass, replace

from torch import Tensor
from transformers import PreTrainedConfig

from shoal.kernels.ops import Routing
from shoal.worker.layers.attention import AttentionConfig
from shoal.worker.layers.context import Buffer, LayerContext
from shoal.worker.layers.moe import MoeConfig
from shoal.worker.layers.parameter import Parameter, norm_weight
from shoal.worker.models import hf_config
from shoal.worker.models.decoder import DecoderConfig, DecoderLayer
from shoal.worker.models.interface import ForwardContext
from shoal.worker.models.registry import ModelFamily, Multimodal


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(DecoderConfig):
    """A decoder whose layers end in a scalar, and may have experts beside their MLP."""

    moe: MoeConfig | None

    @property
    def num_experts(self) -> int:
        return 0 if self.moe is None else self.moe.num_experts

    def supports_tp(self, tp_size: int) -> bool:
        return super().supports_tp(tp_size) and (self.moe is None or self.moe.supports_tp(tp_size))

    def build_layer(self, context: LayerContext, index: int) -> DecoderLayer:
        if self.moe is None:
            return _Layer(context, self, index)
        return _MoeLayer(context, self, self.moe, index)


class _Layer(DecoderLayer):
    """A layer that ends by multiplying the whole residual by `layer_scalar`."""

    def __init__(self, context: LayerContext, config: DecoderConfig, index: int) -> None:
        super().__init__(context, config, index)
        self._layer_scalar = Parameter(context, f"model.layers.{index}.layer_scalar", (1,)).data

    def __call__(self, residual: Tensor, pending: Tensor | None, step: ForwardContext, x: Tensor, out: Tensor) -> None:
        super().__call__(residual, pending, step, x, out)
        self._ops.scale(residual, self._layer_scalar)
        self._ops.scale(out, self._layer_scalar)  # which the next layer adds to the residual


class _MoeLayer(_Layer):
    """A layer that adds the normalised outputs of its MLP and of its experts. Each of those has its own input norm."""

    def __init__(self, context: LayerContext, config: DecoderConfig, moe: MoeConfig, index: int) -> None:
        super().__init__(context, config, index)
        prefix, size = f"model.layers.{index}", config.hidden_size
        self.moe = moe.build(context, prefix)
        self._router_norm = Parameter(context, f"{prefix}.router.scale", (size,), lambda x: x * size**-0.5).data
        self._dense_output_norm = norm_weight(context, f"{prefix}.post_feedforward_layernorm_1", size)
        self._experts_input_norm = norm_weight(context, f"{prefix}.pre_feedforward_layernorm_2", size)
        self._experts_output_norm = norm_weight(context, f"{prefix}.post_feedforward_layernorm_2", size)
        self._experts_output = context.workspace.get(Buffer.MOE_SCRATCH, size)

    def _feed_forward(self, residual: Tensor, x: Tensor, out: Tensor) -> None:
        ops, eps, experts_output = self._ops, self._eps, self._experts_output[: len(x)]
        self.mlp(x, out)
        ops.rms_norm(out, self._dense_output_norm, eps)
        ops.add_rms_norm(residual, None, self._router_norm, eps, x)
        self.moe.route(x)
        ops.add_rms_norm(residual, None, self._experts_input_norm, eps, x)
        self.moe.run_experts(x, experts_output)
        ops.rms_norm(experts_output, self._experts_output_norm, eps)
        ops.add(out, experts_output)


def read_config(config: PreTrainedConfig) -> DecoderConfig:
    hf_config.require_activation(config.hidden_activation, "gelu_pytorch_tanh")
    hf_config.require(config, "hidden_size_per_layer_input", 0, None)
    hf_config.require(config, "num_kv_shared_layers", 0, None)
    attention = [_read_attention(config, *each) for each in enumerate(hf_config.read_window_layer_types(config))]
    moe = _read_moe(config) if getattr(config, "enable_moe_block", False) else None
    mlp = replace(hf_config.read_mlp(config), activation="gelu")
    decoder = replace(
        hf_config.read_decoder(config, attention, [mlp] * len(attention)),
        embedding_scale=config.hidden_size**0.5,
        sandwich_norm=True,
        logit_soft_cap=config.final_logit_softcapping,
    )
    return Gemma4Config(**vars(decoder), moe=moe)


def _read_attention(config: PreTrainedConfig, index: int, layer_type: str) -> AttentionConfig:
    is_full = layer_type == "full_attention"
    is_proportional = config.rope_parameters[layer_type]["rope_type"] == "proportional"
    layer_config = _layer_config(config, index, is_full=is_full)
    attention = hf_config.read_attention(
        layer_config, layer_type, rope_per_layer_type=True, partial_rotary=is_proportional
    )
    keys_are_values = is_full and config.attention_k_eq_v
    return replace(attention, scale=1.0, qk_norm=True, value_norm=True, keys_are_values=keys_are_values)


def _layer_config(config: PreTrainedConfig, index: int, *, is_full: bool) -> PreTrainedConfig:
    """The config with one layer's head sizes. transformers 5.10 has the full layers' under other names."""
    if not hasattr(type(config), "global_head_dim"):
        layer_config: PreTrainedConfig = config.per_layer_config[index]
        return layer_config
    layer_config = copy.copy(config)
    if is_full:
        layer_config.head_dim = config.global_head_dim or config.head_dim
        if config.attention_k_eq_v and config.num_global_key_value_heads:
            layer_config.num_key_value_heads = config.num_global_key_value_heads
    return layer_config


def _read_moe(config: PreTrainedConfig) -> MoeConfig:
    moe = MoeConfig(
        hidden_size=config.hidden_size,
        intermediate_size=config.moe_intermediate_size,
        num_experts=config.num_experts,
        top_k=config.top_k_experts,
        routing=Routing(normalise=True),
        activation="gelu",
        router_name="router.proj",
        expert_scales_name="router.per_expert_scale",
    )
    hf_config.require_top_k(moe, "top_k_experts")
    return moe


FAMILIES = [
    ModelFamily(
        f"{model_type}_text",
        f"{name}ForCausalLM",
        read_config,
        overflows_float16=True,
        multimodal=Multimodal(model_type, f"{name}ForConditionalGeneration"),
        per_layer_settings=("head_dim", "num_key_value_heads"),
    )
    for model_type, name in (("gemma4", "Gemma4"), ("gemma4_unified", "Gemma4Unified"))
]
