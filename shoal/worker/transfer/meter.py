"""Measures how fast this worker pulls blocks from its peers."""

import threading
from collections.abc import Callable


class PullMeter:
    """The bytes that have been pulled, and the seconds for which any load was in progress. Any thread may call it.

    Loads that overlap share the link, so their time counts once. A load that failed counts, with no bytes.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.totals = (0, 0.0)  # (bytes, seconds), replaced as one
        self._clock = clock
        self._lock = threading.Lock()
        self._num_loads = 0  # in progress
        self._counted_until = 0.0

    def start_load(self) -> None:
        with self._lock:
            if not self._num_loads:
                self._counted_until = self._clock()
            self._num_loads += 1

    def finish_load(self, num_bytes: int) -> None:
        with self._lock:
            now, (total_bytes, total_seconds) = self._clock(), self.totals
            self.totals = (total_bytes + num_bytes, total_seconds + now - self._counted_until)
            self._counted_until = now
            self._num_loads -= 1
