"""The Triton attention backend: one kernel for prefill, split-KV kernels for decode, and torch's for long prefills."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from shoal.kernels.attention import AttentionBackend, AttentionPlan, LatentProjections, LongPrefill, PlanKey, plan_key
from shoal.kernels.device import DeviceRuntime
from shoal.kernels.gpu.decode import DecodeAttention, DecodePlan
from shoal.kernels.gpu.fused import FusedPrefill
from shoal.kernels.gpu.prefill import prefill
from shoal.kernels.gpu.softmax import AttentionCall, AttentionShape
from shoal.kernels.gpu.tiles import GpuInfo, ceil_div
from shoal.kernels.ops import ForwardBatch, PagedKvCache
from shoal.kernels.types import HostLens

logger = logging.getLogger(__name__)

_TUNED_DEVICE = "cuda"  # a timing in Triton's interpreter would say nothing, and take minutes
_TIMED_ROWS = (4096, 1024, 256)
_LEAST_GAIN = 1.05  # a smaller one may be noise
# At DeepSeek's sizes, computing a token's keys and values costs what 186 queries save by not being absorbed.
_MIN_UNABSORBED_ROWS = 256


@dataclass(frozen=True)
class TritonAttentionPlan(AttentionPlan):
    """An attention plan that says where the contexts of the decoding sequences are split."""

    shape: AttentionShape
    decode_plans: tuple[DecodePlan, ...]  # none if every sequence is known to have several rows


class TritonAttention(AttentionBackend[TritonAttentionPlan]):
    """Attention by Shoal's Triton kernels. `scratch` is used only within a `run`, so other ops may use it too."""

    def __init__(
        self, gpu: GpuInfo, runtime: DeviceRuntime, dtype: torch.dtype, scratch: Tensor, *, exact: bool
    ) -> None:
        self._gpu = gpu
        self._runtime = runtime
        self._dtype = dtype
        self._exact = exact
        self._decode = DecodeAttention(gpu, scratch, exact=exact)
        self._fused = FusedPrefill(dtype, scratch)
        self._min_fused_rows: dict[PlanKey, int | None] = {}  # by `_without_addresses`

    def tune(self, kv_cache: PagedKvCache, *, num_heads: int, value_dim: int | None = None, max_query_len: int) -> None:
        key = _without_addresses(plan_key(kv_cache, num_heads, value_dim))
        if key in self._min_fused_rows or kv_cache.data.device.type != _TUNED_DEVICE:
            return
        if not self._max_fused_len(kv_cache) or not self._fused.has_kernel(kv_cache, num_heads):
            min_rows = None
        elif kv_cache.is_latent:
            min_rows = _MIN_UNABSORBED_ROWS
        else:
            min_rows = self._time_fused(kv_cache, num_heads, max_query_len)
        self._min_fused_rows[key] = min_rows

    def min_fused_rows(self, key: PlanKey) -> int | None:
        return self._min_fused_rows.get(_without_addresses(key))

    def _max_fused_len(self, kv_cache: PagedKvCache) -> int:
        """The longest sequence that may go to torch's fused attention, whose fast kernels take only 16-bit types."""
        return 0 if self._exact or self._dtype == torch.float32 else self._fused.max_seq_len(kv_cache)

    def _time_fused(self, kv_cache: PagedKvCache, num_heads: int, max_query_len: int) -> int | None:
        """The fewest rows from which on torch's fused attention is faster, after as many cached tokens; or None."""
        min_rows, max_rows = None, min(max_query_len, self._max_fused_len(kv_cache) // 2)
        for rows in (rows for rows in _TIMED_ROWS if rows <= max_rows):
            batch, cache = _second_chunk(kv_cache, rows)
            queries = cache.data.new_zeros((rows, num_heads * cache.head_dim), dtype=self._dtype)
            run = partial(self.run, qkv=queries, kv_cache=cache, out=torch.empty_like(queries), scale=1.0)
            own, fused = (
                _seconds(partial(run, self.plan(batch, cache, num_heads=num_heads, min_fused_rows=n)), self._runtime)
                for n in (rows + 1, rows)
            )
            logger.info("A prefill of %d tokens takes torch's attention %.2f times Triton's time.", rows, fused / own)
            if own < _LEAST_GAIN * fused:
                break
            min_rows = rows
        return min_rows

    def _plan(self, batch: ForwardBatch, kv_cache: PagedKvCache, key: PlanKey) -> TritonAttentionPlan:
        shape = AttentionShape.of(kv_cache, self._dtype, key.num_heads, key.value_dim)
        # In a captured step, only the device knows which sequences have one row. Each kernel skips the other's.
        if batch.host_lens is not None and 1 not in batch.host_lens.query_lens:
            return TritonAttentionPlan(batch, key, shape, ())
        with torch.cuda.device(kv_cache.data.get_device()):
            return TritonAttentionPlan(batch, key, shape, self._decode.plan(shape, batch, kv_cache))

    def _long_prefills(self, lens: HostLens, kv_cache: PagedKvCache, min_rows: int) -> tuple[LongPrefill, ...]:
        max_seq_len = self._max_fused_len(kv_cache)
        return tuple(
            LongPrefill(slice(end - rows, end), seq_len)
            for rows, seq_len, end in zip(lens.query_lens, lens.seq_lens, accumulate(lens.query_lens), strict=True)
            if rows >= min_rows and seq_len <= max_seq_len
        )

    def _run(
        self,
        plan: TritonAttentionPlan,
        queries: Tensor,
        kv_cache: PagedKvCache,
        out: Tensor,
        scale: float,
        bias: Tensor | None,
        sink_logits: Tensor | None,
    ) -> None:
        call, batch = AttentionCall(plan.shape, queries, scale, kv_cache, out, bias, sink_logits), plan.batch
        long_prefills = plan.long_prefills if bias is None and sink_logits is None else ()
        with torch.cuda.device(kv_cache.data.get_device()):
            if batch.max_query_len > 1:
                prefill(self._gpu, call, batch, long_prefills, exact=self._exact)
            for decode_plan in plan.decode_plans:
                self._decode.run(call, batch.positions, decode_plan)
            if not kv_cache.is_latent:
                for each in long_prefills:
                    self._fused.run(each, batch, queries, kv_cache, out, scale)

    def run_unabsorbed(
        self,
        plan: TritonAttentionPlan,
        queries: Tensor,
        projections: LatentProjections,
        kv_cache: PagedKvCache,
        out: Tensor,
        *,
        scale: float,
    ) -> None:
        with torch.cuda.device(kv_cache.data.get_device()):
            for each in plan.long_prefills:
                self._fused.run_unabsorbed(each, plan.batch, queries, projections, kv_cache, out, scale)


def _without_addresses(key: PlanKey) -> PlanKey:
    """What the layers of one shape and kind have in common, in whichever KV cache."""
    return key._replace(block_table_address=0, lengths_address=None if key.lengths_address is None else 0)


def _second_chunk(like: PagedKvCache, rows: int) -> tuple[ForwardBatch, PagedKvCache]:
    """A batch with the second half of one sequence, and a cache of zeros for it."""
    integers = partial(torch.arange, dtype=torch.int32, device=like.data.device)
    blocks, positions = ceil_div(2 * rows, like.data.shape[3]), integers(rows, 2 * rows)
    cache = replace(like, data=like.data.new_zeros(blocks, *like.data.shape[1:]), block_table=integers(blocks)[None])
    lens = HostLens([rows], [2 * rows])
    return ForwardBatch(positions, torch.zeros_like(positions), integers(2) * rows, rows, lens), cache


def _seconds(run: Callable[[], None], runtime: DeviceRuntime) -> float:
    """The best time for ten calls, with their launches. The first round also compiles."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(10):
            run()
        runtime.record_event().synchronize()
        times.append(time.perf_counter() - start)
    return min(times)
