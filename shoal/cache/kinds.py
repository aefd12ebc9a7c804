"""The kinds of layer, told apart by the pages that they need in order to go on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class FullAttention:
    """Every page so far, of keys and values or of latents."""

    window_size: int
    chained: ClassVar[bool] = True  # a page is of no use without all before it

    def needs(self, pages: int) -> Sequence[int]:
        """The pages that must be present in order to continue after the first `pages`."""
        return range(pages)


@dataclass(frozen=True)
class SlidingWindow:
    """The first pages, which hold the sinks, and the latest."""

    window_size: int
    sink_pages: int
    recent_pages: int
    most_pages: int  # that a request holds at once: those, and the ones that steps in flight write
    chained: ClassVar[bool] = False

    @classmethod
    def of(cls, window: int, sinks: int, tokens_per_block: int, tokens_in_flight: int) -> "SlidingWindow":
        sink, recent, fresh = (-(-tokens // tokens_per_block) for tokens in (sinks, window - 1, tokens_in_flight))
        return cls(window, sink, recent, sink + recent + fresh + 1)

    @property
    def least_pages(self) -> int:
        """With which a request can go on for ever."""
        return self.sink_pages + self.recent_pages + 1

    def needs(self, pages: int) -> Sequence[int]:
        first = pages - self.recent_pages
        return range(pages) if first <= self.sink_pages else [*range(self.sink_pages), *range(first, pages)]


@dataclass(frozen=True)
class Recurrent:
    """One snapshot, at exactly the position from which it goes on. It has the key of a page that ends there."""

    window_size: ClassVar[int] = 0
    chained: ClassVar[bool] = False

    def needs(self, pages: int) -> Sequence[int]:
        return range(max(pages - 1, 0), pages)


@dataclass(frozen=True)
class CrossAttention:
    """All the pages of an encoder's input, each of which depends on the whole of it."""

    window_size: ClassVar[int] = -1
    chained: ClassVar[bool] = True


TokenKind = FullAttention | SlidingWindow
Kind = TokenKind | Recurrent | CrossAttention


def hits(kinds: Sequence[TokenKind], present: Callable[[int, int], bool], candidates: Sequence[int]) -> Iterator[int]:
    """Those numbers of pages after which every group can continue, given `present(group, page)`.

    That is an intersection, not the least of each group's longest hit: a group that can continue at 8 may
    be unable to at 6.
    """
    for pages in candidates:
        # The last page is the likeliest to be missing, and in a chain it vouches for the rest.
        needed = (range(max(pages - 1, 0), pages) if kind.chained else kind.needs(pages) for kind in kinds)
        if all(present(group, page) for group, each in enumerate(needed) for page in reversed(each)):
            yield pages
