"""PagedKvCache, and the slots of one tier with the order in which their blocks leave."""

from collections import OrderedDict
from typing import Final

from shoal.request import DEFAULT_RETENTION

DEVICE: Final = 0
HOST: Final = 1
NO_SLOT: Final = -1


class Block:
    """One block's content, wherever it sits. Until it has a key it is private to one lease."""

    __slots__ = (
        *("approximate", "duration_ms", "expires", "hits", "ref_count", "key", "moving_to"),
        *("parent", "place", "priority", "root", "slots", "tokens"),
    )

    def __init__(self, slot: int) -> None:
        self.slots = [slot, NO_SLOT]  # by tier
        self.key = self.parent = self.root = self.tokens = b""
        self.place = 0  # in its sequence
        self.approximate = False
        self.ref_count = self.hits = 0
        self.moving_to: int | None = None  # a transfer pins both slots; the one in this tier is not yet valid
        self.priority = DEFAULT_RETENTION
        self.duration_ms: int | None = None
        self.expires: float | None = None

    @property
    def on_device(self) -> bool:
        return self.slots[DEVICE] != NO_SLOT and self.moving_to != DEVICE

    @property
    def held_on_device(self) -> bool:
        return self.ref_count > 0 and self.slots[DEVICE] != NO_SLOT

    @property
    def idle(self) -> bool:
        return not self.ref_count and self.moving_to is None


class BlockPool:
    """Idle blocks leave by lowest priority, then by longest idle. Every operation takes constant time."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.free = list(range(capacity - 1, -1, -1))  # a stack, so that untouched memory stays untouched
        self._queues: dict[int, OrderedDict[Block, None]] = {}

    def __contains__(self, block: Block) -> bool:
        return block in self._queues.get(block.priority, ())

    def enqueue(self, block: Block, *, first: bool = False) -> None:
        queue = self._queues.get(block.priority)
        if queue is None:
            queue = self._queues[block.priority] = OrderedDict()
        queue[block] = None
        queue.move_to_end(block, last=not first)

    def dequeue(self, block: Block) -> None:
        queue = self._queues.get(block.priority)
        if queue is not None:
            queue.pop(block, None)
            if not queue:
                del self._queues[block.priority]

    def pop(self, max_priority: int = 100) -> Block | None:
        if not self._queues or (priority := min(self._queues)) > max_priority:
            return None
        queue = self._queues[priority]
        block, _ = queue.popitem(last=False)
        if not queue:
            del self._queues[priority]
        return block
