"""A cache group: the blocks of all layers with one cache spec, with their reference counts, tiers and eviction.

    free -> private -> committed, referenced <-> idle -> (offloaded) -> idle on the host -> free
                                      ^                                        |
                                      +--------------- onboarded --------------+

Where blocks need their ancestors, a block leaves a tier only after its children have. One that reaches the head of an
eviction queue too early is dropped from the queue, and goes back to its head when a child leaves.
"""

import heapq
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from shoal.cache.copies import BlockCopy, TokenMove
from shoal.cache.events import EventLog
from shoal.cache.pool import DEVICE, HOST, MAX_PRIORITY, NO_BLOCK, Block, BlockPool
from shoal.cache.prefix_tree import PrefixTree
from shoal.cache.specs import CacheSpec
from shoal.config import KvCacheConfig
from shoal.request import DEFAULT_RETENTION


class GroupPlan(NamedTuple):
    """The size of one cache group's pools, as the memory plan chose it."""

    spec: CacheSpec
    num_device_blocks: int
    num_host_blocks: int


class Retention(NamedTuple):
    """A block's retention priority, as it goes with the block to another worker, which has another clock."""

    priority: int = DEFAULT_RETENTION
    duration_ms: int | None = None
    seconds_left: float | None = None  # of that duration. None if it has not begun, since the block is in use


@dataclass(slots=True)
class CacheCounters:
    """Running totals over all of a cache's groups. The field names are keys of the public status."""

    alloc_total_blocks: int = 0
    alloc_new_blocks: int = 0
    reused_blocks: int = 0
    missed_blocks: int = 0
    offloaded_blocks: int = 0
    onboarded_blocks: int = 0
    failed_transfers: int = 0
    snapshot_missed_tokens: int = 0
    moved_tokens: int = 0


