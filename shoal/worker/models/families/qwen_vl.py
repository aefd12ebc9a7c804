"""The language models of Qwen2-VL, Qwen2.5-VL and Qwen3-VL, which are Qwen2, Qwen3 and Qwen3-MoE.

Their multimodal RoPE gives each token three positions. A text token's are equal, which makes it ordinary RoPE.
"""

from dataclasses import replace

from transformers import PreTrainedConfig

from shoal.worker.layers.experts import ExpertLayout
from shoal.worker.models import hf_config
from shoal.worker.models.decoder import DecoderConfig
from shoal.worker.models.families import qwen2, qwen3, qwen3_moe
from shoal.worker.models.registry import ModelFamily, Multimodal


def read_moe_config(config: PreTrainedConfig) -> DecoderConfig:
    hf_config.require_activation(config.hidden_act, "silu")
    hf_config.require(config, "norm_topk_prob", True)
    moe = replace(qwen3_moe.read_moe(config, norm_topk_prob=True), layout=ExpertLayout(transposed="by_shape"))
    return hf_config.read_decoder(config, qwen3.read_attention_layers(config), qwen3_moe.read_mlps(config, moe))


FAMILIES = [
    ModelFamily(
        f"{model_type}_text",
        f"{name}TextModel",
        read_config,
        multimodal=Multimodal(model_type, f"{name}ForConditionalGeneration"),
    )
    for model_type, name, read_config in (
        ("qwen2_vl", "Qwen2VL", qwen2.read_config),
        ("qwen2_5_vl", "Qwen2_5_VL", qwen2.read_config),
        ("qwen3_vl", "Qwen3VL", qwen3.read_config),
        ("qwen3_vl_moe", "Qwen3VLMoe", read_moe_config),
    )
]
