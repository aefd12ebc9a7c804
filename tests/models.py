"""Small checkpoints with random weights for every model family, and the names of some real models."""

import copy

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, PreTrainedTokenizerFast

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_GRANITE = "ibm-granite/granite-4.0-350m"
REAL_T5 = "google/flan-t5-small"

# Ids below 256 are bytes, so most characters outside ASCII take several tokens.
BOS, EOS, END_OF_TURN, VOCABULARY = 256, 257, 258, 259
_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def save_tokenizer(folder):
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    tokenizer = Tokenizer(models.BPE({name: byte for byte, name in bytes_to_unicode().items()}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<end>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=_CHAT_TEMPLATE
    )
    wrapped.save_pretrained(folder)


WINDOW = 40

_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": [EOS, END_OF_TURN]}
_DECODER = _TOKENS | {
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 48}
_DEEPSEEK = _DECODER | {
    "num_key_value_heads": 6,
    "kv_lora_rank": 48,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
}
_HYBRID = _DECODER | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_LOCAL_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 64}
_GEMMA4 = _DECODER | {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": WINDOW,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 5.0,
}
_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 10_000.0,
    "factor": 32.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
GRANITE = _DECODER | {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.3,
    "logits_scaling": 1.5,
}
FAMILIES = {
    "llama": _DECODER,
    "qwen2": _DECODER,
    "qwen3": _DECODER,
    "mistral": _DECODER | {"sliding_window": WINDOW},
    "gemma3_text": _DECODER
    | {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "sliding_window": WINDOW,
        "query_pre_attn_scalar": 12,
    },
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None},
    "deepseek_v3": _DEEPSEEK | {"q_lora_rank": 64, "n_group": 4, "topk_group": 2},
    "qwen3_moe": _DECODER | _EXPERTS | {"norm_topk_prob": True},
    "qwen3_next": _HYBRID | _SHARED_EXPERT,
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _SHARED_EXPERT,
    "gpt_oss": _DECODER | _LOCAL_EXPERTS | {"sliding_window": WINDOW, "initializer_range": 0.3},  # SwiGLU's clamp acts
    "gemma4_text": _GEMMA4
    | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 32},
    "phi3": _DECODER | {"pad_token_id": None, "partial_rotary_factor": 0.75},
    "ministral3": _DECODER | {"rope_parameters": _MINISTRAL3_ROPE},
    "minimax_m2": _DECODER | _LOCAL_EXPERTS | {"partial_rotary_factor": 0.5},
    "granitemoehybrid": GRANITE
    | _LOCAL_EXPERTS
    | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "shared_intermediate_size": 48}
    | {"mamba_n_heads": 4},
    "glm4_moe_lite": _DEEPSEEK | {"q_lora_rank": 64},
    "llama4_text": _DECODER
    | {"num_local_experts": 4, "intermediate_size": 64, "intermediate_size_mlp": 136, "interleave_moe_layer_step": 2}
    | {"no_rope_layer_interval": 2, "floor_scale": 50, "attn_scale": 0.3},
    "t5": _TOKENS
    | {
        "d_model": 80,
        "d_ff": 136,
        "d_kv": 16,
        "num_heads": 4,
        "num_layers": 3,
        "num_decoder_layers": 2,
        "feed_forward_proj": "gated-gelu",
        "n_positions": 512,
        "decoder_start_token_id": BOS,
    },
}


def slow_except(values, *quick):
    """The values as test parameters, of which all but the quick ones are marked slow."""
    return [pytest.param(value, marks=() if value in quick else pytest.mark.slow) for value in values]


def randomise(model):
    """Randomise the weights whose initial values would hide a mistake: constant norms and biases, and fast decays."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name or name.endswith(("bias", "router.scale", "per_expert_scale")):
                weight += 0.2 * torch.randn_like(weight)
            elif name.endswith("A_log"):
                weight.uniform_(-6, -1)
            elif name.endswith("sinks"):
                weight.normal_(mean=6, std=3)
            elif name.endswith("relative_attention_bias.weight"):
                weight.normal_()
            elif name.endswith(("Attention.q.weight", "Attention.o.weight")):
                weight *= 2.5  # or T5 hardly attends, and repeats its first token
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(std=0.1)
            elif name.endswith("layer_scalar"):
                buffer.uniform_(0.4, 0.9)
    return model.eval()


def save_config(folder, family="llama", **overrides):
    """Write a small config.json. A family that FAMILIES does not list gets Llama's sizes."""
    settings = FAMILIES.get(family, _DECODER | {"pad_token_id": None}) | overrides
    config = AutoConfig.for_model(family, **copy.deepcopy(settings))
    config.save_pretrained(folder)
    return config


def save_model(folder, family="llama", *, seed=0, max_shard_size="1GB", **overrides):
    """Write a small checkpoint and return transformers' float32 model. Its weights are large, so attention matters."""
    torch.manual_seed(seed)
    config = save_config(folder, family, **overrides)
    model = randomise((AutoModelForSeq2SeqLM if family == "t5" else AutoModelForCausalLM).from_config(config))
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    save_tokenizer(folder)
    return model
