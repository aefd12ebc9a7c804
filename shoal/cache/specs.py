"""The kinds of layer, told apart by the blocks that they need in order to go on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class FullAttention:
    """Every block so far, of keys and values or of latents."""

    window_size: int
    chained: ClassVar[bool] = True  # a block is of no use without all before it

    def required_blocks(self, blocks: int) -> Sequence[int]:
        """The blocks that must be present in order to continue after the first `blocks`."""
        return range(blocks)


@dataclass(frozen=True)
class SlidingWindow:
    """The first blocks, which hold the sinks, and the latest."""

    window_size: int
    sink_blocks: int
    recent_blocks: int
    most_blocks: int  # that a request holds at once: those, and the ones that steps in flight write
    chained: ClassVar[bool] = False

    @classmethod
    def of(cls, window: int, sinks: int, tokens_per_block: int, tokens_in_flight: int) -> "SlidingWindow":
        sink, recent, fresh = (-(-tokens // tokens_per_block) for tokens in (sinks, window - 1, tokens_in_flight))
        return cls(window, sink, recent, sink + recent + fresh + 1)

    @property
    def least_blocks(self) -> int:
        """With which a request can go on for ever."""
        return self.sink_blocks + self.recent_blocks + 1

    def required_blocks(self, blocks: int) -> Sequence[int]:
        first = blocks - self.recent_blocks
        return range(blocks) if first <= self.sink_blocks else [*range(self.sink_blocks), *range(first, blocks)]


@dataclass(frozen=True)
class Recurrent:
    """One snapshot, at exactly the position from which it goes on. It has the key of a block that ends there."""

    window_size: ClassVar[int] = 0
    chained: ClassVar[bool] = False

    def required_blocks(self, blocks: int) -> Sequence[int]:
        return range(max(blocks - 1, 0), blocks)


@dataclass(frozen=True)
class CrossAttention:
    """All the blocks of an encoder's input, each of which depends on the whole of it."""

    window_size: ClassVar[int] = -1
    chained: ClassVar[bool] = True


TokenCacheSpec = FullAttention | SlidingWindow
CacheSpec = TokenCacheSpec | Recurrent | CrossAttention


def hits(
    kinds: Sequence[TokenCacheSpec], present: Callable[[int, int], bool], candidates: Sequence[int]
) -> Iterator[int]:
    """Those numbers of blocks after which every group can continue, given `present(group, block)`.

    That is an intersection, not the least of each group's longest hit: a group that can continue at 8 may
    be unable to at 6.
    """
    for blocks in candidates:
        # The last block is the likeliest to be missing, and in a chain it vouches for the rest.
        needed = (range(max(blocks - 1, 0), blocks) if kind.chained else kind.required_blocks(blocks) for kind in kinds)
        if all(present(group, block) for group, each in enumerate(needed) for block in reversed(each)):
            yield blocks
