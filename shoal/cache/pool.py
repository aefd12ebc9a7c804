"""A KV block's bookkeeping, and one tier's pool of block ids with its eviction order."""

from collections import OrderedDict
from typing import Final

from shoal.request import DEFAULT_RETENTION

# The tiers that a worker owns. They index `Block.ids` and `CacheGroup.pools`, and are `cache_level` in KV events.
DEVICE: Final = 0
HOST: Final = 1

NO_BLOCK: Final = -1  # the id of a block in a tier that has no copy of it
MAX_PRIORITY: Final = 100


class Block:
    """One block of KV data, which may have a copy in each tier.

    A block is *private* to one lease until it is committed. Then it has a `hash`, and other requests can hit it.
    """

    __slots__ = (
        *("approximate", "block_index", "cache_salt", "copying_to", "duration_ms", "expires_at", "hash", "hits", "ids"),
        *("lora_name", "parent_hash", "priority", "ref_count", "root_hash", "tokens"),
    )

    def __init__(self, device_block_id: int) -> None:
        self.ids = [device_block_id, NO_BLOCK]  # by tier
        self.hash = self.parent_hash = self.root_hash = self.tokens = b""
        self.block_index = 0  # within its sequence
        self.lora_name: str | None = None
        self.cache_salt: str | None = None
        self.approximate = False  # it holds or follows moved tokens: see `runs.py`
        self.ref_count = self.hits = 0
        # The tier to which it is being copied. Both ids are pinned until the copy ends, and that tier's is not valid.
        self.copying_to: int | None = None
        # Its retention: `priority` falls back to the default `duration_ms` after its release, at `expires_at`.
        self.priority = DEFAULT_RETENTION
        self.duration_ms: int | None = None
        self.expires_at: float | None = None

    @property
    def on_device(self) -> bool:
        """Whether a step can read the block now."""
        return self.ids[DEVICE] != NO_BLOCK and self.copying_to != DEVICE

    @property
    def referenced_on_device(self) -> bool:
        """Whether the block already counts against the device pool, so that one more reference costs no room."""
        return self.ref_count > 0 and self.ids[DEVICE] != NO_BLOCK

    @property
    def idle(self) -> bool:
        """Whether no lease references the block and no copy pins it, so that it may be evicted."""
        return not self.ref_count and self.copying_to is None


class BlockPool:
    """One tier's free block ids, and its queue of evictable blocks: lowest priority first, then least recently used.

    Every operation takes constant time.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.free_block_ids = list(range(capacity - 1, -1, -1))  # a stack, so that untouched memory stays untouched
        self._queues: dict[int, OrderedDict[Block, None]] = {}  # by priority

    def __contains__(self, block: Block) -> bool:
        return block in self._queues.get(block.priority, ())

    def enqueue(self, block: Block, *, first: bool = False) -> None:
        """Queue a block for eviction, as the last of its priority or as the first."""
        queue = self._queues.get(block.priority)
        if queue is None:
            queue = self._queues[block.priority] = OrderedDict()
        queue[block] = None
        queue.move_to_end(block, last=not first)

    def dequeue(self, block: Block) -> None:
        """Take a block off the eviction queue, if it is there."""
        queue = self._queues.get(block.priority)
        if queue is not None:
            queue.pop(block, None)
            if not queue:
                del self._queues[block.priority]

    def pop(self, max_priority: int = MAX_PRIORITY) -> Block | None:
        """Take the next block to evict off the queue, unless its priority is above `max_priority`."""
        if not self._queues or (priority := min(self._queues)) > max_priority:
            return None
        queue = self._queues[priority]
        block, _ = queue.popitem(last=False)
        if not queue:
            del self._queues[priority]
        return block
