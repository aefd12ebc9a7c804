"""Gives the front end's freed memory back to the system."""

import asyncio
import ctypes

_TRIM_SECONDS = 10.0


async def trim_heap_periodically() -> None:
    """Run until cancelled. glibc would keep what the largest bodies once took, separately for each thread."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        while True:
            await asyncio.sleep(_TRIM_SECONDS)
            await asyncio.to_thread(malloc_trim, ctypes.c_size_t(0))
