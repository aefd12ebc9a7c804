"""MiniMax M2: Mixtral with sigmoid routing, partial RoPE, and a QK norm over all heads together."""

from dataclasses import replace

import torch
from transformers import PreTrainedConfig

from shoal.errors import ConfigError
from shoal.kernels.ops import Routing
from shoal.worker.models import hf_config
from shoal.worker.models.decoder import DecoderConfig
from shoal.worker.models.families import mixtral
from shoal.worker.models.registry import ModelFamily


def read_config(config: PreTrainedConfig) -> DecoderConfig:
    hf_config.require_activation(config.hidden_act, "silu")
    # transformers ignores these settings, but MiniMax's own code follows them.
    hf_config.require(config, "use_qk_norm", True)
    hf_config.require(config, "qk_norm_type", "per_layer")
    hf_config.require(config, "scoring_func", "sigmoid")
    hf_config.require(config, "use_routing_bias", True)
    hf_config.require(config, "shared_intermediate_size", 0, None)
    if set(getattr(config, "attn_type_list", None) or ()) - {1}:
        raise ConfigError("lightning attention is not supported: every entry of attn_type_list must be 1")
    attention = hf_config.read_attention(config, partial_rotary=True)
    attention = replace(attention, projection_norm=True, qkv_bias=False, output_bias=False)
    assert attention.rope is not None
    if getattr(config, "rotary_dim", None) not in (None, attention.rope.rotary_dim):
        raise ConfigError(
            f"rotary_dim is {config.rotary_dim}, but transformers would rotate {attention.rope.rotary_dim} elements: "
            f"set partial_rotary_factor to {config.rotary_dim / attention.head_dim} in config.json"
        )
    routing = Routing(sigmoid=True, normalise=True)
    moe = replace(mixtral.read_moe(config), routing=routing, routing_bias_name="e_score_correction_bias")
    num_layers = config.num_hidden_layers
    decoder = hf_config.read_decoder(config, [attention] * num_layers, [moe] * num_layers)
    return replace(decoder, mlp_name=mixtral.MLP_NAME)


FAMILIES = [ModelFamily("minimax_m2", "MiniMaxM2ForCausalLM", read_config, dtype_if_unset=torch.bfloat16)]
