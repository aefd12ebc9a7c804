"""BERT and XLM-R: encoder-only models, whose hidden states are pooled into embeddings.

Attention is bidirectional, so an input is computed whole, in one step, and nothing of it can be reused. The KV cache
holds a single layer, which every layer overwrites in turn.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.worker.layers.context import Buffer, LayerContext
from shoal.worker.layers.embedding import VocabParallelEmbedding
from shoal.worker.layers.linear import Projection, QkvParallelLinear, RowParallelLinear
from shoal.worker.layers.matrix import MatrixWeight
from shoal.worker.layers.mlp import MlpConfig
from shoal.worker.layers.parameter import Parameter
from shoal.worker.layers.quant.method import MatrixShape
from shoal.worker.loading.weights import WeightSource
from shoal.worker.models.interface import CacheUse, EncoderCacheSpec, ForwardContext, LayerCacheSpec, Model

_WORD_EMBEDDINGS = "embeddings.word_embeddings"


@dataclass(frozen=True, kw_only=True)
class BertModelConfig:
    """The `ModelConfig` of a BERT or an XLM-R."""

    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    layer_norm_eps: float
    mlp: MlpConfig
    num_positions: int  # rows of the position embeddings
    first_position: int  # the row of an input's first token
    num_token_types: int
    prefix: str  # of every tensor's name, in a checkpoint that was saved with a task's head

    @property
    def max_model_len(self) -> int:
        return self.num_positions - self.first_position

    @property
    def num_experts(self) -> int:
        return 0

    @property
    def has_encoder(self) -> bool:
        """False: it means an encoder beside a decoder."""
        return False

    def supports_tp(self, tp_size: int) -> bool:
        return self.num_heads % tp_size == 0 and self.mlp.supports_tp(tp_size)

    def cache_specs(self, tp_size: int) -> tuple[LayerCacheSpec, ...]:
        return (EncoderCacheSpec(self.num_heads // tp_size, self.hidden_size // self.num_heads),)

    def build(self, context: LayerContext) -> "Bert":
        return Bert(context, self)


class _BertWeights(WeightSource):
    """A checkpoint's tensors under today's names. The first BERTs call a norm's weight and bias gamma and beta."""

    def __init__(self, source: WeightSource, prefix: str) -> None:
        self._source = source
        self._prefix = prefix if f"{prefix}{_WORD_EMBEDDINGS}.weight" in source else ""

    def _stored_name(self, name: str) -> str:
        name = self._prefix + name
        old_name = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
        return old_name if old_name in self._source else name

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self._source

    def find(self, name: str) -> Tensor | None:
        return self._source.find(self._stored_name(name))


class _PositionEmbedding(MatrixWeight):
    """The learned position embeddings, with that of the first token type added: every token has that type."""

    def __init__(self, context: LayerContext, config: BertModelConfig) -> None:
        shape = MatrixShape(config.max_model_len, config.hidden_size)
        super().__init__(context, "embeddings.position_embeddings", shape)
        self._config = config

    def load(self, source: WeightSource) -> None:
        config = self._config
        positions = source.get(f"{self.name}.weight", (config.num_positions, config.hidden_size))
        types = source.get("embeddings.token_type_embeddings.weight", (config.num_token_types, config.hidden_size))
        if self._matrix is None:
            self._matrix = self._ops.allocate_matrix(config.max_model_len, config.hidden_size)
        self._ops.load_matrix(self._matrix, positions[config.first_position :].float() + types[0].float())

    def __call__(self, positions: Tensor, out: Tensor) -> None:
        self._ops.embed(positions, self.matrix, out)


