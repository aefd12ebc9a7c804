"""The embedding table and the LM head, whose vocabulary is divided among the tensor-parallel shards."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shoal.errors import ConfigError
from shoal.worker.distributed.parallel_config import SINGLE_PROCESS
from shoal.worker.layers.context import Buffer, LayerContext
from shoal.worker.layers.linear import Linear, Projection
from shoal.worker.layers.matrix import MatrixWeight
from shoal.worker.layers.quant.method import UNQUANTIZED, MatrixShape, WeightSlice
from shoal.worker.loading.weights import WeightSource


def _vocab_range(tp_rank: int, tp_size: int, vocab_size: int) -> range:
    """The token ids that a shard holds. All shards hold equally many, so the last may overlap the one before it."""
    length = -(-vocab_size // tp_size)
    start = min(tp_rank * length, vocab_size - length)
    return range(start, start + length)


def _are_equal(first: Tensor | None, second: Tensor | None) -> bool:
    """Whether two tensors have the same values, whatever their types. Only a few rows are converted at a time."""
    if first is None or second is None or first.shape != second.shape:
        return False
    return all(torch.equal(a.float(), b.float()) for a, b in zip(first.split(1024), second.split(1024), strict=True))


class VocabParallelEmbedding(MatrixWeight):
    """The embedding table. Each shard looks up the tokens that it holds, and an all-reduce combines them.

    The checkpoint may store it under any of `names`. It is always dequantised, because rows are read from it directly.
    `lookup_only` says that no LM head will share it.
    """

    def __init__(
        self,
        context: LayerContext,
        names: Sequence[str],
        vocab_size: int,
        hidden_size: int,
        scale: float = 1.0,
        *,
        lookup_only: bool = False,
    ) -> None:
        self._token_ids = _vocab_range(context.tp_rank, context.tp_size, vocab_size)
        super().__init__(context, names[0], MatrixShape(len(self._token_ids), hidden_size, lookup_only=lookup_only))
        self.vocab_size = vocab_size
        self.hidden_size = hidden_size
        self._names = names
        self._scale = scale
        self._tp_group = context.groups.tp
        if context.groups.parallel != SINGLE_PROCESS:  # an all-reduce in rank order gathers every shard's output
            context.workspace.reserve(Buffer.COLLECTIVE_SCRATCH, (context.tp_size + 1) * hidden_size)

    def name_in(self, source: WeightSource) -> str:
        """The name of the table's tensor in this checkpoint."""
        return next((name for name in self._names if self._is_in(source, f"{name}.weight")), self.name) + ".weight"

    def load(self, source: WeightSource) -> None:
        own = WeightSlice(slice(self._token_ids.start, self._token_ids.stop))
        weight = self._read(source, self.name_in(source), (self.vocab_size, self.hidden_size)).shard(own)
        self._write([weight.dequantized()])

    def __call__(self, input_ids: Tensor, out: Tensor) -> None:
        """out [num_tokens, hidden_size] float32 = the tokens' embeddings, times the scale."""
        if self._tp_group.size == 1:
            return self._ops.embed(input_ids, self.matrix, out, self._scale)
        own = self._token_ids
        self._ops.embed((input_ids - own.start).clamp_(0, len(own) - 1), self.matrix, out, self._scale)
        out.masked_fill_((input_ids // len(own) != self._tp_group.rank)[:, None], 0)
        self._tp_group.all_reduce(out, in_rank_order=self._ops.exact)


class ParallelLmHead(Linear):
    """The LM head. Each shard computes the logits of the tokens that it holds, and an all-gather joins them.

    A `tied` head uses the embedding's matrix, unless the checkpoint has a head that differs from it: fine-tuning leaves
    such checkpoints, and transformers loads their head too. With `tied=None` a head is tied if the checkpoint has none.
    """

    takes_adapters = False

    def __init__(self, context: LayerContext, name: str, embedding: VocabParallelEmbedding, tied: bool | None) -> None:
        vocab_size, tp_size = embedding.vocab_size, context.tp_size
        self._token_ids = [_vocab_range(tp_rank, tp_size, vocab_size) for tp_rank in range(tp_size)]
        projection = Projection(name, vocab_size, self._token_ids[context.tp_rank])
        super().__init__(context, [projection], embedding.hidden_size)
        self._embedding = embedding
        self._tied = tied
        self._tp_group = context.groups.tp

    @property
    def nbytes(self) -> int:
        return 0 if self._tied else super().nbytes

    def is_missing_from(self, source: WeightSource) -> bool:
        """Whether the head needs a matrix of its own, and the checkpoint has none."""
        return self._tied is False and not self._is_in(source, f"{self.name}.weight")

    def _is_tied_in(self, source: WeightSource) -> bool:
        name = f"{self.name}.weight"
        if self._tied is None:
            return not self._is_in(source, name)
        if not self._tied or source.is_dummy or not self._is_in(source, name):
            return self._tied
        return _are_equal(source.find(name), source.find(self._embedding.name_in(source)))

    def load(self, source: WeightSource) -> None:
        tied = self._is_tied_in(source)
        if self._matrix is not None and tied != (self._matrix is self._embedding.matrix):
            raise ConfigError(f"{self.name} cannot be replaced in place: only one of the checkpoints ties it")
        if tied:
            self.quant_method, self._matrix = UNQUANTIZED, self._embedding.matrix
        else:
            super().load(source)

    def __call__(self, x: Tensor, out: Tensor) -> None:
        """out [num_tokens, vocab_size] float32 = the logits, on every shard."""
        if self._tp_group.size == 1:
            return super().__call__(x, out)
        super().__call__(x, own := out.new_empty(len(x), self.out_features))
        for token_ids, logits in zip(self._token_ids, self._tp_group.all_gather(own), strict=True):
            out[:, token_ids.start : token_ids.stop] = logits
