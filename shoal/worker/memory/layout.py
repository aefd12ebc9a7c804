"""Sorts a model's layers into cache groups, and lays out each group's block.

Layers that need the same blocks of a request, such as all those with one sliding window, form a cache group. A block
of the group holds all of its layers side by side, so that it is copied and transferred in one piece:

    block 0:  | layer 0: K, V | layer 2: K, V | layer 4: K, V |
    block 1:  | layer 0: K, V | layer 2: K, V | layer 4: K, V |
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.cache.specs import CacheSpec, CrossAttention, FullAttention, Recurrent, SlidingWindow
from shoal.config import KvCacheConfig
from shoal.errors import ConfigError
from shoal.kernels.ops import NVFP4_GROUP, PagedKvCache, RecurrentStateCache, head_width
from shoal.worker.models.interface import (
    AttentionCacheSpec,
    EncoderCacheSpec,
    LayerCache,
    LayerCacheSpec,
    StateCacheSpec,
)

_ALIGNMENT_BYTES = 64


class GroupLayout(NamedTuple):
    """A cache group's spec, and the size of one of its blocks on one shard."""

    spec: CacheSpec
    block_bytes: int


@dataclass(frozen=True)
class _Region:
    """The bytes that one of a layer's tensors takes in every block of its group."""

    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def view(self, pool: Tensor) -> Tensor:
        """This region of a [num_blocks, block_bytes] pool, as a [num_blocks, *shape] tensor."""
        return torch.unflatten(pool[:, self.offset : self.end].view(self.dtype), 1, self.shape)


class KvCacheLayout:
    """The cache groups of one shard of a model, and each layer's place in its group's blocks.

    `tokens_in_flight` is the most tokens that unfinished steps can be writing, for which a sliding window needs
    extra blocks.
    """

    def __init__(
        self,
        cache_specs: Sequence[LayerCacheSpec],
        config: KvCacheConfig,
        dtype: torch.dtype,
        max_len: int,
        tokens_in_flight: int,
    ) -> None:
        # Each layer's spec, with the configured windows. Block hashes cover these values, and so do stored caches.
        self.cache_specs = _apply_windows(cache_specs, config.max_attention_window, max_len)
        self._config = config
        _refuse_inapplicable_settings(self.cache_specs, config)
        layer_groups = [self._group_spec(layer, max_len, tokens_in_flight) for layer in self.cache_specs]
        # External routers follow the KV events of the first group, so that is the one with the widest window.
        group_specs = sorted(set(layer_groups), key=lambda spec: -spec.window_size)
        self.group_of = [group_specs.index(spec) for spec in layer_groups]  # each layer's index into `groups`
        block_bytes = [0] * len(group_specs)
        self._regions: list[list[_Region]] = []
        for layer, group in zip(self.cache_specs, self.group_of, strict=True):
            self._regions.append([])
            for shape, tensor_dtype in self._tensors_per_block(layer, dtype):
                self._regions[-1].append(region := _Region(block_bytes[group], shape, tensor_dtype))
                block_bytes[group] = -(-region.end // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        self.groups = [GroupLayout(spec, size) for spec, size in zip(group_specs, block_bytes, strict=True)]

    def _group_spec(self, layer: LayerCacheSpec, max_len: int, tokens_in_flight: int) -> CacheSpec:
        if isinstance(layer, StateCacheSpec):
            return Recurrent()
        if layer.sliding_window is None:
            return CrossAttention() if layer.is_cross_attention else FullAttention(max_len)
        sink_tokens = self._config.sink_token_length or 0
        return SlidingWindow.of(layer.sliding_window, sink_tokens, self._config.tokens_per_block, tokens_in_flight)

    def _tensors_per_block(
        self, layer: LayerCacheSpec, dtype: torch.dtype
    ) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each tensor that the layer keeps in a block."""
        if isinstance(layer, StateCacheSpec):
            return [(layer.convolution, dtype), (layer.recurrent, torch.float32)]
        kv_dtype = self._config.dtype
        if kv_dtype == "nvfp4" and layer.head_dim % NVFP4_GROUP:
            raise ConfigError(f"nvfp4 needs a head size that {NVFP4_GROUP} divides, not {layer.head_dim}: use fp8")
        shape = (layer.halves, layer.num_kv_heads, self._config.tokens_per_block, head_width(layer.head_dim, kv_dtype))
        return [(shape, dtype if kv_dtype == "auto" else torch.uint8)]

    def views(
        self,
        pools: Sequence[Tensor],
        block_tables: Sequence[Tensor],
        encoder_lengths: Tensor,
        kv_scales: Sequence[tuple[float, float]],
    ) -> list[LayerCache]:
        """Each layer's view of the KV cache, in the order of `cache_specs`.

        There is a [num_blocks, block_bytes] pool and a block table for each group, and a pair of scales for each layer.
        """
        views: list[LayerCache] = []
        for layer, group, regions, scales in zip(
            self.cache_specs, self.group_of, self._regions, kv_scales, strict=True
        ):
            tensors, table = [region.view(pools[group]) for region in regions], block_tables[group]
            if isinstance(layer, StateCacheSpec):
                views.append(RecurrentStateCache(tensors[0], tensors[1], table))
                continue
            sink_tokens = (layer.sliding_window and self._config.sink_token_length) or 0
            lengths = encoder_lengths if layer.is_cross_attention or isinstance(layer, EncoderCacheSpec) else None
            views.append(
                PagedKvCache(tensors[0], table, self._config.dtype, scales, layer.sliding_window, sink_tokens, lengths)
            )
        return views


def _apply_windows(
    cache_specs: Sequence[LayerCacheSpec], windows: Sequence[int] | None, max_len: int
) -> list[LayerCacheSpec]:
    """Apply `max_attention_window`, which can narrow a layer's own window but not widen it.

    A window of `max_len` or more is full attention. Cross-attention takes no entry of `windows`.
    """
    narrowed, index = list[LayerCacheSpec](), 0
    for layer in cache_specs:
        if isinstance(layer, AttentionCacheSpec) and not layer.is_cross_attention:
            window = min(layer.sliding_window or max_len, windows[index % len(windows)] if windows else max_len)
            layer = replace(layer, sliding_window=window if window < max_len else None)
        index += not (isinstance(layer, AttentionCacheSpec) and layer.is_cross_attention)
        narrowed.append(layer)
    return narrowed


def _refuse_inapplicable_settings(cache_specs: Sequence[LayerCacheSpec], config: KvCacheConfig) -> None:
    attention = [layer for layer in cache_specs if isinstance(layer, AttentionCacheSpec)]
    has_windows, has_encoder = (
        any(layer.sliding_window for layer in attention),
        any(layer.is_cross_attention for layer in attention),
    )
    if any(layer.sliding_window and layer.halves == 1 for layer in attention):
        raise ConfigError("latent attention has no windows: leave max_attention_window unset")
    if config.sink_token_length and not has_windows:
        raise ConfigError("sink_token_length needs a window below max_model_len: set max_attention_window")
    if config.cross_kv_cache_fraction != KvCacheConfig().cross_kv_cache_fraction and not has_encoder:
        raise ConfigError("cross_kv_cache_fraction is for encoder-decoder models: leave it unset")
    if config.cache_reuse and (len(attention) < len(cache_specs) or has_windows or has_encoder):
        raise ConfigError(
            "cache_reuse needs every layer to keep all of its tokens, but this model has sliding windows, linear "
            "attention or an encoder: leave it unset"
        )
