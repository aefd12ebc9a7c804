"""BERT, RoBERTa and XLM-R, as embedding models. Their layers are in `models/bert.py`."""

from transformers import PreTrainedConfig

from shoal.kernels.ops import Activation
from shoal.worker.layers.mlp import MlpConfig
from shoal.worker.models import hf_config
from shoal.worker.models.bert import BertModelConfig
from shoal.worker.models.registry import ModelFamily

# By transformers' name.
_ACTIVATIONS: dict[str, Activation] = {"gelu": "gelu_erf", "gelu_new": "gelu", "relu": "relu", "silu": "silu"}


def read_config(config: PreTrainedConfig) -> BertModelConfig:
    hf_config.require(config, "hidden_act", *_ACTIVATIONS)
    hf_config.require(config, "position_embedding_type", "absolute", None)
    hf_config.require(config, "is_decoder", False)
    hf_config.require(config, "add_cross_attention", False)
    hf_config.require_multiple(config, "hidden_size", "num_attention_heads")
    is_bert = config.model_type == "bert"
    mlp = MlpConfig(
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        activation=_ACTIVATIONS[config.hidden_act],
        bias=True,
        gate_name=None,
        up_name="intermediate.dense",
        down_name="output.dense",
    )
    return BertModelConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        layer_norm_eps=config.layer_norm_eps,
        mlp=mlp,
        num_positions=config.max_position_embeddings,
        first_position=0 if is_bert else config.pad_token_id + 1,
        num_token_types=config.type_vocab_size,
        prefix="bert." if is_bert else "roberta.",
    )


# A checkpoint from pretraining has a masked-LM head, which is not loaded.
FAMILIES = [
    ModelFamily(model_type, f"{name}Model", read_config, old_architectures=(f"{name}ForMaskedLM",))
    for model_type, name in (("bert", "Bert"), ("roberta", "Roberta"), ("xlm-roberta", "XLMRoberta"))
]
