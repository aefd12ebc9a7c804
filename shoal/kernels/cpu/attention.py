"""The CPU attention backend, over src/attention.h."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.kernels.attention import AttentionBackend, AttentionPlan, PlanKey
from shoal.kernels.cpu.core import Opcode
from shoal.kernels.cpu.launcher import Launcher, batch_fields, kv_cache_fields, row_bytes
from shoal.kernels.ops import SEGMENT, ForwardBatch, PagedKvCache

_RUN_FIELDS = 6  # of `Run` in attention_plan.h


@dataclass(frozen=True)
class CpuAttentionPlan(AttentionPlan):
    """The rows of a step, sorted and grouped by the prefixes that they share: see attention_plan.h."""

    runs: Tensor  # [rows + 1, _RUN_FIELDS] int64


class CpuAttention(AttentionBackend[CpuAttentionPlan]):
    """Attention by the C core, which reads a prefix once for several of the requests that have its blocks."""

    def __init__(self, launcher: Launcher, dtype: torch.dtype) -> None:
        self._launcher = launcher
        self._dtype = dtype

    def _plan(self, batch: ForwardBatch, kv_cache: PagedKvCache, key: PlanKey) -> CpuAttentionPlan:
        rows, kv_heads = len(batch.positions), kv_cache.data.shape[2]
        runs = torch.empty(rows + 1, _RUN_FIELDS, dtype=torch.int64, device="cpu")
        self._launcher.launch(
            Opcode.PLAN_ATTENTION,
            *batch_fields(batch, rows),
            *kv_cache_fields(kv_cache, self._dtype),
            *(
                kv_cache.lengths,
                runs,
                key.num_heads // kv_heads,
                kv_cache.window,
                self._max_shared_rows(rows, kv_heads),
            ),
        )
        return CpuAttentionPlan(batch, key, runs)

    def _max_shared_rows(self, rows: int, kv_heads: int) -> int:
        """How many rows one task may take from a prefix, so that the threads get equally many tasks if all share it."""
        threads = self._launcher.threads
        tasks_per_kv_head = threads // math.gcd(threads, kv_heads)
        return -(-rows // tasks_per_kv_head)

    def _run(
        self,
        plan: CpuAttentionPlan,
        queries: Tensor,
        kv_cache: PagedKvCache,
        out: Tensor,
        scale: float,
        bias: Tensor | None,
        sink_logits: Tensor | None,
    ) -> None:
        launcher, rows, num_heads, kv_heads = self._launcher, len(queries), plan.key.num_heads, kv_cache.data.shape[2]
        if rows != len(plan.batch.positions):  # the kernel takes its rows from the plan
            raise ValueError(f"the plan is for {len(plan.batch.positions)} rows, but there are {rows} rows of queries")
        staging = None
        if kv_cache.is_latent or kv_cache.encoding != "auto":  # `staging_bytes` in segment.h, for each thread
            width = kv_cache.head_dim + -kv_cache.head_dim % launcher.core.panel
            [staging] = launcher.scratch(launcher.threads * 2 * SEGMENT * width * 4)
        if kv_cache.encoding != "auto":
            scale *= kv_cache.scales[0]
        parts = min(num_heads // kv_heads, -(-launcher.threads // (rows * kv_heads)))  # so that every thread has a task
        max_distance = 0 if bias is None else bias.shape[1] // 2
        launcher.launch(
            Opcode.ATTENTION,
            *batch_fields(plan.batch, rows),
            *kv_cache_fields(kv_cache, self._dtype),
            *(plan.runs, queries, out, staging, kv_cache.lengths, bias, sink_logits),
            *(row_bytes(queries), num_heads, plan.key.value_dim, max_distance, kv_cache.window, kv_cache.sinks, parts),
            float(scale),
        )
