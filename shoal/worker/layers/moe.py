"""The mixture-of-experts (MoE) layer: a router, the routed experts, and optionally a shared expert.

Tensor parallelism divides each expert's intermediate size; expert parallelism divides the experts among workers.
"""

from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from shoal.kernels.ops import Activation, Routing
from shoal.worker.layers.context import Buffer, LayerContext
from shoal.worker.layers.experts import ExpertLayout, ExpertMatrices
from shoal.worker.layers.linear import Projection, ReplicatedLinear
from shoal.worker.layers.mlp import Mlp, MlpConfig
from shoal.worker.layers.parameter import Parameter


@dataclass(frozen=True, kw_only=True)
class MoeConfig:
    """The sizes of an MoE layer, how it routes, and its parts' names in the checkpoint."""

    hidden_size: int
    intermediate_size: int  # of one routed expert
    num_experts: int
    top_k: int  # experts per token
    routing: Routing
    activation: Activation = "silu"
    bias: bool = False  # on the router's logits, and on every projection of the routed experts
    layout: ExpertLayout = field(default_factory=ExpertLayout)
    router_name: str = "gate"
    routing_bias_name: str | None = None  # of the tensor that is `routing.bias`
    expert_scales_name: str | None = None  # of a tensor by which each expert's routing weight is multiplied
    weighs_inputs: bool = False  # the routing weight multiplies an expert's input, and not its output. top_k is 1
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
        if config.routing_bias_name is not None:
            bias = Parameter(context, f"{prefix}.{config.routing_bias_name}", (config.num_experts,))
            self._routing = replace(config.routing, bias=bias.data)
        self._expert_scales = None
        if config.expert_scales_name is not None:
            scales = Parameter(context, f"{prefix}.{config.expert_scales_name}", (config.num_experts,))
            self._expert_scales = scales.data
        router = Projection(f"{prefix}.{config.router_name}", config.num_experts)
        self.router = ReplicatedLinear(context, router, hidden_size, bias=config.bias, quantizable=False)
        self.experts = FusedMoe(context, prefix, config)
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
        self._token_indices = None
        if config.weighs_inputs:
            assert config.top_k == 1
            self._token_indices = torch.arange(len(self._buffers[0]), dtype=torch.int32, device=context.ops.device)
            self._unit_weights = torch.ones_like(self._buffers[2])

    def __call__(self, x: Tensor, out: Tensor) -> None:
        self.route(x)
        self.run_experts(x, out)

    def route(self, x: Tensor) -> None:
        """Choose each token's experts and their weights, for the next `run_experts`."""
        router_logits, topk_ids, topk_weights = (buffer[: len(x)] for buffer in self._buffers)
        self.router(x, router_logits)
        self._ops.route(router_logits, self._routing, topk_ids, topk_weights)
        if self._expert_scales is not None:
            self._ops.scale(topk_weights.view(-1, 1), self._expert_scales, topk_ids.view(-1))

    def run_experts(self, x: Tensor, out: Tensor) -> None:
        """out = the sum of the shared expert and of those that `route` chose. x may be overwritten."""
        if self.shared_expert is not None:
            self.shared_expert(x, out)
        if self.shared_expert_gate is not None:
            self.shared_expert_gate(x, gate := self._gate[: len(x)])
            self._ops.sigmoid_gate(out, gate)
        _, topk_ids, topk_weights = (buffer[: len(x)] for buffer in self._buffers)
        if self._token_indices is not None:
            self._ops.scale(x, topk_weights.view(-1), self._token_indices[: len(x)])
            topk_weights = self._unit_weights[: len(x)]
        self.experts(x, topk_ids, topk_weights, out, add=self.shared_expert is not None)
        self._tp_group.all_reduce(out, in_rank_order=self._ops.exact)


class FusedMoe:
    """A layer's routed experts. Under tensor parallelism its output is a partial sum, which the caller all-reduces."""

    def __init__(self, context: LayerContext, prefix: str, config: MoeConfig) -> None:
        parallel, hidden_size, size = context.groups.parallel, config.hidden_size, config.intermediate_size
        self._ops = context.ops
        self._dispatch = context.expert_dispatcher
        self._num_local_experts = config.num_experts // parallel.ep_size
        matrices = partial(ExpertMatrices, context, prefix, config.layout, config.num_experts, bias=config.bias)
        self.gate_up_proj = matrices((size, hidden_size), activation=config.activation)
        self.down_proj = matrices((hidden_size, size))
        # Under expert parallelism every worker's tokens may come here, and dispatch and combine each copy our own.
        copies = parallel.ep_size + 2 if parallel.ep_size > 1 else 1
        context.workspace.reserve(Buffer.MOE_SCRATCH, copies * config.top_k * (size // context.tp_size + hidden_size))

    def __call__(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, out: Tensor, *, add: bool) -> None:
        """out = (or with `add`, +=) the weighted sum of each token's experts' outputs."""
        self._dispatch(self._run_local_experts, self._num_local_experts, x, topk_ids, topk_weights, out, add)

    def _run_local_experts(self, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor, add: bool) -> None:
        self._ops.experts(x, ids, weights, self.gate_up_proj.matrix, self.down_proj.matrix, out, add=add)
