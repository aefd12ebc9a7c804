"""Fetches blocks into this worker's cache from a peer or from the external store, without blocking any step."""

import logging
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Protocol

import numpy as np

from shoal.cache.hashing import BlockMeta, HashChain
from shoal.cache.kv_cache import KvCache
from shoal.cache.transfer import BlockRef, ImportList, block_refs, choose_imports, commit_imports, is_orphan
from shoal.worker.step import BlockBytes, BlockWrite
from shoal.worker.transfer.write_back import WriteBack

_log = logging.getLogger(__name__)
FETCH_TIMEOUT_SECONDS = 10.0  # a fetch is abandoned after so long without a new batch
_STORE_BACKOFF_SECONDS = 60.0  # after a timeout, the store is not asked for so long
_MAX_CONCURRENT_LOADS = 4


class BlockSource(Protocol):
    """A peer or a store, from which blocks can be fetched. Its methods run on other threads, and may block or raise."""

    def contains(self, refs: Sequence[BlockRef]) -> Sequence[bool]: ...

    def load(self, refs: Sequence[BlockRef]) -> Iterable[BlockBytes]:
        """Return the content of these blocks of one group, up to the first that the source does not have."""


_Offers = dict[BlockRef, BlockSource]


@dataclass
class _Lookup:
    """A fetch's first stage, in which a thread asks the sources which blocks they have."""

    offers: Future[_Offers]
    choose: Callable[[_Offers], ImportList]


@dataclass
class _Batch:
    """Blocks of one group from one source, which a thread is loading or which are waiting for room in the pool."""

    source: BlockSource
    group: int
    metas: list[BlockMeta]
    contents: Future[BlockBytes]
    num_committed: int = 0


@dataclass
class _Fetch:
    """One fetch in progress: a lookup, and then its blocks, one batch at a time."""

    deadline: float
    reserved_tokens: int = 0  # for which its request will need room once it is admitted
    lookup: _Lookup | None = None
    remaining: deque[tuple[BlockSource, int, BlockMeta]] = field(default_factory=deque)  # (source, group, block)
    batch: _Batch | None = None


