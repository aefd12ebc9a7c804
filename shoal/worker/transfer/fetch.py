"""Fetches blocks into this worker's cache from a peer or from the external store, without blocking any step.

A fetch asks its sources which blocks they have, and then loads those in batches: several at once, which are
committed in order. A source that fails or is late is dropped from the fetch, which goes on with its other source.
"""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile

from shoal.cache.group import Retention
from shoal.cache.hashing import BlockMeta, HashChain
from shoal.cache.kv_cache import KvCache
from shoal.cache.transfer import BlockRef, ImportList, block_refs, choose_imports, commit_imports, is_orphan
from shoal.worker.step import BlockBytes, BlockWrite
from shoal.worker.transfer.meter import PullMeter
from shoal.worker.transfer.source import FETCH_TIMEOUT_SECONDS, BlockSource, NewBuffer, SourceClient, StoreSource
from shoal.worker.transfer.write_back import WriteBack

_STORE_BACKOFF_SECONDS = 60.0
_PEER_BACKOFF_SECONDS = 10.0  # short, since a peer that stays frozen is replaced
_PEER_IDLE_SECONDS = 60.0  # a peer that was not called for so long may be forgotten, which ends its threads

_Offers = dict[BlockRef, SourceClient]


@dataclass
class _Batch:
    """Blocks of one group from one source, which a thread is loading or which are waiting for room in the pool."""

    source: SourceClient
    group: int
    metas: list[BlockMeta]
    contents: Future[tuple[BlockBytes, list[Retention]] | None]
    num_committed: int = 0


@dataclass
class _Fetch:
    """One fetch in progress: its look-ups, and then its blocks."""

    deadline: float  # of whatever it is waiting for now
    choose: Callable[[_Offers], ImportList]
    reserved_tokens: int = 0  # for which its request will need room once it is admitted
    lookups: dict[SourceClient, Future[set[BlockRef] | None]] = field(default_factory=dict)  # unfinished ones
    found: dict[SourceClient, set[BlockRef]] = field(default_factory=dict)  # the preferred source first
    remaining: deque[tuple[SourceClient, int, BlockMeta]] = field(default_factory=deque)  # (source, group, block)
    batches: deque[_Batch] = field(default_factory=deque)  # the deadline is that of the first


