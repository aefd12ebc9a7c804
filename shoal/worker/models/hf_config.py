"""Helpers with which a family reads a transformers config.

Each `read_*` function gives Llama's form of its layer; a family changes what differs with `dataclasses.replace`.
"""

from collections.abc import Sequence

from transformers import PreTrainedConfig

from shoal.errors import ConfigError
from shoal.worker.layers.attention import AttentionConfig
from shoal.worker.layers.delta_net import DeltaNetConfig
from shoal.worker.layers.mla import MlaConfig
from shoal.worker.layers.mlp import MlpConfig
from shoal.worker.layers.moe import MoeConfig
from shoal.worker.layers.rope import Rope
from shoal.worker.models.decoder import AnyAttentionConfig, AnyMlpConfig, DecoderConfig
from shoal.worker.models.refusals import check_foreign_settings, foreign_window, report_foreign_setting
from shoal.worker.models.registry import NotNativeError


def require(config: PreTrainedConfig, name: str, *supported: object) -> None:
    """Refuse a config whose setting `name` has none of the supported values. A missing setting means the first.

    If transformers' config has the setting, transformers' code may run the model instead; otherwise it would ignore it.
    """
    if (value := getattr(config, name, supported[0])) not in supported:
        either = " or ".join("unset" if each is None else str(each) for each in supported)
        error = NotNativeError if hasattr(type(config), name) else ConfigError
        raise error(f"{name} {value} is not supported for {config.model_type}: it must be {either}")


def require_activation(found: str, supported: str) -> None:
    """Refuse an MLP activation other than the family's. Both are transformers' names."""
    if found != supported:
        raise NotNativeError(f"activation {found} is not supported; {supported} is")


def require_multiple(config: PreTrainedConfig, name: str, divisor_name: str) -> None:
    """Refuse a config in which one setting is not a multiple of another."""
    size, divisor = getattr(config, name), getattr(config, divisor_name)
    if not divisor or divisor < 1 or size % divisor:
        raise ConfigError(f"{name} is {size}, which is no multiple of {divisor_name}, {divisor}")


def require_top_k(moe: MoeConfig, name: str) -> None:
    """Refuse an MoE layer that cannot choose as many experts as the setting `name` asks for."""
    eligible = (moe.num_experts or 0) // moe.routing.groups * moe.routing.kept_groups
    if not 1 <= (moe.top_k or 0) <= eligible:
        raise ConfigError(f"{name} is {moe.top_k}, but a token can have 1 to {eligible} experts")


def read_layer_types(config: PreTrainedConfig, supported: Sequence[str], default: str = "full_attention") -> list[str]:
    """Each layer's type: the config's `layer_types`, which must all be supported, or else the default."""
    layer_types = list(getattr(config, "layer_types", None) or [default] * config.num_hidden_layers)
    if unknown := set(layer_types) - set(supported):
        raise NotNativeError(f"layers of type {min(unknown)} are not supported for {config.model_type}")
    return layer_types


def read_window_layer_types(config: PreTrainedConfig) -> list[str]:
    """Each layer's type, in a family with sliding windows. Without `layer_types`, `sliding_window` is every layer's."""
    default = "full_attention" if getattr(config, "sliding_window", None) is None else "sliding_attention"
    return read_layer_types(config, ("full_attention", "sliding_attention"), default)


def read_rope(
    config: PreTrainedConfig, head_dim: int, layer_type: str | None = None, *, partial_rotary: bool = False
) -> Rope:
    """A layer's RoPE. A `partial_rotary_factor` is refused unless the family's own code honours it."""
    rope = Rope(config, head_dim, layer_type)
    if rope.rotary_dim != head_dim and not partial_rotary:
        raise ConfigError(f"a partial_rotary_factor other than 1 is not supported for {config.model_type}")
    return rope


def read_attention(
    config: PreTrainedConfig,
    layer_type: str = "full_attention",
    *,
    rope_per_layer_type: bool = False,
    partial_rotary: bool = False,
) -> AttentionConfig:
    """Llama's attention, with the config's `sliding_window` if the layer's type is "sliding_attention"."""
    window = config.sliding_window if layer_type == "sliding_attention" else None
    if window is not None and window < 1:
        raise ConfigError(f"sliding_window is {window}, but a window holds at least one token")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope = read_rope(config, head_dim, layer_type if rope_per_layer_type else None, partial_rotary=partial_rotary)
    require_multiple(config, "num_attention_heads", "num_key_value_heads")
    bias = bool(getattr(config, "attention_bias", False))
    return AttentionConfig(
        hidden_size=config.hidden_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        rope=rope,
        rms_norm_eps=config.rms_norm_eps,
        sliding_window=window,
        qkv_bias=bias,
        output_bias=bias,
    )


def read_mlp(config: PreTrainedConfig) -> MlpConfig:
    """Llama's MLP, which is gated, with SiLU. The family checks the config's activation with `require_activation`."""
    bias = bool(getattr(config, "mlp_bias", False))
    return MlpConfig(hidden_size=config.hidden_size, intermediate_size=config.intermediate_size, bias=bias)


def read_decoder(
    config: PreTrainedConfig, attention: Sequence[AnyAttentionConfig], mlps: Sequence[AnyMlpConfig]
) -> DecoderConfig:
    """Llama's decoder around these layers. Both sequences have an entry for each layer."""
    paged = [layer for layer in attention if not isinstance(layer, DeltaNetConfig)]
    if not paged:
        raise ConfigError("a model with no attention layer is not supported")
    if len(attention) != len(mlps):
        raise ConfigError(f"the config gives {len(attention)} attention layers, but {len(mlps)} MLPs")
    for moe in (mlp for mlp in mlps if isinstance(mlp, MoeConfig)):
        require_top_k(moe, "num_experts_per_tok")
    check_foreign_settings(config)
    _check_query_scaling(config, paged)
    decoder = DecoderConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_model_len=max(x.rope.max_positions if x.rope else config.max_position_embeddings for x in paged),
        rms_norm_eps=config.rms_norm_eps,
        attention=tuple(attention),
        mlps=tuple(mlps),
        tie_word_embeddings=bool(getattr(config, "tie_word_embeddings", False)),
    )
    if window := foreign_window(config):
        decoder = decoder.limited_to(*window)
    if dual_chunk := getattr(config, "dual_chunk_attention_config", None):  # ordinary attention, within its first chunk
        length = dual_chunk["chunk_size"] - dual_chunk.get("local_size", 0)
        return decoder.limited_to(length, "beyond that it needs dual_chunk_attention_config, which is not supported")
    return decoder


def _check_query_scaling(config: PreTrainedConfig, layers: Sequence[AttentionConfig | MlaConfig]) -> None:
    """Report a scaling of queries in the config of a family that has none."""
    beta = (getattr(config, "rope_parameters", None) or {}).get("llama_4_scaling_beta")
    if beta and not any(isinstance(layer, AttentionConfig) and layer.query_scaling for layer in layers):
        report_foreign_setting(config, "llama_4_scaling_beta", beta)
