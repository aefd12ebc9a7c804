"""The running sum of an embedding request's hidden states, over its prefill chunks."""

import numpy as np
import numpy.typing as npt

from shoal.worker.step import POOLING_SCALE


class PooledMean:
    """The mean of the hidden states from position `start` up to `stop`. A preemption keeps what has been summed."""

    def __init__(self, start: int, stop: int) -> None:
        self.remaining = range(start, stop)  # the positions that are not in the sum yet
        self._count = stop - start
        self._sum: npt.NDArray[np.int64] = np.zeros(1, np.int64)

    def positions_in(self, start: int, end: int) -> range:
        """Return the positions that a step must sum, if it computes those from `start` up to `end`."""
        return range(max(start, self.remaining.start), min(end, self.remaining.stop))

    def add(self, partial_sum: npt.NDArray[np.int64], end: int) -> None:
        """Take the sum from a step that computed the positions up to `end`."""
        self._sum = self._sum + partial_sum
        self.remaining = range(end, self.remaining.stop)

    def to_bytes(self) -> bytes:
        """Return the mean, as little-endian float32."""
        return (self._sum / (POOLING_SCALE * self._count)).astype("<f4").tobytes()
