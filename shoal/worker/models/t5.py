"""T5: an encoder reads the whole input once, and every decoder layer attends to what it made of it.

Positions enter only as a bias on self-attention's scores, which are not scaled.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from shoal.kernels.ops import ForwardBatch, Ops, PagedKvCache
from shoal.worker.layers.mlp import MlpShape
from shoal.worker.loading.loader import Loader, Part
from shoal.worker.models.interface import AttentionCacheSpec, LayerCache, LayerCacheSpec

_EMBEDDINGS = ("shared", "encoder.embed_tokens", "decoder.embed_tokens")  # one tensor, kept under any of its names


@dataclass(frozen=True)
class T5Shape:
    vocabulary: int
    hidden: int
    heads: int
    head_dim: int
    eps: float
    mlp: MlpShape
    encoder_layers: int
    decoder_layers: int
    buckets: int
    reach: int  # the distance from which all share the last bucket
    scaled_head: bool  # the original form, whose head is its embedding
    max_len: int

    @property
    def cache_specs(self) -> tuple[LayerCacheSpec, ...]:
        own, cross = (AttentionCacheSpec(self.heads, self.head_dim, cross=cross) for cross in (False, True))
        return (own, cross) * self.decoder_layers

    def build(self, loader: Loader, ops: Ops) -> "T5":
        return T5(loader, ops, self)


class _SelfAttention:
    def __init__(self, loader: Loader, at: str, shape: T5Shape, bias: Tensor) -> None:
        inner = shape.heads * shape.head_dim
        self._bias = bias
        self._qkv = loader.matrix(*(Part(f"{at}.{x}", inner) for x in "qkv"), inputs=shape.hidden)
        self._output = loader.matrix(Part(f"{at}.o", shape.hidden), inputs=inner)
        self._buffers = loader.buffer("projected", 3 * inner), loader.buffer("mixed", inner)

    def __call__(self, ops: Ops, x: Tensor, batch: ForwardBatch, blocks: PagedKvCache, out: Tensor) -> None:
        qkv, attended = (buffer[: len(x)] for buffer in self._buffers)
        ops.linear(x, self._qkv, qkv)
        ops.rotate_and_store(qkv, None, None, batch, blocks)
        ops.attention(qkv, 1.0, batch, blocks, attended, self._bias)
        ops.linear(attended, self._output, out)


class _CrossAttention:
    def __init__(self, loader: Loader, at: str, shape: T5Shape) -> None:
        inner = shape.heads * shape.head_dim
        self._query = loader.matrix(Part(f"{at}.q", inner), inputs=shape.hidden)
        self._kv = loader.matrix(Part(f"{at}.k", inner), Part(f"{at}.v", inner), inputs=shape.hidden)
        self._output = loader.matrix(Part(f"{at}.o", shape.hidden), inputs=inner)
        self._kv_buffer = loader.buffer("projected", 2 * inner)
        self._buffers = loader.buffer("projected", inner), loader.buffer("mixed", inner)

    def store(self, ops: Ops, encoded: Tensor, batch: ForwardBatch, blocks: PagedKvCache) -> None:
        kv = self._kv_buffer[: len(encoded)]
        ops.linear(encoded, self._kv, kv)
        ops.rotate_and_store(kv, None, None, batch, blocks)

    def __call__(self, ops: Ops, x: Tensor, batch: ForwardBatch, blocks: PagedKvCache, out: Tensor) -> None:
        queries, attended = (buffer[: len(x)] for buffer in self._buffers)
        ops.linear(x, self._query, queries)
        ops.attention(queries, 1.0, batch, blocks, attended)
        ops.linear(attended, self._output, out)


class _Block:
    def __init__(self, loader: Loader, at: str, shape: T5Shape, bias: Tensor, *, decodes: bool) -> None:
        self.attention = _SelfAttention(loader, f"{at}.0.SelfAttention", shape, bias)
        self.cross = _CrossAttention(loader, f"{at}.1.EncDecAttention", shape) if decodes else None
        self.mlp = shape.mlp.build(loader, f"{at}.{1 + decodes}.DenseReluDense")
        self.norms = [loader.norm(f"{at}.{i}.layer_norm", shape.hidden) for i in range(2 + decodes)]


class _Stack:
    def __init__(self, loader: Loader, at: str, shape: T5Shape, layers: int, gain: float = 1.0) -> None:
        decodes = at == "decoder"
        name = f"{at}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        by_distance = partial(_bias_by_distance, reach=shape.reach, both_ways=not decodes)
        bias = loader.small(name, shape.buckets, shape.heads, convert=by_distance)
        self.blocks = [_Block(loader, f"{at}.block.{i}.layer", shape, bias, decodes=decodes) for i in range(layers)]
        self.final_norm = loader.small(f"{at}.final_layer_norm.weight", shape.hidden, convert=lambda x: x * gain)


class T5:
    def __init__(self, loader: Loader, ops: Ops, shape: T5Shape) -> None:
        self._ops = ops
        self._eps = shape.eps
        hidden = shape.hidden
        embedding = next((name for name in _EMBEDDINGS if not loader.omits(f"{name}.weight")), _EMBEDDINGS[0])
        self._embedding = loader.embedding(embedding, shape.vocabulary, hidden)
        self._encoder = _Stack(loader, "encoder", shape, shape.encoder_layers)
        self._decoder = _Stack(loader, "decoder", shape, shape.decoder_layers, hidden**-0.5 if shape.scaled_head else 1)
        tied = shape.scaled_head or loader.omits("lm_head.weight")
        self._head = self._embedding if tied else loader.matrix(Part("lm_head", shape.vocabulary), inputs=hidden)
        self.kv_scales: Sequence[tuple[float, float]] = [(1.0, 1.0)] * len(shape.cache_specs)
        self.hidden_states = loader.buffer("normed", hidden)
        self._buffers = loader.buffer("residual", hidden, torch.float32), loader.buffer("update", hidden)

    def encode(self, tokens: Tensor, batch: ForwardBatch, cache: Sequence[LayerCache]) -> None:
        cross = _blocks(cache)[1::2]
        # Each encoder layer is done with its keys before the next begins, so one layer's blocks serve them all.
        encoded = self._run(self._encoder, tokens, batch, cross[:1] * len(self._encoder.blocks), cross)
        for block, blocks in zip(self._decoder.blocks, cross, strict=True):
            assert block.cross is not None
            block.cross.store(self._ops, encoded, batch, blocks)

    def forward(self, tokens: Tensor, batch: ForwardBatch, cache: Sequence[LayerCache]) -> None:
        blocks = _blocks(cache)
        self._run(self._decoder, tokens, batch, blocks[::2], blocks[1::2])

    def _run(
        self, stack: _Stack, tokens: Tensor, batch: ForwardBatch, own: list[PagedKvCache], cross: list[PagedKvCache]
    ) -> Tensor:
        ops, eps = self._ops, self._eps
        x, residual, update = (buffer[: len(tokens)] for buffer in (self.hidden_states, *self._buffers))
        ops.embed(tokens, self._embedding, residual)
        for i, block in enumerate(stack.blocks):
            ops.add_rms_norm(residual, update if i else None, block.norms[0], eps, x)
            block.attention(ops, x, batch, own[i], update)
            if block.cross is not None:
                ops.add_rms_norm(residual, update, block.norms[1], eps, x)
                block.cross(ops, x, batch, cross[i], update)
            ops.add_rms_norm(residual, update, block.norms[-1], eps, x)
            block.mlp(ops, x, update)
        ops.add_rms_norm(residual, update, stack.final_norm, eps, x)
        return x

    def logits(self, hidden_states: Tensor, out: Tensor) -> None:
        self._ops.linear(hidden_states, self._head, out)

    def rope_shift(self, cache_spec: int, distance: int) -> Tensor:
        raise TypeError("T5's keys are not rotated")


def _blocks(cache: Sequence[LayerCache]) -> list[PagedKvCache]:
    return [view for view in cache if isinstance(view, PagedKvCache)]


def _bias_by_distance(by_bucket: Tensor, reach: int, both_ways: bool) -> Tensor:
    """[buckets, heads] to [heads, 2 * reach + 1]. Near keys have a bucket each, and far ones share."""
    offsets = torch.arange(-reach, reach + 1)  # the key's position less the query's
    buckets = len(by_bucket) // 2 if both_ways else len(by_bucket)
    distances, near = offsets.abs() if both_ways else (-offsets).clamp(min=0), buckets // 2
    # In float32, as in training: several distances lie exactly on a bucket's edge.
    steps = (distances.clamp(min=near) / near).log() / math.log(reach / near) * (buckets - near)
    bucket = torch.where(distances < near, distances, (near + steps.long()).clamp(max=buckets - 1))
    return by_bucket[bucket + buckets * ((offsets > 0) & both_ways)].T
