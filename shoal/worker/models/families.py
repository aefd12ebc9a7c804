"""How each family's config reads as a shape. Nothing else knows one family from another."""

from dataclasses import dataclass

from transformers import PreTrainedConfig

from shoal.errors import ConfigError
from shoal.kernels.ops import Activation, Routing
from shoal.worker.layers.attention import AttentionShape
from shoal.worker.layers.delta_net import DeltaShape
from shoal.worker.layers.mla import LatentShape
from shoal.worker.layers.mlp import ExpertsShape, MlpShape
from shoal.worker.layers.rope import Rope
from shoal.worker.models.decoder import DecoderShape, MixerShape
from shoal.worker.models.t5 import T5Shape


@dataclass(frozen=True)
class Family:
    """How it differs from Llama, beyond what its config says."""

    architecture: str
    windows: bool = False
    head_norm: bool = False
    hybrid: bool = False  # delta nets between gated attention layers, of whose heads only a part turns
    latent: bool = False
    experts: bool = False
    overflows_float16: bool = False


FAMILIES = {
    "llama": Family("LlamaForCausalLM"),
    "mistral": Family("MistralForCausalLM", windows=True),
    "qwen2": Family("Qwen2ForCausalLM", windows=True),
    "qwen3": Family("Qwen3ForCausalLM", windows=True, head_norm=True),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", windows=True, head_norm=True, experts=True),
    "qwen3_next": Family("Qwen3NextForCausalLM", head_norm=True, hybrid=True, experts=True),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", head_norm=True, hybrid=True),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", head_norm=True, hybrid=True, experts=True),
    "gemma3_text": Family("Gemma3ForCausalLM", windows=True, head_norm=True, overflows_float16=True),
    "deepseek_v2": Family("DeepseekV2ForCausalLM", latent=True, experts=True),
    "deepseek_v3": Family("DeepseekV3ForCausalLM", latent=True, experts=True),
    "t5": Family("T5ForConditionalGeneration", overflows_float16=True),
}
# Models that also see pictures. The model type of their text part is their own, with "_text" after it.
WITH_VISION = {
    "gemma3": "Gemma3ForConditionalGeneration",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
}
_T5_ACTIVATIONS: dict[str, Activation] = {"relu": "relu", "gelu_new": "gelu", "silu": "silu"}


def read_shape(config: PreTrainedConfig) -> DecoderShape | T5Shape:
    return _t5(config) if config.model_type == "t5" else _decoder(config, FAMILIES[config.model_type])


def _require(config: PreTrainedConfig, name: str, *supported: object) -> None:
    """A config that lacks the field means the first value."""
    if (value := getattr(config, name, supported[0])) not in supported:
        raise ConfigError(f"{name} {value} is not supported for {config.model_type}: it must be {_either(supported)}")


def _either(values: tuple[object, ...]) -> str:
    return " or ".join("unset" if value is None else str(value) for value in values)


def _decoder(config: PreTrainedConfig, family: Family) -> DecoderShape:
    gemma = config.model_type == "gemma3_text"
    found, expected = (config.hidden_activation, "gelu_pytorch_tanh") if gemma else (config.hidden_act, "silu")
    if found != expected:
        raise ConfigError(f"activation {found} is not supported; {expected} is")
    if gemma:
        _require(config, "attn_logit_softcapping", None)
        _require(config, "final_logit_softcapping", None)
        _require(config, "use_bidirectional_attention", False, None)
    if family.hybrid:  # transformers ignores these two, but other engines follow them
        _require(config, "attn_output_gate", True)
        _require(config, "output_gate_type", "swish", "silu", None)
    kinds = _layer_types(config, family)
    mixers = {kind: _mixer(config, family, kind) for kind in set(kinds)}
    if all(isinstance(mixer, DeltaShape) for mixer in mixers.values()):
        raise ConfigError("a model with no attention layer is not supported")
    return DecoderShape(
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        eps=config.rms_norm_eps,
        mixers=tuple(mixers[kind] for kind in kinds),
        mlps=tuple(_mlp(config, family, layer) for layer in range(len(kinds))),
        tied=bool(config.tie_word_embeddings),
        embedding_scale=config.hidden_size**0.5 if gemma else 1.0,
        norm_plus_one=gemma or family.hybrid,
        sandwich=gemma,
    )


