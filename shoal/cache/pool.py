"""A KV block's bookkeeping, and one tier's pool of block ids with its eviction order."""

import math
from collections import OrderedDict
from typing import Final

from shoal.request import DEFAULT_RETENTION, NUM_FREQUENCY_CLASSES

# The tiers that a worker owns. They index `Block.ids` and `CacheGroup.pools`, and are `cache_level` in KV events.
DEVICE: Final = 0
HOST: Final = 1

NO_BLOCK: Final = -1  # the id of a block in a tier that has no copy of it
MAX_PRIORITY: Final = 100
EQUAL_LIFETIMES: Final = (1.0,) * NUM_FREQUENCY_CLASSES


class Block:
    """One block of KV data, which may have a copy in each tier.

    A block is *private* to one lease until it is committed. Then it has a `hash`, and other requests can hit it.
    """

    __slots__ = (
        *("approximate", "block_index", "cache_salt", "copying_to", "duration_ms", "expires_at", "hash", "hits", "ids"),
        *("frequency_class", "lora_name", "parent_hash", "priority", "ref_count", "root_hash", "tokens"),
    )

    def __init__(self, device_block_id: int) -> None:
        self.ids = [device_block_id, NO_BLOCK]  # by tier
        self.hash = self.parent_hash = self.root_hash = self.tokens = b""
        self.block_index = 0  # within its sequence
        self.lora_name: str | None = None
        self.cache_salt: str | None = None
        self.approximate = False  # it holds or follows moved tokens: see `runs.py`
        self.ref_count = self.hits = 0
        self.frequency_class = 0  # see `EvictionHint`. Like `priority`, it must not change while the block is queued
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
    """One tier's free block ids, and its evictable blocks: lowest priority first, then the oldest since its last use.

    A block's age is counted in blocks queued since, and is divided by its frequency class's entry of `lifetimes`. If
    those are equal, the order is LRU. Every operation takes constant time.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.free_block_ids = list(range(capacity - 1, -1, -1))  # a stack, so that untouched memory stays untouched
        self.lifetimes: tuple[float, ...] = EQUAL_LIFETIMES
        self._now = 0
        # By priority and then by frequency class, and none is empty. Each block has the time when it was queued.
        self._queues: dict[int, dict[int, OrderedDict[Block, float]]] = {}

    def __contains__(self, block: Block) -> bool:
        return block in self._queues.get(block.priority, {}).get(block.frequency_class, ())

    def enqueue(self, block: Block, *, first: bool = False) -> None:
        """Queue a block for eviction, as the youngest of its priority, or as the first of its priority and class."""
        queues = self._queues.setdefault(block.priority, {})
        if (queue := queues.get(block.frequency_class)) is None:
            queue = queues[block.frequency_class] = OrderedDict()
        self._now += 1
        queue[block] = next(iter(queue.values()), -math.inf) if first else self._now
        queue.move_to_end(block, last=not first)

    def dequeue(self, block: Block) -> None:
        """Take a block off the eviction queue, if it is there."""
        if (queues := self._queues.get(block.priority)) and (queue := queues.get(block.frequency_class)):
            queue.pop(block, None)
            if not queue:
                del queues[block.frequency_class]
                if not queues:
                    del self._queues[block.priority]

    def pop(self, max_priority: int = MAX_PRIORITY) -> Block | None:
        """Take the next block to evict off the queue, unless its priority is above `max_priority`."""
        if not self._queues or (priority := min(self._queues)) > max_priority:
            return None
        queues = self._queues[priority]
        _, queue = max(queues.items(), key=self._relative_age) if len(queues) > 1 else next(iter(queues.items()))
        self.dequeue(block := next(iter(queue)))
        return block

    def _relative_age(self, entry: tuple[int, OrderedDict[Block, float]]) -> float:
        frequency_class, queue = entry
        return (self._now - next(iter(queue.values()))) / self.lifetimes[frequency_class]
