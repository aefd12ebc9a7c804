"""Divides the memory for the KV cache among the cache groups' block pools. It is arithmetic, and allocates nothing."""

import sys
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from shoal._fields import format_size
from shoal.cache.group import GroupPlan
from shoal.cache.specs import CrossAttention, Recurrent, SlidingWindow
from shoal.config import KvCacheConfig
from shoal.errors import ConfigError
from shoal.worker.memory.layout import GroupLayout
from shoal.worker.memory.limits import next_lower
from shoal.worker.memory.plan import MemoryPlan

_DEFAULT_CPU_POOL_BYTES = 2 << 30
_UNLIMITED_BLOCKS = 1 << 40
# Beside layers that see further, a sliding-window group keeps this many windows for each of max_num_seqs: a running
# request's, and those of finished chat turns that may be continued.
_WINDOWS_PER_SEQ = 4
# Recurrent states beyond one for each running request, so that a snapshot can be taken or restored when all run.
_SPARE_STATES = 2
# Beyond one full-length request, attention blocks and state snapshots share the bytes in this ratio.
_BLOCK_BYTES_PER_SNAPSHOT_BYTE = 3
_MIN_TOKENS_PER_SNAPSHOT = 32
# Where the running requests' states and the longest request do not both fit, the states may keep this share.
_MIN_STATE_FRACTION = 0.25


def _largest(limit: int, holds: Callable[[int], bool]) -> int:
    """The largest number from 1 to `limit` that satisfies `holds`, or 0. All smaller ones must satisfy it too."""
    return bisect_left(range(1, limit + 1), True, key=lambda number: not holds(number))


