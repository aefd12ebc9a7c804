"""What must hold of a cache between any two turns, and a reader that rebuilds its index from events."""

from array import array
from collections import Counter
from dataclasses import dataclass

from shoal.cache.events import Created, Follower, Removed, Stored
from shoal.cache.keys import KeyChain, block_hash, page_key
from shoal.cache.pool import DEVICE, HOST, NO_SLOT
from shoal.cluster.prefix_index import PrefixIndex
from tests.cache.fake_runner import extend, origin

NAMESPACE = b"weights"
SALTS = (None, "A", "B")
_ORIGINS = {KeyChain(NAMESPACE, salt, array("i"), 2).root: origin(salt) for salt in SALTS}


def audit_slots(scheduler):
    """Each slot has one owner, each count is true, and each idle page can be evicted in the end."""
    cache = scheduler.cache
    leases = [sequence.lease for sequence in scheduler.running]
    assert len({sequence.seat for sequence in scheduler.running}) == len(leases)
    for g, group in enumerate(cache.groups):
        holders = Counter(page for lease in leases for page in lease.tables[g].values())
        holders.update(lease.originals[g] for lease in leases if g in lease.originals)
        moving = {page for transfer, pages in cache._transfers.values() if transfer.group == g for page in pages}
        pages = {*group.index.pages.values(), *holders, *moving}
        assert group.held == sum(page.slots[DEVICE] != NO_SLOT for page in holders)
        for page in pages:
            assert page.holders == holders[page] and (page.moving_to is not None) == (page in moving)
            if page.key:
                assert page.slots != [NO_SLOT, NO_SLOT]
                assert page.parent in group.index.pages or page.parent in _ORIGINS
        for tier, pool in enumerate(group.pools):
            here = [page for page in pages if page.slots[tier] != NO_SLOT]
            assert sorted(pool.free + [page.slots[tier] for page in here]) == list(range(pool.capacity))
            idle = {page for page in here if page.idle}
            queued = [page for queue in pool._queues.values() for page in queue]
            assert idle.issuperset(queued) and all(page in pool for page in queued)
            for page in idle.difference(queued):  # set aside, until a child leaves
                assert any(tier == HOST or c.slots[DEVICE] != NO_SLOT for c in group.index.children(page.key))


def audit_contents(cache, runner):
    """Each published page holds what its key says, in every tier that claims it."""
    for group, memory in zip(cache.groups, runner.memory, strict=True):
        last = dict(_ORIGINS)
        tops = [page for root in _ORIGINS for page in group.index.children(root)]
        for page in group.index.descend(tops):
            assert page.key == page_key(page.parent, page.tokens)
            identity, wanted = last[page.parent], []
            for token in array("i", page.tokens):
                wanted.append(identity := extend(identity, token))
            last[page.key] = identity
            for tier, slot in enumerate(page.slots):
                if slot != NO_SLOT and page.moving_to != tier:
                    assert memory[tier][slot][: len(wanted)] == wanted
        assert len(last) - len(_ORIGINS) == len(group.index.pages)


@dataclass
class Block:
    parent: int | None
    tokens: bytes
    tier: int
    priority: int


class Mirror:
    """Follows one group's events as the controller does, and refuses any that does not fit what it knows."""

    def __init__(self, cache):
        self.blocks = {}
        self.seen = Counter()
        self._cache = cache
        self._follower = Follower()
        self._router = PrefixIndex(2)

    def receive(self, batch):
        events = self._follower.accept(batch)
        if events is None:
            self.seen["gap and snapshot"] += 1
            events = self._follower.accept(self._cache.snapshot())
        for event in events:
            self._apply(event.change)
            self._router.apply(1, event.change)

    def _apply(self, change):
        if isinstance(change, Created):
            self.blocks.clear()
        elif isinstance(change, Stored):
            parent = change.parent_hash
            for name, *rest in change.blocks:
                assert name not in self.blocks and (parent is None or parent in self.blocks)
                self.blocks[name], parent = Block(parent, *rest), name
        elif isinstance(change, Removed):
            for name in change.block_hashes:
                del self.blocks[name]
                assert all(block.parent != name for block in self.blocks.values())
        else:
            block = self.blocks[change.block_hash]
            tiers, priorities = change.cache_level, change.priority
            assert (block.tier, block.priority) == (tiers[0], priorities[0]) != (tiers[1], priorities[1])
            block.tier, block.priority = tiers[1], priorities[1]

    def check(self):
        self.receive(self._cache.log.take())
        (group,) = self._cache.groups
        actual = {
            block_hash(key): Block(
                None if page.parent in _ORIGINS else block_hash(page.parent),
                page.tokens,
                DEVICE if page.on_device else HOST,
                page.priority,
            )
            for key, page in group.index.pages.items()
        }
        assert self.blocks == actual
        assert self._router.holdings(1) == {name: block.tier for name, block in actual.items()}
        assert not self._router.holdings(0)
