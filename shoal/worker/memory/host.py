"""Measures the free host memory of this node or container."""

from pathlib import Path

import psutil

# The files for (limit, usage, statistics), and the statistic that counts the file cache, under cgroups v2 and v1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", "file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_cache"),
)


def free_host_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Bytes of host memory that can still be allocated, within the container's limit. File cache counts as free."""
    free = int(psutil.virtual_memory().available)
    for limit, usage, statistics, file_cache in _CGROUP_FILES:
        if (cgroup / limit).exists() and (text := (cgroup / limit).read_text().strip()).isdigit():
            counts = dict(line.split() for line in (cgroup / statistics).read_text().splitlines())
            free = min(free, int(text) - int((cgroup / usage).read_text()) + int(counts[file_cache]))
    return free
