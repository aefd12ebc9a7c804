"""The half of a layer that works on each token alone: one MLP, or a few chosen from many."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shoal.kernels.ops import Activation, Ops, Routing
from shoal.worker.loading.loader import Loader, Part


@dataclass(frozen=True)
class MlpShape:
    hidden: int
    wide: int
    activation: Activation = "silu"
    bias: bool = False
    ways_in: tuple[str, ...] = ("gate_proj", "up_proj")  # with two, the first is a gate
    way_out: str = "down_proj"

    def build(self, loader: Loader, at: str) -> "Mlp":
        return Mlp(loader, at, self)


class Mlp:
    def __init__(self, loader: Loader, at: str, shape: MlpShape) -> None:
        parts = [Part(f"{at}.{name}", shape.wide) for name in shape.ways_in]
        self._gated = gated = len(parts) == 2
        self._up = loader.matrix(*parts, inputs=shape.hidden, bias=shape.bias, gated=gated, activation=shape.activation)
        self._down = loader.matrix(Part(f"{at}.{shape.way_out}", shape.hidden), inputs=shape.wide, bias=shape.bias)
        self._wide = loader.buffer("wide", shape.wide)

    def __call__(self, ops: Ops, x: Tensor, out: Tensor) -> None:
        wide = self._wide[: len(x)]
        (ops.gated_linear if self._gated else ops.linear)(x, self._up, wide)
        ops.linear(wide, self._down, out)


@dataclass(frozen=True)
class ExpertsShape:
    hidden: int
    wide: int
    experts: int
    chosen: int
    routing: Routing
    biased: bool = False  # the checkpoint has a bias for the routing
    shared: MlpShape | None = None  # an expert that every token visits
    shared_is_gated: bool = False

    def build(self, loader: Loader, at: str) -> "Experts":
        return Experts(loader, at, self)


class Experts:
    def __init__(self, loader: Loader, at: str, shape: ExpertsShape) -> None:
        bias = loader.small(f"{at}.gate.e_score_correction_bias", shape.experts) if shape.biased else None
        self._routing = replace(shape.routing, bias=bias)
        self._router = loader.matrix(Part(f"{at}.gate", shape.experts), inputs=shape.hidden)
        self._gate_up, self._down = loader.experts(f"{at}.experts", shape.experts, shape.hidden, shape.wide)
        self._shared, self._shared_gate = None, None
        if shape.shared is not None and shape.shared_is_gated:
            self._shared = shape.shared.build(loader, f"{at}.shared_expert")
            gate = loader.matrix(Part(f"{at}.shared_expert_gate", 1), inputs=shape.hidden)
            self._shared_gate = gate, loader.buffer("gate", 1)
        elif shape.shared is not None:
            self._shared = shape.shared.build(loader, f"{at}.shared_experts")
        self._buffers = (
            loader.buffer("logits", shape.experts, torch.float32),
            loader.buffer("chosen", shape.chosen, torch.int32),
            loader.buffer("weights", shape.chosen, torch.float32),
        )
        loader.reserve("experts", shape.chosen * (shape.wide + shape.hidden))

    def __call__(self, ops: Ops, x: Tensor, out: Tensor) -> None:
        if self._shared is not None:
            self._shared(ops, x, out)
        if self._shared_gate is not None:
            matrix, gate = self._shared_gate[0], self._shared_gate[1][: len(x)]
            ops.linear(x, matrix, gate)
            ops.sigmoid_gate(out, gate)
        logits, chosen, weights = (buffer[: len(x)] for buffer in self._buffers)
        ops.linear(x, self._router, logits)
        ops.route(logits, self._routing, chosen, weights)
        ops.experts(x, chosen, weights, self._gate_up, self._down, out, add=self._shared is not None)
