"""Measures how fast this worker loads blocks from its peers, or from its store."""

import threading
from collections.abc import Callable


class PullMeter:
    """The bytes that have been pulled, and the seconds for which any load was in progress. Any thread may call it.

    Loads that overlap share the link, so their time counts once. A load that failed counts, with no bytes.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._bytes, self._seconds = 0, 0.0  # since the last `take`
        self._clock = clock
        self._lock = threading.Lock()
        self._num_loads = 0  # in progress
        self._counted_until = 0.0

    @property
    def has_bytes(self) -> bool:
        return self._bytes > 0

    def start_load(self) -> None:
        with self._lock:
            if not self._num_loads:
                self._counted_until = self._clock()
            self._num_loads += 1

    def finish_load(self, num_bytes: int) -> None:
        with self._lock:
            now = self._clock()
            self._bytes += num_bytes
            self._seconds += now - self._counted_until
            self._counted_until = now
            self._num_loads -= 1

    def take(self) -> tuple[int, float]:
        """Return the bytes and the seconds that have been counted since the last call."""
        with self._lock:
            counted = self._bytes, self._seconds
            self._bytes, self._seconds = 0, 0.0
        return counted
