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
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from shoal.kernels.types import ForwardBatch, PagedKvCache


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


@dataclass(frozen=True)
class AttentionPlan:
    """What an attention backend has prepared for one step of one cache group.

    A plan owns the memory that it fills, so the plans of several groups can be in use at the same time.
    """

    batch: ForwardBatch
    key: PlanKey


PlanT = TypeVar("PlanT", bound=AttentionPlan)


class AttentionBackend(ABC, Generic[PlanT]):
    """Paged attention on one kind of device. `PagedKvCache` says which keys each query sees.

    `Ops.capture` must record `plan` together with the calls that use its result, so that a replay plans again. For
    that, a backend whose device captures graphs never reads a tensor's values on the host.
    """

    def plan(
        self, batch: ForwardBatch, kv_cache: PagedKvCache, *, num_heads: int, value_dim: int | None = None
    ) -> PlanT:
        """Do the work that the layers of a cache group have in common, given any one layer's cache.

        It reads no keys or values, so it may come before they are stored. `value_dim` is for latent attention (MLA),
        where it is the latent's size without the rotary part.
        """
        return self._plan(batch, kv_cache, plan_key(kv_cache, num_heads, value_dim))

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

        queries is [rows, num_heads * head_dim], and out is [rows, num_heads * value_dim].
        """
        num_heads = queries.shape[1] // kv_cache.head_dim
        _check_plan(plan, plan_key(kv_cache, num_heads, out.shape[1] // num_heads))
        self._run(plan, queries, kv_cache, out, scale, None, None)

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
