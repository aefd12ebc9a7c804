"""Llama 4: layers with and without RoPE, and MoE layers whose routing weight multiplies the expert's input.

Layers with RoPE attend only within a chunk of `attention_chunk_size` tokens. No kernel has that mask, so a sequence is
limited to one chunk, in which it is the causal mask.
"""

from dataclasses import replace

from transformers import PreTrainedConfig

from shoal.kernels.ops import Routing
from shoal.worker.layers.attention import AttentionConfig
from shoal.worker.layers.experts import ExpertLayout
from shoal.worker.layers.moe import MoeConfig
from shoal.worker.layers.rope import QueryScaling
from shoal.worker.models import hf_config
from shoal.worker.models.decoder import DecoderConfig
from shoal.worker.models.registry import ModelFamily, Multimodal, NotNativeError


def read_config(config: PreTrainedConfig) -> DecoderConfig:
    hf_config.require_activation(config.hidden_act, "silu")
    hf_config.require(config, "num_experts_per_tok", 1)
    layer_types = hf_config.read_layer_types(config, ("full_attention", "chunked_attention"))
    layers = range(config.num_hidden_layers)
    attention = [_read_attention(config, has_rope=bool(config.no_rope_layers[index])) for index in layers]
    dense = replace(hf_config.read_mlp(config), intermediate_size=config.intermediate_size_mlp)
    moe = MoeConfig(
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_experts=config.num_local_experts,
        top_k=1,
        routing=Routing(sigmoid=True),
        layout=ExpertLayout(transposed=True),
        router_name="router",
        weighs_inputs=True,
        shared_expert=hf_config.read_mlp(config),
    )
    mlps = [moe if index in config.moe_layers else dense for index in layers]
    decoder = replace(hf_config.read_decoder(config, attention, mlps), mlp_name="feed_forward")
    if "chunked_attention" not in layer_types:
        return decoder
    reason = "its attention_chunk_size, since chunked attention over several chunks is not supported"
    return decoder.limited_to(config.attention_chunk_size, reason)


def _read_attention(config: PreTrainedConfig, *, has_rope: bool) -> AttentionConfig:
    attention = hf_config.read_attention(config)
    assert attention.rope is not None
    if not has_rope:
        scaling = QueryScaling(config.attn_scale, config.floor_scale, first_position=1)
        return replace(attention, rope=None, query_scaling=scaling if config.attn_temperature_tuning else None)
    # The model normalises after RoPE, and Shoal before it. That is the same, unless RoPE also scales.
    if config.use_qk_norm and (rope_type := attention.rope.parameters["rope_type"]) in ("yarn", "longrope"):
        raise NotNativeError(f"RoPE type {rope_type} with use_qk_norm is not supported for {config.model_type}")
    return replace(attention, rope=replace(attention.rope, interleaved=True), weightless_qk_norm=config.use_qk_norm)


FAMILIES = [
    ModelFamily(
        "llama4_text",
        "Llama4ForCausalLM",
        read_config,
        multimodal=Multimodal("llama4", "Llama4ForConditionalGeneration"),
    )
]
