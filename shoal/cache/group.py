"""The pages of one group of layers: who holds them, which tier they sit in, and which go first.

    free -> private -> published, held <-> idle -> (copied to the host) -> idle there -> free
                            ^                                                  |
                            +---------------------- loaded --------------------+

In a chained group a page is of no use without its ancestors, so it leaves a tier only after its children have.
One that reaches the head of a queue too early is set aside, and goes back to the head when a child leaves.
"""

import heapq
from collections.abc import Callable
from itertools import count

from shoal.cache.events import EventLog
from shoal.cache.index import Index
from shoal.cache.kinds import Kind
from shoal.cache.pool import DEVICE, HOST, NO_SLOT, Page, Pool
from shoal.request import DEFAULT_RETENTION


class Group:
    def __init__(
        self,
        kind: Kind,
        device_slots: int,
        host_slots: int,
        offload_min_priority: int,
        log: EventLog,
        clock: Callable[[], float],
    ) -> None:
        self.kind = kind
        self.index = Index(log, kind)
        self.pools = (Pool(device_slots), Pool(host_slots))
        self.held = 0  # device slots whose pages have holders; all others are free, or will be on demand
        self.unsent: tuple[list[Page], list[Page]] = ([], [])  # copies to start, by destination
        self._leaving = 0  # device slots that are being copied out
        self._offload_min_priority = offload_min_priority
        self._clock = clock
        self._expiries: list[tuple[float, int, Page]] = []  # a heap, with stale entries
        self._releases = count()  # orders those that expire together

    @property
    def available(self) -> int:
        return self.pools[DEVICE].capacity - self.held

    @property
    def is_making_room(self) -> bool:
        return self._leaving > 0

    def hold(self, page: Page) -> None:
        if not page.holders:
            self._dequeue(page)
            page.expires = None
            self.held += page.slots[DEVICE] != NO_SLOT
        page.holders += 1

    def release(self, page: Page) -> None:
        page.holders -= 1
        if not page.holders:
            self.held -= page.slots[DEVICE] != NO_SLOT
            if page.key and page.duration_ms is not None:
                self._start_expiry(page, self._clock() + page.duration_ms / 1000)
            self._rest(page)

    def allocate(self) -> Page:
        """A private page, held once. `reserve` must have found room."""
        page = Page(self.pools[DEVICE].free.pop())
        page.holders = 1
        self.held += 1
        return page

    def reserve(self, slots: int) -> int:
        """Evict until so many device slots are free or on their way. Returns how many are free now."""
        pool = self.pools[DEVICE]
        while len(pool.free) + self._leaving < slots and (page := pool.pop()):
            self._evict(page)
        return min(slots, len(pool.free))

    def load(self, page: Page) -> None:
        """Start to bring a held page back from the host. `reserve` must have found room."""
        page.slots[DEVICE] = self.pools[DEVICE].free.pop()
        self.held += 1
        self._start_copy(page, DEVICE)

    def adopt(self, page: Page, twin: Page) -> None:
        """Give a held page, which is only on the host, the slot of a private one with the same content."""
        page.slots[DEVICE], twin.slots[DEVICE] = twin.slots[DEVICE], NO_SLOT
        self.index.moved(page)

    def take_over(self, leaf: Page) -> None:
        """Make an idle leaf on the device private, and hold it."""
        self.hold(leaf)
        self._drop(leaf)
        self._free(leaf, HOST)

    def finish_copy(self, page: Page, succeeded: bool) -> None:
        destination, page.moving_to = page.moving_to, None
        if destination == HOST:
            self._leaving -= 1
            if not succeeded:
                self._free(page, HOST)
            if page.key and not page.holders:
                self._leave_device(page)
                return
        elif succeeded:
            self.index.moved(page)
        else:  # a failed load is a miss
            self.held -= bool(page.holders)
            self._free(page, DEVICE)
            self._free(page, HOST)
            if page.key:
                self._drop(page)
        self._rest(page)

    def expire(self) -> None:
        while self._expiries and self._expiries[0][0] <= self._clock():
            due, _, page = heapq.heappop(self._expiries)
            if page.key and page.expires == due:
                self._dequeue(page)
                page.expires = page.duration_ms = None
                self.index.set_priority(page, DEFAULT_RETENTION)
                self._rest(page)

    def _start_expiry(self, page: Page, due: float) -> None:
        if len(self._expiries) > 2 * len(self.index.pages):
            live = {entry[2]: entry for entry in self._expiries if entry[2].key and entry[2].expires == entry[0]}
            self._expiries = sorted(live.values())
        page.expires = due
        heapq.heappush(self._expiries, (due, next(self._releases), page))

    def _evict(self, page: Page) -> None:
        children = self.index.dependants(page.key)
        if children and any(child.slots[DEVICE] != NO_SLOT and child.moving_to != HOST for child in children):
            return
        # Children that were worth a place on the host need their parent there.
        worth_keeping = children or page.priority >= self._offload_min_priority
        if page.slots[HOST] == NO_SLOT and worth_keeping and self._reserve_host(100 if children else page.priority):
            page.slots[HOST] = self.pools[HOST].free.pop()
            self._leaving += 1
            self._start_copy(page, HOST)
            self._wake_parent(page)
        elif page.slots[HOST] != NO_SLOT or all(child.moving_to != HOST for child in children):
            self._leave_device(page)
        # Otherwise it stays aside until a child has landed, and may then take that child's place.

    def _leave_device(self, page: Page) -> None:
        if page.slots[HOST] == NO_SLOT:
            self._drop(page)
            return
        self._free(page, DEVICE)
        self.index.moved(page)
        self.pools[HOST].enqueue(page)
        self._wake_parent(page)

    def _reserve_host(self, max_priority: int) -> bool:
        pool = self.pools[HOST]
        while not pool.free and (page := pool.pop(max_priority)):
            if page.slots[DEVICE] != NO_SLOT:
                self._free(page, HOST)
            elif not self.index.dependants(page.key):
                self._drop(page)
        return bool(pool.free)

    def _drop(self, top: Page) -> None:
        """Unpublish a page and all below it. Those that are held or pinned keep their slots till then."""
        doomed = reversed(list(self.index.descend([top]))) if self.index.dependants(top.key) else (top,)
        for page in doomed:
            self._dequeue(page)
            self.index.remove(page)
            self._rest(page)
        self._wake_parent(top)

    def _wake_parent(self, page: Page) -> None:
        parent = self.index.pages.get(page.parent)
        if parent is not None and parent.idle and self.kind.chained:
            for pool, slot in zip(self.pools, parent.slots, strict=True):
                if slot != NO_SLOT and parent not in pool:
                    pool.enqueue(parent, first=True)

    def _rest(self, page: Page) -> None:
        """If nothing holds or pins it, queue a published page for eviction, and free a private one."""
        if page.idle:
            for tier in (DEVICE, HOST):
                if not page.key:
                    self._free(page, tier)
                elif page.slots[tier] != NO_SLOT:
                    self.pools[tier].enqueue(page)

    def _start_copy(self, page: Page, destination: int) -> None:
        self._dequeue(page)  # making room for it may have dropped its child, and so woken it
        page.moving_to = destination
        self.unsent[destination].append(page)

    def _dequeue(self, page: Page) -> None:
        for pool in self.pools:
            pool.dequeue(page)

    def _free(self, page: Page, tier: int) -> None:
        if page.slots[tier] != NO_SLOT:
            self.pools[tier].dequeue(page)
            self.pools[tier].free.append(page.slots[tier])
            page.slots[tier] = NO_SLOT
