"""One cache group's committed blocks, by hash and by parent. Every change to them is logged as a KV event."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Protocol

from shoal.cache.events import EventLog, Removed, Stored, StoredBlock, Updated
from shoal.cache.hashing import BlockMeta, HashChain, common_prefix_length, short_hash
from shoal.cache.pool import DEVICE, HOST, Block
from shoal.cache.specs import CacheSpec

_TOKENS = attrgetter("tokens")


def _best_tier(block: Block) -> int:
    return DEVICE if block.on_device else HOST


class TreeListener(Protocol):
    """An observer of the blocks that enter and leave a prefix tree."""

    def added(self, block: Block, is_imported: bool) -> None:
        """Note a new block, which was computed here unless `is_imported`."""

    def removed(self, block: Block) -> None:
        """Note that a block has left its last tier."""


class PrefixTree:
    """The committed blocks of one cache group, as a forest with one root hash for each cache salt.

    Where the group's spec `needs_ancestors`, a block's parent stays in the tree for as long as the block does.
    """

    def __init__(self, log: EventLog, spec: CacheSpec) -> None:
        self.blocks: dict[bytes, Block] = {}  # by hash, oldest first
        self._children: dict[bytes, list[Block]] = {}  # by the parent's hash, sorted by tokens
        self._listeners: list[TreeListener] = []
        self._log = log
        self._window_size = spec.window_size
        self._needs_ancestors = spec.needs_ancestors

    def subscribe(self, listener: TreeListener) -> None:
        self._listeners.append(listener)

    def children(self, block_hash: bytes) -> Sequence[Block]:
        return self._children.get(block_hash, ())

    def dependants(self, block_hash: bytes) -> Sequence[Block]:
        """Return the children of a block that would be useless without it."""
        return self._children.get(block_hash, ()) if self._needs_ancestors else ()

    def closest_child(self, parent_hash: bytes, tokens: bytes) -> tuple[Block | None, int]:
        """Return the child that shares the longest prefix with `tokens`, and that prefix's length."""
        siblings = self.children(parent_hash)
        at = bisect_left(siblings, tokens, key=_TOKENS)
        best, longest = None, 0
        for block in siblings[max(at - 1, 0) : at + 1]:  # in sorted order, it is one of the two neighbours
            if (length := common_prefix_length(block.tokens, tokens)) > longest:
                best, longest = block, length
        return best, longest

    def add(self, block: Block, block_hash: bytes, chain: HashChain, end: int) -> None:
        """Commit a block that was computed here, as the chain's block that ends at position `end`."""
        index, first_approximate = (end - 1) // chain.tokens_per_block, chain.first_approximate_block
        block.hash, block.root_hash, block.block_index = block_hash, chain.root_hash, index
        block.parent_hash, block.tokens = chain.parent_hash(index), chain.block_tokens(index, end)
        block.lora_name, block.cache_salt = chain.lora_name, chain.cache_salt
        block.approximate = first_approximate is not None and index >= first_approximate
        self._insert(block, is_imported=False)

    def add_imported(self, block: Block, meta: BlockMeta) -> None:
        """Commit a block whose content comes from a peer or from the external store."""
        block.hash, block.parent_hash, block.root_hash, block.block_index, block.tokens = meta[:5]
        block.lora_name, block.cache_salt = meta.lora_name, meta.cache_salt
        self._insert(block, is_imported=True)

    def _insert(self, block: Block, *, is_imported: bool) -> None:
        self.blocks[block.hash] = block
        insort(self._children.setdefault(block.parent_hash, []), block, key=_TOKENS)
        for listener in self._listeners:
            listener.added(block, is_imported)
        self._log.append(self._window_size, self._stored_event(block))

    def remove(self, block: Block) -> None:
        """Remove a block and clear its hash. If the spec `needs_ancestors`, the block must have no children."""
        siblings = self._children[block.parent_hash]
        if len(siblings) == 1:
            del self._children[block.parent_hash]
        else:
            del siblings[bisect_left(siblings, block.tokens, key=_TOKENS)]
        del self.blocks[block.hash]
        for listener in self._listeners:
            listener.removed(block)
        self._log.append(self._window_size, Removed([short_hash(block.hash)]))
        block.hash = b""

    def log_tier_change(self, block: Block) -> None:
        """Log that a block has just gained or lost its device copy."""
        if block.hash:
            tiers = (HOST, DEVICE) if block.on_device else (DEVICE, HOST)
            self._log.append(self._window_size, Updated(short_hash(block.hash), tiers, (block.priority,) * 2))

    def set_priority(self, block: Block, priority: int) -> None:
        """Change the retention priority of a block, which must not be in an eviction queue."""
        if block.hash and priority != block.priority:
            change = Updated(short_hash(block.hash), (_best_tier(block),) * 2, (block.priority, priority))
            self._log.append(self._window_size, change)
        block.priority = priority

    def subtrees(self, tops: Sequence[Block]) -> Iterator[Block]:
        """Yield these blocks and all their descendants, each parent before its children."""
        stack = list(tops)
        while stack:
            yield (block := stack.pop())
            stack += self.children(block.hash)

    def write_snapshot(self, log: EventLog) -> None:
        """Append to a log the events from which a reader can rebuild the whole tree."""
        tops = [block for block in self.blocks.values() if block.parent_hash not in self.blocks]
        for block in self.subtrees(tops):
            log.append(self._window_size, self._stored_event(block))

    def _stored_event(self, block: Block) -> Stored:
        has_parent = block.parent_hash in self.blocks if self._needs_ancestors else block.block_index > 0
        parent_hash = short_hash(block.parent_hash) if has_parent else None
        stored = StoredBlock(short_hash(block.hash), block.tokens, _best_tier(block), block.priority)
        scope = short_hash(block.root_hash)
        return Stored(parent_hash, [stored], scope, block.approximate, block.lora_name, block.cache_salt)
