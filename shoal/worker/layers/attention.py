"""Multi-head attention with grouped queries (GQA), over a paged KV cache."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shoal.kernels.ops import QkNorm
from shoal.worker.layers.constant import constant, filled
from shoal.worker.layers.context import Buffer, LayerContext
from shoal.worker.layers.linear import ColumnParallelLinear, Projection, QkvParallelLinear, RowParallelLinear
from shoal.worker.layers.parameter import KvScales, Parameter
from shoal.worker.layers.rope import QueryScaling, Rope
from shoal.worker.models.interface import AttentionCacheSpec, CacheUse, ForwardContext


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """The sizes and options of an attention layer."""

    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float  # of the scores, before the softmax
    rope: Rope | None  # None for a layer without position embeddings (NoPE)
    rms_norm_eps: float
    sliding_window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False  # `q_norm` and `k_norm` normalise each head before RoPE
    zero_centered_norm: bool = False  # they multiply by one plus their weight
    weightless_qk_norm: bool = False  # as `qk_norm`, but the checkpoint has no weights for it
    projection_norm: bool = False  # `q_norm` and `k_norm` normalise all heads together, before RoPE
    value_norm: bool = False  # each value head is normalised, without a weight
    keys_are_values: bool = False  # there is no `v_proj`: the values are the keys, before their norm and RoPE
    query_scaling: QueryScaling | None = None
    learned_sinks: bool = False  # `sinks` has a logit for each head, which takes part in the softmax but has no value
    output_gate: bool = False  # in `q_proj`, each head's query is followed by a sigmoid gate on the head's output
    fused_qkv: bool = False  # the checkpoint has one `qkv_proj`: all queries, then all keys, then all values

    def supports_tp(self, tp_size: int) -> bool:
        """Whether the shards divide the query heads, and either divide the KV heads or can replicate them evenly."""
        return self.num_heads % tp_size == 0 and (self.num_kv_heads % tp_size == 0 or tp_size % self.num_kv_heads == 0)

    def cache_spec(self, tp_size: int) -> AttentionCacheSpec:
        return AttentionCacheSpec(
            max(self.num_kv_heads // tp_size, 1), self.head_dim, sliding_window=self.sliding_window
        )

    def build(self, context: LayerContext, layer_prefix: str, cache_index: int) -> "Attention":
        return Attention(context, f"{layer_prefix}.self_attn", self, cache_index)


class Attention:
    """An attention layer. Tensor parallelism divides its heads. Its sliding window comes with its view of the cache."""

    def __init__(self, context: LayerContext, prefix: str, config: AttentionConfig, cache_index: int) -> None:
        hidden_size, query_size = config.hidden_size, config.num_heads * config.head_dim
        self.cache_use = CacheUse(config.num_heads // context.tp_size, kv_scales=KvScales(context, prefix))
        self._ops = context.ops
        self._cache_index = cache_index
        self._config = config
        self._query_size = query_size // context.tp_size
        self._rope_table = None if config.rope is None else context.rope_table(config.rope)
        qkv, gate = _input_projections(prefix, config)
        self.qkv_proj = QkvParallelLinear(context, qkv, hidden_size, config.num_kv_heads, bias=config.qkv_bias)
        self.gate_proj = None
        if gate is not None:
            self.gate_proj = ColumnParallelLinear(context, gate, hidden_size, bias=config.qkv_bias)
            self._gate = context.workspace.get(Buffer.GATE, self.gate_proj.out_features)
        self._qk_norm = _head_norms(context, prefix, config) if config.qk_norm or config.weightless_qk_norm else None
        self._projection_norms = _ProjectionNorms(context, prefix, config) if config.projection_norm else None
        self._value_norm = filled(context, 1, config.head_dim) if config.value_norm else None
        self._query_factors = None
        if (scaling := config.query_scaling) is not None:
            self._query_factors = constant(context, repr(scaling), context.max_model_len, scaling.table)
        self._sink_logits = None
        if config.learned_sinks:
            own_heads = context.tp_slice(config.num_heads)
            self._sink_logits = Parameter(context, f"{prefix}.sinks", (config.num_heads,), lambda x: x[own_heads]).data
        output = Projection(f"{prefix}.o_proj", hidden_size)
        self.o_proj = RowParallelLinear(context, output, query_size, bias=config.output_bias)
        self._qkv = context.workspace.get(Buffer.QKV, self.qkv_proj.out_features)
        self._attention_output = context.workspace.get(Buffer.ATTENTION_OUTPUT, self._query_size)

    def __call__(self, x: Tensor, step: ForwardContext, out: Tensor) -> None:
        ops, (kv_cache, plan) = self._ops, step.paged(self._cache_index)
        qkv, attention_output = self._qkv[: len(x)], self._attention_output[: len(x)]
        self.write_cache(x, step)
        if self._query_factors is not None:
            ops.scale(qkv[:, : self._query_size], self._query_factors, step.batch.positions)
        ops.attention_backend.run(
            plan, qkv, kv_cache, attention_output, scale=self._config.scale, sink_logits=self._sink_logits
        )
        if self.gate_proj is not None:
            self.gate_proj(x, gate := self._gate[: len(x)])
            ops.sigmoid_gate(attention_output, gate)
        self.o_proj(attention_output, out)

    def write_cache(self, x: Tensor, step: ForwardContext) -> None:
        """Write the tokens' keys and values to the KV cache, and leave their rotated queries in the QKV buffer."""
        ops, (kv_cache, _) = self._ops, step.paged(self._cache_index)
        self.qkv_proj(x, qkv := self._qkv[: len(x)])
        if self._projection_norms is not None:
            self._projection_norms(qkv)
        if self._value_norm is not None:
            values = qkv[:, (self._query_size + qkv.shape[1]) // 2 :]
            ops.group_rms_norm(values, self._value_norm, self._config.rms_norm_eps)
        ops.rotate_and_store(qkv, self._rope_table, self._qk_norm, step.batch, kv_cache)


def _head_norms(context: LayerContext, prefix: str, config: AttentionConfig) -> QkNorm:
    """The weights of a QK norm on each head, in the order in which the head's elements are loaded."""
    if config.weightless_qk_norm:
        return QkNorm(ones := filled(context, 1, config.head_dim), ones, config.rms_norm_eps)
    order = None if config.rope is None else config.rope.head_order

    def convert(weight: Tensor) -> Tensor:
        weight = weight if order is None else weight[order]
        return weight + 1 if config.zero_centered_norm else weight

    query, key = (Parameter(context, f"{prefix}.{x}_norm.weight", (config.head_dim,), convert).data for x in "qk")
    return QkNorm(query, key, config.rms_norm_eps)


class _ProjectionNorms:
    """RMS norms over the whole query projection and the whole key projection, which shards gather for that."""

    def __init__(self, context: LayerContext, prefix: str, config: AttentionConfig) -> None:
        self._ops = context.ops
        self._tp_group = context.groups.tp
        self._eps = config.rms_norm_eps
        tp_size = context.tp_size

        def weight(name: str, num_heads: int) -> Tensor:
            """All shards' weights in turn. A head that several shards hold is repeated, which keeps the mean square."""

            def by_shard(whole: Tensor) -> Tensor:
                return whole.view(num_heads, -1).repeat_interleave(max(tp_size // num_heads, 1), 0).flatten()

            return Parameter(context, f"{prefix}.{name}.weight", (num_heads * config.head_dim,), by_shard).data

        self._weights = weight("q_norm", config.num_heads), weight("k_norm", config.num_kv_heads)
        self._widths = [len(each) // tp_size for each in self._weights]  # on one shard
        if tp_size > 1:
            context.workspace.reserve(Buffer.COLLECTIVE_SCRATCH, (2 * tp_size + 1) * sum(self._widths))

    def __call__(self, qkv: Tensor) -> None:
        own = qkv[:, : sum(self._widths)]
        if self._tp_group.size == 1:
            for part, weight in zip(own.split(self._widths, dim=1), self._weights, strict=True):
                self._ops.group_rms_norm(part, weight, self._eps)
            return
        gathered = self._tp_group.all_gather(own.contiguous()).transpose(0, 1)  # [num_tokens, shards, width]
        for part, shards, weight in zip(
            own.split(self._widths, dim=1), gathered.split(self._widths, dim=2), self._weights, strict=True
        ):
            whole = shards.contiguous()
            self._ops.group_rms_norm(whole.flatten(1), weight, self._eps)
            part.copy_(whole[:, self._tp_group.rank])


def _input_projections(prefix: str, config: AttentionConfig) -> tuple[list[Projection], Projection | None]:
    """Where the checkpoint has the query, key and value projections, and the output gate's if there is one."""
    query_size, kv_size = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    query, key, gate = Projection(f"{prefix}.q_proj", query_size), Projection(f"{prefix}.k_proj", kv_size), None
    value = key if config.keys_are_values else Projection(f"{prefix}.v_proj", kv_size)
    if config.fused_qkv:
        assert not config.output_gate
        rows = range(query_size + 2 * kv_size)
        parts = rows[:query_size], rows[query_size:-kv_size], rows[-kv_size:]
        query, key, value = (Projection(f"{prefix}.qkv_proj", len(rows), part) for part in parts)
    elif config.output_gate:
        halves = torch.arange(2 * query_size).view(config.num_heads, 2, -1).unbind(1)
        query, gate = (Projection(f"{prefix}.q_proj", 2 * query_size, half.flatten()) for half in halves)
    if config.rope is not None and (order := config.rope.head_order) is not None:
        query, key = (_with_heads_reordered(each, order) for each in (query, key))
    return [query, key, value], gate


def _with_heads_reordered(projection: Projection, order: Tensor) -> Projection:
    rows = torch.arange(projection.out_features)[projection.index]
    return replace(projection, rows=rows.view(-1, len(order))[:, order].flatten())
