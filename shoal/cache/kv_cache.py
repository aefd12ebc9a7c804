"""One worker's KV cache manager, as the scheduler uses it.

    match_prefix -> can_admit -> acquire -> (allocate -> commit)* -> release

The runner executes block copies, tier transfers and steps in the order in which they were launched, except that a tier
transfer may end at any later time. So a block id may be reallocated while a launched step still uses it, but not while
a tier transfer does.
"""

import sys
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import count, product

from shoal.cache.attention_tables import FullAttentionTable
from shoal.cache.copies import BlockCopy, TierTransfer, TokenMove
from shoal.cache.events import Created, EventBatch, EventLog
from shoal.cache.group import CacheCounters, CacheGroup, GroupPlan
from shoal.cache.hashing import HashChain
from shoal.cache.lease import Lease
from shoal.cache.match import PrefixMatch, PrefixMatcher
from shoal.cache.pool import DEVICE, EQUAL_LIFETIMES, HOST, Block
from shoal.cache.runs import RunFinder
from shoal.cache.specs import FullAttention, Recurrent
from shoal.cache.state_table import RecurrentStateTable
from shoal.cache.transfer import BlockRef
from shoal.config import KvCacheConfig
from shoal.request import EvictionHint, KvCacheRetention

# A state snapshot is taken near the position where a prompt diverges from the cache, and near the prompt's end: at the
# last multiple of the spacing that lies at least the margin earlier. It is early because two questions may begin with
# the same tokens by chance, and because a chat template may write a turn's header differently once the turn is history.
_SNAPSHOT_MARGIN = 16
_SNAPSHOT_SPACING = 32

Demand = Sequence[tuple[Lease, int]]  # running requests' leases, each with the length in tokens that it will reach


