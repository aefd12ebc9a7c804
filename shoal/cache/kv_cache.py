"""One worker's cache, as its scheduler uses it: match, lease, make room, publish, release.

The runner carries out block copies, transfers and steps in the order in which they were launched, except
that a transfer may end at any later time. So a slot may be given away while a launched step still uses it,
but not while a transfer does.
"""

import sys
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import product
from typing import NamedTuple

from shoal.cache.events import Created, EventBatch, EventLog
from shoal.cache.group import CacheGroup
from shoal.cache.hashing import HashChain
from shoal.cache.lease import BlockCopy, Books, Lease, StateTable, TokenMove, TokenTable
from shoal.cache.match import Match, Matcher
from shoal.cache.pool import DEVICE, HOST, Block
from shoal.cache.runs import Runs
from shoal.cache.specs import CacheSpec, FullAttention, Recurrent
from shoal.config import KvCacheConfig
from shoal.request import KvCacheRetention

# A snapshot is taken a little before the place where prompts part, or a prompt ends: two questions may begin alike by
# chance, and a template may write a turn's start otherwise once it is past.
_SNAPSHOT_MARGIN = 16
_SNAPSHOT_SPACING = 32


class GroupPlan(NamedTuple):
    spec: CacheSpec
    num_device_blocks: int
    num_host_blocks: int


class Transfer(NamedTuple):
    """A batch of copies between the tiers."""

    id: int
    group: int
    destination: int
    device_block_ids: list[int]
    host_block_ids: list[int]


Growth = Sequence[tuple[Lease, int]]  # leases, each with the length in tokens that it is bound for


