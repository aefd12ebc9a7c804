"""The T5 encoder-decoder. The encoder runs once on the whole input; every decoder layer cross-attends to its output.

Positions enter only as a bias on self-attention's scores, and no scores are scaled.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.worker.layers.context import Buffer, LayerContext
from shoal.worker.layers.embedding import ParallelLmHead, VocabParallelEmbedding
from shoal.worker.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    Projection,
    QkvParallelLinear,
    RowParallelLinear,
)
from shoal.worker.layers.mlp import MlpConfig
from shoal.worker.layers.parameter import Parameter, norm_weight
from shoal.worker.models.interface import AttentionCacheSpec, CacheUse, ForwardContext, LayerCacheSpec, Model

_EMBEDDING_NAMES = ("shared", "encoder.embed_tokens", "decoder.embed_tokens")  # one tensor, saved under any of them
# Decoder layer i has the cache indices 2i (self-attention) and 2i + 1 (cross-attention). An encoder layer is done with
# its keys and values before the next one begins, so all of them borrow the first cross-attention cache.
_ENCODER_CACHE_INDEX = 1


@dataclass(frozen=True, kw_only=True)
class T5ModelConfig:
    """The `ModelConfig` of a T5."""

    vocab_size: int
    hidden_size: int
    max_model_len: int
    num_heads: int
    head_dim: int
    rms_norm_eps: float
    mlp: MlpConfig
    num_encoder_layers: int
    num_decoder_layers: int
    num_buckets: int  # of the relative position bias
    max_distance: int  # from which on all distances share the last bucket
    scale_decoder_outputs: bool  # by hidden_size ** -0.5, as in the original T5, whose LM head is its embedding

    @property
    def num_experts(self) -> int:
        return 0

    @property
    def has_encoder(self) -> bool:
        return True

    def supports_tp(self, tp_size: int) -> bool:
        return self.num_heads % tp_size == 0 and self.mlp.supports_tp(tp_size)

    def cache_specs(self, tp_size: int) -> tuple[LayerCacheSpec, ...]:
        layer = (
            AttentionCacheSpec(self.num_heads // tp_size, self.head_dim, is_cross_attention=cross)
            for cross in (False, True)
        )
        return tuple(layer) * self.num_decoder_layers

    def build(self, context: LayerContext) -> "T5":
        return T5(context, self)


class _SelfAttention:
    """Self-attention with a relative position bias. The encoder's is bidirectional because its cache has `lengths`."""

    def __init__(
        self, context: LayerContext, prefix: str, config: T5ModelConfig, cache_index: int, bias: Tensor
    ) -> None:
        size = config.num_heads * config.head_dim
        self._ops = context.ops
        self._cache_index = cache_index
        self._position_bias = bias
        qkv = [Projection(f"{prefix}.{name}", size) for name in "qkv"]
        self.qkv_proj = QkvParallelLinear(context, qkv, config.hidden_size, config.num_heads)
        self.o_proj = RowParallelLinear(context, Projection(f"{prefix}.o", config.hidden_size), size)
        self._qkv = context.workspace.get(Buffer.QKV, self.qkv_proj.out_features)
        self._attention_output = context.workspace.get(Buffer.ATTENTION_OUTPUT, size // context.tp_size)

    def __call__(self, x: Tensor, step: ForwardContext, out: Tensor) -> None:
        kv_cache, plan = step.paged(self._cache_index)
        qkv, attention_output = self._qkv[: len(x)], self._attention_output[: len(x)]
        self.qkv_proj(x, qkv)
        self._ops.rotate_and_store(qkv, None, None, step.batch, kv_cache)
        self._ops.attention_backend.run(plan, qkv, kv_cache, attention_output, scale=1.0, bias=self._position_bias)
        self.o_proj(attention_output, out)


class _CrossAttention:
    """A decoder layer's attention to the encoder's output, whose keys and values are cached once for each input."""

    def __init__(self, context: LayerContext, prefix: str, config: T5ModelConfig, cache_index: int) -> None:
        size, hidden_size = config.num_heads * config.head_dim, config.hidden_size
        self._ops = context.ops
        self._cache_index = cache_index
        self.q_proj = ColumnParallelLinear(context, Projection(f"{prefix}.q", size), hidden_size)
        self.kv_proj = MergedColumnParallelLinear(
            context, [Projection(f"{prefix}.{x}", size) for x in "kv"], hidden_size
        )
        self.o_proj = RowParallelLinear(context, Projection(f"{prefix}.o", hidden_size), size)
        self._kv = context.workspace.get(Buffer.QKV, self.kv_proj.out_features)
        self._queries = context.workspace.get(Buffer.QKV, self.q_proj.out_features)
        self._attention_output = context.workspace.get(Buffer.ATTENTION_OUTPUT, self.q_proj.out_features)

    def store_kv(self, encoder_output: Tensor, step: ForwardContext) -> None:
        self.kv_proj(encoder_output, kv := self._kv[: len(encoder_output)])
        self._ops.rotate_and_store(kv, None, None, step.batch, step.paged(self._cache_index)[0])

    def __call__(self, x: Tensor, step: ForwardContext, out: Tensor) -> None:
        kv_cache, plan = step.paged(self._cache_index)
        queries, attention_output = self._queries[: len(x)], self._attention_output[: len(x)]
        self.q_proj(x, queries)
        self._ops.attention_backend.run(plan, queries, kv_cache, attention_output, scale=1.0)
        self.o_proj(attention_output, out)


class _Layer:
    """Self-attention, cross-attention if it is a decoder's layer, and an MLP; and the norm before each."""

    def __init__(self, context: LayerContext, stack: str, index: int, config: T5ModelConfig, bias: Tensor) -> None:
        prefix, is_decoder = f"{stack}.block.{index}.layer", stack == "decoder"
        cache_index = 2 * index if is_decoder else _ENCODER_CACHE_INDEX
        self.self_attention = _SelfAttention(context, f"{prefix}.0.SelfAttention", config, cache_index, bias)
        self.cross_attention = None
        if is_decoder:
            self.cross_attention = _CrossAttention(context, f"{prefix}.1.EncDecAttention", config, cache_index + 1)
        self.mlp = config.mlp.build(context, f"{prefix}.{1 + is_decoder}.DenseReluDense")
        self.norms = [
            norm_weight(context, f"{prefix}.{i}.layer_norm", config.hidden_size) for i in range(2 + is_decoder)
        ]


class _Stack:
    """The layers and the final norm of the "encoder" or the "decoder". The layers share one position bias."""

    def __init__(self, context: LayerContext, name: str, config: T5ModelConfig) -> None:
        is_decoder, heads = name == "decoder", context.tp_slice(config.num_heads)
        bias = Parameter(
            context,
            f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
            (config.num_buckets, config.num_heads),
            lambda x: _bias_by_distance(x[:, heads], config.max_distance, bidirectional=not is_decoder),
        )
        num_layers = config.num_decoder_layers if is_decoder else config.num_encoder_layers
        self.layers = [_Layer(context, name, index, config, bias.data) for index in range(num_layers)]
        scale = config.hidden_size**-0.5 if is_decoder and config.scale_decoder_outputs else 1.0
        self.norm = Parameter(
            context, f"{name}.final_layer_norm.weight", (config.hidden_size,), lambda x: x * scale
        ).data


class T5(Model):
    """A T5 model."""

    def __init__(self, context: LayerContext, config: T5ModelConfig) -> None:
        hidden_size, workspace = config.hidden_size, context.workspace
        self._ops = context.ops
        self._eps = config.rms_norm_eps
        self.embed_tokens = VocabParallelEmbedding(context, _EMBEDDING_NAMES, config.vocab_size, hidden_size)
        self.encoder = _Stack(context, "encoder", config)
        self.decoder = _Stack(context, "decoder", config)
        tied = True if config.scale_decoder_outputs else None
        self.lm_head = ParallelLmHead(context, "lm_head", self.embed_tokens, tied)
        self._residual = workspace.get(Buffer.RESIDUAL, hidden_size, torch.float32)
        self._layer_output = workspace.get(Buffer.SUBLAYER_OUTPUT, hidden_size)
        cache_uses = [CacheUse(config.num_heads // context.tp_size)] * (2 * config.num_decoder_layers)
        super().__init__(context, cache_uses, workspace.get(Buffer.HIDDEN_STATES, hidden_size))

    def encode(self, input_ids: Tensor, step: ForwardContext) -> None:
        encoder_output = self._run(self.encoder, input_ids, step)
        for layer in self.decoder.layers:
            assert layer.cross_attention is not None
            layer.cross_attention.store_kv(encoder_output, step)

    def forward(self, input_ids: Tensor, step: ForwardContext) -> None:
        self._run(self.decoder, input_ids, step)

    def _run(self, stack: _Stack, input_ids: Tensor, step: ForwardContext) -> Tensor:
        ops, eps = self._ops, self._eps
        x, residual, output = (
            each[: len(input_ids)] for each in (self.hidden_states, self._residual, self._layer_output)
        )
        self.embed_tokens(input_ids, residual)
        for index, layer in enumerate(stack.layers):
            ops.add_rms_norm(residual, output if index else None, layer.norms[0], eps, x)
            layer.self_attention(x, step, output)
            if layer.cross_attention is not None:
                ops.add_rms_norm(residual, output, layer.norms[1], eps, x)
                layer.cross_attention(x, step, output)
            ops.add_rms_norm(residual, output, layer.norms[-1], eps, x)
            layer.mlp(x, output)
        ops.add_rms_norm(residual, output, stack.norm, eps, x)
        return x

    def compute_logits(self, hidden_states: Tensor, out: Tensor) -> None:
        self.lm_head(hidden_states, out)


def _bias_by_distance(by_bucket: Tensor, max_distance: int, *, bidirectional: bool) -> Tensor:
    """Expand a [num_buckets, num_heads] position bias to [num_heads, 2 * max_distance + 1], by relative position.

    Short distances have a bucket each. Longer ones share buckets, whose widths grow logarithmically.
    """
    offsets = torch.arange(-max_distance, max_distance + 1)  # the key's position minus the query's
    num_buckets = len(by_bucket) // 2 if bidirectional else len(by_bucket)  # for each direction
    distances, num_exact = offsets.abs() if bidirectional else (-offsets).clamp(min=0), num_buckets // 2
    # In float32, as in training: several distances lie exactly on a bucket's edge.
    ratios = distances.clamp(min=num_exact) / num_exact
    steps = ratios.log() / math.log(max_distance / num_exact) * (num_buckets - num_exact)
    bucket = torch.where(distances < num_exact, distances, (num_exact + steps.long()).clamp(max=num_buckets - 1))
    return by_bucket[bucket + num_buckets * ((offsets > 0) & bidirectional)].T