class KvCache:
    """Prefix caching, block allocation and host offload over all of a model's cache groups."""

    def __init__(
        self,
        config: KvCacheConfig,
        plans: Sequence[GroupPlan],
        clock: Callable[[], float] = time.monotonic,
        *,
        exports_blocks: bool = False,
    ) -> None:
        """`exports_blocks` says that peers or a store may read this cache, which they do in full blocks only."""
        self.config = config
        self.log = EventLog(config.event_buffer_max_size)
        self._counters = CacheCounters()
        self.groups = [CacheGroup(i, plan, config, self._counters, self.log, clock) for i, plan in enumerate(plans)]
        self.takes_snapshots = config.enable_block_reuse and any(isinstance(plan.spec, Recurrent) for plan in plans)
        self._block_size = size = config.tokens_per_block
        at_block_ends = max(_SNAPSHOT_SPACING, size)
        hits_within_blocks = config.enable_partial_reuse and config.copy_on_partial_reuse
        self._snapshot_spacings = {_SNAPSHOT_SPACING if hits_within_blocks else at_block_ends}
        if exports_blocks:
            self._snapshot_spacings.add(at_block_ends)
        self._matcher = PrefixMatcher(config, self.groups)
        self._run_finder = RunFinder(self.groups[0].tree, config.cache_reuse, size) if config.cache_reuse else None
        assert not self._run_finder or [type(plan.spec) for plan in plans] == [FullAttention]
        self._transfers: dict[int, tuple[TierTransfer, list[Block]]] = {}  # those in progress, by id
        self._transfer_ids = count()
        self._write_snapshot(self.log)

    @property
    def is_transferring(self) -> bool:
        """Whether an offload or an onboarding is in progress."""
        return bool(self._transfers)

    def get_block(self, ref: BlockRef) -> Block | None:
        """Return a committed block, in whichever tier. This is safe from any thread."""
        return self.groups[ref[0]].tree.blocks.get(ref[1])

    def match_prefix(self, chain: HashChain, max_tokens: int) -> PrefixMatch:
        """Return the longest prefix of a sequence, up to `max_tokens`, that every group has on the device or host."""
        return self._matcher.match(chain, max_tokens)

    def can_admit(self, match: PrefixMatch, num_tokens: int, running: Demand) -> bool:
        """Return whether a new request could grow to `num_tokens`, while the running ones reach their lengths too."""
        return all(
            table.num_blocks_to_admit(num_tokens) <= self._num_spare_blocks(table.group, running)
            for table in match.tables
        )

    @staticmethod
    def _num_spare_blocks(group: CacheGroup, running: Demand) -> int:
        """Return the group's available blocks, less those that running requests will need."""
        needed = sum(lease.tables[group.id].num_blocks_to_grow(lease, length) for lease, length in running)
        return group.num_available - needed

    def acquire(
        self,
        chain: HashChain,
        match: PrefixMatch,
        num_prompt_tokens: int,
        retention: KvCacheRetention | None,
        eviction_hint: EvictionHint | None = None,
    ) -> Lease:
        """Reference the matched blocks for a request that is being admitted, and return its lease."""
        lease = Lease(chain, num_prompt_tokens, retention, match.tables, eviction_hint)
        for group in self.groups:
            for pool in group.pools:
                pool.lifetimes = eviction_hint.lifetimes if eviction_hint else EQUAL_LIFETIMES
        for table in lease.tables:
            table.acquire(lease)
        if self.takes_snapshots:
            for near, spacing in product((match.num_attention_tokens, num_prompt_tokens), self._snapshot_spacings):
                if (position := (near - _SNAPSHOT_MARGIN) // spacing * spacing) > match.num_tokens:
                    _state_table(lease).request_snapshot(lease, position)
        return lease

    def reuse_moved_runs(self, lease: Lease, start: int, end: int, running: Demand) -> int:
        """Fill positions between `start` and `end` from runs that are cached elsewhere, as `cache_reuse` allows.

        Return the number of tokens so filled: none, unless the pool has room for the runs beside their copies.
        """
        if not (self._run_finder and (runs := self._run_finder.find(lease.chain, start, end))):
            return 0
        [table] = lease.tables
        assert isinstance(table, FullAttentionTable)
        table.set_runs_to_move(runs)
        if self._num_spare_blocks(table.group, [*running, (lease, end + 1)]) < 0:
            table.set_runs_to_move([])
            return 0
        lease.moved_runs, lease.chain = runs[:], lease.chain.approximate_from(runs[0].start // self._block_size)
        num_moved = sum(run.end - run.start for run in runs)
        self._counters.moved_tokens += num_moved
        return num_moved

    def record_lookup(self, num_cached_tokens: int, num_prompt_tokens: int, snapshot_missed_tokens: int) -> None:
        """Count a request's hit in the statistics. Call it once: a preempted request's hit on itself is no hit."""
        reused = self._blocks_for(num_cached_tokens)
        self._counters.reused_blocks += reused
        self._counters.missed_blocks += self._blocks_for(num_prompt_tokens) - reused
        self._counters.snapshot_missed_tokens += snapshot_missed_tokens

    def arrange_prefix_sharing(
        self, lease: Lease, num_computed_tokens: int, num_scheduled_tokens: int, waiting: HashChain, max_tokens: int
    ) -> bool:
        """Return whether a waiting sequence would get a longer hit by waiting for a running prefill's blocks.

        The lease and the two counts are the running request's. In a model with recurrent state, this also asks it for
        a snapshot at the end of the shared prefix.
        """
        if not self.config.enable_block_reuse or lease.chain.root_hash != waiting.root_hash:
            return False
        if waiting.encoder_input:
            return not num_computed_tokens and not self.match_prefix(waiting, 0).has_encoder_input
        theirs, ours = lease.chain.hashes(), waiting.hashes()
        comparable = range(min(len(theirs), max_tokens // self._block_size))
        num_shared_blocks = bisect_left(comparable, True, key=lambda i: theirs[i] != ours[i])
        if not self.takes_snapshots:
            index = num_computed_tokens // self._block_size
            return index < num_shared_blocks and not all(ours[index] in group.tree.blocks for group in self.groups)
        state, shared_end = _state_table(lease), num_shared_blocks * self._block_size
        near = range(shared_end - _SNAPSHOT_MARGIN - _SNAPSHOT_SPACING, shared_end + 1)
        if not any(position in near for position in (*state.snapshot_requests, *state.uncommitted_snapshots)):
            if shared_end <= num_scheduled_tokens or self.match_prefix(waiting, max_tokens).num_tokens >= near.start:
                return False
            state.request_snapshot(lease, shared_end)
        return True

    def can_allocate(self, lease: Lease, num_tokens: int) -> bool:
        """Return whether a lease can reach `num_tokens` without a preemption, now or once transfers and steps end."""
        return all(table.num_blocks_to_grow(lease, num_tokens) <= table.group.num_available for table in lease.tables)

    def allocate(self, lease: Lease, num_scheduled_tokens: int, num_tokens: int) -> int:
        """Allocate device blocks for a request's first `num_tokens`, and return the position that it can compute to.

        That falls short while its matched blocks are being onboarded or evicted ones offloaded, and at a snapshot.
        """
        if num_tokens > lease.num_allocated_tokens:
            if not lease.is_onboarded and not self._onboard(lease):
                return 0
            ends = [table.allocate(lease, num_scheduled_tokens, num_tokens) for table in lease.tables]
            lease.num_allocated_tokens = min(ends)
        return min(num_tokens, lease.num_allocated_tokens)

    def allocate_draft(self, lease: Lease, num_scheduled_tokens: int, draft_start: int, draft_end: int) -> int:
        """Allocate for as many draft tokens as fit without a preemption, and return the position where they end.

        If that is past `draft_start`, call `resolve_draft` after the step.
        """
        if not self.can_allocate(lease, draft_end):
            return draft_start
        end = self.allocate(lease, num_scheduled_tokens, draft_end)
        return end if end > draft_start and all(table.prepare_draft() for table in lease.tables) else draft_start

    def resolve_draft(self, lease: Lease, all_accepted: bool) -> bool:
        """Finish a step that verified draft tokens. Return whether its accepted tokens count as computed.

        They do not if a recurrent state had to be rolled back, since that returns to the start of the step.
        """
        kept = [table.resolve_draft(lease, all_accepted) for table in lease.tables]
        return all(kept)

    def _onboard(self, lease: Lease) -> bool:
        """Work towards having a new lease's matched data on the device. Return whether it is all there."""
        assert not lease.onboarding_failed
        on_device = [table.onboard() for table in lease.tables]
        copied = [all(on_device) and table.make_private_copies(lease) for table in lease.tables]
        if all(copied):
            lease.is_onboarded = True
            lease.table_updates = [
                (table.group.id, index, block.ids[DEVICE])
                for table in lease.tables
                for index, block in table.blocks.items()
            ]
        return lease.is_onboarded

    def commit(self, lease: Lease, num_computed_tokens: int) -> None:
        """Make the full blocks among a request's computed tokens available to other requests."""
        if num_computed_tokens >= lease.next_commit_at:
            lease.next_commit_at = (num_computed_tokens // self._block_size + 1) * self._block_size
            for table in lease.tables:
                table.commit(lease, num_computed_tokens)

    def release(self, lease: Lease, num_computed_tokens: int, num_scheduled_tokens: int) -> None:
        """End a lease, committing its last partial block. Its committed blocks stay cached until they are evicted."""
        for table in lease.tables:
            if lease.is_onboarded and self.config.enable_block_reuse:
                table.commit_last(lease, num_computed_tokens, num_scheduled_tokens)
            table.release()

    def reset(self) -> None:
        """Empty the prefix cache. No request may hold a lease."""
        for group in self.groups:
            group.remove_all()

    def expire_priorities(self) -> None:
        """Reset the retention priority of every block whose duration has passed."""
        for group in self.groups:
            group.expire_priorities()

    def take_copies(self, headroom_tokens: int = 0) -> tuple[list[BlockCopy | TokenMove], list[TierTransfer]]:
        """Return the copies that the runner must start, in this order, before it computes the next step.

        Offloading runs ahead of demand by `headroom_tokens`, so that running requests do not wait for it.
        """
        copies, transfers = list[BlockCopy | TokenMove](), list[TierTransfer]()
        for group in self.groups:
            if group.pools[HOST].capacity:
                group.reserve(min(self._blocks_for(headroom_tokens), group.pools[DEVICE].capacity // 8))
            copies += group.pending_copies
            group.pending_copies.clear()
            for destination, blocks in enumerate(group.pending_transfers):
                if blocks:
                    device_ids, host_ids = ([block.ids[tier] for block in blocks] for tier in (DEVICE, HOST))
                    transfer = TierTransfer(next(self._transfer_ids), group.id, destination, device_ids, host_ids)
                    transfers.append(transfer)
                    self._transfers[transfer.id] = (transfer, blocks.copy())
                    blocks.clear()
        return copies, transfers

    def finish_transfer(self, transfer_id: int, succeeded: bool) -> None:
        """Record that the runner has finished a tier transfer."""
        transfer, blocks = self._transfers.pop(transfer_id)
        for block in blocks:
            self.groups[transfer.group].finish_transfer(block, succeeded)
        if not succeeded:
            self._counters.failed_transfers += 1
        elif transfer.destination == HOST:
            self._counters.offloaded_blocks += len(blocks)
        else:
            self._counters.onboarded_blocks += len(blocks)

    def event_snapshot(self) -> EventBatch:
        """Return the cache's whole contents as KV events. Each has the id of the last logged event that it covers."""
        next_id = self.log.seal()
        self._write_snapshot(log := EventLog(sys.maxsize))
        events = log.take().events
        for event in events:
            event.event_id = next_id - 1
        return EventBatch(0, next_id, events, snapshot=True)

    def _write_snapshot(self, log: EventLog) -> None:
        for group in self.groups:
            log.append(group.spec.window_size, Created([pool.capacity for pool in group.pools if pool.capacity]))
        for group in self.groups:
            group.tree.write_snapshot(log)

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size)

    def stats(self) -> dict[str, object]:
        """Return the cache's part of the public status. A cached block that no request references counts as free."""
        total = sum(group.pools[DEVICE].capacity for group in self.groups)
        free = sum(group.num_available for group in self.groups)
        hosts = [group.pools[HOST] for group in self.groups]
        looked_up = self._counters.reused_blocks + self._counters.missed_blocks
        return {
            "max_num_blocks": total,
            "free_num_blocks": free,
            "used_num_blocks": total - free,
            "cached_num_blocks": sum(len(group.tree.blocks) for group in self.groups),
            "host_max_num_blocks": sum(pool.capacity for pool in hosts),
            "host_used_num_blocks": sum(pool.capacity - len(pool.free_block_ids) for pool in hosts),
            "tokens_per_block": self._block_size,
            **asdict(self._counters),
            "cache_hit_rate": self._counters.reused_blocks / max(looked_up, 1),
            "num_free_blocks_per_window_size": {str(g.spec.window_size): g.num_available for g in self.groups},
        }


def _state_table(lease: Lease) -> RecurrentStateTable:
    return next(table for table in lease.tables if isinstance(table, RecurrentStateTable))
