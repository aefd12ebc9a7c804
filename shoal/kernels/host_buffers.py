"""Reused host memory for batches of KV blocks. The page faults of new memory cost more than copying into it."""

import math
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
import numpy.typing as npt

_MIN_BYTES = 1 << 20  # `malloc` reuses smaller ones well enough
_MAX_FREE = 8


class HostBuffers:
    """A caching allocator. An array's memory is taken back once no view of it is left. Any thread may call it."""

    def __init__(self) -> None:
        self._free: deque[npt.NDArray[np.uint8]] = deque(maxlen=_MAX_FREE)

    def empty(self, shape: tuple[int, ...]) -> npt.NDArray[np.uint8]:
        if (size := math.prod(shape)) < _MIN_BYTES:
            return np.empty(shape, np.uint8)
        memory = self._take(size)
        # Through a memoryview, so that numpy makes `array`, and not `memory`, the base of every later view.
        array = np.frombuffer(memory.data, np.uint8, size)
        weakref.finalize(array, self._free.append, memory)
        return array.reshape(shape)

    def _take(self, size: int) -> npt.NDArray[np.uint8]:
        with suppress(IndexError):
            if len(memory := self._free.pop()) >= size:
                return memory
        return np.empty(size, np.uint8)  # unlike torch, numpy asks for huge pages

    def release(self) -> None:
        """Give the unused memory back to the system."""
        self._free.clear()
