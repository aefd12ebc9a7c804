"""Checks of the gated delta net (linear attention), which keeps a state for each request and no keys or values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.kernels.checks.tools import Span, assert_close, assert_equal, integers, make_batch, nans, noise
from shoal.kernels.ops import DeltaNetWeights, Ops, RecurrentStateCache
from shoal.kernels.reference import ReferenceOps


@dataclass(frozen=True)
class DeltaNetCase:
    """The shape of a gated delta net under test."""

    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    kernel: int = 4


class DeltaNetLayer:
    """A gated delta net with a random sequence of each length. States start as NaN, beyond `offset` unused bytes."""

    def __init__(self, ops: Ops, delta: DeltaNetCase, lengths: Sequence[int], offset: int = 0) -> None:
        self.ops, self.width, heads = ops, delta.value_heads * delta.value_dim, delta.value_heads
        channels = 2 * delta.key_heads * delta.key_dim + self.width
        self.inputs = [
            noise(ops, length, channels + self.width + 2 * heads, seed=req_index, dtype=ops.dtype)
            for req_index, length in enumerate(lengths)
        ]
        rate, bias = noise(ops, 2, heads, seed=1)
        convolution, norm = noise(ops, delta.kernel, channels, seed=2) / 2, 1 + noise(ops, delta.value_dim, seed=3) / 4
        self.rule = DeltaNetWeights(convolution, -(rate - 2).exp(), bias, norm, 1e-3, delta.key_heads)

        past_bytes, state_bytes = (delta.kernel - 1) * channels * ops.dtype.itemsize, 4 * self.width * delta.key_dim
        state_start = past_bytes + -past_bytes % 64
        block_bytes = state_start + state_bytes + -state_bytes % 64
        unused = offset // block_bytes
        pool = ops.empty((unused + len(lengths) + 2, block_bytes), torch.uint8)
        self.memory = pool[unused:].fill_(0xFF)
        self.states = RecurrentStateCache(
            pool[:, :past_bytes].view(ops.dtype).unflatten(1, (-1, channels)),
            pool[:, state_start:][:, :state_bytes].view(torch.float32).unflatten(1, (heads, delta.key_dim, -1)),
            integers(ops, range(unused + len(lengths), unused, -1))[:, None],
        )

    def rows(self, spans: Sequence[Span], padding: int = 0) -> Tensor:
        rows = [self.inputs[req_index][first:end] for req_index, first, end in spans] + [
            self.inputs[0][:1] * math.nan
        ] * padding
        return torch.cat(rows).to(self.ops.activation_dtype)

    def step(self, spans: Sequence[Span], padding: int = 0) -> Tensor:
        projected = self.rows(spans, padding)
        out = nans(self.ops, len(projected), self.width, dtype=projected.dtype)
        self.ops.delta_net(projected, self.rule, make_batch(self.ops, spans, padding), self.states, out)
        return out[: len(out) - padding]


def check_delta_net(ops: Ops, delta: DeltaNetCase, length: int, offset: int = 0) -> None:
    """Compare one whole step with chunks shorter and longer than the convolution, in a batch and with padding."""
    layer, lengths = DeltaNetLayer(ops, delta, [length, 3], offset), [length, 3]
    steps = [
        [(0, 0, 1), (1, 0, 2)],
        [(1, 2, 3), (0, 1, 3)],
        [(0, 3, length - 1)],
        [(0, length - 1, length)],
    ]
    outputs: list[list[Tensor]] = [[], []]
    for index, spans in enumerate(steps):
        parts = layer.step(spans, padding=index % 2).split([end - first for _, first, end in spans])
        for (req_index, _, _), part in zip(spans, parts, strict=True):
            outputs[req_index].append(part)
    out, whole = torch.cat(outputs[0] + outputs[1]), [(0, 0, length), (1, 0, 3)]
    expected = DeltaNetLayer(ReferenceOps(ops.device, ops.dtype), delta, lengths).step(whole)
    assert_close("delta_net", out, expected, ops.dtype)
    if (layer.memory[[0, -1]] != 0xFF).any():
        raise AssertionError("a block that no sequence holds was written")
    if ops.exact:  # over the states that the chunks left
        assert_equal("delta_net in one step", layer.step(whole), out)
