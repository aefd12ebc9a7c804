"""Pulls a prompt's blocks from a prefill worker while that worker still computes the rest.

    request tracker:  a prefetch to the decode worker ......................... the request itself, with the same id
    decode worker:      poll for the next block -> fetch what is there -> poll ...  fetch the rest, and run

A prefetch holds no block. What it fetches is committed to the prefix cache, where it can be evicted as usual.
"""

import math
from array import array
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from shoal.cache.hashing import HashChain
from shoal.cache.kv_cache import KvCache
from shoal.cache.specs import TokenCacheSpec
from shoal.cache.transfer import BlockRef, ImportList
from shoal.request import Request
from shoal.worker.transfer.fetch import BlockFetcher
from shoal.worker.transfer.source import FETCH_TIMEOUT_SECONDS, SourceClient

POLL_SECONDS = 0.01
# Each poll takes the GIL on the prefill worker, where the prompts of many decode workers may be waiting in the queue.
# So the interval grows with the time for which no block has appeared.
_MAX_POLL_SECONDS = 0.2
_POLL_FRACTION = 0.25  # of that time


@dataclass(eq=False)
class _Prefetch:
    """One prompt whose blocks a peer is computing. It is also the owner of its fetches."""

    peer: str
    chain: HashChain
    wanted: dict[int, deque[int]]  # by cache group: the indices of the blocks that it has yet to ask for, ascending
    num_blocks: dict[int, int]  # by cache group: all that the request will need


@dataclass(frozen=True)
class _Poll:
    """A look-up in progress, of the next blocks of all the prefetches from one peer."""

    source: SourceClient
    found: Future[set[BlockRef] | None]
    deadline: float
    next_blocks: dict[str, list[BlockRef]]  # by request id


class Prefetcher:
    """Runs a decode worker's prefetches. It asks for each block once, so a full cache causes no repeated pulls."""

    def __init__(self, cache: KvCache, fetcher: BlockFetcher, clock: Callable[[], float]) -> None:
        self._cache = cache
        self._fetcher = fetcher
        self._clock = clock
        self._prefetches: dict[str, _Prefetch] = {}  # by request id, oldest first
        self._polls: dict[str, _Poll] = {}  # by peer
        self._last_poll_at = self._last_progress_at = -math.inf

    def request_ids(self) -> list[str]:
        return list(self._prefetches)

    @property
    def is_polling(self) -> bool:
        return bool(self._prefetches)

    def add(self, request: Request, namespace: bytes) -> None:
        """Start to pull the prompt's blocks from `request.kv_source`, as they appear there.

        A recurrent state is left to the request itself, since only the one at the prompt's end is of use.
        """
        assert request.kv_source
        tokens, size = array("i", request.prompt + request.generated), self._cache.config.tokens_per_block
        chain = HashChain(namespace, request.params.cache_salt, tokens, size, request.lora)
        wanted = {
            group.id: deque(group.spec.required_blocks(len(tokens) // size))
            for group in self._cache.groups
            if isinstance(group.spec, TokenCacheSpec) and self._cache.config.enable_block_reuse
        }
        num_blocks = {group: len(indices) for group, indices in wanted.items()}
        self._prefetches[request.id] = _Prefetch(request.kv_source, chain, wanted, num_blocks)
        self._last_progress_at = self._clock()

    def remove(self, request_id: str) -> bool:
        """End a prefetch, and return whether there was one. The batches that are on their way are still committed."""
        if prefetch := self._prefetches.pop(request_id, None):
            self._fetcher.load_no_more(prefetch)
        return prefetch is not None

    def poll(self) -> None:
        """Start a fetch for each prefetch whose next block has appeared, and ask again about the others."""
        for peer, poll in list(self._polls.items()):
            if (is_done := poll.found.done()) or poll.source.abandon_if_late(poll.found, poll.deadline):
                del self._polls[peer]
                self._finish_poll(poll, poll.found.result() if is_done else None)
        if self._prefetches and self._is_poll_due():
            self._last_poll_at = self._clock()
            self._start_polls()

    def _is_poll_due(self) -> bool:
        now = self._clock()
        interval = min(max(_POLL_FRACTION * (now - self._last_progress_at), POLL_SECONDS), _MAX_POLL_SECONDS)
        return now >= self._last_poll_at + interval

    def _finish_poll(self, poll: _Poll, found: set[BlockRef] | None) -> None:
        for request_id, refs in poll.next_blocks.items():
            if prefetch := self._prefetches.get(request_id):
                if found is None:  # the peer is dead or frozen
                    prefetch.wanted.clear()
                elif not found.isdisjoint(refs):
                    self._last_progress_at = self._clock()
                    self._fetch(prefetch)

    def _start_polls(self) -> None:
        next_blocks = defaultdict[str, dict[str, list[BlockRef]]](dict)  # by peer, and then by request id
        for request_id, prefetch in self._those_that_fit().items():
            is_free = prefetch.peer not in self._polls and not self._fetcher.is_fetching(prefetch)
            if is_free and (refs := self._next_blocks(prefetch)):
                next_blocks[prefetch.peer][request_id] = refs
        for peer, by_request in next_blocks.items():
            if (source := self._fetcher.peer(peer)).is_available:
                found = source.look_up([ref for refs in by_request.values() for ref in refs])
                self._polls[peer] = _Poll(source, found, self._clock() + FETCH_TIMEOUT_SECONDS, by_request)

    def _those_that_fit(self) -> dict[str, _Prefetch]:
        """Return the oldest prefetches whose prompts fit beside the running and the fetching requests.

        The others would evict the blocks of these before their requests arrive.
        """
        reserved = sum(self._fetcher.reserved_tokens()) // self._cache.config.tokens_per_block
        room, fitting = [group.num_available - reserved for group in self._cache.groups], {}
        for request_id, prefetch in self._prefetches.items():
            if all(count <= room[group] for group, count in prefetch.num_blocks.items()):
                fitting[request_id] = prefetch
                for group, count in prefetch.num_blocks.items():
                    room[group] -= count
        return fitting

    def _next_blocks(self, prefetch: _Prefetch) -> list[BlockRef]:
        """Return the first wanted block of each group, having skipped those that are cached here."""
        hashes = prefetch.chain.hashes()
        for group, indices in prefetch.wanted.items():
            while indices and self._cache.get_block((group, hashes[indices[0]])):
                indices.popleft()
        return [(group, hashes[indices[0]]) for group, indices in prefetch.wanted.items() if indices]

    def _fetch(self, prefetch: _Prefetch) -> None:
        """Fetch the wanted blocks of each group, up to the first that the peer has yet to compute."""
        chain, hashes = prefetch.chain, prefetch.chain.hashes()

        def choose(offers: dict[BlockRef, SourceClient]) -> ImportList:
            imports: ImportList = []
            for group, indices in prefetch.wanted.items():
                while indices and (group, hashes[indices[0]]) in offers:
                    imports.append((group, chain.meta_ending_at((indices.popleft() + 1) * chain.tokens_per_block)))
            return imports

        refs = [(group, hashes[index]) for group, indices in prefetch.wanted.items() for index in indices]
        if (source := self._fetcher.peer(prefetch.peer)).is_available:
            self._fetcher.start_fetch(prefetch, [source], refs, choose)
