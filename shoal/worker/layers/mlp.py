"""The dense feed-forward layer."""

from dataclasses import dataclass

from torch import Tensor

from shoal.kernels.ops import Activation
from shoal.worker.layers.context import Buffer, LayerContext
from shoal.worker.layers.linear import MergedColumnParallelLinear, Projection, RowParallelLinear


@dataclass(frozen=True, kw_only=True)
class MlpConfig:
    """The sizes of an MLP, and its projections' names in the checkpoint."""

    hidden_size: int
    intermediate_size: int
    activation: Activation = "silu"
    bias: bool = False
    gate_name: str | None = (
        "gate_proj"  # None if there is no gate. If it equals up_name, one tensor holds gate, then up
    )
    up_name: str = "up_proj"
    down_name: str = "down_proj"

    def supports_tp(self, tp_size: int) -> bool:
        return self.intermediate_size % tp_size == 0

    def build(self, context: LayerContext, prefix: str) -> "Mlp":
        return Mlp(context, prefix, self)


class Mlp:
    """down(activation(gate(x)) * up(x)); or, without a gate, down(activation(up(x)))."""

    def __init__(self, context: LayerContext, prefix: str, config: MlpConfig, *, reduce_results: bool = True) -> None:
        size, gated = config.intermediate_size, config.gate_name is not None
        if config.gate_name == config.up_name:
            inputs = [Projection(f"{prefix}.{config.up_name}", 2 * size, range(i, i + size)) for i in (0, size)]
        else:
            inputs = [Projection(f"{prefix}.{name}", size) for name in (config.gate_name, config.up_name) if name]
        self.gate_up_proj = MergedColumnParallelLinear(
            context, inputs, config.hidden_size, bias=config.bias, gated=gated, activation=config.activation
        )
        down = Projection(f"{prefix}.{config.down_name}", config.hidden_size)
        self.down_proj = RowParallelLinear(context, down, size, bias=config.bias, reduce_results=reduce_results)
        self._intermediate = context.workspace.get(Buffer.INTERMEDIATE, self.gate_up_proj.out_features)

    def __call__(self, x: Tensor, out: Tensor) -> None:
        intermediate = self._intermediate[: len(x)]
        self.gate_up_proj(x, intermediate)
        self.down_proj(intermediate, out)
