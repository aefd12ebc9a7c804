"""The store index: which blocks each store has. A store is the disk tier of one node, or the connector that all share.

A disk gives only its entries' keys, from which no block hash can be recovered. So the router computes the keys of a
prompt's blocks, and since a store evicts a sequence's tail first, a binary search needs only a few of them.

Each store's keys are in a Bloom filter of a fixed size. A disk's filter is rebuilt from a listing whenever the disk
evicts. A connector's evictions are unknown, but a worker that misses a block there saves it again.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import cache
from itertools import accumulate

import numpy as np
import numpy.typing as npt

from shoal.cache.hashing import HASH_BYTES, short_hash
from shoal.cluster.routing.rank_loads import Costs, Ints
from shoal.cluster.routing.rates import TransferRate
from shoal.worker.transfer.store import entry_key
from shoal.worker.transfer.store_log import MAX_LISTED_KEYS, StoreUpdate

_WORD_BITS = 18  # a filter has so many 64-bit words: 2 MiB
_PATTERN_BITS = 16
_MAX_KEYS = 2 * MAX_LISTED_KEYS  # a filter with more would give too many false hits, so it starts again
_KEPT_UPDATES = 256


@cache
def _patterns() -> npt.NDArray[np.uint64]:
    """Words with up to six random bits. A key's high bits choose its word in a filter, and its low bits its pattern."""
    positions = np.random.default_rng(0).integers(64, size=(6, 1 << _PATTERN_BITS), dtype=np.uint64)
    return np.asarray(np.bitwise_or.reduce(np.uint64(1) << positions))


class _Store:
    """One store, as its workers have reported it."""

    def __init__(self, hardware_fingerprint: bytes) -> None:
        self.hardware_fingerprint = hardware_fingerprint
        self.ranks: set[int] = set()
        self.rate = TransferRate()
        self.num_keys = 0
        self._filter = np.zeros(1 << _WORD_BITS, np.uint64)
        self.words = self._filter.data  # reads one word faster than NumPy does
        self._listed_at = 0.0
        # A listing may arrive after another worker's later keys, which are then added again.
        self._recent: deque[tuple[float, bytes]] = deque(maxlen=_KEPT_UPDATES)

    def apply(self, update: StoreUpdate) -> None:
        self.rate.record(*update.loaded)
        if update.listing is not None and update.listed_at > self._listed_at:
            self._clear()
            self._listed_at = update.listed_at
            self._add(update.listing + b"".join(keys for at, keys in self._recent if at >= self._listed_at))
        if update.added and update.added_at >= self._listed_at:
            if self.num_keys > _MAX_KEYS:
                self._clear()
            self._recent.append((update.added_at, update.added))
            self._add(update.added)

    def _clear(self) -> None:
        self._filter[:] = self.num_keys = 0

    def _add(self, short_keys: bytes) -> None:
        keys = np.frombuffer(short_keys, ">u8").astype(np.uint64)
        words, patterns = (keys >> 64 - _WORD_BITS).view(np.int64), _patterns().take(keys.astype(np.uint16))
        if num_new := int(np.count_nonzero(patterns & ~self._filter.take(words))):
            self.num_keys += num_new
            np.bitwise_or.at(self._filter, words, patterns)