def _layer_types(config: PreTrainedConfig, family: Family) -> list[str]:
    slides = family.windows and config.sliding_window is not None
    listed = getattr(config, "layer_types", None) if family.windows or family.hybrid else None
    kinds = list(listed or ["sliding_attention" if slides else "full_attention"] * config.num_hidden_layers)
    if unknown := set(kinds) - {"full_attention", "linear_attention" if family.hybrid else "sliding_attention"}:
        raise ConfigError(f"layers of type {min(unknown)} are not supported for {config.model_type}")
    if slides and config.sliding_window < 1 and "sliding_attention" in kinds:
        raise ConfigError(f"sliding_window is {config.sliding_window}, but a window holds at least one token")
    return kinds


def _mixer(config: PreTrainedConfig, family: Family, kind: str) -> MixerShape:
    if kind == "linear_attention":
        return _delta_net(config)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    gemma, qwen2 = config.model_type == "gemma3_text", config.model_type == "qwen2"
    rope = Rope(config, config.qk_rope_head_dim if family.latent else head_dim, kind if gemma else None)
    if rope.rotary_dim != rope.head_dim and not family.hybrid:
        raise ConfigError(f"a partial_rotary_factor other than 1 is not supported for {config.model_type}")
    if family.latent:
        return _latent_attention(config, rope)
    _check_groups(config, "num_attention_heads", "num_key_value_heads")
    bias = getattr(config, "attention_bias", False) and config.model_type != "mistral"
    return AttentionShape(
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        scale=(config.query_pre_attn_scalar if gemma else head_dim) ** -0.5,
        rope=rope,
        window=config.sliding_window if kind == "sliding_attention" else None,
        qkv_bias=qwen2 or bias,
        output_bias=not qwen2 and bias,
        head_norm=family.head_norm,
        norm_plus_one=gemma or family.hybrid,
        eps=config.rms_norm_eps,
        gated=family.hybrid,
    )


def _check_groups(config: PreTrainedConfig, whole: str, groups: str) -> None:
    size, count = getattr(config, whole), getattr(config, groups)
    if not count or count < 1 or size % count:
        raise ConfigError(f"{whole} is {size}, which is no multiple of {groups}, {count}")


def _latent_attention(config: PreTrainedConfig, rope: Rope) -> LatentShape:
    return LatentShape(
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        query_rank=config.q_lora_rank,
        rank=config.kv_lora_rank,
        key_dim=config.qk_nope_head_dim,
        value_dim=config.v_head_dim,
        rope=rope,
        interleaved=config.model_type == "deepseek_v2" or bool(config.rope_interleave),
        bias=config.attention_bias,
    )


def _delta_net(config: PreTrainedConfig) -> DeltaShape:
    _check_groups(config, "linear_num_value_heads", "linear_num_key_heads")
    return DeltaShape(
        hidden=config.hidden_size,
        key_heads=config.linear_num_key_heads,
        key_dim=config.linear_key_head_dim,
        value_heads=config.linear_num_value_heads,
        value_dim=config.linear_value_head_dim,
        kernel=config.linear_conv_kernel_dim,
        eps=config.rms_norm_eps,
        by_key_head=config.model_type == "qwen3_next",
    )


