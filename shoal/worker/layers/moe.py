"""The mixture-of-experts (MoE) layer: a router, the routed experts, and optionally a shared expert.

Tensor parallelism divides each expert's intermediate size; expert parallelism divides the experts among workers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shoal.kernels.ops import Routing
from shoal.worker.layers.context import Buffer, LayerContext
from shoal.worker.layers.linear import Projection, ReplicatedLinear
from shoal.worker.layers.matrix import LoadedWeight, MatrixWeight
from shoal.worker.layers.mlp import Mlp, MlpConfig
from shoal.worker.layers.parameter import Parameter
from shoal.worker.layers.quant.method import MatrixShape, WeightSlice
from shoal.worker.loading.weights import WeightSource


@dataclass(frozen=True, kw_only=True)
class MoeConfig:
    """The sizes of an MoE layer, and how it routes."""

    hidden_size: int
    intermediate_size: int  # of one routed expert
    num_experts: int
    top_k: int  # experts per token
    routing: Routing
    routing_bias: bool = False  # the checkpoint has `gate.e_score_correction_bias`
    shared_expert: MlpConfig | None = None  # an MLP that every token goes through
    shared_expert_name: str = "shared_expert"
    shared_expert_gate: bool = False  # its output is multiplied by the sigmoid of `shared_expert_gate`

    def supports_tp(self, tp_size: int) -> bool:
        shared = self.shared_expert
        return self.intermediate_size % tp_size == 0 and (shared is None or shared.supports_tp(tp_size))

    def build(self, context: LayerContext, prefix: str) -> "Moe":
        return Moe(context, prefix, self)


class Moe:
    """An MoE layer. The partial sums of the shared expert and of the routed ones go through one all-reduce."""

    def __init__(self, context: LayerContext, prefix: str, config: MoeConfig) -> None:
        hidden_size, workspace = config.hidden_size, context.workspace
        self._ops = context.ops
        self._tp_group = context.groups.tp
        self._routing = config.routing
        if config.routing_bias:
            bias = Parameter(context, f"{prefix}.gate.e_score_correction_bias", (config.num_experts,))
            self._routing = replace(config.routing, bias=bias.data)
        router = Projection(f"{prefix}.gate", config.num_experts)
        self.router = ReplicatedLinear(context, router, hidden_size, quantizable=False)
        self.experts = FusedMoe(context, f"{prefix}.experts", config)
        self.shared_expert, self.shared_expert_gate = None, None
        if config.shared_expert is not None:
            name = f"{prefix}.{config.shared_expert_name}"
            self.shared_expert = Mlp(context, name, config.shared_expert, reduce_results=False)
            if config.shared_expert_gate:
                gate = Projection(f"{prefix}.shared_expert_gate", 1)
                self.shared_expert_gate = ReplicatedLinear(context, gate, hidden_size, quantizable=False)
                self._gate = workspace.get(Buffer.GATE, 1)
        self._buffers = (
            workspace.get(Buffer.ROUTER_LOGITS, config.num_experts, torch.float32),
            workspace.get(Buffer.TOPK_IDS, config.top_k, torch.int32),
            workspace.get(Buffer.TOPK_WEIGHTS, config.top_k, torch.float32),
        )

    def __call__(self, x: Tensor, out: Tensor) -> None:
        if self.shared_expert is not None:
            self.shared_expert(x, out)
        if self.shared_expert_gate is not None:
            self.shared_expert_gate(x, gate := self._gate[: len(x)])
            self._ops.sigmoid_gate(out, gate)
        router_logits, topk_ids, topk_weights = (buffer[: len(x)] for buffer in self._buffers)
        self.router(x, router_logits)
        self._ops.route(router_logits, self._routing, topk_ids, topk_weights)
        self.experts(x, topk_ids, topk_weights, out, add=self.shared_expert is not None)
        self._tp_group.all_reduce(out, in_rank_order=self._ops.exact)


class FusedMoe:
    """A layer's routed experts. Under tensor parallelism its output is a partial sum, which the caller all-reduces."""

    def __init__(self, context: LayerContext, prefix: str, config: MoeConfig) -> None:
        parallel, hidden_size, size = context.groups.parallel, config.hidden_size, config.intermediate_size
        self._ops = context.ops
        self._ep_group = context.groups.ep
        self._num_local_experts = config.num_experts // parallel.ep_size
        own = context.tp_slice(size)
        self.gate_up_proj = _ExpertMatrices(
            context, prefix, config.num_experts, ["gate_proj", "up_proj"], "gate_up_proj", (size, hidden_size), rows=own
        )
        self.down_proj = _ExpertMatrices(
            context, prefix, config.num_experts, ["down_proj"], "down_proj", (hidden_size, size), columns=own
        )
        # Under expert parallelism every worker's tokens may come here, and dispatch and combine each copy our own.
        copies = parallel.ep_size + 2 if parallel.ep_size > 1 else 1
        context.workspace.reserve(Buffer.MOE_SCRATCH, copies * config.top_k * (size // context.tp_size + hidden_size))
        if parallel.ep_size > 1:  # an input and an output for each of our experts that each worker's token can choose
            max_received = parallel.ep_size * min(config.top_k, self._num_local_experts)
            context.workspace.reserve_dispatch(2 * max_received * hidden_size)

    def __call__(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, out: Tensor, *, add: bool) -> None:
        """out = (or with `add`, +=) the weighted sum of each token's experts' outputs."""
        if self._ep_group.size == 1:
            return self._run_local_experts(x, topk_ids, topk_weights, out, add)
        total = out.float() if add else torch.zeros_like(out, dtype=torch.float32)
        for output, weight in zip(
            self._dispatch_and_combine(x, topk_ids).unbind(1), topk_weights.unbind(1), strict=True
        ):
            total += output * weight[:, None]  # in order of expert id, whichever workers hold them
        out.copy_(total)

    def _run_local_experts(self, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor, add: bool) -> None:
        self._ops.experts(x, ids, weights, self.gate_up_proj.matrix, self.down_proj.matrix, out, add=add)

    def _dispatch_and_combine(self, x: Tensor, topk_ids: Tensor) -> Tensor:
        """Send each token to its experts' workers by all-to-all. Returns the [num_tokens, top_k, hidden] outputs."""
        group, num_local, expert_ids = self._ep_group, self._num_local_experts, topk_ids.flatten()
        order = expert_ids.argsort()  # by expert, and so by worker
        counts_out = torch.zeros(group.size, num_local, dtype=torch.int64, device=x.device)
        counts_out.view(-1).index_add_(0, expert_ids, torch.ones_like(order))  # bincount would spin until the GPU ends
        counts_in = group.all_to_all(counts_out, [1] * group.size, [1] * group.size)
        sizes = self._ops.runtime.download(torch.stack((counts_out, counts_in)).sum(2))
        self._ops.runtime.record_event().synchronize()
        send_sizes, receive_sizes = sizes.tolist()
        received = group.all_to_all(x[order // topk_ids.shape[1]], send_sizes, receive_sizes)
        outputs = torch.empty_like(received)
        if len(received):
            local_ids = torch.arange(num_local, dtype=torch.int32, device=x.device).repeat(group.size)
            local_ids = local_ids.repeat_interleave(counts_in.flatten(), output_size=len(received))[:, None]
            self._run_local_experts(
                received, local_ids, torch.ones_like(local_ids, dtype=torch.float32), outputs, False
            )
        return group.all_to_all(outputs, receive_sizes, send_sizes)[order.argsort()].view(*topk_ids.shape, -1)


class _ExpertMatrices(MatrixWeight):
    """One matrix for each of this worker's experts, as a stack. With two projections it is gated.

    A checkpoint has either a tensor of `size` for each expert and projection, `{prefix}.{expert}.{projection}.weight`,
    or a single one, `{prefix}.{stacked_name}`, with the experts on its first axis and the projections along its rows.
    """

    def __init__(
        self,
        context: LayerContext,
        prefix: str,
        num_experts: int,
        projections: Sequence[str],
        stacked_name: str,
        size: tuple[int, int],
        *,
        rows: slice = slice(None),
        columns: slice = slice(None),
    ) -> None:
        parallel, count = context.groups.parallel, len(projections)
        num_local = num_experts // parallel.ep_size
        num_rows, num_columns = len(range(size[0])[rows]), len(range(size[1])[columns])
        shape = MatrixShape(count * num_rows, num_columns, count=num_local, gated=count == 2)
        super().__init__(context, f"{prefix}.{stacked_name}", shape, [f"{prefix}.0.{name}" for name in projections])
        self._expert_ids = range(parallel.ep_rank * num_local, (parallel.ep_rank + 1) * num_local)
        self._prefix = prefix
        self._num_experts = num_experts
        self._projections = projections
        self._size = size
        self._rows, self._columns = range(size[0])[rows], columns

    def load(self, source: WeightSource) -> None:
        is_stacked = self.name in source and f"{self._prefix}.0.{self._projections[0]}.weight" not in source
        self._write(self._read_stacked(source) if is_stacked else self._read_separate(source))

    def _read_separate(self, source: WeightSource) -> list[LoadedWeight]:
        own = WeightSlice(slice(self._rows.start, self._rows.stop), self._columns)
        names = (f"{self._prefix}.{expert}.{name}.weight" for expert in self._expert_ids for name in self._projections)
        return [self._read(source, name, self._size).shard(own) for name in names]

    def _read_stacked(self, source: WeightSource) -> list[LoadedWeight]:
        count, (num_rows, num_columns) = len(self._projections), self._size
        whole = self._read(source, self.name, (self._num_experts, count * num_rows, num_columns))
        own = [slice(i * num_rows + self._rows.start, i * num_rows + self._rows.stop) for i in range(count)]
        return [whole.shard(WeightSlice(rows, self._columns, expert)) for expert in self._expert_ids for rows in own]
