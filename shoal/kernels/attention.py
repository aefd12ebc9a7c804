"""The attention backend interface: plan once a step and cache group, then run once a layer.

    plan = backend.plan(batch, kv_caches[0], num_heads=32)
    for kv_cache in kv_caches:  # the layers of one cache group
        ...  # project to qkv, then Ops.rotate_and_store
        backend.run(plan, qkv, kv_cache, out, scale=scale)

To add a backend, such as a vendor's library, subclass `AttentionBackend`, keep whatever the library prepares for a
step in a subclass of `AttentionPlan`, and construct the backend in the `Ops` class of its device. It must read
blocks in the layout in which that class's `rotate_and_store` writes them.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from shoal.kernels.types import ForwardBatch, HostLens, PagedKvCache

MAX_UNABSORBED_DIM = 256  # of an MLA query head, with its rotary part


class PlanKey(NamedTuple):
    """Everything about a layer that its attention plan depends on. Layers with equal keys can use one plan."""

    num_heads: int  # query heads
    value_dim: int  # of one head's output
    block_shape: tuple[int, ...]
    encoding: str
    window: int | None
    sinks: int
    block_table_address: int
    lengths_address: int | None


def plan_key(kv_cache: PagedKvCache, num_heads: int, value_dim: int | None = None) -> PlanKey:
    """The `PlanKey` of a layer, from the arguments of `AttentionBackend.plan`."""
    return PlanKey(
        num_heads,
        value_dim or kv_cache.head_dim,
        tuple(kv_cache.data.shape[1:]),
        kv_cache.encoding,
        kv_cache.window,
        kv_cache.sinks,
        kv_cache.block_table.data_ptr(),
        None if kv_cache.lengths is None else kv_cache.lengths.data_ptr(),
    )


class LongPrefill(NamedTuple):
    """A sequence with so many rows in a step that its keys and values are worth gathering for a fused kernel."""

    rows: slice
    seq_len: int


def can_unabsorb(qk_head_dim: int, value_dim: int) -> bool:
    """Whether `AttentionBackend.run_unabsorbed` takes an MLA layer whose heads have these sizes."""
    return value_dim <= qk_head_dim <= MAX_UNABSORBED_DIM


class LatentProjections(NamedTuple):
    """What turns an MLA layer's latents into each head's keys and values, and rotates its queries."""

    w_uk: Tensor  # [num_heads, latent_dim, nope_dim]
    w_uv: Tensor  # [num_heads, value_dim, latent_dim]
    rotary: Tensor  # as for `Ops.rotate_and_store`


@dataclass(frozen=True)
class AttentionPlan:
    """What an attention backend has prepared for one step of one cache group.

    A plan owns the memory that it fills, so the plans of several groups can be in use at the same time.
    """

    batch: ForwardBatch
    key: PlanKey
    long_prefills: tuple[LongPrefill, ...] = field(default=(), kw_only=True)  # none without `batch.host_lens`

    def other_rows(self) -> list[slice]:
        """The runs of rows that belong to no long prefill."""
        starts = [0, *(each.rows.stop for each in self.long_prefills)]
        stops = [*(each.rows.start for each in self.long_prefills), len(self.batch.positions)]
        return [slice(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]


PlanT = TypeVar("PlanT", bound=AttentionPlan)


class AttentionBackend(ABC, Generic[PlanT]):
    """Paged attention on one kind of device. `PagedKvCache` says which keys each query sees.

    `Ops.capture` must record `plan` together with the calls that use its result, so that a replay plans again. For
    that, a backend whose device captures graphs never reads a tensor's values on the host.
    """

    def tune(self, kv_cache: PagedKvCache, *, num_heads: int, value_dim: int | None = None, max_query_len: int) -> None:
        """Choose `min_fused_rows` for layers like this one. It may time kernels, so call it outside a capture."""

    def min_fused_rows(self, key: PlanKey) -> int | None:
        """How many rows make a sequence a long prefill in such a layer; or None if no sequence is one."""
        return None

    def plan(
        self,
        batch: ForwardBatch,
        kv_cache: PagedKvCache,
        *,
        num_heads: int,
        value_dim: int | None = None,
        min_fused_rows: int | None = None,
    ) -> PlanT:
        """Do the work that the layers of a cache group have in common, given any one layer's cache.

        It reads no keys or values, so it may come before they are stored. `value_dim` is for latent attention (MLA),
        where it is the latent's size without the rotary part. `min_fused_rows`, which is at least 2, overrides what
        `tune` chose, so that a check or a timing can take either path.
        """
        plan = self._plan(batch, kv_cache, plan_key(kv_cache, num_heads, value_dim))
        if batch.host_lens is not None and (min_rows := min_fused_rows or self.min_fused_rows(plan.key)):
            return replace(plan, long_prefills=self._long_prefills(batch.host_lens, kv_cache, min_rows))
        return plan

    def run(
        self,
        plan: PlanT,
        qkv: Tensor,
        kv_cache: PagedKvCache,
        out: Tensor,
        *,
        scale: float,
        bias: Tensor | None = None,
        sink_logits: Tensor | None = None,
    ) -> None:
        """One layer's attention. Each row of qkv starts with its queries, and out is [rows, num_heads * head_dim].

        bias is a relative position bias, [num_heads, 2 * max_distance + 1] float32. Its entry at
        max_distance + clamp(key position - query position, -max_distance, max_distance) is added to the scaled score.

        sink_logits is [num_heads] float32: learned attention sinks, as in gpt-oss. A head's logit joins the softmax as
        the scaled score of one more key, whose value is zero. They have nothing to do with `PagedKvCache.sinks`.
        """
        _check_plan(plan, plan_key(kv_cache, out.shape[1] // kv_cache.head_dim))
        self._run(plan, qkv, kv_cache, out, scale, bias, sink_logits)

    def run_latent(self, plan: PlanT, queries: Tensor, kv_cache: PagedKvCache, out: Tensor, *, scale: float) -> None:
        """One layer's latent attention (MLA, absorbed): a token's latent is its key, and the latent's start its value.

        queries is [rows, num_heads * head_dim], and out is [rows, num_heads * value_dim]. It leaves the plan's long
        prefills to `run_unabsorbed`.
        """
        num_heads = queries.shape[1] // kv_cache.head_dim
        _check_plan(plan, plan_key(kv_cache, num_heads, out.shape[1] // num_heads))
        self._run(plan, queries, kv_cache, out, scale, None, None)

    def run_unabsorbed(
        self,
        plan: PlanT,
        queries: Tensor,
        projections: LatentProjections,
        kv_cache: PagedKvCache,
        out: Tensor,
        *,
        scale: float,
    ) -> None:
        """Latent attention for the plan's long prefills, on each head's own keys and values.

        queries is [rows, num_heads * (nope_dim + rotary_dim)], and is rotated here, in place. out is
        [rows, num_heads * value_dim]. The sizes must pass `can_unabsorb`.
        """
        raise TypeError("this backend plans no long prefills")

    def _long_prefills(self, lens: HostLens, kv_cache: PagedKvCache, min_rows: int) -> tuple[LongPrefill, ...]:
        """Those of the sequences with at least `min_rows` rows that the backend can run by a fused kernel."""
        return ()

    @abstractmethod
    def _plan(self, batch: ForwardBatch, kv_cache: PagedKvCache, key: PlanKey) -> PlanT:
        """The backend's part of `plan`."""

    @abstractmethod
    def _run(
        self,
        plan: PlanT,
        queries: Tensor,
        kv_cache: PagedKvCache,
        out: Tensor,
        scale: float,
        bias: Tensor | None,
        sink_logits: Tensor | None,
    ) -> None:
        """The backend's part of `run` and, if `kv_cache.is_latent`, of `run_latent`. The plan fits the layer."""


def _check_plan(plan: AttentionPlan, layer: PlanKey) -> None:
    """Refuse another group's plan on every device: a CPU would not notice it, and a GPU would give wrong numbers."""
    if layer != plan.key:
        differing = [name for name, own, planned in zip(layer._fields, layer, plan.key, strict=True) if own != planned]
        raise ValueError(f"this attention plan was made for a layer with another {' and '.join(differing)}")
