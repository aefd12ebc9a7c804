"""A gated delta net: linear attention that keeps one matrix for each head, however long the text."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.kernels.ops import DeltaRule, ForwardBatch, Ops, RecurrentStateCache
from shoal.worker.loading.loader import Loader, Part
from shoal.worker.models.interface import LayerCache, StateCacheSpec


@dataclass(frozen=True)
class DeltaShape:
    hidden: int
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    kernel: int
    eps: float
    by_key_head: bool  # the checkpoint's projections are fused, and their rows grouped by key head

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def cache_spec(self) -> StateCacheSpec:
        return StateCacheSpec((self.kernel - 1, self.channels), (self.value_heads, self.key_dim, self.value_dim))

    def build(self, loader: Loader, layer: str) -> "DeltaNet":
        return DeltaNet(loader, f"{layer}.linear_attn", self)


class DeltaNet:
    kv_scales = (1.0, 1.0)

    def __init__(self, loader: Loader, at: str, shape: DeltaShape) -> None:
        parts, values = _projections(at, shape), shape.value_heads * shape.value_dim
        self._input = loader.matrix(*parts, inputs=shape.hidden)
        self._rule = DeltaRule(
            loader.small(f"{at}.conv1d.weight", shape.channels, 1, shape.kernel, convert=lambda x: x[:, 0].T),
            loader.small(f"{at}.A_log", shape.value_heads, convert=lambda x: -x.double().exp().float()),
            loader.small(f"{at}.dt_bias", shape.value_heads),
            loader.norm(f"{at}.norm", shape.value_dim),
            shape.eps,
            shape.key_heads,
        )
        self._output = loader.matrix(Part(f"{at}.out_proj", shape.hidden), inputs=values)
        self._buffers = loader.buffer("projected", sum(part.rows for part in parts)), loader.buffer("mixed", values)

    def __call__(self, ops: Ops, x: Tensor, batch: ForwardBatch, cache: LayerCache, out: Tensor) -> None:
        assert isinstance(cache, RecurrentStateCache)
        projected, mixed = (buffer[: len(x)] for buffer in self._buffers)
        ops.linear(x, self._input, projected)
        ops.delta_net(projected, self._rule, batch, cache, mixed)
        ops.linear(mixed, self._output, out)


def _projections(at: str, shape: DeltaShape) -> list[Part]:
    """To queries, keys, values, the output's gate (z), strengths (b) and decays (a), in that order."""
    keys, values, heads = shape.key_heads * shape.key_dim, shape.value_heads * shape.value_dim, shape.value_heads
    if not shape.by_key_head:
        sizes = {"qkv": shape.channels, "z": values, "b": heads, "a": heads}
        return [Part(f"{at}.in_proj_{name}", rows) for name, rows in sizes.items()]

    def ungrouped(name: str, *sizes: int) -> Part:
        groups = torch.arange(sum(sizes)).view(shape.key_heads, -1)
        fields = groups.split([size // shape.key_heads for size in sizes], dim=1)
        return Part(f"{at}.in_proj_{name}", sum(sizes), torch.cat([field.flatten() for field in fields]))

    return [ungrouped("qkvz", keys, keys, values, values), ungrouped("ba", heads, heads)]
