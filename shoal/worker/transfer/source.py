"""A source of blocks, which is a peer or the external store, and the calls that a worker makes to it."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, Future
from itertools import takewhile
from typing import Any, Protocol, TypeVar

import numpy as np

from shoal.cache.transfer import BlockRef
from shoal.worker.step import BlockBytes
from shoal.worker.transfer.meter import PullMeter

T = TypeVar("T")

_log = logging.getLogger(__name__)
FETCH_TIMEOUT_SECONDS = 10.0  # for a source to answer one look-up, or to load one batch
_WARNING_INTERVAL_SECONDS = 60.0


class BlockSource(Protocol):
    """A peer or a store, from which blocks can be fetched. Its methods run on other threads, and may block or raise."""

    def contains(self, refs: Sequence[BlockRef]) -> Sequence[bool]: ...

    def load(self, refs: Sequence[BlockRef]) -> Iterable[BlockBytes]:
        """Return the content of these blocks of one group, up to the first that the source does not have."""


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
        meter: PullMeter | None = None,
    ) -> None:
        self.last_used = clock()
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

    def load(self, refs: Sequence[BlockRef], size: int) -> Future[BlockBytes | None]:
        """Start to load these blocks of `size` bytes, up to the first that is missing or damaged."""

        def load() -> BlockBytes:
            began = self._clock()
            blocks = list(takewhile(lambda block: len(block) == size, self._source.load(refs)))
            if self._meter and blocks:
                self._meter.record(size * len(blocks), began)
            return np.stack(blocks) if blocks else np.empty((0, size), np.uint8)

        return self._submit(load)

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