class _AddLayerNorm:
    """residual = out = layer_norm(residual + delta)."""

    def __init__(self, context: LayerContext, prefix: str, config: BertModelConfig) -> None:
        self._ops = context.ops
        self._eps = config.layer_norm_eps
        self._weight, self._bias = (
            Parameter(context, f"{prefix}.LayerNorm.{name}", (config.hidden_size,)).data for name in ("weight", "bias")
        )

    def __call__(self, residual: Tensor, delta: Tensor, out: Tensor) -> None:
        self._ops.add_layer_norm(residual, delta, self._weight, self._bias, self._eps, out)


class _Layer:
    """Self-attention and an MLP, each followed by a layer norm."""

    def __init__(self, context: LayerContext, prefix: str, config: BertModelConfig) -> None:
        size = config.hidden_size
        self._ops = context.ops
        self._scale = (size // config.num_heads) ** -0.5
        qkv = [Projection(f"{prefix}.attention.self.{name}", size) for name in ("query", "key", "value")]
        self.qkv_proj = QkvParallelLinear(context, qkv, size, config.num_heads, bias=True)
        self.o_proj = RowParallelLinear(context, Projection(f"{prefix}.attention.output.dense", size), size, bias=True)
        self.attention_norm = _AddLayerNorm(context, f"{prefix}.attention.output", config)
        self.mlp = config.mlp.build(context, prefix)
        self.mlp_norm = _AddLayerNorm(context, f"{prefix}.output", config)
        self._qkv = context.workspace.get(Buffer.QKV, self.qkv_proj.out_features)
        self._attention_output = context.workspace.get(Buffer.ATTENTION_OUTPUT, size // context.tp_size)
        self._output = context.workspace.get(Buffer.SUBLAYER_OUTPUT, size)

    def __call__(self, x: Tensor, residual: Tensor, step: ForwardContext) -> None:
        """Update x, and the residual, which holds the same values in float32."""
        kv_cache, plan = step.paged(0)
        qkv, attention_output, output = (each[: len(x)] for each in (self._qkv, self._attention_output, self._output))
        self.qkv_proj(x, qkv)
        self._ops.rotate_and_store(qkv, None, None, step.batch, kv_cache)
        self._ops.attention_backend.run(plan, qkv, kv_cache, attention_output, scale=self._scale)
        self.o_proj(attention_output, output)
        self.attention_norm(residual, output, x)
        self.mlp(x, output)
        self.mlp_norm(residual, output, x)


class Bert(Model):
    """A BERT or XLM-R encoder, without a head."""

    has_logits = False

    def __init__(self, context: LayerContext, config: BertModelConfig) -> None:
        size, workspace = config.hidden_size, context.workspace
        self._prefix = config.prefix
        self.embed_tokens = VocabParallelEmbedding(context, [_WORD_EMBEDDINGS], config.vocab_size, size)
        self.embed_positions = _PositionEmbedding(context, config)
        self.embedding_norm = _AddLayerNorm(context, "embeddings", config)
        self.layers = [_Layer(context, f"encoder.layer.{index}", config) for index in range(config.num_layers)]
        self._residual = workspace.get(Buffer.RESIDUAL, size, torch.float32)
        self._position_embeddings = workspace.get(Buffer.SUBLAYER_OUTPUT, size, torch.float32)
        cache_uses = [CacheUse(config.num_heads // context.tp_size)]
        super().__init__(context, cache_uses, workspace.get(Buffer.HIDDEN_STATES, size))

    def load_weights(self, source: WeightSource) -> None:
        super().load_weights(source if source.is_dummy else _BertWeights(source, self._prefix))

    def forward(self, input_ids: Tensor, step: ForwardContext) -> None:
        x, residual, positions = (
            each[: len(input_ids)] for each in (self.hidden_states, self._residual, self._position_embeddings)
        )
        self.embed_tokens(input_ids, residual)
        self.embed_positions(step.batch.positions, positions)
        self.embedding_norm(residual, positions, x)
        for layer in self.layers:
            layer(x, residual, step)

    def compute_logits(self, hidden_states: Tensor, out: Tensor) -> None:
        raise TypeError("an encoder-only model has no logits")
