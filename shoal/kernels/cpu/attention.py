"""The CPU attention backend, over src/attention.h."""

import torch
from torch import Tensor

from shoal.kernels.attention import AttentionBackend, AttentionPlan, PlanKey
from shoal.kernels.cpu.core import Opcode
from shoal.kernels.cpu.launcher import Launcher, batch_fields, kv_cache_fields, row_bytes
from shoal.kernels.ops import SEGMENT, ForwardBatch, PagedKvCache


class CpuAttention(AttentionBackend[AttentionPlan]):
    """Attention by the C core. It has nothing to plan: the core's threads divide the rows among them as they run."""

    def __init__(self, launcher: Launcher, dtype: torch.dtype) -> None:
        self._launcher = launcher
        self._dtype = dtype

    def _plan(self, batch: ForwardBatch, kv_cache: PagedKvCache, key: PlanKey) -> AttentionPlan:
        return AttentionPlan(batch, key)

    def _run(
        self,
        plan: AttentionPlan,
        queries: Tensor,
        kv_cache: PagedKvCache,
        out: Tensor,
        scale: float,
        bias: Tensor | None,
        sink_logits: Tensor | None,
    ) -> None:
        launcher, rows, num_heads, kv_heads = self._launcher, len(queries), plan.key.num_heads, kv_cache.data.shape[2]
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
            *(queries, out, staging, kv_cache.lengths, bias, sink_logits),
            *(row_bytes(queries), num_heads, plan.key.value_dim, max_distance, kv_cache.window, kv_cache.sinks, parts),
            float(scale),
        )
