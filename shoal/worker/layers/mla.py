"""Multi-head latent attention, in its absorbed form.

A head's key would be K c and its value V c, for a token's latent c. Since q . K c = (q K) . c, the query is taken
to the latents instead, and V is applied once, to their weighted sum. Only a short rotary part carries positions.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.kernels.ops import ForwardBatch, Ops, PagedKvCache
from shoal.worker.layers.rope import Rope
from shoal.worker.loading.loader import Loader, Part
from shoal.worker.models.interface import AttentionCacheSpec, LayerCache

_EPS = 1e-6  # of the two inner norms, whatever the config says of the others


@dataclass(frozen=True)
class LatentShape:
    hidden: int
    heads: int
    query_rank: int | None
    rank: int
    key_dim: int  # without the rotary part
    value_dim: int
    rope: Rope
    interleaved: bool  # the checkpoint turns neighbours together
    bias: bool

    @property
    def cache_spec(self) -> AttentionCacheSpec:
        return AttentionCacheSpec(1, self.rank + self.rope.rotary_dim, halves=1)

    def build(self, loader: Loader, layer: str) -> "LatentAttention":
        return LatentAttention(loader, f"{layer}.self_attn", self)


class LatentAttention:
    def __init__(self, loader: Loader, at: str, shape: LatentShape) -> None:
        hidden, heads, rank, rotary_dim = shape.hidden, shape.heads, shape.rank, shape.rope.rotary_dim
        self.kv_scales = loader.kv_scales(at)
        self._scale = (shape.key_dim + rotary_dim) ** -0.5 * shape.rope.score_gain
        self._rotary = loader.rotary(shape.rope)
        self._bottleneck = None
        if shape.query_rank:
            self._bottleneck = (
                loader.matrix(Part(f"{at}.q_a_proj", shape.query_rank), inputs=hidden, bias=shape.bias),
                loader.norm(f"{at}.q_a_layernorm", shape.query_rank),
                loader.buffer("bottleneck", shape.query_rank),
            )
        query = _rotary_last(f"{at}.q_b_proj" if shape.query_rank else f"{at}.q_proj", heads, shape.key_dim, shape)
        latent = _rotary_last(f"{at}.kv_a_proj_with_mqa", 1, rank, shape)
        self._query = loader.matrix(query, inputs=shape.query_rank or hidden)
        self._latent = loader.matrix(latent, inputs=hidden, bias=shape.bias)
        self._latent_norm = loader.norm(f"{at}.kv_a_layernorm", rank)
        self._keys, self._values = loader.absorbed(f"{at}.kv_b_proj", heads, shape.key_dim, shape.value_dim, rank)
        self._output = loader.matrix(Part(f"{at}.o_proj", hidden), inputs=heads * shape.value_dim, bias=shape.bias)
        self._buffers = (
            loader.buffer("projected", query.rows),
            loader.buffer("absorbed", heads * latent.rows),
            loader.buffer("latents", latent.rows),
            loader.buffer("attended", heads * rank),
            loader.buffer("mixed", heads * shape.value_dim),
        )

    def __call__(self, ops: Ops, x: Tensor, batch: ForwardBatch, cache: LayerCache, out: Tensor) -> None:
        assert isinstance(cache, PagedKvCache)
        queries, absorbed, latents, attended, values = (buffer[: len(x)] for buffer in self._buffers)
        ops.linear(self._narrowed(ops, x), self._query, queries)
        ops.head_linear(queries, self._keys, absorbed)
        ops.linear(x, self._latent, latents)
        ops.rotate_and_store_latent(absorbed, latents, self._rotary, self._latent_norm, _EPS, batch, cache)
        ops.latent_attention(absorbed, self._scale, batch, cache, attended)
        ops.head_linear(attended, self._values, values)
        ops.linear(values, self._output, out)

    def _narrowed(self, ops: Ops, x: Tensor) -> Tensor:
        if self._bottleneck is None:
            return x
        matrix, norm, buffer = self._bottleneck
        narrow = buffer[: len(x)]
        ops.linear(x, matrix, narrow)
        ops.rms_norm(narrow, norm, _EPS)
        return narrow


def _rotary_last(name: str, heads: int, plain: int, shape: LatentShape) -> Part:
    """Heads that end in a rotary part. The ops turn its first half with its second, so neighbours are parted."""
    rows = torch.arange(heads * (plain + shape.rope.rotary_dim)).view(heads, -1)
    order = torch.cat((rows[:, :plain], rows[:, plain::2], rows[:, plain + 1 :: 2]), dim=1).flatten()
    return Part(name, rows.numel(), order if shape.interleaved else None)
