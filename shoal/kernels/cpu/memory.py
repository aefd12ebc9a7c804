"""Memory for the CPU backend's weights, KV pool and activations."""

import contextlib
import mmap

import torch
from torch import Tensor

ALIGNMENT = 64
_PADDING_BYTES = 1024  # vector loads may run this far past the end of weights or blocks
_HUGE_PAGE = 2 << 20
_ARENA_BYTES = 64 << 20


class HugePageAllocator:
    """Cuts allocations from arenas of huge pages: a step reads every weight, and small pages would thrash the TLB.

    An arena is freed when the last tensor in it is.
    """

    def __init__(self) -> None:
        self._unused = torch.empty(0, dtype=torch.uint8)

    def __call__(self, size: int) -> Tensor:
        """[size] uint8, followed by readable padding."""
        if size + _PADDING_BYTES > len(self._unused):
            length = (max(size + _PADDING_BYTES, _ARENA_BYTES) // _HUGE_PAGE + 1) * _HUGE_PAGE
            memory = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(AttributeError, OSError):  # only advice, which not every system takes
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._unused = torch.frombuffer(memory, dtype=torch.uint8)
        allocated: Tensor = self._unused[:size]
        self._unused = self._unused[size + -size % ALIGNMENT :]
        return allocated
