"""The Triton attention backend: one kernel for prefill, and split-KV kernels for decode."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.kernels.attention import AttentionBackend, AttentionPlan, PlanKey
from shoal.kernels.gpu.decode import DecodeAttention, SplitTable
from shoal.kernels.gpu.prefill import prefill
from shoal.kernels.gpu.softmax import AttentionCall, AttentionShape
from shoal.kernels.gpu.tiles import GpuInfo
from shoal.kernels.ops import ForwardBatch, PagedKvCache


@dataclass(frozen=True)
class TritonAttentionPlan(AttentionPlan):
    """An attention plan that says where the contexts of the decoding sequences are split."""

    shape: AttentionShape
    split_tables: tuple[SplitTable, ...]  # none if every sequence is known to have several rows


class TritonAttention(AttentionBackend[TritonAttentionPlan]):
    """Attention by Shoal's Triton kernels. `scratch` is used only within a `run`, so other ops may use it too."""

    def __init__(self, gpu: GpuInfo, dtype: torch.dtype, scratch: Tensor, *, exact: bool) -> None:
        self._gpu = gpu
        self._dtype = dtype
        self._exact = exact
        self._decode = DecodeAttention(gpu, scratch, exact=exact)

    def _plan(self, batch: ForwardBatch, kv_cache: PagedKvCache, key: PlanKey) -> TritonAttentionPlan:
        shape = AttentionShape.of(kv_cache, self._dtype, key.num_heads, key.value_dim)
        # In a captured step, only the device knows which sequences have one row. Each kernel skips the other's.
        if batch.host_lens is not None and 1 not in batch.host_lens.query_lens:
            return TritonAttentionPlan(batch, key, shape, ())
        with torch.cuda.device(kv_cache.data.get_device()):
            return TritonAttentionPlan(batch, key, shape, self._decode.plan(shape, batch, kv_cache))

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
        call = AttentionCall(plan.shape, queries, scale, kv_cache, out, bias, sink_logits)
        with torch.cuda.device(kv_cache.data.get_device()):
            if plan.batch.max_query_len > 1:
                prefill(self._gpu, call, plan.batch, exact=self._exact)
            for split_table in plan.split_tables:
                self._decode.run(call, plan.batch.positions, split_table)
