"""Published blocks by key. Every change to them passes through here, and so becomes an event."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Protocol

from shoal.cache.events import EventLog, Removed, Stored, StoredBlock, Updated
from shoal.cache.hashing import BlockMeta, HashChain, shared_tokens, short_hash
from shoal.cache.pool import DEVICE, HOST, Block
from shoal.cache.specs import CacheSpec

_TOKENS = attrgetter("tokens")


def _level(block: Block) -> int:
    return DEVICE if block.on_device else HOST


class Watcher(Protocol):
    def added(self, block: Block) -> None: ...

    def removed(self, block: Block) -> None: ...


class BlockIndex:
    """A forest. In a chained group, a block's parent is published for as long as it is, unless that is a root key."""

    def __init__(self, log: EventLog, kind: CacheSpec) -> None:
        self.blocks: dict[bytes, Block] = {}
        self.watcher: Watcher | None = None
        self.fresh: deque[Block] | None = None  # if set, it is given each block that is computed here
        self._children: dict[bytes, list[Block]] = {}  # by the parent's key, sorted by tokens
        self._log = log
        self._window_size = kind.window_size
        self._chained = kind.chained

    def dependants(self, key: bytes) -> Sequence[Block]:
        """The children that are of no use without it."""
        return self._children.get(key, ()) if self._chained else ()

    def children(self, key: bytes) -> Sequence[Block]:
        return self._children.get(key, ())

    def closest_child(self, parent: bytes, tokens: bytes) -> tuple[Block | None, int]:
        """The child that starts with the most of `tokens`, and how many. It is next to them in the order."""
        siblings = self.children(parent)
        at = bisect_left(siblings, tokens, key=_TOKENS)
        best, most = None, 0
        for block in siblings[max(at - 1, 0) : at + 1]:
            if (shared := shared_tokens(block.tokens, tokens)) > most:
                best, most = block, shared
        return best, most

    def add(self, block: Block, key: bytes, chain: HashChain, end: int) -> None:
        """As the block of that chain which ends at that position."""
        block.key, block.root, block.place = key, chain.root, (end - 1) // chain.size
        block.parent, block.tokens = chain.parent(block.place), chain.block(block.place, end)
        block.approximate = chain.approximate_from is not None and block.place >= chain.approximate_from
        if self.fresh is not None:
            self.fresh.append(block)
        self._insert(block)

    def add_labelled(self, block: Block, label: BlockMeta) -> None:
        block.key, block.parent, block.root, block.place, block.tokens = label
        self._insert(block)

    def _insert(self, block: Block) -> None:
        self.blocks[block.key] = block
        insort(self._children.setdefault(block.parent, []), block, key=_TOKENS)
        if self.watcher:
            self.watcher.added(block)
        self._log.append(self._window_size, self._stored(block))

    def remove(self, leaf: Block) -> None:
        siblings = self._children[leaf.parent]
        if len(siblings) == 1:
            del self._children[leaf.parent]
        else:
            del siblings[bisect_left(siblings, leaf.tokens, key=_TOKENS)]
        del self.blocks[leaf.key]
        if self.watcher:
            self.watcher.removed(leaf)
        self._log.append(self._window_size, Removed([short_hash(leaf.key)]))
        leaf.key = b""

    def moved(self, block: Block) -> None:
        """The block has gained or lost its device copy."""
        if block.key:
            levels = (HOST, DEVICE) if block.on_device else (DEVICE, HOST)
            self._log.append(self._window_size, Updated(short_hash(block.key), levels, (block.priority,) * 2))

    def set_priority(self, block: Block, priority: int) -> None:
        if block.key and priority != block.priority:
            change = Updated(short_hash(block.key), (_level(block),) * 2, (block.priority, priority))
            self._log.append(self._window_size, change)
        block.priority = priority

    def descend(self, tops: Sequence[Block]) -> Iterator[Block]:
        """These blocks and all below them, depth first."""
        stack = list(tops)
        while stack:
            yield (block := stack.pop())
            stack += self.children(block.key)

    def describe(self, log: EventLog) -> None:
        tops = [block for block in self.blocks.values() if block.parent not in self.blocks]
        for block in self.descend(tops):
            log.append(self._window_size, self._stored(block))

    def _stored(self, block: Block) -> Stored:
        has_parent = block.parent in self.blocks if self._chained else block.place > 0
        stored = StoredBlock(short_hash(block.key), block.tokens, _level(block), block.priority)
        return Stored(
            short_hash(block.parent) if has_parent else None, [stored], short_hash(block.root), block.approximate
        )
