"""What a model keeps of a sequence. This is all that the cache and the runner know about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from shoal.kernels.ops import ForwardBatch, PagedKvCache, RecurrentStateCache


@dataclass(frozen=True)
class AttentionCacheSpec:
    """Something for each token: keys and values, or with one half, a latent."""

    heads: int
    head_dim: int
    halves: int = 2
    window: int | None = None
    cross: bool = False  # the tokens are the encoder's


@dataclass(frozen=True)
class StateCacheSpec:
    """A state of fixed size."""

    convolution: tuple[int, int]  # kernel - 1, channels
    recurrent: tuple[int, int, int]  # value heads, key size, value size


LayerCacheSpec = AttentionCacheSpec | StateCacheSpec
LayerCache = PagedKvCache | RecurrentStateCache


class Model(Protocol):
    """A `cache` has one view for each of its spec's needs, in their order. Methods that take one call only ops."""

    hidden_states: Tensor  # [max_rows, hidden], as `forward` leaves them
    kv_scales: Sequence[tuple[float, float]]  # for each need: the checkpoint's, else ones

    def forward(self, tokens: Tensor, batch: ForwardBatch, cache: Sequence[LayerCache]) -> None: ...

    def logits(self, hidden_states: Tensor, out: Tensor) -> None: ...

    def encode(self, tokens: Tensor, batch: ForwardBatch, cache: Sequence[LayerCache]) -> None:
        """Fill the cross blocks from whole inputs. Their `lengths` are set already."""

    def rope_shift(self, cache_spec: int, distance: int) -> Tensor:
        """What `Ops.shift` takes in order to move that need's keys by so many positions, either way."""
