"""The gated delta net: linear attention whose state is one matrix per head, however long the sequence is."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.kernels.ops import DeltaNetWeights, RecurrentStateCache
from shoal.worker.layers.context import Buffer, LayerContext
from shoal.worker.layers.linear import MergedColumnParallelLinear, Projection, RowParallelLinear
from shoal.worker.layers.parameter import Parameter, norm_weight
from shoal.worker.models.interface import CacheUse, ForwardContext, StateCacheSpec


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig:
    """The sizes of a gated delta net."""

    hidden_size: int
    num_key_heads: int
    key_head_dim: int
    num_value_heads: int
    value_head_dim: int
    conv_kernel_size: int
    rms_norm_eps: float
    fused_projections: bool = False  # the checkpoint has `in_proj_qkvz` and `in_proj_ba`, with rows grouped by key head

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        """The widths of the queries, keys and values, which together are the convolution's channels."""
        key_size = self.num_key_heads * self.key_head_dim
        return key_size, key_size, self.num_value_heads * self.value_head_dim

    def supports_tp(self, tp_size: int) -> bool:
        return self.num_key_heads % tp_size == 0 and self.num_value_heads % tp_size == 0

    def cache_spec(self, tp_size: int) -> StateCacheSpec:
        convolution = self.conv_kernel_size - 1, sum(self.qkv_sizes) // tp_size
        return StateCacheSpec(convolution, (self.num_value_heads // tp_size, self.key_head_dim, self.value_head_dim))

    def build(self, context: LayerContext, layer_prefix: str, cache_index: int) -> "DeltaNet":
        return DeltaNet(context, f"{layer_prefix}.linear_attn", self, cache_index)


class DeltaNet:
    """A gated delta net layer. Tensor parallelism divides its heads."""

    def __init__(self, context: LayerContext, prefix: str, config: DeltaNetConfig, cache_index: int) -> None:
        value_size = config.qkv_sizes[2]
        self.cache_use = CacheUse()
        self._ops = context.ops
        self._cache_index = cache_index
        self.in_proj = MergedColumnParallelLinear(context, _input_projections(prefix, config), config.hidden_size)
        self._rule = _delta_rule(context, prefix, config)
        self.out_proj = RowParallelLinear(context, Projection(f"{prefix}.out_proj", config.hidden_size), value_size)
        self._buffers = (
            context.workspace.get(Buffer.QKV, self.in_proj.out_features),
            context.workspace.get(Buffer.ATTENTION_OUTPUT, value_size // context.tp_size),
        )

    def __call__(self, x: Tensor, step: ForwardContext, out: Tensor) -> None:
        states = step.caches[self._cache_index]
        assert isinstance(states, RecurrentStateCache)
        projected, attention_output = (buffer[: len(x)] for buffer in self._buffers)
        self.in_proj(x, projected)
        self._ops.delta_net(projected, self._rule, step.batch, states, attention_output)
        self.out_proj(attention_output, out)


def _delta_rule(context: LayerContext, prefix: str, config: DeltaNetConfig) -> DeltaNetWeights:
    """This shard's part of the layer's small weights."""
    sizes, num_heads = config.qkv_sizes, config.num_value_heads
    heads = context.tp_slice(num_heads)
    channels = torch.cat([run[context.tp_slice(len(run))] for run in torch.arange(sum(sizes)).split(sizes)])
    conv_shape = sum(sizes), 1, config.conv_kernel_size
    return DeltaNetWeights(
        Parameter(context, f"{prefix}.conv1d.weight", conv_shape, lambda x: x[channels, 0].T).data,
        Parameter(context, f"{prefix}.A_log", (num_heads,), lambda x: -x[heads].double().exp().float()).data,
        Parameter(context, f"{prefix}.dt_bias", (num_heads,), lambda x: x[heads]).data,
        norm_weight(context, f"{prefix}.norm", config.value_head_dim),
        config.rms_norm_eps,
        config.num_key_heads // context.tp_size,
    )


def _input_projections(prefix: str, config: DeltaNetConfig) -> list[Projection]:
    """The projections to queries, keys, values, output gates (z), write strengths (b) and decays (a), in that order."""
    qkv, value_size, num_heads = config.qkv_sizes, config.qkv_sizes[2], config.num_value_heads

    def split(name: str, sizes: tuple[int, ...], num_groups: int) -> list[Projection]:
        """The projections in a tensor whose rows are `num_groups` groups, each with a part of every projection."""
        groups = torch.arange(sum(sizes)).view(num_groups, -1)
        parts = groups.split([size // num_groups for size in sizes], dim=1)
        return [Projection(f"{prefix}.in_proj_{name}", sum(sizes), rows.flatten()) for rows in parts]

    if config.fused_projections:
        num_groups = config.num_key_heads
        return [*split("qkvz", (*qkv, value_size), num_groups), *split("ba", (num_heads, num_heads), num_groups)]
    starts = 0, qkv[0], qkv[0] + qkv[1]
    return [
        *(Projection(f"{prefix}.in_proj_qkv", sum(qkv), range(a, a + n)) for a, n in zip(starts, qkv, strict=True)),
        Projection(f"{prefix}.in_proj_z", value_size),
        Projection(f"{prefix}.in_proj_b", num_heads),
        Projection(f"{prefix}.in_proj_a", num_heads),
    ]
