"""Grouped-query attention. Whether it has a window, its blocks say."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.kernels.ops import ForwardBatch, HeadNorm, Ops, PagedKvCache
from shoal.worker.layers.rope import Rope
from shoal.worker.loading.loader import Loader, Part
from shoal.worker.models.interface import AttentionCacheSpec, LayerCache


@dataclass(frozen=True)
class AttentionShape:
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope
    window: int | None
    qkv_bias: bool
    output_bias: bool
    head_norm: bool
    norm_plus_one: bool
    eps: float
    gated: bool  # each head's query is followed by a gate on its output

    @property
    def cache_spec(self) -> AttentionCacheSpec:
        return AttentionCacheSpec(self.kv_heads, self.head_dim, window=self.window)

    def build(self, loader: Loader, layer: str) -> "Attention":
        return Attention(loader, f"{layer}.self_attn", self)


class Attention:
    def __init__(self, loader: Loader, at: str, shape: AttentionShape) -> None:
        hidden, queries, keys = shape.hidden, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        self.kv_scales = loader.kv_scales(at)
        self._scale = shape.scale
        self._rotary = loader.rotary(shape.rope)
        query, self._gate = Part(f"{at}.q_proj", queries), None
        if shape.gated:
            orders = torch.arange(2 * queries).view(shape.heads, 2, -1).unbind(1)
            query, gate = (Part(f"{at}.q_proj", 2 * queries, order.flatten()) for order in orders)
            self._gate = loader.matrix(gate, inputs=hidden, bias=shape.qkv_bias), loader.buffer("gate", queries)
        key, value = Part(f"{at}.k_proj", keys), Part(f"{at}.v_proj", keys)
        self._qkv = loader.matrix(query, key, value, inputs=hidden, bias=shape.qkv_bias)
        self._head_norm = None
        if shape.head_norm:
            norms = [loader.norm(f"{at}.{x}_norm", shape.head_dim, plus_one=shape.norm_plus_one) for x in "qk"]
            self._head_norm = HeadNorm(norms[0], norms[1], shape.eps)
        self._output = loader.matrix(Part(f"{at}.o_proj", hidden), inputs=queries, bias=shape.output_bias)
        self._buffers = loader.buffer("projected", queries + 2 * keys), loader.buffer("mixed", queries)

    def __call__(self, ops: Ops, x: Tensor, batch: ForwardBatch, cache: LayerCache, out: Tensor) -> None:
        assert isinstance(cache, PagedKvCache)
        qkv, attended = (buffer[: len(x)] for buffer in self._buffers)
        ops.linear(x, self._qkv, qkv)
        ops.rotate_and_store(qkv, self._rotary, self._head_norm, batch, cache)
        ops.attention(qkv, self._scale, batch, cache, attended)
        if self._gate is not None:
            matrix, gate = self._gate[0], self._gate[1][: len(x)]
            ops.linear(x, matrix, gate)
            ops.sigmoid_gate(attended, gate)
        ops.linear(attended, self._output, out)
