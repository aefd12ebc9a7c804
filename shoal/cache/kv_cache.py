"""One worker's cache, as its scheduler uses it: match, lease, make room, publish, release.

The runner carries out page copies, transfers and steps in the order in which they were launched, except
that a transfer may end at any later time. So a slot may be given away while a launched step still uses it,
but not while a transfer does.
"""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from shoal.cache.events import Created, EventBatch, EventLog
from shoal.cache.group import Group
from shoal.cache.keys import TOKEN_BYTES, KeyChain, page_key
from shoal.cache.kinds import Kind, longest_hit
from shoal.cache.pool import DEVICE, HOST, NO_SLOT, Page
from shoal.config import KvCacheConfig
from shoal.request import KvCacheRetention


class GroupPlan(NamedTuple):
    kind: Kind
    device_slots: int
    host_slots: int


class PageCopy(NamedTuple):
    """Within the device, before the step computes."""

    group: int
    source: int
    destination: int


class Transfer(NamedTuple):
    """A batch of copies between the tiers."""

    id: int
    group: int
    destination: int
    device_slots: list[int]
    host_slots: list[int]


@dataclass(slots=True)
class Match:
    """What the cache has of a sequence. It stays true only until the cache next changes."""

    tokens: int
    tables: list[dict[int, Page]]  # for each group, the whole pages by their place in the sequence
    partial: list[Page]  # for each group, the page that starts with the rest of the tokens; or empty


@dataclass(slots=True)
class Lease:
    """One request's page tables."""

    chain: KeyChain
    prompt_length: int
    retention: KvCacheRetention | None
    tables: list[dict[int, Page]]
    published: int  # leading pages that are in the index
    length: list[int]  # of each table, in pages
    originals: dict[int, Page] = field(default_factory=dict)  # by group: held until they have been copied
    arrived: bool = False  # every matched token is on the device
    changes: list[tuple[int, int, int]] = field(default_factory=list)  # (group, place, slot) for the runner

    def pages(self, group: int) -> list[Page]:
        """All that it holds, heads before tails."""
        return [*self.tables[group].values(), *([self.originals[group]] if group in self.originals else [])]

    @property
    def lost(self) -> bool:
        """A load has failed. It must be released, and the sequence matched again."""
        return not self.arrived and any(
            not page.key and page.slots[DEVICE] == NO_SLOT for g in range(len(self.tables)) for page in self.pages(g)
        )


@dataclass(slots=True)
class _Counters:
    alloc_total_blocks: int = 0
    alloc_new_blocks: int = 0
    reused_blocks: int = 0
    missed_blocks: int = 0
    offloaded_blocks: int = 0
    onboarded_blocks: int = 0
    failed_transfers: int = 0


