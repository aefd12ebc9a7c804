"""Gathers a model's layers into the cache's groups, and says where in a block each layer's bytes lie."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shoal.cache.specs import CacheSpec, CrossAttention, FullAttention, Recurrent, SlidingWindow
from shoal.config import KvCacheConfig
from shoal.errors import ConfigError
from shoal.kernels.ops import NVFP4_GROUP, PagedKvCache, RecurrentStateCache, head_width
from shoal.worker.memory.plan import GroupLayout
from shoal.worker.models.interface import AttentionCacheSpec, LayerCache, LayerCacheSpec, StateCacheSpec

_ALIGNMENT = 64


@dataclass(frozen=True)
class _Part:
    """An array within each block of a group."""

    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def of(self, pool: Tensor) -> Tensor:
        return torch.unflatten(pool[:, self.offset : self.end].view(self.dtype), 1, self.shape)


class Layout:
    """A block holds all of its group's layers side by side, so it moves in one piece."""

    def __init__(
        self,
        cache_specs: Sequence[LayerCacheSpec],
        config: KvCacheConfig,
        dtype: torch.dtype,
        max_len: int,
        tokens_in_flight: int,
    ) -> None:
        self.cache_specs = _with_windows(cache_specs, config.max_attention_window, max_len)
        self._config = config
        _refuse_what_has_no_effect(self.cache_specs, config)
        kinds = [self._kind(cache_spec, max_len, tokens_in_flight) for cache_spec in self.cache_specs]
        # Outside routers follow the first group, so that is the one that sees furthest.
        ordered = sorted(set(kinds), key=lambda kind: -kind.window_size)
        self.group_of = [ordered.index(kind) for kind in kinds]
        ends = [0] * len(ordered)
        self._parts: list[list[_Part]] = []
        for cache_spec, group in zip(self.cache_specs, self.group_of, strict=True):
            self._parts.append([])
            for shape, part_dtype in self._arrays(cache_spec, dtype):
                self._parts[-1].append(part := _Part(ends[group], shape, part_dtype))
                ends[group] = -(-part.end // _ALIGNMENT) * _ALIGNMENT
        self.groups = [GroupLayout(kind, end) for kind, end in zip(ordered, ends, strict=True)]

    def _kind(self, cache_spec: LayerCacheSpec, max_len: int, tokens_in_flight: int) -> CacheSpec:
        if isinstance(cache_spec, StateCacheSpec):
            return Recurrent()
        if cache_spec.window is None:
            return CrossAttention() if cache_spec.cross else FullAttention(max_len)
        sinks, size = self._config.sink_token_length or 0, self._config.tokens_per_block
        return SlidingWindow.of(cache_spec.window, sinks, size, tokens_in_flight)

    def _arrays(self, cache_spec: LayerCacheSpec, dtype: torch.dtype) -> list[tuple[tuple[int, ...], torch.dtype]]:
        if isinstance(cache_spec, StateCacheSpec):
            return [(cache_spec.convolution, dtype), (cache_spec.recurrent, torch.float32)]
        encoding = self._config.dtype
        if encoding == "nvfp4" and cache_spec.head_dim % NVFP4_GROUP:
            raise ConfigError(f"nvfp4 needs a head size that {NVFP4_GROUP} divides, not {cache_spec.head_dim}: use fp8")
        shape = (
            cache_spec.halves,
            cache_spec.heads,
            self._config.tokens_per_block,
            head_width(cache_spec.head_dim, encoding),
        )
        return [(shape, dtype if encoding == "auto" else torch.uint8)]

    def views(
        self, pools: Sequence[Tensor], tables: Sequence[Tensor], lengths: Tensor, scales: Sequence[tuple[float, float]]
    ) -> list[LayerCache]:
        """For each need, from each group's pool of [slots, block_bytes] bytes and its block table."""
        views: list[LayerCache] = []
        for cache_spec, group, parts, own_scales in zip(
            self.cache_specs, self.group_of, self._parts, scales, strict=True
        ):
            arrays, table = [part.of(pools[group]) for part in parts], tables[group]
            if isinstance(cache_spec, StateCacheSpec):
                views.append(RecurrentStateCache(arrays[0], arrays[1], table))
                continue
            sinks = (cache_spec.window and self._config.sink_token_length) or 0
            seen = lengths if cache_spec.cross else None
            views.append(PagedKvCache(arrays[0], table, self._config.dtype, own_scales, cache_spec.window, sinks, seen))
        return views


def _with_windows(
    cache_specs: Sequence[LayerCacheSpec], windows: Sequence[int] | None, max_len: int
) -> list[LayerCacheSpec]:
    """A setting may narrow a layer's own window, but not widen it. One that spans every request is none."""
    narrowed, layer = list[LayerCacheSpec](), 0
    for cache_spec in cache_specs:
        if isinstance(cache_spec, AttentionCacheSpec) and not cache_spec.cross:
            window = min(cache_spec.window or max_len, windows[layer % len(windows)] if windows else max_len)
            cache_spec = replace(cache_spec, window=window if window < max_len else None)
        layer += not (isinstance(cache_spec, AttentionCacheSpec) and cache_spec.cross)
        narrowed.append(cache_spec)
    return narrowed


def _refuse_what_has_no_effect(cache_specs: Sequence[LayerCacheSpec], config: KvCacheConfig) -> None:
    paged = [cache_spec for cache_spec in cache_specs if isinstance(cache_spec, AttentionCacheSpec)]
    if any(cache_spec.window and cache_spec.halves == 1 for cache_spec in paged):
        raise ConfigError("latent attention has no windows: leave max_attention_window unset")
    if config.sink_token_length and not any(cache_spec.window for cache_spec in paged):
        raise ConfigError("sink_token_length needs a window below max_model_len: set max_attention_window")
    if config.cross_kv_cache_fraction != KvCacheConfig().cross_kv_cache_fraction and not any(n.cross for n in paged):
        raise ConfigError("cross_kv_cache_fraction is for encoder-decoder models: leave it unset")
    if config.cache_reuse and (
        len(paged) < len(cache_specs) or any(cache_spec.window or cache_spec.cross for cache_spec in paged)
    ):
        raise ConfigError(
            "cache_reuse needs every layer to keep all of its tokens, but this model has windows, linear layers or "
            "an encoder: leave it unset"
        )