class BlockFetcher:
    """Runs the fetches of one worker. Each belongs to an owner: a waiting request, a prefetch, or a draining peer."""

    def __init__(
        self,
        cache: KvCache,
        block_bytes: Sequence[int],
        batch_sizes: Sequence[int],
        new_threads: Callable[[], Executor],
        new_buffer: NewBuffer,
        write_back: WriteBack | None,
        connect_peer: Callable[[str], BlockSource] | None,
        clock: Callable[[], float],
    ) -> None:
        self.num_from_peers = self.num_from_store = self.num_failures = 0
        self.meter = PullMeter(clock)
        self._cache = cache
        self._block_bytes = block_bytes  # both by cache group
        self._batch_sizes = batch_sizes
        self._new_threads = new_threads
        self._new_buffer = new_buffer
        self._write_back = write_back
        self._connect_peer = connect_peer
        self._clock = clock
        self._fetches: dict[Hashable, _Fetch] = {}  # by owner
        self._peers: dict[str, SourceClient] = {}  # by name
        self._store: SourceClient | None = None
        if write_back:
            store, meter = StoreSource(write_back.store), write_back.store.log.meter
            self._store = SourceClient("the store", store, new_threads(), clock, _STORE_BACKOFF_SECONDS, meter)

    @property
    def is_busy(self) -> bool:
        return bool(self._fetches)

    def is_fetching(self, owner: Hashable) -> bool:
        return owner in self._fetches

    def cancel(self, owner: Hashable) -> None:
        if fetch := self._fetches.pop(owner, None):
            _cancel_batches(fetch)

    def load_no_more(self, owner: Hashable) -> None:
        """Have a fetch end with the batches that it is loading."""
        if fetch := self._fetches.get(owner):
            fetch.lookups.clear()
            fetch.remaining.clear()

    def cancel_all(self) -> None:
        for owner in list(self._fetches):
            self.cancel(owner)

    def reserved_tokens(self) -> list[int]:
        """Return, for each request that is fetching, the tokens that it will need room for. Admission keeps that."""
        return [fetch.reserved_tokens for fetch in self._fetches.values() if fetch.reserved_tokens]

    def fetch_prefix(
        self, owner: Hashable, chain: HashChain, num_matched: int, max_tokens: int, peer: str | None
    ) -> bool:
        """Start to look in a peer and the store for a longer prefix than the `num_matched` tokens cached here.

        Return False, having started nothing, if there is no source or no full block to gain within `max_tokens`.
        """
        named = (self.peer(peer) if peer and self._connect_peer else None, self._store)
        sources = [source for source in named if source and source.is_available]
        size, groups = chain.tokens_per_block, self._cache.groups
        if not sources or (num_matched // size >= max_tokens // size and not chain.encoder_input):
            return False
        refs = block_refs(groups, chain, max_tokens)

        def choose(offers: _Offers) -> ImportList:
            if self._write_back and sources == [self._store]:
                self._write_back.save_again([ref for ref in refs if ref not in offers])
            return choose_imports(groups, chain, num_matched, max_tokens, offers)

        self.start_fetch(owner, sources, refs, choose, max_tokens + 1 - num_matched)
        return True

    def start_fetch(
        self,
        owner: Hashable,
        sources: Sequence[SourceClient],
        refs: Sequence[BlockRef],
        choose: Callable[[_Offers], ImportList],
        reserved_tokens: int = 0,
    ) -> None:
        """Look these blocks up in the sources, the preferred one first, and load what `choose` takes of the offers."""
        fetch = self._fetches[owner] = _Fetch(self._new_deadline(), choose, reserved_tokens)
        fetch.lookups = {source: source.look_up(refs) for source in sources}
        fetch.found = {source: set() for source in sources}

    def import_blocks(self, peer: str, imports: ImportList) -> None:
        """Start to fetch these blocks from a peer, for no request. The peer's name is the fetch's owner."""
        found = {self.peer(peer): {(group, meta.hash) for group, meta in imports}}
        fetch = self._fetches[peer] = _Fetch(self._new_deadline(), lambda _: imports, found=found)
        self._plan(fetch)

    def peer(self, name: str) -> SourceClient:
        assert self._connect_peer
        if name not in self._peers:
            oldest = self._clock() - _PEER_IDLE_SECONDS
            self._peers = {other: peer for other, peer in self._peers.items() if peer.last_used > oldest}
            source, threads = self._connect_peer(name), self._new_threads()
            self._peers[name] = SourceClient(name, source, threads, self._clock, _PEER_BACKOFF_SECONDS, self.meter)
        return self._peers[name]

    def _new_deadline(self) -> float:
        return self._clock() + FETCH_TIMEOUT_SECONDS

    def poll(self) -> list[BlockWrite]:
        """Advance every fetch. Return the blocks that were committed, whose content the next step must write."""
        writes: list[BlockWrite] = []
        if not self._fetches:
            return writes
        for fetch in self._fetches.values():
            if fetch.lookups:
                self._finish_lookups(fetch)
            else:
                self._commit_batches(fetch, writes)
        # They take turns, so that a long fetch does not starve the others.
        starting = deque(sorted(self._fetches.values(), key=lambda fetch: (len(fetch.batches), fetch.deadline)))
        loading = [batch for fetch in starting for batch in fetch.batches]
        while starting:
            if batch := self._start_batch(fetch := starting.popleft(), loading):
                loading.append(batch)
                starting.append(fetch)
        for owner, fetch in list(self._fetches.items()):
            if not (fetch.lookups or fetch.batches or fetch.remaining):
                del self._fetches[owner]
        return writes

    def _finish_lookups(self, fetch: _Fetch) -> None:
        """Take the look-ups that have ended or are late. After the last, plan the fetch."""
        for source, lookup in list(fetch.lookups.items()):
            if (is_done := lookup.done()) or source.abandon_if_late(lookup, fetch.deadline):
                del fetch.lookups[source]
                if is_done and (found := lookup.result()) is not None:
                    fetch.found[source] = found
                else:
                    del fetch.found[source]
                    self.num_failures += 1
        if not fetch.lookups:
            self._plan(fetch)

    def _plan(self, fetch: _Fetch) -> None:
        """Choose the blocks that a fetch has yet to load, each from the first of its sources that has it."""
        offers = {ref: source for source, refs in reversed(fetch.found.items()) for ref in refs}
        chosen = fetch.choose(offers) if fetch.found else []
        offered = takewhile(lambda each: (each[0], each[1].hash) in offers, chosen)
        fetch.remaining = deque((offers[group, meta.hash], group, meta) for group, meta in offered)
        fetch.deadline = self._new_deadline()
        _cancel_batches(fetch)

    def _drop_source(self, fetch: _Fetch, source: SourceClient) -> None:
        self.num_failures += 1
        del fetch.found[source]
        self._plan(fetch)

    def _start_batch(self, fetch: _Fetch, loading: list[_Batch]) -> _Batch | None:
        """Start to load a fetch's next batch, unless too many are loading or its source is loading those blocks.

        The limit counts the loads from all sources, but each source may always have one.
        """
        remaining = fetch.remaining
        while remaining and self._cache.get_block((remaining[0][1], remaining[0][2].hash)):
            remaining.popleft()
            fetch.deadline = fetch.deadline if fetch.batches else self._new_deadline()
        if not remaining:
            return None
        source, group, first = remaining[0]
        of_source = [batch for batch in loading if batch.source is source]
        must_wait = any(len(loading) >= source.max_loads or first in batch.metas for batch in of_source)
        if fetch.batches:
            if must_wait or not source.is_available:
                return None
        elif not source.is_available or (must_wait and self._clock() > fetch.deadline):
            self._drop_source(fetch, source)
            return None
        elif must_wait:
            return None
        elif is_orphan(self._cache.groups[group], first):
            remaining.clear()
            return None
        else:
            fetch.deadline = self._new_deadline()
        fetch.batches.append(batch := self._load_next(remaining))
        return batch

    def _load_next(self, remaining: deque[tuple[SourceClient, int, BlockMeta]]) -> _Batch:
        source, group, _ = remaining[0]
        metas: list[BlockMeta] = []
        while remaining and remaining[0][:2] == (source, group) and len(metas) < self._batch_sizes[group]:
            metas.append(remaining.popleft()[2])
        new_buffer = partial(self._new_buffer, len(metas), self._block_bytes[group])
        return _Batch(source, group, metas, source.load([(group, meta.hash) for meta in metas], new_buffer))

    def _commit_batches(self, fetch: _Fetch, writes: list[BlockWrite]) -> None:
        """Commit a fetch's loaded batches in order. The fetch ends if the pool is full, and no room is coming."""
        while fetch.batches and (batch := fetch.batches[0]).contents.done():
            if loaded := batch.contents.result():
                self._commit(batch, *loaded, writes)
            if batch.num_committed == len(batch.metas):
                fetch.batches.popleft()
                fetch.deadline = self._new_deadline()
            elif not loaded or batch.num_committed == len(loaded[0]):  # the next block is missing or damaged
                self._drop_source(fetch, batch.source)
            elif self._cache.groups[batch.group].is_offloading:
                return
            else:
                fetch.remaining.clear()
                _cancel_batches(fetch)
        if fetch.batches and batch.source.abandon_if_late(batch.contents, fetch.deadline):
            self._drop_source(fetch, batch.source)

    def _commit(
        self, batch: _Batch, contents: BlockBytes, retentions: list[Retention], writes: list[BlockWrite]
    ) -> None:
        """Commit as much of a loaded batch as the pool has room for."""
        group, first = self._cache.groups[batch.group], batch.num_committed
        block_ids = commit_imports(group, batch.metas[first : len(contents)], retentions[first:])
        if new := {row: block_id for row, block_id in enumerate(block_ids, first) if block_id is not None}:
            rows = contents if len(new) == len(contents) else contents[list(new)]
            writes.append(BlockWrite(batch.group, list(new.values()), rows))
            if batch.source is self._store:
                self.num_from_store += len(new)
            else:
                self.num_from_peers += len(new)
        batch.num_committed += len(block_ids)


def _cancel_batches(fetch: _Fetch) -> None:
    while fetch.batches:
        fetch.batches.pop().contents.cancel()