def _mlp(config: PreTrainedConfig, family: Family, layer: int) -> MlpShape | ExpertsShape:
    experts = family.experts and (_deepseek_experts if family.latent else _qwen_experts)(config, layer)
    if not experts:
        activation: Activation = "gelu" if config.model_type == "gemma3_text" else "silu"
        return MlpShape(config.hidden_size, config.intermediate_size, activation, getattr(config, "mlp_bias", False))
    eligible = experts.experts // experts.routing.groups * experts.routing.kept_groups
    if not 1 <= (experts.chosen or 0) <= eligible:
        raise ConfigError(f"num_experts_per_tok is {experts.chosen}, but a token can have 1 to {eligible} experts")
    return experts


def _qwen_experts(config: PreTrainedConfig, layer: int) -> ExpertsShape | None:
    if config.model_type == "qwen3_5_moe_text":
        normalise = True
    elif not config.num_experts or layer in config.mlp_only_layers or (layer + 1) % config.decoder_sparse_step:
        return None
    else:
        normalise = config.norm_topk_prob
    shared = 0 if config.model_type == "qwen3_moe" else config.shared_expert_intermediate_size
    return ExpertsShape(
        hidden=config.hidden_size,
        wide=config.moe_intermediate_size,
        experts=config.num_experts,
        chosen=config.num_experts_per_tok,
        routing=Routing(normalise=normalise),
        shared=MlpShape(config.hidden_size, shared) if shared else None,
        shared_is_gated=True,
    )


def _deepseek_experts(config: PreTrainedConfig, layer: int) -> ExpertsShape | None:
    if layer < (config.first_k_dense_replace or 0):
        return None
    _require(config, "moe_layer_freq", 1)
    shared = config.moe_intermediate_size * config.n_shared_experts
    return ExpertsShape(
        hidden=config.hidden_size,
        wide=config.moe_intermediate_size,
        experts=config.n_routed_experts,
        chosen=config.num_experts_per_tok,
        routing=_deepseek_routing(config),
        biased=config.model_type == "deepseek_v3",
        shared=MlpShape(config.hidden_size, shared, bias=getattr(config, "mlp_bias", False)) if shared else None,
    )


def _deepseek_routing(config: PreTrainedConfig) -> Routing:
    v3 = config.model_type == "deepseek_v3"
    _require(config, "scoring_func", "sigmoid" if v3 else "softmax")
    _require(config, "topk_method", *(["noaux_tc"] if v3 else ["greedy", "group_limited_greedy"]))
    if not v3:
        _require(config, "norm_topk_prob", False, None)  # transformers ignores it, and DeepSeek's own code does not
        if config.topk_method == "greedy":
            return Routing(scale=config.routed_scaling_factor)
    _check_groups(config, "n_routed_experts", "n_group")
    if not 1 <= (config.topk_group or 0) <= config.n_group:
        raise ConfigError(f"topk_group is {config.topk_group}, but there are {config.n_group} groups of experts")
    return Routing(
        sigmoid=v3,
        groups=config.n_group,
        kept_groups=config.topk_group,
        group_best=min(2 if v3 else 1, config.n_routed_experts // config.n_group),
        normalise=bool(config.norm_topk_prob),
        scale=config.routed_scaling_factor,
    )


def _t5(config: PreTrainedConfig) -> T5Shape:
    _require(config, "dense_act_fn", *_T5_ACTIVATIONS)
    ways_in = ("wi_0", "wi_1") if config.is_gated_act else ("wi",)
    return T5Shape(
        vocabulary=config.vocab_size,
        hidden=config.d_model,
        heads=config.num_heads,
        head_dim=config.d_kv,
        eps=config.layer_norm_epsilon,
        mlp=MlpShape(config.d_model, config.d_ff, _T5_ACTIVATIONS[config.dense_act_fn], False, ways_in, "wo"),
        encoder_layers=config.num_layers,
        decoder_layers=config.num_decoder_layers,
        buckets=config.relative_attention_num_buckets,
        reach=config.relative_attention_max_distance,
        scaled_head=config.scale_decoder_outputs,
        max_len=2 * getattr(config, "n_positions", 512),  # an input and an answer of the length it was trained on
    )
