"""What a worker process can tell about its node's CPUs and its own use of them."""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from shoal.cluster.runtime.ray_internals import num_cpus


def thread_cpu_clock(thread: threading.Thread) -> Callable[[], float]:
    """Return a function with which any thread can read a running thread's CPU time, in seconds.

    It counts in hundredths, so that a thread which only polls does not seem to be working.
    """
    assert thread.ident is not None
    if sys.platform != "linux":  # on Linux this would read a file for each thread, and wait for the GIL after each
        return lambda: sum(t.user_time + t.system_time for t in psutil.Process().threads() if t.id == thread.native_id)
    clock = time.pthread_getcpuclockid(thread.ident)

    def read() -> float:
        with suppress(OSError):  # the thread has ended
            return round(time.clock_gettime(clock), 2)
        return 0.0

    return read


def usable_cores() -> int:
    """Return the number of physical cores, within this process's affinity and its container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(allowed, psutil.cpu_count(logical=False) or allowed, int(num_cpus())))
