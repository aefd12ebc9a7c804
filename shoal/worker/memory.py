"""The memory plan: how large the pools are, and why. It is arithmetic alone."""

from dataclasses import dataclass
from pathlib import Path

import psutil

from shoal._fields import format_size
from shoal.config import KvCacheConfig
from shoal.errors import ConfigError

_CPU_POOL_BYTES = 2 << 30
# (limit, usage, statistics, the statistic for file cache) under cgroups v2 and v1
_CGROUPS = (
    ("memory.max", "memory.current", "memory.stat", "file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_cache"),
)


def free_host_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """What this node can still give, within its container's limit. File cache counts as free."""
    free = int(psutil.virtual_memory().available)
    for limit, usage, statistics, file_cache in _CGROUPS:
        if (cgroup / limit).exists() and (text := (cgroup / limit).read_text().strip()).isdigit():
            counts = dict(line.split() for line in (cgroup / statistics).read_text().splitlines())
            free = min(free, int(text) - int((cgroup / usage).read_text()) + int(counts[file_cache]))
    return free


@dataclass(frozen=True)
class MemoryPlan:
    weight_bytes: int
    free_bytes: int  # after the weights and the working memory
    page_bytes: int
    tokens_per_block: int
    device_slots: int
    host_slots: int
    limited_by: str
    max_model_len: int

    def __str__(self) -> str:
        def pool(slots: int) -> str:
            return f"{format_size(slots * self.page_bytes)} = {slots * self.tokens_per_block:,} tokens"

        host = f"; host pool {pool(self.host_slots)}" if self.host_slots else ""
        return (
            f"weights {format_size(self.weight_bytes)}; {format_size(self.free_bytes)} free; "
            f"KV pool {pool(self.device_slots)} (set by {self.limited_by}){host}; "
            f"longest request {self.max_model_len:,} tokens"
        )


def plan_memory(
    config: KvCacheConfig,
    *,
    on_cpu: bool,
    weight_bytes: int,
    free_bytes: int,
    page_bytes: int,
    max_len: int,
    max_len_is_chosen: bool,
) -> MemoryPlan:
    """The smallest cap wins. The pool must hold one request of the greatest length, or it would wait for ever."""
    size = config.tokens_per_block
    caps = {"free_gpu_memory_fraction": int(max(free_bytes, 0) * config.free_gpu_memory_fraction) // page_bytes}
    if config.max_tokens is not None:
        caps["kv_max_tokens"] = -(-config.max_tokens // size)
    if config.max_gpu_total_bytes or (on_cpu and config.max_tokens is None):
        caps["max_gpu_total_bytes"] = (config.max_gpu_total_bytes or _CPU_POOL_BYTES) // page_bytes
    limited_by = min(caps, key=caps.__getitem__)
    slots = caps[limited_by]
    if not slots:
        raise ConfigError(
            f"{limited_by} leaves no room for the KV cache: one block takes {page_bytes:,} bytes, and "
            f"{format_size(max(free_bytes, 0))} is free. Raise it, or lower max_num_seqs or max_num_batched_tokens"
        )
    if max_len_is_chosen and slots * size < max_len:
        needed = -(-max_len // size) * page_bytes
        raise ConfigError(
            f"max_model_len {max_len} needs {needed:,} bytes of KV cache, but {limited_by} allows "
            f"{slots * page_bytes:,}. Raise that, or set max_model_len to {slots * size} or less"
        )
    host_slots = (config.host_cache_size or 0) // page_bytes
    if config.host_cache_size and not host_slots:
        raise ConfigError(f"host_cache_size holds no block: it must be at least {page_bytes} bytes")
    longest = min(max_len, slots * size)
    return MemoryPlan(weight_bytes, free_bytes, page_bytes, size, slots, host_slots, limited_by, longest)
