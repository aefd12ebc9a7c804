"""T5 and Flan-T5: an encoder-decoder, whose layers are in `models/t5.py`."""

from transformers import PreTrainedConfig

from shoal.kernels.ops import Activation
from shoal.worker.layers.mlp import MlpConfig
from shoal.worker.models import hf_config
from shoal.worker.models.registry import ModelFamily
from shoal.worker.models.t5 import T5ModelConfig

_ACTIVATIONS: dict[str, Activation] = {"relu": "relu", "gelu_new": "gelu", "silu": "silu"}  # by transformers' name


def read_config(config: PreTrainedConfig) -> T5ModelConfig:
    hf_config.require(config, "dense_act_fn", *_ACTIVATIONS)
    mlp = MlpConfig(
        hidden_size=config.d_model,
        intermediate_size=config.d_ff,
        activation=_ACTIVATIONS[config.dense_act_fn],
        gate_name="wi_0" if config.is_gated_act else None,
        up_name="wi_1" if config.is_gated_act else "wi",
        down_name="wo",
    )
    return T5ModelConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.d_model,
        max_model_len=2 * getattr(config, "n_positions", 512),  # an input and an output, each as long as in training
        num_heads=config.num_heads,
        head_dim=config.d_kv,
        rms_norm_eps=config.layer_norm_epsilon,
        mlp=mlp,
        num_encoder_layers=config.num_layers,
        num_decoder_layers=config.num_decoder_layers,
        num_buckets=config.relative_attention_num_buckets,
        max_distance=config.relative_attention_max_distance,
        scale_decoder_outputs=config.scale_decoder_outputs,
    )


FAMILIES = [
    ModelFamily(
        "t5",
        "T5ForConditionalGeneration",
        read_config,
        overflows_float16=True,
        old_architectures=("T5WithLMHeadModel",),
    )
]
