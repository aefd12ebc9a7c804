"""The blocks of one group of layers: who holds them, which tier they sit in, and which go first.

    free -> private -> published, held <-> idle -> (copied to the host) -> idle there -> free
                            ^                                                  |
                            +---------------------- loaded --------------------+

In a chained group a block is of no use without its ancestors, so it leaves a tier only after its children have.
One that reaches the head of a queue too early is set aside, and goes back to the head when a child leaves.
"""

import heapq
from collections.abc import Callable
from itertools import count

from shoal.cache.events import EventLog
from shoal.cache.index import BlockIndex
from shoal.cache.pool import DEVICE, HOST, NO_SLOT, Block, BlockPool
from shoal.cache.specs import CacheSpec
from shoal.request import DEFAULT_RETENTION


class CacheGroup:
    def __init__(
        self,
        kind: CacheSpec,
        device_slots: int,
        host_slots: int,
        offload_min_priority: int,
        log: EventLog,
        clock: Callable[[], float],
    ) -> None:
        self.spec = kind
        self.index = BlockIndex(log, kind)
        self.pools = (BlockPool(device_slots), BlockPool(host_slots))
        self.held = 0  # device slots whose blocks have holders; all others are free, or will be on demand
        self.unsent: tuple[list[Block], list[Block]] = ([], [])  # copies to start, by destination
        self._leaving = 0  # device slots that are being copied out
        self._offload_min_priority = offload_min_priority
        self._clock = clock
        self._expiries: list[tuple[float, int, Block]] = []  # a heap, with stale entries
        self._releases = count()  # orders those that expire together

    @property
    def available(self) -> int:
        return self.pools[DEVICE].capacity - self.held

    @property
    def is_making_room(self) -> bool:
        return self._leaving > 0

    def hold(self, block: Block) -> None:
        if not block.ref_count:
            self._dequeue(block)
            block.expires = None
            self.held += block.slots[DEVICE] != NO_SLOT
        block.ref_count += 1

    def release(self, block: Block) -> None:
        block.ref_count -= 1
        if not block.ref_count:
            self.held -= block.slots[DEVICE] != NO_SLOT
            if block.key and block.duration_ms is not None:
                self._start_expiry(block, self._clock() + block.duration_ms / 1000)
            self._rest(block)

    def allocate(self) -> Block:
        """A private block, held once. `reserve` must have found room."""
        block = Block(self.pools[DEVICE].free.pop())
        block.ref_count = 1
        self.held += 1
        return block

    def reserve(self, slots: int) -> int:
        """Evict until so many device slots are free or on their way. Returns how many are free now."""
        pool = self.pools[DEVICE]
        while len(pool.free) + self._leaving < slots and (block := pool.pop()):
            self._evict(block)
        return min(slots, len(pool.free))

    def load(self, block: Block) -> None:
        """Start to bring a held block back from the host. `reserve` must have found room."""
        block.slots[DEVICE] = self.pools[DEVICE].free.pop()
        self.held += 1
        self._start_copy(block, DEVICE)

    def adopt(self, block: Block, twin: Block) -> None:
        """Give a held block, which is only on the host, the slot of a private one with the same content."""
        block.slots[DEVICE], twin.slots[DEVICE] = twin.slots[DEVICE], NO_SLOT
        self.index.moved(block)

    def take_over(self, leaf: Block) -> None:
        """Make an idle leaf on the device private, and hold it."""
        self.hold(leaf)
        self._drop(leaf)
        self._free(leaf, HOST)

    def finish_copy(self, block: Block, succeeded: bool) -> None:
        destination, block.moving_to = block.moving_to, None
        if destination == HOST:
            self._leaving -= 1
            if not succeeded:
                self._free(block, HOST)
            if block.key and not block.ref_count:
                self._leave_device(block)
                return
        elif succeeded:
            self.index.moved(block)
        else:  # a failed load is a miss
            self.held -= bool(block.ref_count)
            self._free(block, DEVICE)
            self._free(block, HOST)
            if block.key:
                self._drop(block)
        self._rest(block)

    def expire(self) -> None:
        while self._expiries and self._expiries[0][0] <= self._clock():
            due, _, block = heapq.heappop(self._expiries)
            if block.key and block.expires == due:
                self._dequeue(block)
                block.expires = block.duration_ms = None
                self.index.set_priority(block, DEFAULT_RETENTION)
                self._rest(block)

    def _start_expiry(self, block: Block, due: float) -> None:
        if len(self._expiries) > 2 * len(self.index.blocks):
            live = {entry[2]: entry for entry in self._expiries if entry[2].key and entry[2].expires == entry[0]}
            self._expiries = sorted(live.values())
        block.expires = due
        heapq.heappush(self._expiries, (due, next(self._releases), block))

    def _evict(self, block: Block) -> None:
        children = self.index.dependants(block.key)
        if children and any(child.slots[DEVICE] != NO_SLOT and child.moving_to != HOST for child in children):
            return
        # Children that were worth a place on the host need their parent there.
        worth_keeping = children or block.priority >= self._offload_min_priority
        if block.slots[HOST] == NO_SLOT and worth_keeping and self._reserve_host(100 if children else block.priority):
            block.slots[HOST] = self.pools[HOST].free.pop()
            self._leaving += 1
            self._start_copy(block, HOST)
            self._wake_parent(block)
        elif block.slots[HOST] != NO_SLOT or all(child.moving_to != HOST for child in children):
            self._leave_device(block)
        # Otherwise it stays aside until a child has landed, and may then take that child's place.

    def _leave_device(self, block: Block) -> None:
        if block.slots[HOST] == NO_SLOT:
            self._drop(block)
            return
        self._free(block, DEVICE)
        self.index.moved(block)
        self.pools[HOST].enqueue(block)
        self._wake_parent(block)

    def _reserve_host(self, max_priority: int) -> bool:
        pool = self.pools[HOST]
        while not pool.free and (block := pool.pop(max_priority)):
            if block.slots[DEVICE] != NO_SLOT:
                self._free(block, HOST)
            elif not self.index.dependants(block.key):
                self._drop(block)
        return bool(pool.free)

    def _drop(self, top: Block) -> None:
        """Unpublish a block and all below it. Those that are held or pinned keep their slots till then."""
        doomed = reversed(list(self.index.descend([top]))) if self.index.dependants(top.key) else (top,)
        for block in doomed:
            self._dequeue(block)
            self.index.remove(block)
            self._rest(block)
        self._wake_parent(top)

    def _wake_parent(self, block: Block) -> None:
        parent = self.index.blocks.get(block.parent)
        if parent is not None and parent.idle and self.spec.chained:
            for pool, slot in zip(self.pools, parent.slots, strict=True):
                if slot != NO_SLOT and parent not in pool:
                    pool.enqueue(parent, first=True)

    def _rest(self, block: Block) -> None:
        """If nothing holds or pins it, queue a published block for eviction, and free a private one."""
        if block.idle:
            for tier in (DEVICE, HOST):
                if not block.key:
                    self._free(block, tier)
                elif block.slots[tier] != NO_SLOT:
                    self.pools[tier].enqueue(block)

    def _start_copy(self, block: Block, destination: int) -> None:
        self._dequeue(block)  # making room for it may have dropped its child, and so woken it
        block.moving_to = destination
        self.unsent[destination].append(block)

    def _dequeue(self, block: Block) -> None:
        for pool in self.pools:
            pool.dequeue(block)

    def _free(self, block: Block, tier: int) -> None:
        if block.slots[tier] != NO_SLOT:
            self.pools[tier].dequeue(block)
            self.pools[tier].free.append(block.slots[tier])
            block.slots[tier] = NO_SLOT
