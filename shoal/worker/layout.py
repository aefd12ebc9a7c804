"""Gathers a model's layers into the cache's groups, and says where in a page each layer's bytes lie."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shoal.cache.kinds import CrossAttention, FullAttention, Kind, Recurrent, SlidingWindow
from shoal.config import KvCacheConfig
from shoal.errors import ConfigError
from shoal.kernels.ops import NVFP4_GROUP, Pages, States, head_width
from shoal.worker.memory import GroupSize
from shoal.worker.models.needs import LayerCache, Need, StateNeed, TokenNeed

_ALIGNMENT = 64


@dataclass(frozen=True)
class _Part:
    """An array within each page of a group."""

    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def of(self, pool: Tensor) -> Tensor:
        return torch.unflatten(pool[:, self.offset : self.end].view(self.dtype), 1, self.shape)


class Layout:
    """A page holds all of its group's layers side by side, so it moves in one piece."""

    def __init__(
        self, needs: Sequence[Need], config: KvCacheConfig, dtype: torch.dtype, max_len: int, tokens_in_flight: int
    ) -> None:
        self.needs = _with_windows(needs, config.max_attention_window, max_len)
        self._config = config
        _refuse_what_has_no_effect(self.needs, config)
        kinds = [self._kind(need, max_len, tokens_in_flight) for need in self.needs]
        # Outside routers follow the first group, so that is the one that sees furthest.
        ordered = sorted(set(kinds), key=lambda kind: -kind.window_size)
        self.group_of = [ordered.index(kind) for kind in kinds]
        ends = [0] * len(ordered)
        self._parts: list[list[_Part]] = []
        for need, group in zip(self.needs, self.group_of, strict=True):
            self._parts.append([])
            for shape, part_dtype in self._arrays(need, dtype):
                self._parts[-1].append(part := _Part(ends[group], shape, part_dtype))
                ends[group] = -(-part.end // _ALIGNMENT) * _ALIGNMENT
        self.groups = [GroupSize(kind, end) for kind, end in zip(ordered, ends, strict=True)]

    def _kind(self, need: Need, max_len: int, tokens_in_flight: int) -> Kind:
        if isinstance(need, StateNeed):
            return Recurrent()
        if need.window is None:
            return CrossAttention() if need.cross else FullAttention(max_len)
        sinks, size = self._config.sink_token_length or 0, self._config.tokens_per_block
        return SlidingWindow.of(need.window, sinks, size, tokens_in_flight)

    def _arrays(self, need: Need, dtype: torch.dtype) -> list[tuple[tuple[int, ...], torch.dtype]]:
        if isinstance(need, StateNeed):
            return [(need.convolution, dtype), (need.recurrent, torch.float32)]
        encoding = self._config.dtype
        if encoding == "nvfp4" and need.head_dim % NVFP4_GROUP:
            raise ConfigError(f"nvfp4 needs a head size that {NVFP4_GROUP} divides, not {need.head_dim}: use fp8")
        shape = (need.halves, need.heads, self._config.tokens_per_block, head_width(need.head_dim, encoding))
        return [(shape, dtype if encoding == "auto" else torch.uint8)]

    def views(
        self, pools: Sequence[Tensor], tables: Sequence[Tensor], lengths: Tensor, scales: Sequence[tuple[float, float]]
    ) -> list[LayerCache]:
        """For each need, from each group's pool of [slots, page_bytes] bytes and its page table."""
        views: list[LayerCache] = []
        for need, group, parts, own_scales in zip(self.needs, self.group_of, self._parts, scales, strict=True):
            arrays, table = [part.of(pools[group]) for part in parts], tables[group]
            if isinstance(need, StateNeed):
                views.append(States(arrays[0], arrays[1], table))
                continue
            sinks = (need.window and self._config.sink_token_length) or 0
            seen = lengths if need.cross else None
            views.append(Pages(arrays[0], table, self._config.dtype, own_scales, need.window, sinks, seen))
        return views


def _with_windows(needs: Sequence[Need], windows: Sequence[int] | None, max_len: int) -> list[Need]:
    """A setting may narrow a layer's own window, but not widen it. One that spans every request is none."""
    narrowed, layer = list[Need](), 0
    for need in needs:
        if isinstance(need, TokenNeed) and not need.cross:
            window = min(need.window or max_len, windows[layer % len(windows)] if windows else max_len)
            need = replace(need, window=window if window < max_len else None)
        layer += not (isinstance(need, TokenNeed) and need.cross)
        narrowed.append(need)
    return narrowed


def _refuse_what_has_no_effect(needs: Sequence[Need], config: KvCacheConfig) -> None:
    paged = [need for need in needs if isinstance(need, TokenNeed)]
    if any(need.window and need.halves == 1 for need in paged):
        raise ConfigError("latent attention has no windows: leave max_attention_window unset")
    if config.sink_token_length and not any(need.window for need in paged):
        raise ConfigError("sink_token_length needs a window below max_model_len: set max_attention_window")
    if config.cross_kv_cache_fraction != KvCacheConfig().cross_kv_cache_fraction and not any(n.cross for n in paged):
        raise ConfigError("cross_kv_cache_fraction is for encoder-decoder models: leave it unset")
    if config.cache_reuse and (len(paged) < len(needs) or any(need.window or need.cross for need in paged)):
        raise ConfigError(
            "cache_reuse needs every layer to keep all of its tokens, but this model has windows, linear layers or "
            "an encoder: leave it unset"
        )
