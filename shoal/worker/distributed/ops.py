"""The loader and the ops that a shard's model is given. They are its backend's own, but for a few collectives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shoal.kernels.ops import Matrix, Ops, SamplingBatch
from shoal.worker.distributed.groups import ProcessGroups
from shoal.worker.distributed.parallel_config import ParallelConfig
from shoal.worker.loading.loader import Loader, Part
from shoal.worker.loading.sharded_weights import VOCABULARY, WAY_OUT, vocabulary_of


@dataclass(frozen=True)
class _WayOut(Matrix):
    """Its outputs are this shard's term of a sum."""


@dataclass(frozen=True)
class _Words(Matrix):
    """This shard's part of the vocabulary."""

    vocabulary: int = 0


class ShardedLoader:
    def __init__(self, loader: Loader, parallel: ParallelConfig) -> None:
        self._loader = loader
        self._parallel = parallel

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def _own_words(self, vocabulary: int) -> int:
        return len(vocabulary_of(self._parallel.tp_rank, self._parallel.tp_size, vocabulary))

    def matrix(self, *parts: Part, **options: Any) -> Matrix:
        if VOCABULARY.search(parts[0].name):
            own = replace(parts[0], rows=self._own_words(parts[0].rows))
            return _Words(**vars(self._loader.matrix(own, **options)), vocabulary=parts[0].rows)
        matrix = self._loader.matrix(*parts, **options)
        return _WayOut(**vars(matrix)) if WAY_OUT.search(parts[0].name) else matrix

    def embedding(self, name: str, vocabulary: int, hidden: int) -> Matrix:
        self._loader.reserve("gathered", (self._parallel.tp_size + 1) * hidden)
        return _Words(**vars(self._loader.embedding(name, self._own_words(vocabulary), hidden)), vocabulary=vocabulary)

    def experts(self, at: str, count: int, hidden: int, wide: int) -> tuple[Matrix, Matrix]:
        return self._loader.experts(at, count // self._parallel.ep_size, hidden, wide)

    def reserve(self, role: str, width: int) -> None:
        """Every rank's rows may come to this one's experts, and its own are copied on their way out and back."""
        self._loader.reserve(role, width * (self._parallel.ep_size + 2 if self._parallel.ep_size > 1 else 1))


class ShardedOps:
    """A layer's terms are summed when a norm next reads them, so a shared expert's go with the routed ones'."""

    def __init__(self, ops: Ops, groups: ProcessGroups) -> None:
        self._ops = ops
        self._shards = groups.tp
        self._ranks = groups.ep
        self._term: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def capture_sizes(self, max_rows: int) -> Sequence[int]:
        """The C core's programs hold no collectives, and an exchange of tokens reads its sizes on the host."""
        return self._ops.capture_sizes(max_rows) if self._ops.device.type == "cuda" and self._ranks.size == 1 else ()

    def _sum(self) -> None:
        if self._term is not None and self._shards.size > 1:
            self._shards.sum(self._term, in_order=self._ops.exact)
        self._term = None

    def add_rms_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float, out: Tensor) -> None:
        self._sum()
        self._ops.add_rms_norm(residual, delta, weight, eps, out)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> None:
        self._sum()
        self._ops.rms_norm(x, weight, eps)

    def embed(self, tokens: Tensor, table: _Words, out: Tensor, scale: float = 1.0) -> None:
        own = vocabulary_of(self._shards.index, self._shards.size, table.vocabulary)
        self._ops.embed((tokens - own.start).clamp_(0, len(own) - 1), table, out, scale)
        self._term = out.masked_fill_((tokens // len(own) != self._shards.index)[:, None], 0)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        if isinstance(matrix, _Words) and self._shards.size > 1:
            self._ops.linear(x, matrix, own := out.new_empty(len(x), matrix.outputs))
            for shard, logits in enumerate(self._shards.gather(own)):
                words = vocabulary_of(shard, self._shards.size, matrix.vocabulary)
                out[:, words.start : words.stop] = logits
        else:
            self._ops.linear(x, matrix, out)
        if isinstance(matrix, _WayOut):
            self._term = out

    def sample(self, logits: Tensor, draw: SamplingBatch, out: Tensor) -> None:
        """Shards on unlike hardware might not draw alike."""
        if not self._shards.index:
            self._ops.sample(logits, draw, out)
        if self._shards.size > 1:
            self._shards.broadcast(out)

    def experts(
        self, x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Matrix, down: Matrix, out: Tensor, *, add: bool
    ) -> None:
        self._term = out
        if self._ranks.size == 1:
            return self._ops.experts(x, chosen, weights, gate_up, down, out, add=add)
        total = out.float() if add else torch.zeros_like(out, dtype=torch.float32)
        for update, weight in zip(self._visit(x, chosen, gate_up, down).unbind(1), weights.unbind(1), strict=True):
            total += update * weight[:, None]  # in the experts' order, wherever they are
        out.copy_(total)

    def _visit(self, x: Tensor, chosen: Tensor, gate_up: Matrix, down: Matrix) -> Tensor:
        """[rows, chosen, hidden]: each row goes to each of its experts, and what they make of it comes back."""
        ranks, held, visits = self._ranks, len(down.data), chosen.flatten()
        order = visits.argsort()  # by expert, and so by rank
        leaving = visits.bincount(minlength=ranks.size * held).view(ranks.size, held)
        arriving = ranks.exchange(leaving, [1] * ranks.size, [1] * ranks.size)
        sent, received = torch.stack((leaving, arriving)).sum(2).tolist()
        rows = ranks.exchange(x[order // chosen.shape[1]], sent, received)
        updates = torch.empty_like(rows)
        if len(rows):
            numbers = torch.arange(held, dtype=torch.int32, device=x.device).repeat(ranks.size)
            numbers = numbers.repeat_interleave(arriving.flatten(), output_size=len(rows))[:, None]
            whole = torch.ones_like(numbers, dtype=torch.float32)
            self._ops.experts(rows, numbers, whole, gate_up, down, updates, add=False)
        return ranks.exchange(updates, received, sent)[order.argsort()].view(*chosen.shape, -1)
