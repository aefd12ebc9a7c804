"""The LoRA adapters of a linear layer's matrix.

Tensor parallelism needs no collective for them. A column-parallel shard has all of A and its own rows of B. A
row-parallel shard has its own columns of A and all of B, so its term is a partial sum like the layer's own.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from operator import attrgetter

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.kernels.ops import RANK_STEP, LoraBatch, Ops
from shoal.worker.layers.linear import Linear, MatrixRun, Projection

LoraWeights = tuple[Tensor, Tensor]  # A and B, as `Ops.load_lora` takes them


def _by_name(projections: Sequence[Projection]) -> list[list[Projection]]:
    """Adjacent projections that are cut from one layer of the checkpoint, and so have one A."""
    return [list(group) for _, group in groupby(projections, attrgetter("name"))]


def slot_sizes(linear: Linear, max_rank: int) -> tuple[int, int]:
    """The values in one slot of a layer, without a backend's padding, and the width of its x @ A.T."""
    rank = max_rank + -max_rank % RANK_STEP
    width, inputs = rank * len(_by_name(linear.projections)), len(range(linear.in_features)[linear.columns])
    return width * inputs + sum(each.num_rows for each in linear.projections) * rank, width


class MatrixAdapters:
    """The adapter slots of one matrix of a loaded linear layer. A call multiplies by the matrix and the adapters."""

    def __init__(
        self, ops: Ops, linear: Linear, run: MatrixRun, slots: int, max_rank: int, batch: Callable[[], LoraBatch]
    ) -> None:
        """`batch` gives the adapters of the rows of the current forward pass."""
        self._ops = ops
        self._matrix = run.matrix
        self._columns = linear.columns
        self._batch = batch
        self._groups = _by_name(linear.projections[run.projections])
        self._sizes = [sum(each.num_rows for each in group) for group in self._groups]
        self.lora = ops.allocate_lora(run.matrix, self._sizes, slots, max_rank)
        self.shapes = {first.name: (first.out_features, linear.in_features) for first, *_ in self._groups}

    def select(self, modules: Mapping[str, tuple[Tensor, Tensor]]) -> LoraWeights | None:
        """This shard's part of an adapter, given its whole A and B by layer; or None if it leaves this matrix alone."""
        if not (ranks := [len(modules[name][0]) for name in self.shapes if name in modules]):
            return None
        rank, like = max(ranks), next(iter(modules.values()))[0]
        a, b = like.new_zeros(len(self._groups), rank, self._matrix.inputs), like.new_zeros(self._matrix.rows, rank)
        for group, own_a, own_b in zip(self._groups, a, b.split(self._sizes), strict=True):
            if group[0].name in modules:
                whole_a, whole_b = modules[group[0].name]
                own_a[: len(whole_a)] = whole_a[:, self._columns]
                own_b[:] = F.pad(torch.cat([whole_b[each.index] for each in group]), (0, rank - len(whole_a)))
        return a, b

    def load(self, slot: int, weights: LoraWeights | None) -> None:
        """Queue the copy of what `select` gave into a slot. Steps that were launched earlier still see the old one."""
        self._ops.load_lora(self.lora, slot, weights and (self._upload(weights[0]), self._upload(weights[1])))

    def _upload(self, values: Tensor) -> Tensor:
        return self._ops.runtime.upload(values.view(torch.uint8).numpy(), np.uint8).view(values.dtype)

    def __call__(self, x: Tensor, out: Tensor) -> None:
        self._ops.lora_linear(x, self._matrix, self.lora, self._batch(), out)
