"""A server's process keeps none of the memory that a large request took on one of its threads."""

import platform
import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, psutil
from shoal.cluster.heap import trim_heap_periodically

async def main():
    trimming = {trims} and asyncio.create_task(trim_heap_periodically())
    await asyncio.to_thread(int)
    before = psutil.Process().memory_info().rss
    await asyncio.to_thread(lambda: [len(b"x" * (24 << 20)) for _ in range(3)])
    print((psutil.Process().memory_info().rss - before) >> 20)

asyncio.run(main())
"""


def mebibytes_kept(*, trims):
    return int(subprocess.check_output([sys.executable, "-c", PROGRAM.format(trims=trims)]))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have no such thresholds")
def test_a_large_allocation_on_a_thread_is_given_back_when_it_is_freed():
    assert mebibytes_kept(trims=False) >= 20
    assert mebibytes_kept(trims=True) <= 2