class KvCache:
    def __init__(
        self, config: KvCacheConfig, plans: Sequence[GroupPlan], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.config = config
        self.log = EventLog(config.event_buffer_max_size)
        self.groups = [Group(*plan, config.secondary_offload_min_priority, self.log, clock) for plan in plans]
        self._size = config.tokens_per_block
        self._counters = _Counters()
        self._copies: list[PageCopy] = []
        self._transfers: dict[int, tuple[Transfer, list[Page]]] = {}
        self._next_transfer = 0
        self._describe(self.log)

    @property
    def transferring(self) -> bool:
        return bool(self._transfers)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self._size)

    def has(self, key: bytes) -> bool:
        return all(key in group.index.pages for group in self.groups)

    def match(self, chain: KeyChain, limit: int) -> Match:
        """The longest start of the sequence, of at most `limit` tokens, that every group has in some tier."""
        keys, indexes = chain.keys(), [group.index.pages for group in self.groups]
        kinds = [group.kind for group in self.groups]
        whole = longest_hit(kinds, lambda group, i: keys[i] in indexes[group], limit // self._size)
        tables = [{i: pages[keys[i]] for i in kind.needs(whole)} for kind, pages in zip(kinds, indexes, strict=True)]
        match = Match(whole * self._size, tables, [])
        if self.config.enable_partial_reuse and (rest := chain.page(whole, limit)):
            found = [group.index.closest_child(chain.parent(whole), rest) for group in self.groups]
            shared = min(count for _, count in found)
            usable = [
                page
                for group, (page, _) in zip(self.groups, found, strict=True)
                if page and (self._may_take_over(group, page, shared) or self._may_copy(group, whole))
            ]
            if len(usable) == len(self.groups):
                match.tokens += shared
                match.partial = usable
        return match

    def _may_take_over(self, group: Group, page: Page, shared: int) -> bool:
        if not page.idle or not page.on_device or group.index.children(page.key):
            return False
        # Taking over destroys the tokens that did not match, so where a copy is allowed, it is preferred.
        return not self.config.copy_on_partial_reuse or shared * TOKEN_BYTES == len(page.tokens)

    def _may_copy(self, group: Group, whole: int) -> bool:
        return self.config.copy_on_partial_reuse and whole + 2 <= group.pools[DEVICE].capacity

    def fits(self, match: Match, tokens: int, others: Sequence[tuple[Lease, int]]) -> bool:
        """Whether a new lease, and the others, could all grow to their lengths in tokens."""
        whole, shared = divmod(match.tokens, self._size)
        for g, group in enumerate(self.groups):
            needed = self.pages_for(tokens) - whole
            if match.partial and not self._may_take_over(group, original := match.partial[g], shared):
                needed = max(needed, 1 + (not original.held_on_device))
            needed += sum(not page.held_on_device for page in match.tables[g].values())
            if needed + sum(self._missing(lease, g, length) for lease, length in others) > group.available:
                return False
        return True

    def can_grow(self, lease: Lease, tokens: int) -> bool:
        """Whether the lease will get room for so many tokens, now or when the transfers have ended."""
        return all(self._missing(lease, g, tokens) <= group.available for g, group in enumerate(self.groups))

    def _missing(self, lease: Lease, g: int, tokens: int) -> int:
        """The most slots that the lease will hold on its way to so many tokens, less those that it holds."""
        fresh = max(0, self.pages_for(tokens) - lease.length[g])
        if lease.arrived:
            return fresh
        if original := lease.originals.get(g):  # it and its copy are held together, but only for a moment
            fresh = max(1, fresh - (original.holders == 1))
        return fresh + sum(page.slots[DEVICE] == NO_SLOT for page in lease.pages(g))

    def lease(self, chain: KeyChain, match: Match, prompt_length: int, retention: KvCacheRetention | None) -> Lease:
        whole, shared = divmod(match.tokens, self._size)
        lease = Lease(chain, prompt_length, retention, match.tables, whole, [whole] * len(self.groups))
        for g, group in enumerate(self.groups):
            for place, page in lease.tables[g].items():
                group.hold(page)
                self._retain(lease, group, place, page)
            if match.partial and self._may_take_over(group, match.partial[g], shared):
                group.take_over(match.partial[g])
                lease.tables[g][whole] = match.partial[g]
                lease.length[g] += 1
            elif match.partial:
                group.hold(match.partial[g])
                lease.originals[g] = match.partial[g]
            self._counters.alloc_total_blocks += len(lease.tables[g])
        return lease

    def count_hit(self, cached_tokens: int, prompt_length: int) -> None:
        """Once for each request: finding its own pages again after a preemption is no hit."""
        reused = self.pages_for(cached_tokens)
        self._counters.reused_blocks += reused
        self._counters.missed_blocks += self.pages_for(prompt_length) - reused

    def grow(self, lease: Lease, tokens: int) -> int:
        """Work towards room on the device for so many tokens. Returns for how many there is room now."""
        if not lease.arrived and not self._bring_in(lease):
            return 0
        pages = self.pages_for(tokens)
        for g, group in enumerate(self.groups):
            if pages > lease.length[g]:
                for _ in range(group.reserve(pages - lease.length[g])):
                    self._extend(lease, g)
        return min(tokens, min(lease.length) * self._size)

    def _extend(self, lease: Lease, g: int) -> Page:
        page = lease.tables[g][lease.length[g]] = self.groups[g].allocate()
        lease.changes.append((g, lease.length[g], page.slots[DEVICE]))
        lease.length[g] += 1
        self._counters.alloc_total_blocks += 1
        self._counters.alloc_new_blocks += 1
        return page

    def _bring_in(self, lease: Lease) -> bool:
        assert not lease.lost
        waiting = False
        for g, group in enumerate(self.groups):
            pages = lease.pages(g)
            absent = [page for page in pages if page.slots[DEVICE] == NO_SLOT]
            for page in absent[: group.reserve(len(absent))]:
                group.load(page)
            waiting = waiting or not all(page.on_device for page in pages)
        if waiting:
            return False
        for g in list(lease.originals):
            if self.groups[g].reserve(1):
                original = lease.originals.pop(g)
                self._copies.append(PageCopy(g, original.slots[DEVICE], self._extend(lease, g).slots[DEVICE]))
                self.groups[g].release(original)
        if not lease.originals:
            lease.arrived = True
            lease.changes = [
                (g, place, page.slots[DEVICE]) for g, table in enumerate(lease.tables) for place, page in table.items()
            ]
        return lease.arrived

    def publish(self, lease: Lease, written: int) -> None:
        """Offer the full pages among the first `written` tokens to other requests."""
        if written // self._size <= lease.published or not self.config.enable_block_reuse:
            return
        chain = lease.chain
        for key in chain.keys()[lease.published : written // self._size]:
            place = lease.published
            twins = [group.index.pages.get(key) for group in self.groups]
            if any(twin and twin.moving_to == DEVICE for twin in twins):
                return  # that load may yet fail; try again after the next step
            for g, (group, twin) in enumerate(zip(self.groups, twins, strict=True)):
                page = lease.tables[g][place]
                if twin is None:
                    self._retain(lease, group, place, page)
                    group.index.add(page, key, chain.parent(place), chain.page(place, written))
                    continue
                # Another request computed the same page first. Keep one.
                group.hold(twin)
                self._retain(lease, group, place, twin)
                if not twin.on_device:
                    group.adopt(twin, page)
                group.release(page)
                lease.tables[g][place] = twin
                lease.changes.append((g, place, twin.slots[DEVICE]))
            lease.published += 1

    def release(self, lease: Lease, written: int) -> None:
        """Publish what was written, the last part of a page included, and let go: tails before heads."""
        if lease.arrived and self.config.enable_block_reuse and self.config.enable_partial_reuse:
            place, chain = lease.published, lease.chain
            if place == written // self._size and (tokens := chain.page(place, written)):
                parent = chain.parent(place)
                for group, table in zip(self.groups, lease.tables, strict=True):
                    if group.index.closest_child(parent, tokens)[1] * TOKEN_BYTES < len(tokens):
                        self._retain(lease, group, place, table[place])
                        group.index.add(table[place], page_key(parent, tokens), parent, tokens)
        for g, group in enumerate(self.groups):
            for page in reversed(lease.pages(g)):
                group.release(page)

    def _retain(self, lease: Lease, group: Group, place: int, page: Page) -> None:
        if lease.retention and (wanted := lease.retention.at(place * self._size, lease.prompt_length)):
            group.index.set_priority(page, wanted[0])
            page.duration_ms = wanted[1]

    def expire(self) -> None:
        for group in self.groups:
            group.expire()

    def take_moves(self, headroom: int = 0) -> tuple[list[PageCopy], list[Transfer]]:
        """The copies that the runner must start, in this order, before the step's compute.

        Offloading runs ahead of demand by `headroom` tokens, so that running requests do not wait for it.
        """
        transfers = []
        for g, group in enumerate(self.groups):
            if group.pools[HOST].capacity:
                group.reserve(min(self.pages_for(headroom), group.pools[DEVICE].capacity // 8))
            for destination, pages in enumerate(group.unsent):
                if pages:
                    slots = [[page.slots[tier] for page in pages] for tier in (DEVICE, HOST)]
                    transfers.append(Transfer(self._next_transfer, g, destination, slots[DEVICE], slots[HOST]))
                    self._transfers[self._next_transfer] = (transfers[-1], pages.copy())
                    self._next_transfer += 1
                    pages.clear()
        copies, self._copies = self._copies, []
        return copies, transfers

    def finish_transfer(self, transfer_id: int, succeeded: bool) -> None:
        transfer, pages = self._transfers.pop(transfer_id)
        for page in pages:
            self.groups[transfer.group].finish_copy(page, succeeded)
        if not succeeded:
            self._counters.failed_transfers += 1
        elif transfer.destination == HOST:
            self._counters.offloaded_blocks += len(pages)
        else:
            self._counters.onboarded_blocks += len(pages)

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
            log.append(group.kind.window_size, Created([pool.capacity for pool in group.pools if pool.capacity]))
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
            "cached_num_blocks": sum(len(group.index.pages) for group in self.groups),
            "host_max_num_blocks": sum(pool.capacity for pool in hosts),
            "host_used_num_blocks": sum(pool.capacity - len(pool.free) for pool in hosts),
            "tokens_per_block": self._size,
            **asdict(self._counters),
            "cache_hit_rate": self._counters.reused_blocks / max(looked_up, 1),
            "num_free_blocks_per_window_size": {str(g.kind.window_size): g.available for g in self.groups},
        }
