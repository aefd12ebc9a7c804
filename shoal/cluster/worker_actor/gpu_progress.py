"""What a GPU worker's heartbeat says about its progress, so that a hung GPU can be told from a busy one.

CPU time says nothing about that. A thread that waits for a hung GPU may spin in the driver, and one that waits for a
long step or for a compiler's process uses no CPU time at all.
"""

import sys
import threading
import traceback
from collections.abc import Callable, Iterable

from shoal.worker.models.interface import AttentionCacheSpec, LayerCacheSpec
from shoal.worker.scheduling.sequence import Sequence

_RUNNER_PACKAGE = "shoal.worker.execution"  # every call to the GPU is made under a function of this package
_MIN_FLOPS_PER_SECOND = 10e12  # a fiftieth of what a data-centre GPU reaches, and half of what a small one does
_QUERY_HEADS_PER_KV_HEAD = 8  # typical. The rate above is low enough to cover a model that has more
_MAX_MLA_HEADS = 128


class HostWorkClock:
    """A clock that advances while the engine thread works on the host: it compiles, or computes outside the runner.

    It looks at the thread's stack once for each reading.
    """

    def __init__(self, thread: threading.Thread, cpu_seconds: Callable[[], float]) -> None:
        self._thread_id = thread.ident or 0
        self._cpu_seconds = cpu_seconds
        self._last_cpu_seconds = cpu_seconds()
        self._total = 0.0

    def __call__(self) -> float:
        top = sys._current_frames().get(self._thread_id)
        frames = [frame for frame, _ in traceback.walk_stack(top)] if top else []
        stack = [f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}" for frame in frames]
        before, self._last_cpu_seconds = self._last_cpu_seconds, self._cpu_seconds()
        if "triton.compiler.compiler.compile" in stack or "triton.runtime.build._build" in stack:
            self._total += 1.0  # the time is spent in other processes; only the advance matters
        elif not any(function.startswith(_RUNNER_PACKAGE) for function in stack):
            self._total += max(self._last_cpu_seconds - before, 0)
        return self._total


class GpuTimeBound:
    """The longest that a slow but healthy GPU could take for the steps in flight, going by their arithmetic."""

    def __init__(self, weight_bytes: int, cache_specs: Iterable[LayerCacheSpec], tp_size: int) -> None:
        """`weight_bytes` and `cache_specs` are one shard's."""
        self._flops_per_token = weight_bytes  # a multiplication and an addition for each two-byte weight
        self._flops_per_attended_token = sum(
            4 * spec.head_dim * _num_heads(spec, tp_size)
            for spec in cache_specs
            if isinstance(spec, AttentionCacheSpec)
        )

    def seconds(self, running: Iterable[Sequence]) -> float:
        """The bound for these requests' tokens that are scheduled, but not yet computed."""
        flops = sum(
            max(each.num_scheduled_tokens - each.num_computed_tokens, 0)
            * (self._flops_per_token + each.num_scheduled_tokens * self._flops_per_attended_token)
            for each in running
        )
        return flops / _MIN_FLOPS_PER_SECOND


def _num_heads(spec: AttentionCacheSpec, tp_size: int) -> int:
    """An estimate of a shard's query heads, which a cache spec does not give."""
    return _MAX_MLA_HEADS // tp_size if spec.halves == 1 else _QUERY_HEADS_PER_KV_HEAD * spec.num_kv_heads
