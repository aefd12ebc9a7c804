"""The `ModelConfig` of a model that runs on transformers' code."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers import PreTrainedConfig

from shoal.errors import ConfigError
from shoal.worker.distributed.groups import ProcessLostError
from shoal.worker.layers.context import LayerContext
from shoal.worker.models.interface import AttentionCacheSpec, LayerCacheSpec, Model
from shoal.worker.models.refusals import check_foreign_settings

if TYPE_CHECKING:
    from shoal.worker.models.transformers_impl.trace import Trace

_ATTENTION_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention", "attention")
_LAYER_KINDS = {  # by a word in the layer's type
    **dict.fromkeys(("sparse", "indexed", "compressed"), "sparse attention"),
    **dict.fromkeys(("mamba", "linear", "hybrid", "conv", "recurrent"), "recurrent layers"),
}
OWN_ATTENTION = "it has attention code of its own, and does not call transformers' attention interface"


class UnsupportedModelError(Exception):
    """Paged attention would run this model wrongly. The message says why; `refusing` adds the model's name."""


@contextmanager
def refusing(architecture: str) -> Iterator[None]:
    """Turn what a model's code raises into a ConfigError. That code was not written for this use, so it may be any."""
    try:
        yield
    except (ConfigError, ProcessLostError, torch.OutOfMemoryError):
        raise
    except UnsupportedModelError as error:
        raise ConfigError(f"transformers' {architecture} cannot run on paged attention: {error}") from None
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        raise ConfigError(f"transformers' {architecture} cannot run on paged attention: it raised {cause}") from error


class TransformersConfig:
    """The `ModelConfig` of one of transformers' causal language models. Its layers are known from a `Trace`.

    `native_reason` says why no native family runs the model; it is None if this implementation was asked for.
    """

    has_encoder = False
    num_experts = 0  # that expert parallelism could divide

    def __init__(self, hf_config: PreTrainedConfig, architecture: str, native_reason: str | None = None) -> None:
        self.hf_config = hf_config
        self.architecture = architecture
        self._native_reason = native_reason
        self._traces: dict[int, Trace] = {}
        with refusing(architecture):
            self.model_class = _import_model_class(hf_config, architecture)
            check_foreign_settings(hf_config)
            self.vocab_size = self.trace(1).vocab_size
            self.max_model_len, self.max_model_len_reason = _longest_context(hf_config)

    @property
    def note(self) -> str:
        """What a user should know about this implementation, for the memory plan."""
        reason = (self._native_reason or "").split("; ")[0]  # without the list of what is supported
        because = f" (Shoal's own: {reason})" if reason else ""
        limit = (
            f", for up to {self.max_model_len:,} tokens: {self.max_model_len_reason}"
            if self.max_model_len_reason
            else ""
        )
        return f"runs on transformers' model code{because}, not exact{limit}"

    def trace(self, tp_size: int) -> "Trace":
        """What one of `tp_size` shards does with a token."""
        from shoal.worker.models.transformers_impl.trace import trace_model

        if tp_size not in self._traces:
            with refusing(self.architecture):
                self._traces[tp_size] = trace_model(self.model_class, self.hf_config, tp_size)
        return self._traces[tp_size]

    def supports_tp(self, tp_size: int) -> bool:
        whole = self.trace(1)
        if tp_size > 1 and (whole.tp_obstacle or any(size % tp_size for size in whole.divided_sizes)):
            return False
        try:
            self.trace(tp_size)
        except ConfigError:  # its code counts on having all heads, or a shard would get a part of one
            return False
        return True

    def cache_specs(self, tp_size: int) -> tuple[LayerCacheSpec, ...]:
        return tuple(
            AttentionCacheSpec(layer.num_kv_heads, layer.head_dim, sliding_window=layer.window)
            for layer in self.trace(tp_size).attention
        )

    def build(self, context: LayerContext) -> Model:
        from shoal.worker.models.transformers_impl.model import TransformersModel

        return TransformersModel(context, self)


def _import_model_class(config: PreTrainedConfig, architecture: str) -> Any:
    """The model's class, unless its layers keep other state than keys and values, or bypass the attention interface.

    Those are refused before their module is imported, as some then fetch kernels from the hub, whatever the settings.
    """
    layer_types = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    if other := min(set(layer_types) - set(_ATTENTION_LAYER_TYPES), default=None):
        kind = next((kind for word, kind in _LAYER_KINDS.items() if word in other), "another kind of layer")
        raise UnsupportedModelError(f"it has {kind} (layers of type {other})")
    module = find_spec(type(config).__module__.replace(".configuration_", ".modeling_"))
    if not (module and module.origin and b"ALL_ATTENTION_FUNCTIONS" in Path(module.origin).read_bytes()):
        raise UnsupportedModelError(OWN_ATTENTION)
    os.environ["USE_HUB_KERNELS"] = "NO"  # or transformers would download and run them
    model_class = getattr(transformers, architecture)
    if not layer_types and getattr(model_class, "_is_stateful", False):
        raise UnsupportedModelError("it has recurrent layers")
    return model_class


def _longest_context(config: PreTrainedConfig) -> tuple[int, str | None]:
    """The longest sequence for which a token's keys depend on nothing after it; and why, if the model allows more."""
    if not (longest := getattr(config, "max_position_embeddings", None) or 0) > 1:
        raise UnsupportedModelError("its config has no max_position_embeddings")
    parameters = getattr(config, "rope_parameters", None) or {}
    ropes = [rope for rope in (parameters, *parameters.values()) if isinstance(rope, dict)]  # or one by layer type
    limits: list[tuple[int, str | None]] = []
    for rope in ropes:
        original = rope.get("original_max_position_embeddings")
        if rope.get("rope_type") == "yarn" and original and rope.get("factor"):
            longest = max(longest, int(original * rope["factor"]))
        elif rope.get("rope_type") == "longrope" and original:
            limits.append((original, "beyond that, LongRoPE changes the keys that are already cached"))
    if "chunked_attention" in (getattr(config, "layer_types", None) or ()):
        limits.append((config.attention_chunk_size, "beyond that, its attention is chunked"))
    return min([(longest, None), *(limit for limit in limits if limit[0] < longest)], key=lambda limit: limit[0])
