"""Llama: the decoder from which the other families are described as differences."""

from transformers import PreTrainedConfig

from shoal.worker.models import hf_config
from shoal.worker.models.decoder import DecoderConfig
from shoal.worker.models.registry import ModelFamily


def read_config(config: PreTrainedConfig) -> DecoderConfig:
    hf_config.require_activation(config.hidden_act, "silu")
    attention = [hf_config.read_attention(config)] * config.num_hidden_layers
    return hf_config.read_decoder(config, attention, [hf_config.read_mlp(config)] * len(attention))


FAMILIES = [ModelFamily("llama", "LlamaForCausalLM", read_config)]
