"""The cache map: what the router knows of every rank's prefix cache, across all cache groups.

Snapshots of recurrent state are not indexed. A rank learns where to take a snapshot when a prompt hits its attention
blocks, so such a prompt should go to the rank that has those blocks in any case.
"""

import itertools
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby, repeat, starmap
from operator import and_
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from shoal.cache.events import Event
from shoal.cache.hashing import HASH_BYTES, TOKEN_BYTES, HashChain, RecentHashes
from shoal.cache.specs import CacheSpec, CrossAttention, FullAttention, SlidingWindow, TokenCacheSpec
from shoal.cluster.routing.prefix_index import PrefixIndex
from shoal.cluster.routing.rank_loads import Costs, Ints
from shoal.cluster.routing.run_index import RunIndex
from shoal.cluster.routing.store_index import StoreIndex
from shoal.config import KvCacheConfig
from shoal.request import LoraRef

_Run = tuple[int, int]  # a rank mask, and the number of consecutive blocks that have it


class HashedPrompt(NamedTuple):
    """A prompt with its block hashes, as the workers would compute them."""

    length: int  # in tokens
    blocks: Sequence[int]  # each block's short hash; empty if prefix caching or KV events are off
    chain: HashChain
    lora_key: bytes | None = None
    hashes: bytes = b""  # the whole hashes of `blocks`, joined


