"""Cache specs: what each kind of layer keeps of a sequence, and so which blocks it needs in order to continue one.

Layers with equal specs form one cache group. Every spec has two attributes:

- `window_size` identifies its group in KV events and in the status, as in TensorRT-LLM.
- `needs_ancestors` says that a block is useless without all the blocks before it, which constrains eviction.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class FullAttention:
    """The spec of layers that attend to every earlier token, through keys and values or through MLA's latents."""

    window_size: int  # the longest request
    needs_ancestors: ClassVar[bool] = True

    def required_blocks(self, num_blocks: int) -> Sequence[int]:
        """Return the indices of the blocks that must be cached in order to continue after the first `num_blocks`."""
        return range(num_blocks)


@dataclass(frozen=True)
class SlidingWindow:
    """The spec of sliding-window layers, which keep the latest blocks, and the first ones if there are sink tokens."""

    window_size: int
    sink_blocks: int
    recent_blocks: int
    max_blocks: int  # that a request holds at once: sinks, recent blocks, and those that steps in flight write
    needs_ancestors: ClassVar[bool] = False

    @classmethod
    def of(cls, window: int, sinks: int, tokens_per_block: int, tokens_in_flight: int) -> "SlidingWindow":
        """Return the spec for these sizes, all in tokens."""
        sink, recent, new = (-(-tokens // tokens_per_block) for tokens in (sinks, window - 1, tokens_in_flight))
        return cls(window, sink, recent, sink + recent + new + 1)

    @property
    def min_blocks(self) -> int:
        """The fewest blocks with which a request of any length can run."""
        return self.sink_blocks + self.recent_blocks + 1

    def required_blocks(self, num_blocks: int) -> Sequence[int]:
        """Return the indices of the blocks that must be cached in order to continue after the first `num_blocks`."""
        first = num_blocks - self.recent_blocks
        return range(num_blocks) if first <= self.sink_blocks else [*range(self.sink_blocks), *range(first, num_blocks)]


@dataclass(frozen=True)
class Recurrent:
    """The spec of linear-attention layers, whose block is a fixed-size state.

    A sequence can continue only from a snapshot of the state at exactly that position. A snapshot has the hash of the
    token block that ends there.
    """

    window_size: ClassVar[int] = 0
    needs_ancestors: ClassVar[bool] = False

    def required_blocks(self, num_blocks: int) -> Sequence[int]:
        """Return the index of the snapshot that must be cached in order to continue after the first `num_blocks`."""
        return range(max(num_blocks - 1, 0), num_blocks)


@dataclass(frozen=True)
class CrossAttention:
    """The spec of cross-attention layers, which need every block of the encoder's input."""

    window_size: ClassVar[int] = -1
    needs_ancestors: ClassVar[bool] = True


TokenCacheSpec = FullAttention | SlidingWindow  # those with a block for every `tokens_per_block` of the sequence
CacheSpec = TokenCacheSpec | Recurrent | CrossAttention


def prefix_hits(
    specs: Sequence[TokenCacheSpec], is_cached: Callable[[int, int], bool], candidates: Sequence[int]
) -> Iterator[int]:
    """Yield those candidate numbers of blocks after which every group can continue.

    `is_cached` takes a group's position in `specs` and a block index. The result is an intersection, not the least of
    each group's longest hit: a sliding window that can continue after 8 blocks may be unable to after 6.
    """
    for num_blocks in candidates:
        # The last block is the likeliest to be missing. Where blocks need their ancestors, it implies all the others.
        last = range(max(num_blocks - 1, 0), num_blocks)
        required = (last if spec.needs_ancestors else spec.required_blocks(num_blocks) for spec in specs)
        if all(is_cached(group, index) for group, indices in enumerate(required) for index in reversed(indices)):
            yield num_blocks
