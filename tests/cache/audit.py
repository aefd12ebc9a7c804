"""What must hold of a cache between any two turns, and a reader that rebuilds its index from events."""

from array import array
from collections import Counter
from dataclasses import dataclass

from shoal.cache.events import Created, Follower, Removed, Stored
from shoal.cache.keys import block_hash, page_key
from shoal.cache.kinds import Recurrent, SlidingWindow
from shoal.cache.pool import DEVICE, HOST, NO_SLOT
from shoal.cluster.cache_map import CacheMap
from tests.cache.fake_runner import NAMESPACE, Approximate

SALTS = (None, "A", "B")


def _is_top(page, group):
    return page.parent == page.root or (page.approximate and page.parent not in group.index.pages)


def audit_slots(scheduler):
    """Each slot has one owner, each count is true, and each idle page can be evicted in the end."""
    cache = scheduler.cache
    leases = [sequence.lease for sequence in scheduler.running]
    assert len({sequence.seat for sequence in scheduler.running}) == len(leases)
    for g, group in enumerate(cache.groups):
        holders = Counter(page for lease in leases for page in lease.tables[g].held())
        if isinstance(group.kind, SlidingWindow):
            assert all(len(lease.tables[g].pages) <= group.kind.most_pages for lease in leases)
        moving = {page for transfer, pages in cache._transfers.values() if transfer.group == g for page in pages}
        pages = {*group.index.pages.values(), *holders, *moving}
        assert group.held == sum(page.slots[DEVICE] != NO_SLOT for page in holders)
        for page in pages:
            assert page.holders == holders[page] and (page.moving_to is not None) == (page in moving)
            if page.key:
                assert page.slots != [NO_SLOT, NO_SLOT]
                assert page.parent in group.index.pages or _is_top(page, group) or not group.kind.chained
        for tier, pool in enumerate(group.pools):
            here = [page for page in pages if page.slots[tier] != NO_SLOT]
            assert sorted(pool.free + [page.slots[tier] for page in here]) == list(range(pool.capacity))
            idle = {page for page in here if page.idle}
            queued = [page for queue in pool._queues.values() for page in queue]
            assert idle.issuperset(queued) and all(page in pool for page in queued)
            for page in idle.difference(queued):  # set aside, until a child leaves
                assert any(tier == HOST or c.slots[DEVICE] != NO_SLOT for c in group.index.dependants(page.key))


def audit_contents(cache, runner):
    """Each published page holds what its key says, in every tier that claims it."""
    for group, memory in zip(cache.groups, runner.memory, strict=True):
        for page in group.index.pages.values():
            assert page.key == page_key(page.parent, page.tokens)
            for tier, slot in enumerate(page.slots):
                if slot != NO_SLOT and page.moving_to != tier:
                    _audit_page(page, memory[tier][slot], runner, isinstance(group.kind, Recurrent))


def _audit_page(page, cells, runner, is_state):
    if is_state:
        assert runner.meanings[cells[0]][:2] == (page.parent, page.tokens)
        return
    for offset, (cell, token) in enumerate(zip(cells, array("i", page.tokens), strict=False)):
        if page.approximate:
            cell = cell if isinstance(cell, Approximate) else runner.meanings[cell].approximate
            assert cell == (page.root, page.place * runner.size + offset, token)
        else:
            assert runner.meanings[cell][:2] == (page.parent, page.tokens[: 4 * offset + 4])


@dataclass
class Block:
    parent: int | None
    tokens: bytes
    tier: int
    priority: int
    approximate: bool


class Mirror:
    """Follows the events as the controller does, and refuses any that does not fit what it knows."""

    def __init__(self, cache):
        self.groups = {group.kind.window_size: {} for group in cache.groups}
        self.blocks = self.groups[cache.groups[0].kind.window_size]
        self.seen = Counter()
        self._cache = cache
        self._follower = Follower()
        self.map = CacheMap(cache.config, NAMESPACE, [group.kind for group in cache.groups])
        self.map.grow(2)

    def receive(self, batch):
        events = self._follower.accept(batch)
        if events is None:
            self.seen["gap and snapshot"] += 1
            events = self._follower.accept(self._cache.snapshot())
        chained = {group.kind.window_size: group.kind.chained for group in self._cache.groups}
        for event in events:
            self._apply(self.groups[event.window_size], event.change, chained[event.window_size])
            self.map.apply(1, event)

    def _apply(self, blocks, change, chained):
        if isinstance(change, Created):
            for each in self.groups.values():
                each.clear()
        elif isinstance(change, Stored):
            parent = change.parent_hash
            for name, *rest in change.blocks:
                assert name not in blocks and (parent is None or parent in blocks or not chained)
                blocks[name], parent = Block(parent, *rest, change.approximate), name
        elif isinstance(change, Removed):
            for name in change.block_hashes:
                del blocks[name]
                assert not chained or all(block.parent != name for block in blocks.values())
        else:
            block = blocks[change.block_hash]
            tiers, priorities = change.cache_level, change.priority
            assert (block.tier, block.priority) == (tiers[0], priorities[0]) != (tiers[1], priorities[1])
            block.tier, block.priority = tiers[1], priorities[1]

    def check(self):
        self.receive(self._cache.log.take())
        for group in self._cache.groups:
            actual = {
                block_hash(key): Block(
                    None if _is_top(page, group) else block_hash(page.parent),
                    page.tokens,
                    DEVICE if page.on_device else HOST,
                    page.priority,
                    page.approximate,
                )
                for key, page in group.index.pages.items()
            }
            assert self.groups[group.kind.window_size] == actual
            if (routed := self.map._indexes.get(group.kind.window_size)) is not None:
                assert routed.holdings(1) == {name: block.tier for name, block in actual.items()}
                assert not routed.holdings(0)
            if runs := self.map._runs:
                assert runs._contents[1].keys() == actual.keys()
