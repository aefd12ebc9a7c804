"""Gives the freed memory of a server's front end or supervisor back to the system."""

import asyncio
import ctypes

_TRIM_SECONDS = 10.0
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # as in malloc.h
_LARGE_BYTES = 1 << 20  # more than asyncio's buffer for one read, which is allocated far too often to be mapped


async def trim_heap_periodically() -> None:
    """Run until cancelled. It changes `malloc` for the whole process, so it is not for a user's own program.

    glibc raises its thresholds to the largest allocation that was freed. Each thread then keeps up to 64 MiB at the top
    of its arena, which `malloc_trim` does not release. Fixed thresholds prevent that, and trimming covers the rest.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):  # only glibc has it
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGE_BYTES)
        while True:
            await asyncio.sleep(_TRIM_SECONDS)
            await asyncio.to_thread(libc.malloc_trim, ctypes.c_size_t(0))