class BlockFetcher:
    """Runs the fetches of one worker. Each belongs to an owner: a waiting request, or a peer that is draining."""

    def __init__(
        self,
        cache: KvCache,
        block_bytes: Sequence[int],
        batch_sizes: Sequence[int],
        threads: Executor,
        write_back: WriteBack | None,
        connect_peer: Callable[[str], BlockSource] | None,
        clock: Callable[[], float],
    ) -> None:
        self.num_from_peers = self.num_from_store = self.num_failures = 0
        self._cache = cache
        self._block_bytes = block_bytes  # both by cache group
        self._batch_sizes = batch_sizes
        self._threads = threads
        self._write_back = write_back
        self._store = write_back.store if write_back else None
        self._connect_peer = connect_peer
        self._clock = clock
        self._fetches: dict[Hashable, _Fetch] = {}  # by owner
        self._store_backoff_until = 0.0

    @property
    def is_busy(self) -> bool:
        return bool(self._fetches)

    def is_fetching(self, owner: Hashable) -> bool:
        return owner in self._fetches

    def cancel(self, owner: Hashable) -> None:
        self._fetches.pop(owner, None)

    def cancel_all(self) -> None:
        self._fetches.clear()

    def reserved_tokens(self) -> list[int]:
        """Return, for each request that is fetching, the tokens that it will need room for. Admission keeps that."""
        return [fetch.reserved_tokens for fetch in self._fetches.values() if fetch.reserved_tokens]

    def fetch_prefix(
        self, owner: Hashable, chain: HashChain, num_matched: int, max_tokens: int, peer: str | None
    ) -> bool:
        """Start to look in a peer and the store for a longer prefix than the `num_matched` tokens cached here.

        Return False, having started nothing, if there is no source or no full block to gain within `max_tokens`.
        """
        sources: list[BlockSource] = [self._connect_peer(peer)] if peer and self._connect_peer else []
        sources += [self._store] if self._store and self._clock() >= self._store_backoff_until else []
        size, groups = chain.tokens_per_block, self._cache.groups
        if not sources or (num_matched // size >= max_tokens // size and not chain.encoder_input):
            return False
        refs = block_refs(groups, chain, max_tokens)

        def choose(offers: _Offers) -> ImportList:
            if self._write_back and sources == [self._store]:
                self._write_back.save_again([ref for ref in refs if ref not in offers])
            return choose_imports(groups, chain, num_matched, max_tokens, offers)

        lookup = _Lookup(self._threads.submit(self._look_up, sources, refs), choose)
        self._fetches[owner] = _Fetch(self._clock() + FETCH_TIMEOUT_SECONDS, max_tokens + 1 - num_matched, lookup)
        return True

    def import_blocks(self, peer: str, imports: ImportList) -> None:
        """Start to fetch these blocks from a peer, for no request. The peer's name is the fetch's owner."""
        assert self._connect_peer
        source = self._connect_peer(peer)
        remaining = deque((source, group, meta) for group, meta in imports)
        self._fetches[peer] = _Fetch(self._clock() + FETCH_TIMEOUT_SECONDS, remaining=remaining)

    def poll(self) -> list[BlockWrite]:
        """Advance every fetch. Return the blocks that were committed, whose content the next step must write."""
        writes: list[BlockWrite] = []
        for owner, fetch in list(self._fetches.items()):
            if not self._advance(fetch, writes):
                del self._fetches[owner]
        return writes

    def _advance(self, fetch: _Fetch, writes: list[BlockWrite]) -> bool:
        """Take a fetch as far as it can go now. Return whether it has more to do."""
        lookup, batch = fetch.lookup, fetch.batch
        awaited = lookup.offers if lookup else batch.contents if batch else None
        if self._clock() > fetch.deadline and not (awaited and awaited.done()):
            if awaited and not awaited.cancel() and (lookup or (batch and batch.source is self._store)):
                self._store_backoff_until = self._clock() + _STORE_BACKOFF_SECONDS
            self._record_failure(TimeoutError())
            return False
        if awaited and not awaited.done():
            return True
        if lookup:
            offers, fetch.lookup = lookup.offers.result(), None
            offered = takewhile(lambda each: (each[0], each[1].hash) in offers, lookup.choose(offers))
            fetch.remaining += [(offers[group, meta.hash], group, meta) for group, meta in offered]
        if batch and not self._commit_batch(fetch, batch, writes):
            return False
        if not fetch.batch:
            self._start_batch(fetch)
        return bool(fetch.batch or fetch.remaining)

    def _start_batch(self, fetch: _Fetch) -> None:
        """Start to load a fetch's next batch, unless too many are loading or another fetch is loading those blocks."""
        remaining = fetch.remaining
        while remaining and self._cache.get_block((remaining[0][1], remaining[0][2].hash)):
            remaining.popleft()
        if not remaining:
            return
        source, group, first = remaining[0]
        loading = [other.batch for other in self._fetches.values() if other.batch]
        if len(loading) >= _MAX_CONCURRENT_LOADS or any(first in batch.metas for batch in loading):
            return
        if is_orphan(self._cache.groups[group], first):
            remaining.clear()
            return
        metas: list[BlockMeta] = []
        while remaining and remaining[0][:2] == (source, group) and len(metas) < self._batch_sizes[group]:
            metas.append(remaining.popleft()[2])
        fetch.batch = _Batch(source, group, metas, self._threads.submit(self._load, source, group, metas))

    def _commit_batch(self, fetch: _Fetch, batch: _Batch, writes: list[BlockWrite]) -> bool:
        """Commit as much of a loaded batch as the pool has room for. Return False if the fetch cannot go on."""
        group, contents, first = self._cache.groups[batch.group], batch.contents.result(), batch.num_committed
        block_ids = commit_imports(group, batch.metas[first : len(contents)])
        if new := {row: block_id for row, block_id in enumerate(block_ids, first) if block_id is not None}:
            rows = contents if len(new) == len(contents) else contents[list(new)]
            writes.append(BlockWrite(batch.group, list(new.values()), rows))
            if batch.source is self._store:
                self.num_from_store += len(new)
            else:
                self.num_from_peers += len(new)
        batch.num_committed += len(block_ids)
        if batch.num_committed < len(contents):
            return group.is_offloading
        fetch.batch, fetch.deadline = None, self._clock() + FETCH_TIMEOUT_SECONDS
        self.num_failures += len(contents) < len(batch.metas)
        return len(contents) == len(batch.metas)

    def _look_up(self, sources: Sequence[BlockSource], refs: list[BlockRef]) -> _Offers:
        """Return the first source that has each block. This runs on another thread."""
        offers: _Offers = {}
        for source in reversed(sources):
            try:
                offers |= {ref: source for ref, is_there in zip(refs, source.contains(refs), strict=True) if is_there}
            except Exception as error:  # a peer has died, or a user's connector raises what it likes
                self._record_failure(error)
        return offers

    def _load(self, source: BlockSource, group: int, metas: list[BlockMeta]) -> BlockBytes:
        """Return these blocks' content, up to the first that is missing or damaged. This runs on another thread."""
        size = self._block_bytes[group]
        try:
            blocks = list(takewhile(lambda block: len(block) == size, source.load([(group, m.hash) for m in metas])))
        except Exception as error:
            blocks = []
            _log.warning("blocks could not be loaded, so they will be computed: %r", error)
        return np.stack(blocks) if blocks else np.empty((0, size), np.uint8)

    def _record_failure(self, error: Exception) -> None:
        self.num_failures += 1
        _log.warning("blocks could not be found, so they will be computed: %r", error)
