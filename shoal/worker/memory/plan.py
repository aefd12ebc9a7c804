"""The memory plan: how large the pools are, and why. It is arithmetic alone."""

import sys
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import psutil

from shoal._fields import format_size
from shoal.cache.kv_cache import GroupPlan
from shoal.cache.specs import CacheSpec, CrossAttention, Recurrent, SlidingWindow
from shoal.config import KvCacheConfig
from shoal.errors import ConfigError

_CPU_POOL_BYTES = 2 << 30
_PAST_ANY_POOL = 1 << 40  # blocks
_WINDOWS_A_SEAT = 4  # beside wider layers: a running request's, and those of the turns that may be continued
_SPARE_STATES = 2  # beyond one for each seat, so that a snapshot can be taken or restored when all are in use
_BLOCKS_TO_SNAPSHOTS = 3  # in bytes, of what one full-length request leaves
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


class GroupLayout(NamedTuple):
    spec: CacheSpec
    block_bytes: int


@dataclass(frozen=True)
class MemoryPlan:
    weight_bytes: int
    free_bytes: int  # after the weights and the working memory
    tokens_per_block: int
    groups: list[GroupPlan]
    block_bytes: list[int]  # by group
    limited_by: str
    max_model_len: int

    @property
    def device_bytes(self) -> int:
        return sum(group.num_device_blocks * size for group, size in zip(self.groups, self.block_bytes, strict=True))

    @property
    def host_bytes(self) -> int:
        return sum(group.num_host_blocks * size for group, size in zip(self.groups, self.block_bytes, strict=True))

    def _pools(self, slots: Sequence[int]) -> str:
        parts = []
        for (kind, *_), count, size in zip(self.groups, slots, self.block_bytes, strict=True):
            tokens = f"{count * self.tokens_per_block:,} tokens"
            if isinstance(kind, Recurrent):
                holds = f"{count:,} states"
            elif isinstance(kind, SlidingWindow):
                holds = f"{tokens} in windows of {kind.window_size:,}"
            else:
                holds = f"{tokens} of input" if isinstance(kind, CrossAttention) else tokens
            parts.append(f"{format_size(count * size)} = {holds}")
        return " + ".join(parts)

    def __str__(self) -> str:
        _, device, host = zip(*self.groups, strict=True)
        return (
            f"weights {format_size(self.weight_bytes)}; {format_size(self.free_bytes)} free; "
            f"KV pool {self._pools(device)} (set by {self.limited_by})"
            f"{f'; host pool {self._pools(host)}' if any(host) else ''}; "
            f"longest request {self.max_model_len:,} tokens"
        )


def _largest(limit: int, holds: Callable[[int], bool]) -> int:
    """Of the numbers from 1 to the limit; or 0. Whatever holds for one holds for all below it."""
    return bisect_left(range(1, limit + 1), True, key=lambda number: not holds(number))


