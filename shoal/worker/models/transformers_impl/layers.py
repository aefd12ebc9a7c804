"""Torch modules that stand in for a model's linear layers, which gives it Shoal's matmuls, formats and sharding."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shoal.worker.layers.context import LayerContext
from shoal.worker.layers.linear import ColumnParallelLinear, Linear, Projection, ReplicatedLinear, RowParallelLinear

# The styles of transformers' `tp_plan`. The last four hide the sharding from the model, with one more collective or
# slice; "rep" is their name in earlier releases.
_GATHERS_OUTPUT = ("colwise_gather_output", "colwise_rep")
_SPLITS_INPUT = ("rowwise_split_input", "rowwise_rep")
TP_STYLES = ("colwise", "rowwise", *_GATHERS_OUTPUT, *_SPLITS_INPUT)


@dataclass(frozen=True)
class LinearLayer:
    """One of a model's linear layers. The sizes are the whole model's."""

    name: str
    in_features: int
    out_features: int
    has_bias: bool
    is_transposed: bool  # its weight is [in_features, out_features], as in GPT-2
    tp_style: str | None  # one of `TP_STYLES`; None if every shard has all of it

    @property
    def divided_size(self) -> int | None:
        """The size of the axis that tensor parallelism divides."""
        if self.tp_style is None:
            return None
        return self.out_features if self.tp_style.startswith("colwise") else self.in_features

    def empty_output(self, tp_size: int, x: Tensor) -> Tensor:
        """A tensor in the shape of one shard's result."""
        if x.shape[-1] != self.in_features // (tp_size if self.tp_style == "rowwise" else 1):
            raise ValueError(f"{self.name} cannot take {x.shape[-1]} values on each of {tp_size} shards")
        return x.new_empty(*x.shape[:-1], self.out_features // (tp_size if self.tp_style == "colwise" else 1))

    def build(self, context: LayerContext, *, quantizable: bool = True) -> Linear:
        projection = Projection(self.name, self.out_features)
        if self.tp_style is None:
            return ReplicatedLinear(context, projection, self.in_features, bias=self.has_bias, quantizable=quantizable)
        kind = ColumnParallelLinear if self.tp_style.startswith("colwise") else RowParallelLinear
        return kind(context, projection, self.in_features, bias=self.has_bias)


class LinearModule(nn.Module):
    """A `Linear` as a torch module. Its result has its input's dtype, or is float32 if it is the logits."""

    def __init__(self, context: LayerContext, layer: LinearLayer, linear: Linear, *, is_head: bool) -> None:
        super().__init__()
        ops, is_sharded = context.ops, context.tp_size > 1
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.weight = torch.empty(0, dtype=ops.dtype, device=ops.device)  # models read its dtype and its device
        self._linear = linear
        self._is_head = is_head
        self._activation_dtype = ops.activation_dtype
        self._columns = context.tp_slice(layer.in_features) if layer.tp_style in _SPLITS_INPUT else slice(None)
        self._gathering_group = context.groups.tp if is_sharded and layer.tp_style in _GATHERS_OUTPUT else None

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])[:, self._columns].to(self._activation_dtype).contiguous()
        out = rows.new_empty(len(rows), self._linear.out_features, dtype=torch.float32 if self._is_head else None)
        if len(rows):  # an expert may have no token
            self._linear(rows, out)
        if self._gathering_group is not None:
            out = torch.cat(tuple(self._gathering_group.all_gather(out)), dim=1)
        return (out if self._is_head else out.to(x.dtype)).view(*x.shape[:-1], out.shape[1])


class TiedEmbedding(nn.Module):
    """An embedding that reads its rows from the LM head's matrix, so that the two share their memory."""

    def __init__(self, context: LayerContext, head: Linear) -> None:
        super().__init__()
        self._ops = context.ops
        self._head = head
        self.weight = torch.empty(0, dtype=self._ops.dtype, device=self._ops.device)

    def forward(self, input_ids: Tensor) -> Tensor:
        matrix = self._head.matrix
        out = torch.empty(input_ids.numel(), matrix.inputs, dtype=torch.float32, device=input_ids.device)
        self._ops.embed(input_ids.flatten().int(), matrix, out)
        return out.to(self._ops.dtype).view(*input_ids.shape, -1)
