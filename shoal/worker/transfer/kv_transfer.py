"""Carries blocks between this worker's cache and the outside: its peers, and its store.

    in:   a thread asks who has what -> a thread loads a parcel -> it is published, and a step writes it
    out:  a step reads blocks -> a peer's call returns them, or a thread saves them

Steps write and read in their own order, so no block is pinned for anyone outside, and nobody's death can leak one.
A request waits for its blocks before it is admitted. Whatever goes wrong on the way, it only computes more.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from itertools import count, groupby, takewhile
from typing import Protocol

import numpy as np

from shoal.cache import transfer as travel
from shoal.cache.hashing import TOKEN_BYTES, BlockMeta, HashChain
from shoal.cache.kv_cache import KvCache
from shoal.cache.pool import DEVICE, HOST, Block
from shoal.cache.specs import CrossAttention
from shoal.cache.transfer import BlockRef, Wanted
from shoal.worker.step import BlockBytes, BlockRead, BlockWrite, Step
from shoal.worker.transfer.store import Store

_log = logging.getLogger(__name__)
PATIENCE_SECONDS = 10.0  # without a block arriving
_PARCEL_BYTES = 32 << 20
_REST_SECONDS = 60.0  # for which a store that was late is not asked
_MOST_NOTED = 256
_MOST_LOADS = 4  # parcels on their way at once


class Source(Protocol):
    """Its methods may block, and may raise."""

    def holds(self, names: Sequence[BlockRef]) -> Sequence[bool]: ...

    def load(self, names: Sequence[BlockRef]) -> Iterable[BlockBytes]:
        """Blocks of one group, up to the first that it does not have."""


@dataclass(eq=False)
class _Fetch:
    deadline: float
    tokens: int = 0  # for which its request will need room
    lookup: Future[dict[BlockRef, Source]] | None = None
    choose: Callable[[dict[BlockRef, Source]], Wanted] = lambda _: []
    wanted: deque[tuple[Source, int, BlockMeta]] = field(default_factory=deque)
    # The parcel that is being loaded, or is waiting for room.
    parcel: Future[BlockBytes] | None = None
    source: Source | None = None
    group: int = 0
    labels: list[BlockMeta] = field(default_factory=list)
    installed: int = 0


class KvTransfer:
    """Only `holds` may be called from beside the stepping thread."""

    def __init__(self, cache: KvCache, block_bytes: Sequence[int], store: Store | None, threads: Executor) -> None:
        self.find_peer: Callable[[str], Source] | None = None
        self.fetches: dict[Hashable, _Fetch] = {}
        self.clock: Callable[[], float] = time.monotonic
        self._cache = cache
        self._groups = cache.groups
        self._block_bytes = block_bytes
        self._store = store
        self._threads = threads
        self._pulled = self._restored = self._failed = 0
        self._exports: list[tuple[Sequence[BlockRef], Future[BlockBytes]]] = []
        self._reads: dict[int, Callable[[BlockBytes], object]] = {}
        self._read_ids = count()
        self._used: deque[list[BlockRef]] = deque(maxlen=_MOST_NOTED)  # of which the store has yet to hear
        self._store_rests_until = 0.0
        self._may_save = True
        self._saving: Future[None] | None = None
        for group in self._groups if store else ():
            group.index.fresh = deque(maxlen=sum(pool.capacity for pool in group.pools))

    @property
    def busy(self) -> bool:
        has_unsaved = not self._may_save or self._used or any(group.index.fresh for group in self._groups)
        return bool(self.fetches or self._exports or self._reads or has_unsaved)

    def stats(self) -> dict[str, int]:
        store = self._store
        return {
            "pulled_blocks": self._pulled,
            "restored_blocks": self._restored,
            "saved_blocks": store.saved if store else 0,
            "failed_loads": self._failed,
            "failed_saves": store.failed if store else 0,
        }

    def fetch(self, owner: Hashable, chain: HashChain, matched: int, limit: int, peer: str | None) -> bool:
        """Start to look outside for more than the tokens that have matched, unless that could not help."""
        sources: list[Source] = [self.find_peer(peer)] if peer and self.find_peer else []
        sources += [self._store] if self._store and self.clock() >= self._store_rests_until else []
        if not sources or (matched // chain.size >= limit // chain.size and not chain.input):
            return False
        names = travel.names(self._groups, chain, limit)

        def choose(offered: dict[BlockRef, Source]) -> Wanted:
            if sources == [self._store]:
                self._save_again([name for name in names if name not in offered])
            return travel.choose(self._groups, chain, matched, limit, offered)

        lookup = self._threads.submit(self._look_up, sources, names)
        self.fetches[owner] = _Fetch(self.clock() + PATIENCE_SECONDS, limit + 1 - matched, lookup, choose)
        return True

    def import_blocks(self, peer: str, wanted: Wanted) -> None:
        """Bring these blocks in, for no request."""
        assert self.find_peer
        source = self.find_peer(peer)
        self.fetches[peer] = _Fetch(self.clock() + PATIENCE_SECONDS)
        self.fetches[peer].wanted += [(source, g, label) for g, label in wanted]

    def note_use(self, chain: HashChain, written: int) -> None:
        """A store would otherwise take a prefix that always hits here for one that nobody wants."""
        if self._store:
            self._used.append(travel.names(self._groups, chain, written))

    def holds(self, names: Sequence[BlockRef]) -> list[bool]:
        return [key in self._groups[g].index.blocks for g, key in names]

    def export(self, names: Sequence[BlockRef], answer: Future[BlockBytes]) -> None:
        self._exports.append((names, answer))

    def _look_up(self, sources: Sequence[Source], names: list[BlockRef]) -> dict[BlockRef, Source]:
        offered: dict[BlockRef, Source] = {}
        for source in reversed(sources):
            try:
                offered |= {name: source for name, held in zip(names, source.holds(names), strict=True) if held}
            except Exception as error:  # a peer has died, or an outside store raises what it likes
                self._fail(error)
        return offered

    def _load(self, source: Source, g: int, labels: list[BlockMeta]) -> BlockBytes:
        size = self._block_bytes[g]
        try:
            blocks = list(takewhile(lambda block: len(block) == size, source.load([(g, each.key) for each in labels])))
        except Exception as error:
            blocks = []
            _log.warning("blocks could not be loaded, so they will be computed: %r", error)
        return np.stack(blocks) if blocks else np.empty((0, size), np.uint8)

    def _fail(self, error: object) -> None:
        self._failed += 1
        _log.warning("blocks could not be found, so they will be computed: %r", error)

    def receive(self, step: Step) -> None:
        """At the start of a plan, before any slot has been promised to that step."""
        for owner, fetch in list(self.fetches.items()):
            if not self._advance(fetch, step):
                del self.fetches[owner]

    def _advance(self, fetch: _Fetch, step: Step) -> bool:
        """Returns whether there is more to do."""
        awaited = fetch.lookup or fetch.parcel
        if self.clock() > fetch.deadline and not (awaited and awaited.done()):
            if awaited and not awaited.cancel() and (fetch.lookup or fetch.source is self._store):
                self._store_rests_until = self.clock() + _REST_SECONDS
            self._fail(TimeoutError())
            return False
        if awaited and not awaited.done():
            return True
        if fetch.lookup:
            offered, fetch.lookup = fetch.lookup.result(), None
            wanted = takewhile(lambda each: (each[0], each[1].key) in offered, fetch.choose(offered))
            fetch.wanted += [(offered[g, label.key], g, label) for g, label in wanted]
        if fetch.parcel and not self._install(fetch, fetch.parcel.result(), step):
            return False
        if not fetch.parcel:
            self._order(fetch)
        return bool(fetch.parcel or fetch.wanted)

    def _order(self, fetch: _Fetch) -> None:
        """Send for its next parcel, unless another fetch is bringing those very blocks."""
        wanted = fetch.wanted
        while wanted and wanted[0][2].key in self._groups[wanted[0][1]].index.blocks:
            wanted.popleft()
        loading = [other for other in self.fetches.values() if other.parcel]
        if not wanted or len(loading) >= _MOST_LOADS or any(wanted[0][2] in other.labels for other in loading):
            return
        source, g, first = wanted[0]
        if self._groups[g].spec.chained and first.place and first.parent not in self._groups[g].index.blocks:
            wanted.clear()
            return
        fetch.source, fetch.group, fetch.labels, fetch.installed = source, g, [], 0
        while wanted and wanted[0][:2] == (source, g) and len(fetch.labels) < self._parcel_blocks(g):
            fetch.labels.append(wanted.popleft()[2])
        fetch.parcel = self._threads.submit(self._load, source, g, fetch.labels)

    def _parcel_blocks(self, g: int) -> int:
        return max(1, _PARCEL_BYTES // self._block_bytes[g])

    def _install(self, fetch: _Fetch, blocks: BlockBytes, step: Step) -> bool:
        """Returns False if the fetch cannot go on."""
        group, first = self._groups[fetch.group], fetch.installed
        slots = travel.install(group, fetch.labels[first : len(blocks)])
        if fresh := {row: slot for row, slot in enumerate(slots, first) if slot is not None}:
            rows = blocks if len(fresh) == len(blocks) else blocks[list(fresh)]
            step.writes.append(BlockWrite(fetch.group, list(fresh.values()), rows))
            self._restored += len(fresh) * (fetch.source is self._store)
            self._pulled += len(fresh) * (fetch.source is not self._store)
        fetch.installed += len(slots)
        if fetch.installed < len(blocks):
            return group.is_making_room
        fetch.parcel, fetch.deadline = None, self.clock() + PATIENCE_SECONDS
        self._failed += len(blocks) < len(fetch.labels)
        return len(blocks) == len(fetch.labels)

    def send(self, step: Step) -> None:
        """At the end of a plan, when no more blocks will be evicted for that step."""
        for names, answer in self._exports:
            index = self._groups[g := names[0][0]].index.blocks
            if blocks := [index[key] for key in takewhile(index.__contains__, (key for _, key in names))]:
                self._read(step, g, blocks, answer.set_result)
            else:
                answer.set_result(np.empty((0, 0), np.uint8))
        self._exports.clear()
        if self._saving and self._saving.done():
            self._saving, self._may_save = None, True
        if self._store and self._may_save:
            self._save_a_parcel(step, self._store)

    def _save_a_parcel(self, step: Step, store: Store) -> None:
        """One at a time. If the store is slower than the model, blocks may be evicted before their turn."""
        g, group = max(enumerate(self._groups), key=lambda each: len(each[1].index.fresh or ()))
        blocks: list[Block] = []
        while group.index.fresh and len(blocks) < self._parcel_blocks(g):
            block, config = group.index.fresh.popleft(), self._cache.config
            is_whole = len(block.tokens) == config.tokens_per_block * TOKEN_BYTES or group.spec == CrossAttention()
            is_wanted = block.priority >= config.secondary_offload_min_priority and not block.approximate
            if block.key and is_whole and is_wanted:
                blocks.append(block)
        names, used = [(g, block.key) for block in blocks], list(self._used)
        self._used.clear()

        def save(rows: Iterable[BlockBytes]) -> None:
            self._saving = store.start_saving(names, list(rows), used)

        self._may_save = not (blocks or used)
        if blocks:
            self._read(step, g, blocks, save)
        elif used:
            save(())

    def _save_again(self, names: list[BlockRef]) -> None:
        """Blocks that are in use here, but that the store has dropped or never got."""
        for g, of_group in groupby(names, key=lambda name: name[0]):
            index = self._groups[g].index
            if index.fresh is not None and not index.fresh and self._may_save:
                index.fresh += [index.blocks[key] for _, key in of_group if key in index.blocks]

    def _read(self, step: Step, g: int, blocks: list[Block], deliver: Callable[[BlockBytes], object]) -> None:
        places = [(DEVICE, block.slots[DEVICE]) if block.on_device else (HOST, block.slots[HOST]) for block in blocks]
        step.reads.append(BlockRead(next(self._read_ids), g, places))
        self._reads[step.reads[-1].id] = deliver

    def finish_read(self, read_id: int, blocks: BlockBytes) -> None:
        self._reads.pop(read_id)(blocks)