class CacheGroup:
    """The allocator for one group's blocks. It decides which idle blocks to offload or evict when room is needed."""

    def __init__(
        self,
        group_id: int,
        plan: GroupPlan,
        config: KvCacheConfig,
        counters: CacheCounters,
        log: EventLog,
        clock: Callable[[], float],
    ) -> None:
        self.id = group_id
        self.spec = plan.spec
        self.config = config
        self.counters = counters
        self.tree = PrefixTree(log, plan.spec)
        self.pools = (BlockPool(plan.num_device_blocks), BlockPool(plan.num_host_blocks))
        self.num_referenced = 0  # device blocks that leases hold; all others are free, or can be freed on demand
        # Work for the next step, which `KvCache.take_copies` collects.
        self.pending_copies: list[BlockCopy | TokenMove] = []
        self.pending_transfers: tuple[list[Block], list[Block]] = ([], [])  # by destination tier
        self._num_offloading = 0
        self._clock = clock
        self._expiries: list[tuple[float, int, Block]] = []  # a heap by time, with stale entries
        self._expiry_order = count()  # breaks ties in that heap

    @property
    def num_available(self) -> int:
        """The device blocks that are free or evictable."""
        return self.pools[DEVICE].capacity - self.num_referenced

    @property
    def is_offloading(self) -> bool:
        """Whether device blocks will come free when running offloads end."""
        return self._num_offloading > 0

    def acquire(self, block: Block) -> None:
        """Add a reference to a block, which protects it from eviction."""
        if not block.ref_count:
            self._dequeue(block)
            block.expires_at = None
            self.num_referenced += block.ids[DEVICE] != NO_BLOCK
        block.ref_count += 1

    def release(self, block: Block, seconds_left: float | None = None) -> None:
        """Drop a reference. After the last, a committed block becomes evictable and a private one is freed.

        Its retention priority then lasts for its whole duration, or for `seconds_left`.
        """
        block.ref_count -= 1
        if not block.ref_count:
            self.num_referenced -= block.ids[DEVICE] != NO_BLOCK
            if block.hash and block.duration_ms is not None:
                seconds = block.duration_ms / 1000 if seconds_left is None else seconds_left
                self._schedule_expiry(block, self._clock() + seconds)
            self._recycle_if_idle(block)

    def retention(self, block: Block) -> Retention:
        seconds_left = None if block.expires_at is None else block.expires_at - self._clock()
        return Retention(block.priority, block.duration_ms, seconds_left)

    def reserve(self, num_blocks: int) -> int:
        """Evict until so many device blocks are free or being offloaded. Return how many of them are free now."""
        pool = self.pools[DEVICE]
        while len(pool.free_block_ids) + self._num_offloading < num_blocks and (block := pool.pop()):
            self._evict(block)
        return min(num_blocks, len(pool.free_block_ids))

    def allocate(self) -> Block:
        """Return a new private block with one reference. `reserve` must have found room."""
        block = Block(self.pools[DEVICE].free_block_ids.pop())
        block.ref_count = 1
        self.num_referenced += 1
        return block

    def onboard(self, block: Block) -> None:
        """Start to copy a referenced block from the host to the device. `reserve` must have found room."""
        block.ids[DEVICE] = self.pools[DEVICE].free_block_ids.pop()
        self.num_referenced += 1
        self._start_transfer(block, DEVICE)

    def onboard_from_duplicate(self, block: Block, duplicate: Block) -> None:
        """Put a referenced, host-only block on the device by taking the memory of a private block of equal content."""
        block.ids[DEVICE], duplicate.ids[DEVICE] = duplicate.ids[DEVICE], NO_BLOCK
        self.tree.log_tier_change(block)

    def take_over(self, leaf: Block) -> None:
        """Turn an idle, childless device block back into a private one with one reference, to be written further."""
        self.acquire(leaf)
        self._remove_subtree(leaf)
        self._free(leaf, HOST)

    def finish_transfer(self, block: Block, succeeded: bool) -> None:
        """Record the end of a block's offload or onboarding."""
        destination, block.copying_to = block.copying_to, None
        if destination == HOST:
            self._num_offloading -= 1
            if not succeeded:
                self._free(block, HOST)
            if block.hash and not block.ref_count:
                self._leave_device(block)
                return
        elif succeeded:
            self.tree.log_tier_change(block)
        else:  # a failed onboarding becomes a cache miss
            self.num_referenced -= bool(block.ref_count)
            self._free(block, DEVICE)
            self._free(block, HOST)
            if block.hash:
                self._remove_subtree(block)
        self._recycle_if_idle(block)

    def remove_all(self) -> None:
        """Remove every block from the prefix tree, in both tiers."""
        for block in list(self.tree.blocks.values()):
            if block.hash:
                self._remove_subtree(block)

    def expire_priorities(self) -> None:
        """Return to the default priority every idle block whose retention duration has passed."""
        while self._expiries and self._expiries[0][0] <= self._clock():
            expires_at, _, block = heapq.heappop(self._expiries)
            if block.hash and block.expires_at == expires_at:
                self._dequeue(block)
                block.expires_at = block.duration_ms = None
                self.tree.set_priority(block, DEFAULT_RETENTION)
                self._recycle_if_idle(block)

    def _schedule_expiry(self, block: Block, expires_at: float) -> None:
        if len(self._expiries) > 2 * len(self.tree.blocks):  # mostly stale, so compact it
            live = {entry[2]: entry for entry in self._expiries if entry[2].hash and entry[2].expires_at == entry[0]}
            self._expiries = sorted(live.values())
        block.expires_at = expires_at
        heapq.heappush(self._expiries, (expires_at, next(self._expiry_order), block))

    def _evict(self, block: Block) -> None:
        """Offload or drop a block that was popped from the device's queue, unless a child has to leave first."""
        children = self.tree.dependants(block.hash)
        if children and any(child.ids[DEVICE] != NO_BLOCK and child.copying_to != HOST for child in children):
            return
        # Children that were worth offloading need their parent on the host too, whatever its own priority.
        worth_offloading = children or block.priority >= self.config.secondary_offload_min_priority
        max_displaced_priority = MAX_PRIORITY if children else block.priority
        if block.ids[HOST] == NO_BLOCK and worth_offloading and self._reserve_host(max_displaced_priority):
            block.ids[HOST] = self.pools[HOST].free_block_ids.pop()
            self._num_offloading += 1
            self._start_transfer(block, HOST)
            self._requeue_parent(block)
        elif block.ids[HOST] != NO_BLOCK or all(child.copying_to != HOST for child in children):
            self._leave_device(block)
        # Otherwise it stays out of the queue until a child's offload ends, and may then displace that child.

    def _leave_device(self, block: Block) -> None:
        if block.ids[HOST] == NO_BLOCK:
            self._remove_subtree(block)
            return
        self._free(block, DEVICE)
        self.tree.log_tier_change(block)
        self.pools[HOST].enqueue(block)
        self._requeue_parent(block)

    def _reserve_host(self, max_priority: int) -> bool:
        """Evict host blocks of at most that priority until one is free. Return whether one is."""
        pool = self.pools[HOST]
        while not pool.free_block_ids and (block := pool.pop(max_priority)):
            if block.ids[DEVICE] != NO_BLOCK:
                self._free(block, HOST)
            elif not self.tree.dependants(block.hash):
                self._remove_subtree(block)
        return bool(pool.free_block_ids)

    def _remove_subtree(self, top: Block) -> None:
        """Remove a block and its dependants from the prefix tree. Each keeps its memory until it is idle."""
        removed = reversed(list(self.tree.subtrees([top]))) if self.tree.dependants(top.hash) else (top,)
        for block in removed:
            self._dequeue(block)
            self.tree.remove(block)
            self._recycle_if_idle(block)
        self._requeue_parent(top)

    def _requeue_parent(self, block: Block) -> None:
        """Put a block's parent back at the head of any eviction queue in which it had to wait for its children."""
        parent = self.tree.blocks.get(block.parent_hash)
        if parent is not None and parent.idle and self.spec.needs_ancestors:
            for pool, block_id in zip(self.pools, parent.ids, strict=True):
                if block_id != NO_BLOCK and parent not in pool:
                    pool.enqueue(parent, first=True)

    def _recycle_if_idle(self, block: Block) -> None:
        """Queue an idle block for eviction if it is committed, and free it if it is private."""
        if block.idle:
            for tier in (DEVICE, HOST):
                if not block.hash:
                    self._free(block, tier)
                elif block.ids[tier] != NO_BLOCK:
                    self.pools[tier].enqueue(block)

    def _start_transfer(self, block: Block, destination: int) -> None:
        self._dequeue(block)  # making room for it may have evicted its child, which queued it again
        block.copying_to = destination
        self.pending_transfers[destination].append(block)

    def _dequeue(self, block: Block) -> None:
        for pool in self.pools:
            pool.dequeue(block)

    def _free(self, block: Block, tier: int) -> None:
        if block.ids[tier] != NO_BLOCK:
            self.pools[tier].dequeue(block)
            self.pools[tier].free_block_ids.append(block.ids[tier])
            block.ids[tier] = NO_BLOCK