@dataclass(frozen=True, kw_only=True)
class PoolSizer:
    """Chooses the number of device and host blocks for each cache group.

    Every pool's size follows from one number, `scale`: the blocks that a full-attention group gets. The pools grow
    together until they hold one request of `max_len` tokens, except that a sliding window stops at its own size.
    Beyond that, all share the rest. The plan takes the largest scale that fits under the smallest cap.

    A request that the pools cannot hold would wait for ever, so the plan also gives the longest that they can.
    """

    config: KvCacheConfig
    groups: Sequence[GroupLayout]
    on_cpu: bool
    max_num_seqs: int
    bytes_per_seq: int  # of activations, which lowering max_num_seqs by one would free
    free_bytes: int  # after the weights and the activations

    def plan(self, weight_bytes: int, max_len: int, *, may_shorten: bool) -> MemoryPlan:
        """Size the pools for requests of `max_len` tokens. If they cannot hold one, shorten that or raise."""
        limited_by, cap = min(self._byte_caps().items(), key=lambda item: item[1])
        scale = self._largest_scale(cap, max_len)
        device_blocks, longest = self._device_blocks(scale, max_len), self._longest_request(scale, max_len)
        if self._device_blocks(_UNLIMITED_BLOCKS, max_len)[0] == device_blocks[0]:
            limited_by, cap = "kv_max_tokens", self._total_bytes(scale, max_len)
        if not longest:
            raise ConfigError(
                f"{limited_by} leaves no room for the KV cache: one block takes {self._min_bytes(1):,} bytes, and "
                f"{format_size(max(self.free_bytes, 0))} is free. Raise it, or lower max_num_seqs or "
                "max_num_batched_tokens"
            )
        if longest < max_len and not may_shorten:
            raise ConfigError(
                f"max_model_len {max_len} needs {self._min_bytes(max_len):,} bytes of KV cache, but {limited_by} "
                f"allows {cap:,}. Raise that, or set max_model_len to {longest} or less"
            )
        specs, block_bytes = zip(*self.groups, strict=True)
        groups = list(map(GroupPlan, specs, device_blocks, self._host_blocks(device_blocks)))
        size = self.config.tokens_per_block
        return MemoryPlan(
            weight_bytes, self.free_bytes, size, groups, list(block_bytes), limited_by, longest, self.max_num_seqs
        )

    @property
    def _state_bytes(self) -> int:
        """Bytes of one request's recurrent state; 0 for a model without linear attention."""
        return sum(block_bytes for spec, block_bytes in self.groups if isinstance(spec, Recurrent))

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.config.tokens_per_block)

    def _byte_caps(self) -> dict[str, int]:
        """Each cap on the bytes of the device pools, by the name of its setting."""
        config = self.config
        caps = {"free_gpu_memory_fraction": int(max(self.free_bytes, 0) * config.free_gpu_memory_fraction)}
        if config.max_gpu_total_bytes:
            caps["max_gpu_total_bytes"] = config.max_gpu_total_bytes
        elif self.on_cpu and config.max_tokens is None:
            states = (self.max_num_seqs + _SPARE_STATES) * self._state_bytes
            caps["max_gpu_total_bytes"] = _DEFAULT_CPU_POOL_BYTES + states
        return caps

    def _device_blocks(self, scale: int, max_len: int) -> list[int]:
        """The number of device blocks of each group at this scale."""
        config = self.config
        block_cap = self._blocks_for(config.max_tokens) if config.max_tokens else _UNLIMITED_BLOCKS
        spare = max(0, scale - self._blocks_for(max_len))  # beyond one full-length request
        has_encoder = any(isinstance(spec, CrossAttention) for spec, _ in self.groups)
        cross_attention = int(min(scale, block_cap) * config.cross_kv_cache_fraction) if has_encoder else 0
        self_attention = min(scale, block_cap) - cross_attention
        widest, counts = self.groups[0], []
        for spec, block_bytes in self.groups:
            if isinstance(spec, SlidingWindow):
                windows = spec.max_blocks + _WINDOWS_PER_SEQ * self.max_num_seqs * spec.min_blocks
                useful = block_cap if spec == widest.spec else windows
                counts.append(min(self_attention, spec.max_blocks + spare, useful))
            elif isinstance(spec, Recurrent):
                by_bytes = min(spare, block_cap) * widest.block_bytes // (_BLOCK_BYTES_PER_SNAPSHOT_BYTE * block_bytes)
                by_tokens = self_attention * config.tokens_per_block // _MIN_TOKENS_PER_SNAPSHOT
                counts.append(self.max_num_seqs + _SPARE_STATES + min(by_bytes, by_tokens))
            else:
                counts.append(cross_attention if isinstance(spec, CrossAttention) else self_attention)
        return counts

    def _host_blocks(self, device_blocks: Sequence[int]) -> list[int]:
        """The number of host blocks of each group: one each, and the rest in the device pools' proportions."""
        if not (host_bytes := self.config.host_cache_size):
            return [0] * len(device_blocks)
        sizes = [group.block_bytes for group in self.groups]
        if host_bytes < sum(sizes):
            raise ConfigError(f"host_cache_size holds no block: it must be at least {sum(sizes)} bytes")
        device_bytes = sum(count * size for count, size in zip(device_blocks, sizes, strict=True))
        return [1 + (host_bytes - sum(sizes)) * count // device_bytes for count in device_blocks]

    def _total_bytes(self, scale: int, max_len: int) -> int:
        counts = self._device_blocks(scale, max_len)
        return sum(count * group.block_bytes for count, group in zip(counts, self.groups, strict=True))

    def _largest_scale(self, cap: int, max_len: int) -> int:
        return _largest(_UNLIMITED_BLOCKS, lambda scale: self._total_bytes(scale, max_len) <= cap)

    def _longest_request(self, scale: int, max_len: int) -> int:
        """Tokens in the longest request at this scale. A state, or a pool that holds a whole window, sets no limit."""
        lengths = [
            count * self.config.tokens_per_block
            for count, (spec, _) in zip(self._device_blocks(scale, max_len), self.groups, strict=True)
            if not (isinstance(spec, Recurrent) or (isinstance(spec, SlidingWindow) and count >= spec.min_blocks))
        ]
        return min([max_len, *lengths])

    def _min_bytes(self, length: int) -> int:
        """Bytes of the smallest device pools that can serve a request of `length` tokens."""
        uncapped = replace(self, config=replace(self.config, max_tokens=None))
        scale = _largest(_UNLIMITED_BLOCKS, lambda scale: uncapped._longest_request(scale, length) < length) + 1
        return uncapped._total_bytes(scale, length)

    def _length_with_ample_memory(self, max_len: int) -> int:
        """The longest request, up to `max_len`, that the caps other than those on free memory and on bytes allow."""
        ample = replace(self, config=replace(self.config, max_gpu_total_bytes=0), free_bytes=sys.maxsize)
        return ample._longest_request(ample._largest_scale(min(ample._byte_caps().values()), max_len), max_len)

    def with_fitting_states(self, max_len: int, min_len: int, *, may_shorten: bool) -> "PoolSizer":
        """This sizer, with max_num_seqs lowered until the recurrent states leave room for the longest request.

        If that request may be shortened, to `min_len` at the least, it gives way once the states' share is small.
        """
        if not self._state_bytes:
            return self
        max_len, min_len = (self._length_with_ample_memory(max_len), min_len) if may_shorten else (max_len, max_len)
        sizer = self
        while sizer.max_num_seqs > 1:
            cap = min(sizer._byte_caps().values())
            is_small = (sizer.max_num_seqs + _SPARE_STATES) * self._state_bytes <= cap * _MIN_STATE_FRACTION
            if sizer._min_bytes(min_len if is_small else max_len) <= cap:
                return sizer
            sizer = replace(sizer, max_num_seqs=next_lower(sizer.max_num_seqs))
        sizer.check_states_fit(min_len, may_shorten=False)
        return sizer

    def check_states_fit(self, max_len: int, *, may_shorten: bool) -> None:
        """Refuse recurrent states that would take the room of the longest request, and name limits that would fit.

        A small pool may shorten max_model_len, but a large max_num_seqs must not do so unnoticed.
        """
        if not self._state_bytes:
            return
        limited_by, cap = min(self._byte_caps().items(), key=lambda item: item[1])
        max_len = self._length_with_ample_memory(max_len) if may_shorten else max_len
        if (needed := self._min_bytes(max_len)) <= cap:
            return

        def fits(num_seqs: int) -> bool:
            freed = (self.max_num_seqs - num_seqs) * self.bytes_per_seq
            fewer = replace(self, max_num_seqs=num_seqs, free_bytes=self.free_bytes + freed)
            return fewer._min_bytes(max_len) <= min(fewer._byte_caps().values())

        if num_seqs := _largest(self.max_num_seqs, fits):
            advice = f"Set --max-num-seqs {num_seqs} or less"
        elif length := _largest(max_len, lambda length: replace(self, max_num_seqs=1)._min_bytes(length) <= cap):
            advice = f"Even one request does not fit: set --max-num-seqs 1 and --max-model-len {length}, or raise that"
        else:
            advice = "Not even one request's state fits: raise that"
        raise ConfigError(
            f"the linear-attention states of {self.max_num_seqs} requests, and one request of {max_len:,} tokens, "
            f"need {needed:,} bytes, but {limited_by} allows {cap:,}. {advice}"
        )
