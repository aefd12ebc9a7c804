"""The cache's side of KV transfer: which blocks to import from a peer or a store, and which are worth exporting.

An imported block is committed like a computed one, so a request then finds it by the ordinary prefix match.
"""

import heapq
from collections.abc import Container, Sequence
from itertools import repeat, takewhile

from shoal.cache.group import CacheGroup, Retention
from shoal.cache.hashing import BlockMeta, HashChain
from shoal.cache.pool import DEVICE, Block
from shoal.cache.specs import CrossAttention

BlockRef = tuple[int, bytes]  # (cache group, block hash)
ImportList = list[tuple[int, BlockMeta]]  # (cache group, block); within a group, parents come before children

HANDOVER_FRACTION = 0.25  # of the pool that a draining worker hands over: the receiver's own blocks matter too


def block_refs(groups: Sequence[CacheGroup], chain: HashChain, max_tokens: int) -> list[BlockRef]:
    """Return, for every group, all the full blocks that could serve a sequence's first `max_tokens` tokens."""
    own = chain.hashes()[: max_tokens // chain.tokens_per_block]
    of_input = chain.encoder_input.all_hashes() if chain.encoder_input else []
    return [
        (group.id, each) for group in groups for each in (of_input if isinstance(group.spec, CrossAttention) else own)
    ]


def choose_imports(
    groups: Sequence[CacheGroup], chain: HashChain, num_matched: int, max_tokens: int, offered: Container[BlockRef]
) -> ImportList:
    """Return the offered blocks that give the longest prefix hit, if that beats the `num_matched` tokens found here."""

    def is_obtainable(group: CacheGroup, block_hash: bytes) -> bool:
        return (group.id, block_hash) in offered or block_hash in group.tree.blocks

    size = chain.tokens_per_block
    imports: ImportList = []
    hashes = chain.hashes()[: max_tokens // size]
    for group in groups:
        if isinstance(group.spec, CrossAttention) and (source := chain.encoder_input):
            if not all(is_obtainable(group, each) for each in source.all_hashes()):
                return []
            length = len(source.tokens)
            imports += [(group.id, source.meta_ending_at(min(at + size, length))) for at in range(0, length, size)]
        elif group.spec.needs_ancestors:
            hashes = list(takewhile(lambda each, group=group: is_obtainable(group, each), hashes))  # type: ignore[misc]
    decoder_groups = [(group, group.spec) for group in groups if not isinstance(group.spec, CrossAttention)]
    with_gaps = [(group, spec) for group, spec in decoder_groups if not spec.needs_ancestors]
    for count in range(len(hashes), num_matched // size, -1):
        if all(is_obtainable(g, hashes[i]) for g, spec in with_gaps for i in reversed(spec.required_blocks(count))):
            for group, spec in decoder_groups:
                imports += [(group.id, chain.meta_ending_at((i + 1) * size)) for i in spec.required_blocks(count)]
            break
    return [(group_id, meta) for group_id, meta in imports if meta.hash not in groups[group_id].tree.blocks]


def is_orphan(group: CacheGroup, meta: BlockMeta) -> bool:
    """Return whether a block cannot be imported, because it needs a parent that is not cached."""
    return group.spec.needs_ancestors and meta.block_index > 0 and meta.parent_hash not in group.tree.blocks


def commit_imports(
    group: CacheGroup, metas: Sequence[BlockMeta], retentions: Sequence[Retention] | None = None
) -> list[int | None]:
    """Allocate and commit as many imported blocks as there is room for now. The next step must write their content.

    Return a device block id for each block that was handled, or None if it was cached already or is an orphan.
    """
    cached = group.tree.blocks
    parents = [cached[meta.parent_hash] for meta in metas if meta.parent_hash in cached]
    referenced = {block: group.retention(block).seconds_left for block in parents}  # this is no use that renews it
    for block in referenced:
        group.acquire(block)  # or making room might evict the parents
    block_ids: list[int | None] = []
    num_free = group.reserve(sum(meta.hash not in cached for meta in metas))
    for meta, retention in zip(metas, retentions or repeat(Retention()), strict=False):
        if meta.hash in cached or is_orphan(group, meta):
            block_ids.append(None)
        elif num_free:
            block = group.allocate()
            block.priority, block.duration_ms, referenced[block] = retention
            group.tree.add_imported(block, meta)
            block_ids.append(block.ids[DEVICE])
            num_free -= 1
        else:
            break
    for block, seconds_left in reversed(referenced.items()):
        group.release(block, seconds_left)
    return block_ids


def hot_blocks(groups: Sequence[CacheGroup], fraction: float) -> ImportList:
    """Return the blocks most worth keeping, with their ancestors, up to that fraction of each device pool.

    They are ranked by retention priority, then by hits, then newest first.
    """
    imports: ImportList = []
    for group in groups:
        cached, limit = group.tree.blocks, max(1, int(fraction * group.pools[DEVICE].capacity))
        exact = [block for block in reversed(cached.values()) if not block.approximate]
        chosen: dict[Block, None] = {}
        for best in heapq.nlargest(limit, exact, key=lambda block: (block.priority, block.hits)):
            lineage: list[Block] = []
            block: Block | None = best
            while block and block not in chosen:
                lineage.append(block)
                block = cached.get(block.parent_hash) if group.spec.needs_ancestors else None
            chosen |= dict.fromkeys(lineage[::-1][: limit - len(chosen)])
            if len(chosen) == limit:
                break
        for each in chosen:
            identity = (each.hash, each.parent_hash, each.root_hash, each.block_index, each.tokens)
            imports.append((group.id, BlockMeta(*identity, each.lora_name, each.cache_salt)))
    return imports
