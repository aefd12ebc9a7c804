"""Expert dispatch: takes each token to the workers that hold its experts, and combines what they return.

There is one dispatcher for each model, which all of its MoE layers call. Worker r holds the r-th run of `num_local`
experts.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shoal.kernels.device import GpuRuntime
from shoal.kernels.ops import Ops
from shoal.worker.distributed.groups import ProcessGroup

# `Ops.experts` on this worker's own experts, numbered from 0. It takes x, topk_ids, topk_weights, out and add.
LocalExperts = Callable[[Tensor, Tensor, Tensor, Tensor, bool], None]


class ExpertDispatcher:
    """The dispatcher of a worker that holds every expert. Those for expert parallelism override it."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group

    def plan(self, req_indices: Tensor, rows_by_worker: Sequence[int] | None) -> None:
        """Prepare for a forward pass, given its `ForwardBatch.req_indices`. None means that all have as many rows."""

    def __call__(
        self, experts: LocalExperts, num_local: int, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor, add: bool
    ) -> None:
        """out = (or with `add`, +=) the weighted sum of each token's experts' outputs. `ids` count over all workers."""
        experts(x, ids, weights, out, add)


class AllToAllDispatcher(ExpertDispatcher):
    """Sends a token to each of its experts, and gets each one's output back. For CPUs: the host reads the routing."""

    def __call__(
        self, experts: LocalExperts, num_local: int, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor, add: bool
    ) -> None:
        total = out.float() if add else torch.zeros_like(out, dtype=torch.float32)
        for output, weight in zip(self._outputs(experts, num_local, x, ids).unbind(1), weights.unbind(1), strict=True):
            total += output * weight[:, None]  # in order of expert id, whichever workers hold them
        out.copy_(total)

    def _outputs(self, experts: LocalExperts, num_local: int, x: Tensor, topk_ids: Tensor) -> Tensor:
        """The [num_tokens, top_k, hidden] outputs of each token's experts."""
        group, expert_ids = self._group, topk_ids.flatten()
        order = expert_ids.argsort()  # by expert, and so by worker
        counts_out = expert_ids.bincount(minlength=group.size * num_local).view(group.size, num_local)
        counts_in = group.all_to_all(counts_out, [1] * group.size, [1] * group.size)
        send_sizes, receive_sizes = counts_out.sum(1).tolist(), counts_in.sum(1).tolist()
        received = group.all_to_all(x[order // topk_ids.shape[1]], send_sizes, receive_sizes)
        outputs = torch.empty_like(received)
        if len(received):
            local_ids = torch.arange(num_local, dtype=torch.int32, device=x.device).repeat(group.size)
            local_ids = local_ids.repeat_interleave(counts_in.flatten())[:, None]
            experts(received, local_ids, torch.ones_like(local_ids, dtype=torch.float32), outputs, False)
        return group.all_to_all(outputs, receive_sizes, send_sizes)[order.argsort()].view(*topk_ids.shape, -1)


class AllGatherDispatcher(ExpertDispatcher):
    """Sends every token to every worker, which returns the weighted sum over those of its experts that it holds.

    No size depends on the routing, so the host never waits for the GPU, and a graph can hold the collectives. If it is
    `exact`, a token's sums are added in the order of the workers, so its bits do not depend on the batch.
    """

    def __init__(self, group: ProcessGroup, *, exact: bool) -> None:
        super().__init__(group)
        self._exact = exact

    def plan(self, req_indices: Tensor, rows_by_worker: Sequence[int] | None) -> None:
        self._req_indices = req_indices
        self._own_rows = [len(req_indices)] * self._group.size
        self._all_rows = self._own_rows if rows_by_worker is None else list(rows_by_worker)

    def __call__(
        self, experts: LocalExperts, num_local: int, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor, add: bool
    ) -> None:
        group = self._group
        ids = ids.masked_fill(self._req_indices[:, None] < 0, -1)  # no expert computes a padding row
        all_ids, all_weights = self._gather(torch.cat((ids, weights.view(torch.int32)), dim=1)).chunk(2, dim=1)
        local_ids = all_ids - group.rank * num_local
        local_ids.masked_fill_((local_ids < 0) | (local_ids >= num_local), -1)
        all_x = self._gather(x)
        experts(all_x, local_ids, all_weights.contiguous().view(torch.float32), sums := torch.empty_like(all_x), False)

        terms = group.all_to_all(sums, self._all_rows, self._own_rows).unflatten(0, (group.size, -1))
        total = out.float() if add else torch.zeros_like(out, dtype=torch.float32)
        for term in terms.unbind() if self._exact else [terms.sum(0, dtype=torch.float32)]:
            total += term
        out.copy_(total)

    def _gather(self, x: Tensor) -> Tensor:
        """All workers' rows, in order of rank."""
        if len(set(self._all_rows)) == 1:
            return self._group.all_gather(x).flatten(0, 1)
        return self._group.all_to_all(x.repeat(self._group.size, 1), self._own_rows, self._all_rows)


def expert_dispatcher(group: ProcessGroup, ops: Ops) -> ExpertDispatcher:
    """The dispatcher for the workers of an expert-parallel group, on that backend."""
    if group.size == 1:
        return ExpertDispatcher(group)
    if isinstance(ops.runtime, GpuRuntime):
        return AllGatherDispatcher(group, exact=ops.exact)
    return AllToAllDispatcher(group)
