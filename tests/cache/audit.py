"""What must hold of a cache between any two steps, and a reader that rebuilds its index from events."""

from array import array
from collections import Counter
from dataclasses import dataclass

from shoal.cache.events import Created, EventFollower, Removed, Stored
from shoal.cache.hashing import hash_block, short_hash
from shoal.cache.pool import DEVICE, HOST, NO_BLOCK
from shoal.cache.specs import Recurrent, SlidingWindow
from shoal.cluster.routing.cache_map import CacheMap
from tests.cache.fake_runner import NAMESPACE, Approximate

SALTS = (None, "A", "B")


def _is_top(block, group):
    return block.parent_hash == block.root_hash or (block.approximate and block.parent_hash not in group.tree.blocks)


def audit_block_ids(scheduler):
    """Each block id has one owner, each count is true, and each idle block can be evicted in the end."""
    cache = scheduler.cache
    leases = [sequence.lease for sequence in scheduler.queues.running]
    assert len({sequence.req_index for sequence in scheduler.queues.running}) == len(leases)
    for g, group in enumerate(cache.groups):
        ref_count = Counter(block for lease in leases for block in lease.tables[g].referenced())
        if isinstance(group.spec, SlidingWindow):
            assert all(len(lease.tables[g].blocks) <= group.spec.max_blocks for lease in leases)
        moving = {block for transfer, blocks in cache._transfers.values() if transfer.group == g for block in blocks}
        blocks = {*group.tree.blocks.values(), *ref_count, *moving}
        assert group.num_referenced == sum(block.ids[DEVICE] != NO_BLOCK for block in ref_count)
        for block in blocks:
            assert block.ref_count == ref_count[block] and (block.copying_to is not None) == (block in moving)
            if block.hash:
                assert block.ids != [NO_BLOCK, NO_BLOCK]
                assert block.parent_hash in group.tree.blocks or _is_top(block, group) or not group.spec.needs_ancestors
        for tier, pool in enumerate(group.pools):
            here = [block for block in blocks if block.ids[tier] != NO_BLOCK]
            assert sorted(pool.free_block_ids + [block.ids[tier] for block in here]) == list(range(pool.capacity))
            idle = {block for block in here if block.idle}
            queued = [block for queues in pool._queues.values() for queue in queues.values() for block in queue]
            assert idle.issuperset(queued) and all(block in pool for block in queued)
            for block in idle.difference(queued):  # set aside, until a child leaves
                assert any(tier == HOST or c.ids[DEVICE] != NO_BLOCK for c in group.tree.dependants(block.hash))


def audit_contents(cache, runner):
    """Each committed block holds what its hash says, in every tier that claims it."""
    for group, memory in zip(cache.groups, runner.memory, strict=True):
        for block in group.tree.blocks.values():
            assert block.hash == hash_block(block.parent_hash, block.tokens)
            for tier, block_id in enumerate(block.ids):
                if block_id != NO_BLOCK and block.copying_to != tier:
                    _audit_block(block, memory[tier][block_id], runner, isinstance(group.spec, Recurrent))


def _audit_block(block, cells, runner, is_state):
    if is_state:
        assert runner.meanings[cells[0]][:2] == (block.parent_hash, block.tokens)
        return
    for offset, (cell, token) in enumerate(zip(cells, array("i", block.tokens), strict=False)):
        if block.approximate:
            cell = cell if isinstance(cell, Approximate) else runner.meanings[cell].approximate
            assert cell == (block.root_hash, block.block_index * runner.size + offset, token)
        else:
            assert runner.meanings[cell][:2] == (block.parent_hash, block.tokens[: 4 * offset + 4])


@dataclass
class MirroredBlock:
    parent: int | None
    tokens: bytes
    tier: int
    priority: int
    approximate: bool


class Mirror:
    """Follows the events as the controller does, and refuses any that does not fit what it knows."""

    def __init__(self, cache):
        self.groups = {group.spec.window_size: {} for group in cache.groups}
        self.blocks = self.groups[cache.groups[0].spec.window_size]
        self.seen = Counter()
        self._cache = cache
        self._follower = EventFollower()
        self.map = CacheMap(cache.config, NAMESPACE, [group.spec for group in cache.groups])
        self.map.grow(2)

    def receive(self, batch):
        events = self._follower.accept(batch)
        if events is None:
            self.seen["gap and snapshot"] += 1
            events = self._follower.accept(self._cache.event_snapshot())
        chained = {group.spec.window_size: group.spec.needs_ancestors for group in self._cache.groups}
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
                blocks[name], parent = MirroredBlock(parent, *rest, change.approximate), name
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
                short_hash(key): MirroredBlock(
                    None if _is_top(block, group) else short_hash(block.parent_hash),
                    block.tokens,
                    DEVICE if block.on_device else HOST,
                    block.priority,
                    block.approximate,
                )
                for key, block in group.tree.blocks.items()
            }
            assert self.groups[group.spec.window_size] == actual
            if (routed := self.map._indexes.get(group.spec.window_size)) is not None:
                assert routed.tiers_of(1) == {name: block.tier for name, block in actual.items()}
                assert not routed.tiers_of(0)
            if runs := self.map._runs:
                assert runs._contents[1].keys() == actual.keys()
