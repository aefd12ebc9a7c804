"""A model bound to its KV cache: plans attention once a step and cache group, then runs the layers."""

from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor

from shoal.kernels.attention import AttentionPlan, PlanKey, plan_key
from shoal.kernels.ops import ForwardBatch, Ops, PagedKvCache
from shoal.worker.lora.store import LoraStore
from shoal.worker.models.interface import ForwardContext, LayerCache, Model


class ForwardPass:
    """Runs a model on the given per-layer views of the KV cache. A call is what `Ops.capture` records."""

    def __init__(self, model: Model, ops: Ops, caches: Sequence[LayerCache], loras: LoraStore | None = None) -> None:
        self.caches = caches  # by cache index
        self._model = model
        self._ops = ops
        self._loras = loras
        sharing: dict[PlanKey, tuple[PagedKvCache, list[int]]] = {}
        for cache_index, (cache, use) in enumerate(zip(caches, model.cache_uses, strict=True)):
            if isinstance(cache, PagedKvCache):
                sharing.setdefault(plan_key(cache, use.num_heads, use.value_dim), (cache, []))[1].append(cache_index)
        self._plan_groups = list(sharing.values())  # for each plan: one layer's cache, and all its layers' indices
        for cache, (cache_index, *_) in self._plan_groups:
            use, max_rows = model.cache_uses[cache_index], len(model.hidden_states)
            ops.attention_backend.tune(cache, num_heads=use.num_heads, value_dim=use.value_dim, max_query_len=max_rows)

    def __call__(self, input_ids: Tensor, batch: ForwardBatch, rows_by_worker: Sequence[int] | None = None) -> None:
        """Run the decoder. `rows_by_worker` is for an eager step of expert-parallel workers on GPUs."""
        self._model.expert_dispatcher.plan(batch.req_indices, rows_by_worker)
        self._model.forward(input_ids, self._plan(batch, self._plan_groups))

    def fill_cache(self, input_ids: Tensor, batch: ForwardBatch) -> None:
        """Run the decoder until it has written every cache entry. `finish_rows` must follow."""
        self._model.expert_dispatcher.plan(batch.req_indices, None)
        self._model.fill_cache(input_ids, self._plan(batch, self._plan_groups))

    def finish_rows(self, batch: ForwardBatch, rows: Sequence[int]) -> None:
        """Compute the hidden states of these rows of the batch, by a decode step of the last layer. It is eager."""
        upload = self._ops.runtime.upload
        index, start_loc = upload(rows, np.int64), upload(np.arange(len(rows) + 1), np.int32)
        selected = ForwardBatch(batch.positions[index], batch.req_indices[index], start_loc, max_query_len=1)
        last = (group for group in self._plan_groups if len(self.caches) - 1 in group[1])
        self._model.expert_dispatcher.plan(selected.req_indices, None)
        self._model.finish_rows(index, self._plan(selected, last))

    def encode(self, input_ids: Tensor, batch: ForwardBatch) -> None:
        """Run the encoder, which uses only the cross-attention caches: those that have `lengths`."""
        cross = (group for group in self._plan_groups if group[0].lengths is not None)
        self._model.encode(input_ids, self._plan(batch, cross))

    def _plan(self, batch: ForwardBatch, groups: Iterable[tuple[PagedKvCache, list[int]]]) -> ForwardContext:
        if self._loras:
            self._loras.plan(batch)
        plans: list[AttentionPlan | None] = [None] * len(self.caches)
        for kv_cache, cache_indices in groups:
            use = self._model.cache_uses[cache_indices[0]]
            plan = self._ops.attention_backend.plan(batch, kv_cache, num_heads=use.num_heads, value_dim=use.value_dim)
            for cache_index in cache_indices:
                plans[cache_index] = plan
        return ForwardContext(batch, self.caches, plans)
