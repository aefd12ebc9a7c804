"""What the router knows of every rank's cache, in all of its groups.

Snapshots of linear state are left out. A rank learns where to take one when a prompt finds its blocks there, so
that is where such a prompt should go.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, takewhile
from operator import and_
from typing import NamedTuple

from shoal.cache.events import Event
from shoal.cache.hashing import HashChain, short_hash
from shoal.cache.specs import CacheSpec, CrossAttention, SlidingWindow, TokenCacheSpec
from shoal.cluster.routing.prefix_index import PrefixIndex
from shoal.cluster.routing.run_index import RunIndex
from shoal.config import KvCacheConfig


class Prompt(NamedTuple):
    length: int
    blocks: Sequence[int]  # the hashes by which workers will announce them; none if they will announce nothing
    chain: HashChain


def _able(kind: CacheSpec, masks: Iterator[int]) -> list[int]:
    """From who has each block, who can go on after it. The list may end where nobody can any more."""
    if not isinstance(kind, SlidingWindow):
        return list(takewhile(bool, accumulate(masks, and_)))
    each = list(masks)
    able, covered = each, 1
    while step := min(covered, max(kind.recent_blocks - covered, 0)):  # doubles the span of blocks that each stands for
        able, covered = able[:step] + list(map(and_, able[step:], able)), covered + step
    if sinks := list(accumulate(each[: kind.sink_blocks], and_)):
        able = [mask & sinks[min(place, len(sinks) - 1)] for place, mask in enumerate(able)]
    return able


class CacheMap:
    def __init__(self, config: KvCacheConfig, namespace: bytes, kinds: Sequence[CacheSpec]) -> None:
        self.namespace = namespace
        self.size = config.tokens_per_block
        self._is_announced = config.enable_block_reuse and config.event_buffer_max_size
        self._has_encoder = CrossAttention() in kinds
        self._kinds = [
            kind for kind in kinds if isinstance(kind, CrossAttention if self._has_encoder else TokenCacheSpec)
        ]
        self._indexes = {kind.window_size: PrefixIndex(0) for kind in self._kinds}
        self._runs = RunIndex(self.size, config.cache_reuse) if config.cache_reuse else None
        self._ranks = 0

    def __len__(self) -> int:
        return sum(map(len, self._indexes.values()))

    def grow(self, ranks: int) -> None:
        self._ranks = max(self._ranks, ranks)
        for index in self._indexes.values():
            index.grow(ranks)

    def apply(self, rank: int, event: Event) -> None:
        if (index := self._indexes.get(event.window_size)) is not None:
            index.apply(rank, event.change)
        if self._runs:
            self._runs.apply(rank, event.change)

    def forget(self, rank: int) -> None:
        for index in self._indexes.values():
            index.forget(rank)
        if self._runs:
            self._runs.forget(rank)

    def promise(self, rank: int, blocks: Sequence[int]) -> None:
        for index in self._indexes.values():
            index.promise(rank, blocks)

    def withdraw(self, rank: int, blocks: Sequence[int]) -> None:
        for index in self._indexes.values():
            index.withdraw(rank, blocks)

    def prompt(self, tokens: Iterable[int], salt: str | None) -> Prompt:
        link = HashChain.of_input if self._has_encoder else HashChain
        chain = link(self.namespace, salt, array("i", tokens), self.size)
        keys = [] if not self._is_announced else chain.all_hashes() if self._has_encoder else chain.hashes()
        return Prompt(len(chain.tokens), list(map(short_hash, keys)), chain)

    def overlaps(self, prompt: Prompt) -> list[int]:
        """After how many blocks each rank can go on in every group: [2r] from any tier, [2r + 1] from its device."""
        blocks = prompt.blocks if self._has_encoder else prompt.blocks[: (prompt.length - 1) // self.size]
        able, *others = (_able(kind, self._indexes[kind.window_size].masks(blocks)) for kind in self._kinds)
        for other in others:
            able = list(map(and_, able, other))
        depths, placed = [0] * (2 * self._ranks), 0
        least = max(len(blocks), 1) if self._has_encoder else 1  # part of an input is of no use
        for depth in reversed(range(least, len(able) + 1)):
            if fresh := able[depth - 1] & ~placed:
                placed |= fresh
                while fresh:
                    bit = fresh.bit_length() - 1
                    depths[bit] = depth
                    fresh ^= 1 << bit
        return depths

    def holders(self, prompt: Prompt, overlaps: Sequence[int]) -> tuple[int, list[int]]:
        """The longest overlap whose blocks exist already, and so could be pulled; and the ranks that have it."""
        index, depths = self._indexes[self._kinds[0].window_size], overlaps[::2]
        for depth in range(max(depths), 0, -1):
            if (mask := index.holders(prompt.blocks[depth - 1])) and (
                ranks := [rank for rank, own in enumerate(depths) if own >= depth and mask >> 2 * rank & 1]
            ):
                return depth, ranks
        return 0, []

    def longest_runs(self, prompt: Prompt, overlaps: Sequence[int]) -> dict[int, int]:
        """By rank, the most blocks in a row that it holds at other positions, past its prefix."""
        return self._runs.longest(prompt.chain, overlaps[::2]) if self._runs else {}