def _longest_prefixes(
    stores: list[_Store], key_of: Callable[[int], int], start: int, end: int, guess: int
) -> Iterator[tuple[list[_Store], int]]:
    """Of the stores that have block `start`, yield those whose blocks end at one place, and that end.

    Most end at `guess` or at `end`, so the search tries those first.
    """

    def holders(stores: list[_Store], index: int) -> list[_Store]:
        word, pattern = (key := key_of(index)) >> 64 - _WORD_BITS, _patterns().item(key % (1 << _PATTERN_BITS))
        return [store for store in stores if store.words[word] & pattern == pattern]

    searches = [(first, start + 1, end)] if (first := holders(stores, start)) else []
    while searches:
        stores, low, high = searches.pop()
        if low == high:
            yield stores, low
            continue
        middle = next(each for each in (guess + 1, guess, end, (low + high + 1) // 2) if low < each <= high)
        # Two blocks are asked for, so that one false hit cannot add more than one block.
        if (longer := holders(stores, middle - 1)) and (longer := holders(longer, middle - 2)):
            searches.append((longer, middle, high))
        if len(longer) < len(stores):
            searches.append((list(set(stores).difference(longer)), low, middle - 1))


class StoreIndex:
    """The stores of one deployment's ranks. A store is forgotten with its last rank."""

    def __init__(self, group: int) -> None:
        """`group` is the cache group whose blocks stand for a prefix."""
        self._group = group
        self._stores: dict[tuple[str, bytes], _Store] = {}  # by node, and by the hardware that its keys cover
        self._store_of: dict[int, _Store] = {}  # by rank
        self._list_ranks()

    def __bool__(self) -> bool:
        return bool(self._stores)

    def num_keys(self, rank: int) -> int:
        """About how many entries of a rank's store are known."""
        return store.num_keys if (store := self._store_of.get(rank)) else 0

    def apply(self, rank: int, update: StoreUpdate) -> None:
        if rank not in self._store_of:
            if (name := (update.node, update.hardware_fingerprint)) not in self._stores:
                self._stores[name] = _Store(update.hardware_fingerprint)
            self._store_of[rank] = self._stores[name]
            self._stores[name].ranks.add(rank)
            self._list_ranks()
        self._store_of[rank].apply(update)

    def remove_rank(self, rank: int) -> None:
        if store := self._store_of.pop(rank, None):
            store.ranks.remove(rank)
            self._stores = {name: each for name, each in self._stores.items() if each.ranks}
            self._list_ranks()

    def _list_ranks(self) -> None:
        stores = self._stores.values()
        self._ranks = np.array([rank for store in stores for rank in store.ranks], np.intp)  # store by store
        self._sizes = np.array([len(store.ranks) for store in stores], np.intp)
        self._starts = np.array([0, *accumulate(self._sizes)][:-1], np.intp)

    def match(self, hashes: bytes, cached: Ints) -> tuple[Ints, Costs] | None:
        """By rank, the blocks of a prompt up to which its store goes on from its cache, and the store's seconds a byte.

        `hashes` are the blocks' hashes, joined, and `cached` has each rank's overlap. Returns None if no store adds a
        block. A rate that has not been measured counts as infinite, so that the first load measures it.
        """
        stores, num_blocks = self._stores.values(), len(hashes) // HASH_BYTES
        alike: defaultdict[tuple[bytes, int], list[_Store]] = defaultdict(list)
        for store, start in zip(stores, np.minimum.reduceat(cached[self._ranks], self._starts).tolist(), strict=True):
            if start < num_blocks:
                alike[store.hardware_fingerprint, start].append(store)
        ends: dict[_Store, int] = {}
        longest_cached = cached.item(cached.argmax())
        for (hardware, start), candidates in alike.items():

            def key_of(index: int, hardware: bytes = hardware) -> int:
                block_hash = hashes[index * HASH_BYTES : (index + 1) * HASH_BYTES]
                return short_hash(entry_key(hardware, (self._group, block_hash)))

            for holders, end in _longest_prefixes(candidates, key_of, start, num_blocks, longest_cached):
                ends |= dict.fromkeys(holders, end)
        if not ends:
            return None
        lengths, seconds = np.zeros(len(cached), np.int64), np.zeros(len(cached))
        lengths[self._ranks] = np.array([ends.get(store, 0) for store in stores]).repeat(self._sizes)
        rates = np.array([store.rate.bytes_per_second or np.inf for store in stores])
        seconds[self._ranks] = (1 / rates).repeat(self._sizes)
        return lengths, seconds
