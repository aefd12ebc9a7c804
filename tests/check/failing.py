"""Sections that fail in each way. They have a module of their own, which the processes that run them import."""

import ctypes
import os
import resource
import threading
from pathlib import Path


def passes():
    print("it ran")


def raises():
    os.write(2, b"a driver's complaint\n")
    raise ValueError(f"wrong value in {Path.home()}/models")


def crashes():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def hangs():
    threading.Event().wait()