def short_hashes(hashes: bytes) -> npt.NDArray[np.uint64]:
    """The `short_hash` of each of these joined hashes."""
    return np.frombuffer(hashes, ">u8")[:: HASH_BYTES // 8].astype(np.uint64)


def _hit_runs(spec: CacheSpec, index: PrefixIndex, blocks: Sequence[int]) -> Iterator[_Run]:
    """The masks of the ranks that could resume after each of a prompt's blocks, as far as one cache group goes.

    Full attention needs every block up to there; a sliding window needs only its sink blocks and its recent blocks.
    The runs may stop where all later masks are zero.
    """
    if isinstance(spec, SlidingWindow):
        yield from _runs_of(_window_hits(spec, list(index.masks(blocks))))
        return
    hits = -1
    for mask, same in groupby(index.masks(blocks)):
        if not (hits := hits & mask):
            return
        yield hits, len(list(same))


def _runs_of(masks: Iterable[int]) -> Iterator[_Run]:
    return ((mask, len(list(same))) for mask, same in groupby(masks))


def _masks_of(runs: Iterable[_Run]) -> Iterator[int]:
    return itertools.chain.from_iterable(starmap(repeat, runs))


def _window_hits(spec: SlidingWindow, masks: list[int]) -> list[int]:
    # hits[i] is the AND of the `span` masks that end at i. Each pass doubles `span`, up to `recent_blocks`.
    hits, span = masks, 1
    while step := min(span, max(spec.recent_blocks - span, 0)):
        hits, span = hits[:step] + list(map(and_, hits[step:], hits)), span + step
    if sinks := list(accumulate(masks[: spec.sink_blocks], and_)):
        hits = [mask & sinks[min(block_index, len(sinks) - 1)] for block_index, mask in enumerate(hits)]
    return hits


class CacheMap:
    """A `PrefixIndex` for each cache group that routing looks at, a `StoreIndex`, and a `RunIndex` for `cache_reuse`.

    For an encoder-decoder model only the cross-attention group is indexed, and a prompt hits it wholly or not at all.
    """

    def __init__(self, config: KvCacheConfig, namespace: bytes, specs: Sequence[CacheSpec]) -> None:
        self.namespace = namespace
        self.block_size = config.tokens_per_block
        self._has_events = config.enable_block_reuse and config.event_buffer_max_size
        self.has_only_full_attention = all(isinstance(spec, FullAttention) for spec in specs)
        self._has_encoder = CrossAttention() in specs
        self._specs = [
            spec for spec in specs if isinstance(spec, CrossAttention if self._has_encoder else TokenCacheSpec)
        ]
        self._indexes = {spec.window_size: PrefixIndex(0) for spec in self._specs}  # events name a group by this key
        self._runs = RunIndex(self.block_size, config.cache_reuse) if config.cache_reuse else None
        # In a store, the group that needs the most of a prefix stands for all.
        widest = max(self._specs, key=lambda spec: spec.window_size, default=None)
        self.stores = StoreIndex(specs.index(widest) if widest else 0)
        self._num_ranks = 0
        self._hasher = RecentHashes()

    def __len__(self) -> int:
        """The number of distinct cached blocks, summed over the cache groups."""
        return sum(map(len, self._indexes.values()))

    def grow(self, num_ranks: int) -> None:
        """Make room for at least so many ranks."""
        self._num_ranks = max(self._num_ranks, num_ranks)
        for index in self._indexes.values():
            index.grow(num_ranks)

    def apply(self, rank: int, event: Event) -> None:
        """Apply one KV event of a rank."""
        if (index := self._indexes.get(event.window_size)) is not None:
            index.apply(rank, event.change)
        if self._runs:
            self._runs.apply(rank, event.change)

    def clear_rank(self, rank: int) -> None:
        """Drop a rank's cached blocks, and its store."""
        self.stores.remove_rank(rank)
        for index in self._indexes.values():
            index.clear_rank(rank)
        if self._runs:
            self._runs.clear_rank(rank)

    def add_pending(self, rank: int, blocks: Sequence[int]) -> None:
        """Count blocks that a rank is about to compute as on its device, until a matching `remove_pending`."""
        for index in self._indexes.values():
            index.add_pending(rank, blocks)

    def remove_pending(self, rank: int, blocks: Sequence[int]) -> None:
        for index in self._indexes.values():
            index.remove_pending(rank, blocks)

    def hash_prompt(self, tokens: Iterable[int] | bytes, salt: str | None, lora: LoraRef | None = None) -> HashedPrompt:
        """Hash a prompt's blocks. Bytes are those of an array("i")."""
        new_chain = HashChain.for_encoder_input if self._has_encoder else HashChain
        chain = new_chain(self.namespace, salt, array("i", tokens), self.block_size, lora)
        if not self._has_events:
            hashes = b""
        elif self._has_encoder:
            hashes = b"".join(chain.all_hashes())
        else:
            data = tokens if isinstance(tokens, bytes) else chain.tokens.tobytes()
            hashes = self._hasher(chain.root_hash, data, self.block_size * TOKEN_BYTES)
        return HashedPrompt(len(chain.tokens), short_hashes(hashes).tolist(), chain, lora.key if lora else None, hashes)

    def overlaps(self, prompt: HashedPrompt) -> Ints:
        """Each rank's overlap with a prompt: the length, in blocks, of its longest hit in all cache groups at once.

        Item 2r counts rank r's blocks in any tier, and item 2r + 1 only those on its device. Pending blocks count.
        """
        blocks = prompt.blocks[: self._max_hit(prompt)]
        hits, *other_groups = (_hit_runs(spec, self._indexes[spec.window_size], blocks) for spec in self._specs)
        for other in other_groups:
            hits = _runs_of(map(and_, _masks_of(hits), _masks_of(other)))
        overlaps, num_blocks = np.zeros(2 * self._num_ranks, np.int64), 0
        shortest = max(len(blocks), 1) if self._has_encoder else 1
        for mask, length in hits:  # a longer hit overwrites a shorter one
            if (num_blocks := num_blocks + length) >= shortest:
                np.putmask(overlaps, self._bits(mask), num_blocks)
        return overlaps

    def _max_hit(self, prompt: HashedPrompt) -> int:
        """The most blocks that a prompt can hit. A decoder must compute at least the last token, to sample from it."""
        return len(prompt.blocks) if self._has_encoder else (prompt.length - 1) // self.block_size

    def in_stores(self, prompt: HashedPrompt, overlaps: Ints) -> tuple[Ints, Costs] | None:
        """Each rank's overlap with a prompt if it loads from its store, as in `StoreIndex.match`."""
        if not self.stores:
            return None
        found = self.stores.match(prompt.hashes[: HASH_BYTES * self._max_hit(prompt)], overlaps[::2])
        if found and self._has_encoder:
            found[0][found[0] < len(prompt.blocks)] = 0
        return found

    def _bits(self, mask: int) -> npt.NDArray[np.bool_]:
        """A rank mask's bits, from the lowest."""
        data = np.frombuffer(mask.to_bytes(self._num_ranks // 4 + 1, "little"), np.uint8)
        return np.unpackbits(data, count=2 * self._num_ranks, bitorder="little").view(np.bool_)

    def kv_sources(self, prompt: HashedPrompt, overlaps: Ints, min_gain: int) -> tuple[int, Ints]:
        """The longest prefix that could be pulled, in blocks, and the ranks that have it. Pending blocks cannot be.

        There is none unless some rank would gain more than `min_gain` blocks.
        """
        index, in_any_tier = self._indexes[self._specs[0].window_size], overlaps[::2]
        most, fewest = in_any_tier.item(in_any_tier.argmax()), in_any_tier.item(in_any_tier.argmin())
        for num_blocks in range(most, fewest + min_gain, -1):
            if (mask := index.cached_mask(prompt.blocks[num_blocks - 1])) and len(
                ranks := (self._bits(mask)[::2] & (in_any_tier >= num_blocks)).nonzero()[0]
            ):
                return num_blocks, ranks
        return 0, overlaps[:0]

    def longest_runs(self, prompt: HashedPrompt, overlaps: Ints) -> dict[int, int]:
        """By rank, the longest run of blocks past its overlap that it has cached at other positions."""
        return self._runs.longest_runs(prompt.chain, overlaps[::2].tolist()) if self._runs else {}