@dataclass(frozen=True)
class Planner:
    """The smallest cap wins. The pools must hold one request of the greatest length, or it would wait for ever.

    They grow together until they do, except that a window stops at its own size. Then all share what is left.
    """

    config: KvCacheConfig
    groups: Sequence[GroupLayout]
    on_cpu: bool
    seats: int
    seat_bytes: int  # of working memory, which fewer seats would leave free
    free_bytes: int

    @property
    def _state_bytes(self) -> int:
        return sum(size for kind, size in self.groups if isinstance(kind, Recurrent))

    @property
    def _most_blocks(self) -> int:
        return self._blocks(self.config.max_tokens) if self.config.max_tokens else _PAST_ANY_POOL

    def _blocks(self, tokens: int) -> int:
        return -(-tokens // self.config.tokens_per_block)

    def _slots(self, blocks: int, max_len: int) -> list[int]:
        """For each group, where full attention gets so many blocks."""
        most, spare = self._most_blocks, max(0, blocks - self._blocks(max_len))
        has_input = any(isinstance(kind, CrossAttention) for kind, _ in self.groups)
        inputs = int(min(blocks, most) * self.config.cross_kv_cache_fraction) if has_input else 0
        own, slots = min(blocks, most) - inputs, []
        for kind, size in self.groups:
            if isinstance(kind, SlidingWindow):
                widest = kind == self.groups[0].spec
                enough = most if widest else kind.most_blocks + _WINDOWS_A_SEAT * self.seats * kind.least_blocks
                slots.append(min(own, kind.most_blocks + spare, enough))
            elif isinstance(kind, Recurrent):
                beside = min(spare, most) * self.groups[0].block_bytes // (_BLOCKS_TO_SNAPSHOTS * size)
                slots.append(self.seats + _SPARE_STATES + min(beside, own * self.config.tokens_per_block // 32))
            else:
                slots.append(inputs if isinstance(kind, CrossAttention) else own)
        return slots

    def _bytes(self, blocks: int, max_len: int) -> int:
        return sum(
            slots * group.block_bytes for slots, group in zip(self._slots(blocks, max_len), self.groups, strict=True)
        )

    def _longest(self, blocks: int, max_len: int) -> int:
        lengths = [
            slots * self.config.tokens_per_block
            for slots, (kind, _) in zip(self._slots(blocks, max_len), self.groups, strict=True)
            if not (isinstance(kind, Recurrent) or (isinstance(kind, SlidingWindow) and slots >= kind.least_blocks))
        ]
        return min([max_len, *lengths])

    def _least_bytes(self, length: int) -> int:
        """That serve a request of that length."""
        uncapped = replace(self, config=replace(self.config, max_tokens=None))
        blocks = _largest(_PAST_ANY_POOL, lambda blocks: uncapped._longest(blocks, length) < length) + 1
        return uncapped._bytes(blocks, length)

    def _caps(self) -> dict[str, int]:
        """In bytes."""
        config = self.config
        caps = {"free_gpu_memory_fraction": int(max(self.free_bytes, 0) * config.free_gpu_memory_fraction)}
        if config.max_gpu_total_bytes:
            caps["max_gpu_total_bytes"] = config.max_gpu_total_bytes
        elif self.on_cpu and config.max_tokens is None:
            caps["max_gpu_total_bytes"] = _CPU_POOL_BYTES + (self.seats + _SPARE_STATES) * self._state_bytes
        return caps

    def _blocks_within(self, room: int, max_len: int) -> int:
        return _largest(_PAST_ANY_POOL, lambda blocks: self._bytes(blocks, max_len) <= room)

    def plan(self, weight_bytes: int, max_len: int, *, is_chosen: bool) -> MemoryPlan:
        limited_by, room = min(self._caps().items(), key=lambda cap: cap[1])
        if self._state_bytes:
            self._check_states(limited_by, room, max_len, is_chosen)
        blocks = self._blocks_within(room, max_len)
        slots, longest = self._slots(blocks, max_len), self._longest(blocks, max_len)
        if self._slots(_PAST_ANY_POOL, max_len)[0] == slots[0]:
            limited_by, room = "kv_max_tokens", self._bytes(blocks, max_len)
        if not longest:
            raise ConfigError(
                f"{limited_by} leaves no room for the KV cache: one block takes {self._least_bytes(1):,} bytes, and "
                f"{format_size(max(self.free_bytes, 0))} is free. Raise it, or lower max_num_seqs or "
                "max_num_batched_tokens"
            )
        if is_chosen and longest < max_len:
            raise ConfigError(
                f"max_model_len {max_len} needs {self._least_bytes(max_len):,} bytes of KV cache, but {limited_by} "
                f"allows {room:,}. Raise that, or set max_model_len to {longest} or less"
            )
        kinds, sizes = zip(*self.groups, strict=True)
        groups = list(map(GroupPlan, kinds, slots, self._host_slots(slots)))
        size = self.config.tokens_per_block
        return MemoryPlan(weight_bytes, self.free_bytes, size, groups, list(sizes), limited_by, longest)

    def _check_states(self, limited_by: str, room: int, max_len: int, is_chosen: bool) -> None:
        """States do not shorten the longest request in silence, as a small pool does: they are refused."""
        if not is_chosen:
            plenty = replace(self, config=replace(self.config, max_gpu_total_bytes=0), free_bytes=sys.maxsize)
            max_len = plenty._longest(plenty._blocks_within(min(plenty._caps().values()), max_len), max_len)
        if (needed := self._least_bytes(max_len)) <= room:
            return

        def fits(seats: int) -> bool:
            fewer = replace(self, seats=seats, free_bytes=self.free_bytes + (self.seats - seats) * self.seat_bytes)
            return fewer._least_bytes(max_len) <= min(fewer._caps().values())

        if seats := _largest(self.seats, fits):
            advice = f"Set --max-num-seqs {seats} or less"
        elif length := _largest(max_len, lambda length: replace(self, seats=1)._least_bytes(length) <= room):
            advice = f"Even one request does not fit: set --max-num-seqs 1 and --max-model-len {length}, or raise that"
        else:
            advice = "Not even one request's state fits: raise that"
        raise ConfigError(
            f"the linear layers' states for {self.seats} requests, and one request of {max_len:,} tokens, need "
            f"{needed:,} bytes, but {limited_by} allows {room:,}. {advice}"
        )

    def _host_slots(self, slots: Sequence[int]) -> list[int]:
        """One each, and the rest in the device's proportions."""
        if not (room := self.config.host_cache_size):
            return [0] * len(slots)
        sizes = [group.block_bytes for group in self.groups]
        if room < sum(sizes):
            raise ConfigError(f"host_cache_size holds no block: it must be at least {sum(sizes)} bytes")
        device_bytes = sum(count * size for count, size in zip(slots, sizes, strict=True))
        return [1 + (room - sum(sizes)) * count // device_bytes for count in slots]
