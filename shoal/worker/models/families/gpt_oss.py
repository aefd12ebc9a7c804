"""gpt-oss: sliding-window and full layers with learned attention sinks, and experts with biases and clamped SwiGLU."""

from dataclasses import replace

import torch
from transformers import PreTrainedConfig

from shoal.kernels.types import SWIGLU_ALPHA, SWIGLU_LIMIT
from shoal.worker.layers.experts import ExpertLayout
from shoal.worker.models import hf_config
from shoal.worker.models.decoder import DecoderConfig
from shoal.worker.models.families import mixtral
from shoal.worker.models.registry import ModelFamily


def read_config(config: PreTrainedConfig) -> DecoderConfig:
    hf_config.require(config, "swiglu_alpha", SWIGLU_ALPHA)
    hf_config.require(config, "swiglu_limit", SWIGLU_LIMIT)
    attention = [
        replace(hf_config.read_attention(config, layer_type), learned_sinks=True)
        for layer_type in hf_config.read_window_layer_types(config)
    ]
    moe = replace(
        mixtral.read_moe(config),
        activation="clamped_swiglu",
        bias=True,
        layout=ExpertLayout(transposed=True, interleaved=True),
        router_name="router",
    )
    return hf_config.read_decoder(config, attention, [moe] * len(attention))


FAMILIES = [
    ModelFamily("gpt_oss", "GptOssForCausalLM", read_config, overflows_float16=True, dtype_if_unset=torch.bfloat16)
]
