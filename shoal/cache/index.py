"""Published pages by key. Every change to them passes through here, and so becomes an event."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Protocol

from shoal.cache.events import EventLog, Removed, Stored, StoredBlock, Updated
from shoal.cache.keys import KeyChain, Label, block_hash, shared_tokens
from shoal.cache.kinds import Kind
from shoal.cache.pool import DEVICE, HOST, Page

_TOKENS = attrgetter("tokens")


def _level(page: Page) -> int:
    return DEVICE if page.on_device else HOST


class Watcher(Protocol):
    def added(self, page: Page) -> None: ...

    def removed(self, page: Page) -> None: ...


class Index:
    """A forest. In a chained group, a page's parent is published for as long as it is, unless that is a root key."""

    def __init__(self, log: EventLog, kind: Kind) -> None:
        self.pages: dict[bytes, Page] = {}
        self.watcher: Watcher | None = None
        self.fresh: deque[Page] | None = None  # if set, it is given each page that is computed here
        self._children: dict[bytes, list[Page]] = {}  # by the parent's key, sorted by tokens
        self._log = log
        self._window_size = kind.window_size
        self._chained = kind.chained

    def dependants(self, key: bytes) -> Sequence[Page]:
        """The children that are of no use without it."""
        return self._children.get(key, ()) if self._chained else ()

    def children(self, key: bytes) -> Sequence[Page]:
        return self._children.get(key, ())

    def closest_child(self, parent: bytes, tokens: bytes) -> tuple[Page | None, int]:
        """The child that starts with the most of `tokens`, and how many. It is next to them in the order."""
        siblings = self.children(parent)
        at = bisect_left(siblings, tokens, key=_TOKENS)
        best, most = None, 0
        for page in siblings[max(at - 1, 0) : at + 1]:
            if (shared := shared_tokens(page.tokens, tokens)) > most:
                best, most = page, shared
        return best, most

    def add(self, page: Page, key: bytes, chain: KeyChain, end: int) -> None:
        """As the page of that chain which ends at that position."""
        page.key, page.root, page.place = key, chain.root, (end - 1) // chain.size
        page.parent, page.tokens = chain.parent(page.place), chain.page(page.place, end)
        page.approximate = chain.approximate_from is not None and page.place >= chain.approximate_from
        if self.fresh is not None:
            self.fresh.append(page)
        self._insert(page)

    def add_labelled(self, page: Page, label: Label) -> None:
        page.key, page.parent, page.root, page.place, page.tokens = label
        self._insert(page)

    def _insert(self, page: Page) -> None:
        self.pages[page.key] = page
        insort(self._children.setdefault(page.parent, []), page, key=_TOKENS)
        if self.watcher:
            self.watcher.added(page)
        self._log.append(self._window_size, self._stored(page))

    def remove(self, leaf: Page) -> None:
        siblings = self._children[leaf.parent]
        if len(siblings) == 1:
            del self._children[leaf.parent]
        else:
            del siblings[bisect_left(siblings, leaf.tokens, key=_TOKENS)]
        del self.pages[leaf.key]
        if self.watcher:
            self.watcher.removed(leaf)
        self._log.append(self._window_size, Removed([block_hash(leaf.key)]))
        leaf.key = b""

    def moved(self, page: Page) -> None:
        """The page has gained or lost its device copy."""
        if page.key:
            levels = (HOST, DEVICE) if page.on_device else (DEVICE, HOST)
            self._log.append(self._window_size, Updated(block_hash(page.key), levels, (page.priority,) * 2))

    def set_priority(self, page: Page, priority: int) -> None:
        if page.key and priority != page.priority:
            change = Updated(block_hash(page.key), (_level(page),) * 2, (page.priority, priority))
            self._log.append(self._window_size, change)
        page.priority = priority

    def descend(self, tops: Sequence[Page]) -> Iterator[Page]:
        """These pages and all below them, depth first."""
        stack = list(tops)
        while stack:
            yield (page := stack.pop())
            stack += self.children(page.key)

    def describe(self, log: EventLog) -> None:
        tops = [page for page in self.pages.values() if page.parent not in self.pages]
        for page in self.descend(tops):
            log.append(self._window_size, self._stored(page))

    def _stored(self, page: Page) -> Stored:
        has_parent = page.parent in self.pages if self._chained else page.place > 0
        block = StoredBlock(block_hash(page.key), page.tokens, _level(page), page.priority)
        return Stored(block_hash(page.parent) if has_parent else None, [block], block_hash(page.root), page.approximate)
