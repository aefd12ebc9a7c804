"""Which blocks to bring into a cache from outside, and which of its own are worth sending out.

A block that arrives is published like one that was computed, so a request then finds it by the ordinary match.
"""

import heapq
from collections.abc import Container, Sequence
from itertools import takewhile

from shoal.cache.group import CacheGroup
from shoal.cache.hashing import BlockMeta, HashChain
from shoal.cache.pool import DEVICE, Block
from shoal.cache.specs import CrossAttention

BlockRef = tuple[int, bytes]  # a block's group and key
Wanted = list[tuple[int, BlockMeta]]  # in each group, parents before children


def names(groups: Sequence[CacheGroup], chain: HashChain, limit: int) -> list[BlockRef]:
    """Of all the whole blocks that could serve the first `limit` tokens."""
    own, of_input = chain.hashes()[: limit // chain.size], chain.input.all_hashes() if chain.input else []
    return [(g, key) for g, group in enumerate(groups) for key in (of_input if _is_input(group) else own)]


def _is_input(group: CacheGroup) -> bool:
    return isinstance(group.spec, CrossAttention)


def choose(
    groups: Sequence[CacheGroup], chain: HashChain, matched: int, limit: int, offered: Container[BlockRef]
) -> Wanted:
    """The offered blocks that give the longest hit, if that is longer than the tokens which have matched."""

    def has(g: int, key: bytes) -> bool:
        return (g, key) in offered or key in groups[g].index.blocks

    wanted: Wanted = []
    keys = chain.hashes()[: limit // chain.size]
    for g, group in enumerate(groups):
        if _is_input(group) and (source := chain.input):
            if not all(has(g, key) for key in source.all_hashes()):
                return []
            length = len(source.tokens)
            wanted += [(g, source.label(min(start + source.size, length))) for start in range(0, length, source.size)]
        elif group.spec.chained:
            keys = list(takewhile(lambda key, g=g: has(g, key), keys))  # type: ignore[misc]
    kinds = [(g, group.spec) for g, group in enumerate(groups) if not isinstance(group.spec, CrossAttention)]
    for blocks in range(len(keys), matched // chain.size, -1):
        if all(
            has(g, keys[at]) for g, kind in kinds if not kind.chained for at in reversed(kind.required_blocks(blocks))
        ):
            wanted += [
                (g, chain.label((at + 1) * chain.size)) for g, kind in kinds for at in kind.required_blocks(blocks)
            ]
            break
    return [(g, label) for g, label in wanted if label.key not in groups[g].index.blocks]


def install(group: CacheGroup, labels: Sequence[BlockMeta]) -> list[int | None]:
    """Publish as many of these as there is room for now, each of which the next step must write.

    Returns a slot for each that was dealt with, or None if it is there already or has lost its parent.
    """
    index = group.index.blocks
    holding = [index[label.parent] for label in labels if label.parent in index]  # or room might be made of them
    for block in holding:
        group.hold(block)
    slots: list[int | None] = []
    room = group.reserve(sum(label.key not in index for label in labels))
    for label in labels:
        if label.key in index or (group.spec.chained and label.place and label.parent not in index):
            slots.append(None)
        elif room:
            holding.append(block := group.allocate())
            group.index.add_labelled(block, label)
            slots.append(block.slots[DEVICE])
            room -= 1
        else:
            break
    for block in reversed(holding):
        group.release(block)
    return slots


def hottest(groups: Sequence[CacheGroup], share: float) -> Wanted:
    """The blocks of highest priority, then with most hits, then the newest, for that share of each device pool."""
    wanted: Wanted = []
    for g, group in enumerate(groups):
        index, room = group.index.blocks, max(1, int(share * group.pools[DEVICE].capacity))
        exact = [block for block in reversed(index.values()) if not block.approximate]
        chosen: dict[Block, None] = {}
        for best in heapq.nlargest(room, exact, key=lambda block: (block.priority, block.hits)):
            line: list[Block] = []
            block: Block | None = best
            while block and block not in chosen:
                line.append(block)
                block = index.get(block.parent) if group.spec.chained else None
            chosen |= dict.fromkeys(line[::-1][: room - len(chosen)])
            if len(chosen) == room:
                break
        wanted += [(g, BlockMeta(block.key, block.parent, block.root, block.place, block.tokens)) for block in chosen]
    return wanted
