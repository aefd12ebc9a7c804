"""Multi-head attention with grouped queries (GQA), over a paged KV cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.kernels.ops import QkNorm
from shoal.worker.layers.context import Buffer, LayerContext
from shoal.worker.layers.linear import ColumnParallelLinear, Projection, QkvParallelLinear, RowParallelLinear
from shoal.worker.layers.parameter import KvScales, norm_weight
from shoal.worker.layers.rope import Rope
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
        self._scale = config.scale
        self._rope_table = None if config.rope is None else context.rope_table(config.rope)
        qkv, gate = _input_projections(prefix, config)
        self.qkv_proj = QkvParallelLinear(context, qkv, hidden_size, config.num_kv_heads, bias=config.qkv_bias)
        self.gate_proj = None
        if gate is not None:
            self.gate_proj = ColumnParallelLinear(context, gate, hidden_size, bias=config.qkv_bias)
            self._gate = context.workspace.get(Buffer.GATE, self.gate_proj.out_features)
        self._qk_norm = None
        if config.qk_norm:
            q_norm, k_norm = (
                norm_weight(context, f"{prefix}.{name}", config.head_dim, zero_centered=config.zero_centered_norm)
                for name in ("q_norm", "k_norm")
            )
            self._qk_norm = QkNorm(q_norm, k_norm, config.rms_norm_eps)
        output = Projection(f"{prefix}.o_proj", hidden_size)
        self.o_proj = RowParallelLinear(context, output, query_size, bias=config.output_bias)
        self._qkv = context.workspace.get(Buffer.QKV, self.qkv_proj.out_features)
        self._attention_output = context.workspace.get(Buffer.ATTENTION_OUTPUT, query_size // context.tp_size)

    def __call__(self, x: Tensor, step: ForwardContext, out: Tensor) -> None:
        ops, (kv_cache, plan) = self._ops, step.paged(self._cache_index)
        qkv, attention_output = self._qkv[: len(x)], self._attention_output[: len(x)]
        self.qkv_proj(x, qkv)
        ops.rotate_and_store(qkv, self._rope_table, self._qk_norm, step.batch, kv_cache)
        ops.attention_backend.run(plan, qkv, kv_cache, attention_output, scale=self._scale)
        if self.gate_proj is not None:
            self.gate_proj(x, gate := self._gate[: len(x)])
            ops.sigmoid_gate(attention_output, gate)
        self.o_proj(attention_output, out)


def _input_projections(prefix: str, config: AttentionConfig) -> tuple[list[Projection], Projection | None]:
    """Where the checkpoint has the query, key and value projections, and the output gate's if there is one."""
    query_size, kv_size = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    if config.fused_qkv:
        assert not config.output_gate
        rows = range(query_size + 2 * kv_size)
        parts = rows[:query_size], rows[query_size:-kv_size], rows[-kv_size:]
        return [Projection(f"{prefix}.qkv_proj", len(rows), part) for part in parts], None
    key, value = Projection(f"{prefix}.k_proj", kv_size), Projection(f"{prefix}.v_proj", kv_size)
    if not config.output_gate:
        return [Projection(f"{prefix}.q_proj", query_size), key, value], None
    halves = torch.arange(2 * query_size).view(config.num_heads, 2, -1).unbind(1)
    query, gate = (Projection(f"{prefix}.q_proj", 2 * query_size, half.flatten()) for half in halves)
    return [query, key, value], gate
