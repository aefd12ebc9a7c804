"""The kinds of layer, told apart by the pages that they need in order to go on."""

from collections.abc import Callable, Sequence
from typing import Protocol


class Kind(Protocol):
    @property
    def window_size(self) -> int: ...

    def needs(self, pages: int) -> Sequence[int]:
        """The pages that must be present in order to continue after the first `pages`."""


class FullAttention:
    def __init__(self, max_model_len: int) -> None:
        self.window_size = max_model_len

    def needs(self, pages: int) -> Sequence[int]:
        return range(pages)


def longest_hit(kinds: Sequence[Kind], present: Callable[[int, int], bool], limit: int) -> int:
    """The most pages, up to `limit`, after which every group can continue, given `present(group, page)`.

    That is an intersection, not the least of each group's longest hit: a group that can continue at 8 may
    be unable to at 6.
    """
    for pages in range(limit, 0, -1):
        # The last page is the likeliest to be missing, which keeps the search linear.
        if all(present(group, i) for group, kind in enumerate(kinds) for i in reversed(kind.needs(pages))):
            return pages
    return 0
