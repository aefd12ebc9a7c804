"""A source of blocks, which is a peer or the external store, and the calls that a worker makes to it."""

import logging
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple, Protocol, TypeVar

from shoal.cache.group import Retention
from shoal.cache.transfer import BlockRef
from shoal.worker.step import BlockBytes
from shoal.worker.transfer.meter import PullMeter
from shoal.worker.transfer.store import Store

T = TypeVar("T")

_log = logging.getLogger(__name__)
FETCH_TIMEOUT_SECONDS = 10.0  # for a source to answer one look-up, or to load one batch
_WARNING_INTERVAL_SECONDS = 60.0
_MIN_CONCURRENT_LOADS = 4
MAX_CONCURRENT_LOADS = 16  # each holds a batch in host memory, which is pinned on a GPU

NewBuffer = Callable[[int, int], BlockBytes]  # takes a number of blocks, and the bytes of each


class LoadResult(NamedTuple):
    """What a source has loaded."""

    retentions: list[Retention]  # one for each block
    wait_seconds: float | None = None  # before the first byte came, if the source is a peer that runs steps


class BlockSource(Protocol):
    """A peer or a store, from which blocks can be fetched. Its methods run on other threads, and may block or raise."""

    def contains(self, refs: Sequence[BlockRef]) -> Sequence[bool]: ...

    def load(self, refs: Sequence[BlockRef], out: BlockBytes) -> LoadResult:
        """Fill the rows of `out` with these blocks of one group, up to the first that is missing or damaged."""


@dataclass(frozen=True)
class StoreSource:
    """The external store as a `BlockSource`. Its entries have no retention priority."""

    store: Store

    def contains(self, refs: Sequence[BlockRef]) -> Sequence[bool]:
        return self.store.contains(refs)

    def load(self, refs: Sequence[BlockRef], out: BlockBytes) -> LoadResult:
        blocks = list(takewhile(lambda block: len(block) == out.shape[1], self.store.load(refs)))
        for row, block in zip(out, blocks, strict=False):
            row[:] = block
        return LoadResult([Retention()] * len(blocks))


class SourceClient:
    """Calls one source, on threads that no other source uses. So a source that hangs delays only its own calls.

    A call that raises gives None. After one that was late, the source is unavailable for `backoff_seconds`.
    """

    def __init__(
        self,
        name: str,
        source: BlockSource,
        threads: Executor,
        clock: Callable[[], float],
        backoff_seconds: float,
        meter: PullMeter,
    ) -> None:
        self.last_used = clock()
        self.max_loads = _MIN_CONCURRENT_LOADS  # that should be in progress at once
        self._max_loads_if_busy = _MIN_CONCURRENT_LOADS
        self._name = name
        self._source = source
        self._threads = threads
        self._clock = clock
        self._meter = meter
        self._backoff_seconds = backoff_seconds
        self._backoff_until = self._last_warning = -math.inf
        self._probe: Future[None] | None = None  # an empty job, queued at the last back-off

    @property
    def is_available(self) -> bool:
        """Whether its back-off has ended, and it has a thread again. Calls that never return may hold them all."""
        return self._clock() >= self._backoff_until and (self._probe is None or self._probe.done())

    def look_up(self, refs: Sequence[BlockRef]) -> Future[set[BlockRef] | None]:
        """Start to find which of these blocks the source has."""
        return self._submit(lambda: {ref for ref, has in zip(refs, self._source.contains(refs), strict=True) if has})

    def load(
        self, refs: Sequence[BlockRef], new_buffer: Callable[[], BlockBytes]
    ) -> Future[tuple[BlockBytes, list[Retention]] | None]:
        """Start to load these blocks, up to the first that is missing or damaged."""

        def load() -> tuple[BlockBytes, list[Retention]]:
            out, num_blocks, began = new_buffer(), 0, self._clock()
            self._meter.start_load()
            try:
                retentions, wait_seconds = self._source.load(refs, out)
                num_blocks = len(retentions)
            finally:
                self._meter.finish_load(out[:num_blocks].nbytes)
            self._adapt_max_loads(wait_seconds, self._clock() - began)
            return out[:num_blocks], retentions

        return self._submit(load)

    def _adapt_max_loads(self, wait_seconds: float | None, seconds: float) -> None:
        """Allow more loads at once while they spend most of their time waiting for a busy peer, and fewer otherwise.

        A peer reads blocks only between its steps, so with long steps the link would be idle for most of the time.
        """
        if wait_seconds is None:
            self.max_loads = _MIN_CONCURRENT_LOADS  # more would only take memory
            return
        change = 1 if seconds / 2 < wait_seconds and seconds < FETCH_TIMEOUT_SECONDS / 4 else -1
        wanted = max(self._max_loads_if_busy + change, _MIN_CONCURRENT_LOADS)
        self.max_loads = self._max_loads_if_busy = min(wanted, MAX_CONCURRENT_LOADS)

    def abandon_if_late(self, call: Future[Any], deadline: float) -> bool:
        """Abandon an unfinished call if it is past its deadline, or if another call was. Return whether it is."""
        if self.is_available:
            if self._clock() <= deadline:
                return False
            self._back_off()
        call.cancel()
        return True

    def _back_off(self) -> None:
        self._backoff_until = self._clock() + self._backoff_seconds
        self._probe = self._threads.submit(lambda: None)
        message = "%s did not answer within %g s, so it is not asked for blocks for %g s"
        _log.warning(message, self._name, FETCH_TIMEOUT_SECONDS, self._backoff_seconds)

    def _submit(self, call: Callable[[], T]) -> Future[T | None]:
        self.last_used = self._clock()
        return self._threads.submit(self._run, call, self.last_used + FETCH_TIMEOUT_SECONDS)

    def _run(self, call: Callable[[], T], deadline: float) -> T | None:
        """Make a call. This runs on one of the source's threads."""
        try:
            return call()
        except Exception as error:  # a peer has died, or a user's connector raises what it likes
            if (now := self._clock()) >= deadline and self.is_available:  # its own timeout came before the next poll
                self._back_off()
            elif now >= self._last_warning + _WARNING_INTERVAL_SECONDS:
                self._last_warning = now
                _log.warning("blocks could not be fetched from %s: %r", self._name, error)
            return None