class KvCache:
    def __init__(
        self, config: KvCacheConfig, plans: Sequence[GroupPlan], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.config = config
        self.log = EventLog(config.event_buffer_max_size)
        self.groups = [CacheGroup(*plan, config.secondary_offload_min_priority, self.log, clock) for plan in plans]
        self.takes_snapshots = config.enable_block_reuse and any(isinstance(plan.spec, Recurrent) for plan in plans)
        self.sends_blocks = False  # only whole ones travel, so snapshots are then wanted at their edges too
        self._size = config.tokens_per_block
        self._books = Books(config)
        self._counters = self._books.counters
        self._matcher = Matcher(self._books, self.groups)
        self._runs = Runs(self.groups[0].index, config.cache_reuse, self._size) if config.cache_reuse else None
        assert not self._runs or [type(plan.spec) for plan in plans] == [FullAttention]
        self._transfers: dict[int, tuple[Transfer, list[Block]]] = {}
        self._next_transfer = 0
        self._describe(self.log)

    @property
    def transferring(self) -> bool:
        return bool(self._transfers)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._size)

    def match(self, chain: HashChain, limit: int) -> Match:
        """The longest start of the sequence, of at most `limit` tokens, that every group has in some tier."""
        return self._matcher.match(chain, limit)

    def fits(self, match: Match, tokens: int, others: Growth) -> bool:
        """Whether a new lease, and the others, could all grow to their lengths in tokens."""
        return all(table.wanted(tokens) <= self._spare(g, others) for g, table in enumerate(match.tables))

    def _spare(self, g: int, growth: Growth) -> int:
        return self.groups[g].available - sum(lease.tables[g].missing(lease, length) for lease, length in growth)

    def can_grow(self, lease: Lease, tokens: int) -> bool:
        """Whether the lease will get room for so many tokens, now or when transfers and steps have ended."""
        return all(table.missing(lease, tokens) <= table.group.available for table in lease.tables)

    def lease(self, chain: HashChain, match: Match, prompt_length: int, retention: KvCacheRetention | None) -> Lease:
        lease = Lease(chain, prompt_length, retention, match.tables)
        for table in lease.tables:
            table.open(lease)
        if self.takes_snapshots:
            within_blocks = self.config.enable_partial_reuse and self.config.copy_on_partial_reuse
            at_edges = max(_SNAPSHOT_SPACING, self._size)
            spacings = {_SNAPSHOT_SPACING} if within_blocks else {at_edges}
            if self.sends_blocks:
                spacings.add(at_edges)
            for place, spacing in product((match.parting, prompt_length), spacings):
                if (position := (place - _SNAPSHOT_MARGIN) // spacing * spacing) > match.tokens:
                    self._state_of(lease).mark(lease, position)
        return lease

    @staticmethod
    def _state_of(lease: Lease) -> StateTable:
        return next(table for table in lease.tables if isinstance(table, StateTable))

    def borrow_runs(self, lease: Lease, start: int, limit: int, others: Growth) -> int:
        """Have cached runs moved in between those positions, if they fit beside the copies. Returns their tokens."""
        if not (self._runs and (runs := self._runs.find(lease.chain, start, limit))):
            return 0
        [table] = lease.tables
        assert isinstance(table, TokenTable)
        table.borrow(runs)
        if self._spare(0, [*others, (lease, limit + 1)]) < 0:
            table.borrow([])
            return 0
        lease.runs, lease.chain = runs[:], lease.chain.approximate(runs[0].start // self._size)
        moved = sum(run.end - run.start for run in runs)
        self._counters.moved_tokens += moved
        return moved

    def count_hit(self, cached_tokens: int, prompt_length: int, snapshot_missed_tokens: int) -> None:
        """Once for each request: finding its own blocks again after a preemption is no hit."""
        reused = self.blocks_for(cached_tokens)
        self._counters.reused_blocks += reused
        self._counters.missed_blocks += self.blocks_for(prompt_length) - reused
        self._counters.snapshot_missed_tokens += snapshot_missed_tokens

    def will_provide(self, lease: Lease, written: int, launched: int, chain: HashChain, limit: int) -> bool:
        """Whether the lease is about to publish what that sequence would compute as well, if asked to."""
        if not self.config.enable_block_reuse or lease.chain.root != chain.root:
            return False
        if chain.input:
            return not written and not self.match(chain, 0).has_input
        theirs, ours = lease.chain.hashes(), chain.hashes()
        blocks = bisect_left(range(min(len(theirs), limit // self._size)), True, key=lambda i: theirs[i] != ours[i])
        if not self.takes_snapshots:
            place = written // self._size
            return place < blocks and not all(ours[place] in group.index.blocks for group in self.groups)
        state, shared = self._state_of(lease), blocks * self._size
        near = range(shared - _SNAPSHOT_MARGIN - _SNAPSHOT_SPACING, shared + 1)
        if not any(position in near for position in (*state.marks, *state.snapshots)):
            if shared <= launched or self.match(chain, limit).tokens >= near.start:
                return False
            state.mark(lease, shared)
        return True

    def grow(self, lease: Lease, launched: int, tokens: int) -> int:
        """Work towards room on the device for so many tokens. Returns up to where it can compute now."""
        if tokens > lease.room:
            if not lease.arrived and not self._bring_in(lease):
                return 0
            lease.room = min([table.grow(lease, launched, tokens) for table in lease.tables])
        return min(tokens, lease.room)

    def grow_for_draft(self, lease: Lease, launched: int, known: int, tokens: int) -> int:
        """Up to where it can compute now, preempting nobody. If that is past `known`, `settle_draft` must follow."""
        room = self.grow(lease, launched, tokens) if self.can_grow(lease, tokens) else known
        return room if room > known and all(table.save() for table in lease.tables) else known

    def settle_draft(self, lease: Lease, is_kept: bool) -> bool:
        """Whether what was computed of the true tokens stands. A state goes back to before them all."""
        stands = [table.settle(lease, is_kept) for table in lease.tables]
        return all(stands)

    def _bring_in(self, lease: Lease) -> bool:
        assert not lease.lost
        loaded = [table.load() for table in lease.tables]
        copied = [all(loaded) and table.make_copies(lease) for table in lease.tables]
        if all(copied):
            lease.arrived = True
            tables = enumerate(lease.tables)
            lease.changes = [
                (g, place, block.slots[DEVICE]) for g, each in tables for place, block in each.blocks.items()
            ]
        return lease.arrived

    def publish(self, lease: Lease, written: int) -> None:
        """Offer what is complete among the first `written` tokens to other requests."""
        if written >= lease.due:
            lease.due = (written // self._size + 1) * self._size
            for table in lease.tables:
                table.publish(lease, written)

    def release(self, lease: Lease, written: int, launched: int) -> None:
        """Publish the rest of what was written, and let go. Steps in flight go on up to `launched`."""
        for table in lease.tables:
            if lease.arrived and self.config.enable_block_reuse:
                table.publish_end(lease, written, launched)
            table.close()

    def expire(self) -> None:
        for group in self.groups:
            group.expire()

    def take_copies(self, headroom: int = 0) -> tuple[list[BlockCopy | TokenMove], list[Transfer]]:
        """The copies that the runner must start, in this order, before the step's compute.

        Offloading runs ahead of demand by `headroom` tokens, so that running requests do not wait for it.
        """
        transfers = []
        for g, group in enumerate(self.groups):
            if group.pools[HOST].capacity:
                group.reserve(min(self.blocks_for(headroom), group.pools[DEVICE].capacity // 8))
            for destination, blocks in enumerate(group.unsent):
                if blocks:
                    slots = [[block.slots[tier] for block in blocks] for tier in (DEVICE, HOST)]
                    transfers.append(Transfer(self._next_transfer, g, destination, slots[DEVICE], slots[HOST]))
                    self._transfers[self._next_transfer] = (transfers[-1], blocks.copy())
                    self._next_transfer += 1
                    blocks.clear()
        copies, self._books.copies = self._books.copies, []
        return copies, transfers

    def finish_transfer(self, transfer_id: int, succeeded: bool) -> None:
        transfer, blocks = self._transfers.pop(transfer_id)
        for block in blocks:
            self.groups[transfer.group].finish_copy(block, succeeded)
        if not succeeded:
            self._counters.failed_transfers += 1
        elif transfer.destination == HOST:
            self._counters.offloaded_blocks += len(blocks)
        else:
            self._counters.onboarded_blocks += len(blocks)

    def snapshot(self) -> EventBatch:
        """The index as events, each with the id of the last one that it stands for."""
        next_id = self.log.seal()
        self._describe(log := EventLog(sys.maxsize))
        events = log.take().events
        for event in events:
            event.event_id = next_id - 1
        return EventBatch(0, next_id, events, snapshot=True)

    def _describe(self, log: EventLog) -> None:
        for group in self.groups:
            log.append(group.spec.window_size, Created([pool.capacity for pool in group.pools if pool.capacity]))
        for group in self.groups:
            group.index.describe(log)

    def stats(self) -> dict[str, object]:
        """A cached block that nobody holds counts as free."""
        total, free = (sum(g.pools[DEVICE].capacity for g in self.groups), sum(g.available for g in self.groups))
        hosts = [group.pools[HOST] for group in self.groups]
        looked_up = self._counters.reused_blocks + self._counters.missed_blocks
        return {
            "max_num_blocks": total,
            "free_num_blocks": free,
            "used_num_blocks": total - free,
            "cached_num_blocks": sum(len(group.index.blocks) for group in self.groups),
            "host_max_num_blocks": sum(pool.capacity for pool in hosts),
            "host_used_num_blocks": sum(pool.capacity - len(pool.free) for pool in hosts),
            "tokens_per_block": self._size,
            **asdict(self._counters),
            "cache_hit_rate": self._counters.reused_blocks / max(looked_up, 1),
            "num_free_blocks_per_window_size": {str(g.spec.window_size): g.available for g in self.groups},
        }
