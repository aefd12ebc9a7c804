"""The scaling policy: which workers to retire, and how many to add, to reach a given number."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from shoal.cluster.supervision.worker_handle import WorkerHandle, WorkerState
from shoal.config import EngineConfig
from shoal.errors import RequestError

_MAX_WORKERS = 4096


@dataclass(frozen=True)
class ScalingPlan:
    """The changes that bring a worker pool to a new size."""

    retire: list[int]  # ranks
    add: list[bool]  # for each new worker, whether it is prefill-only


def plan_scaling(config: EngineConfig, current: Sequence[WorkerHandle], target: int, drain: int | None) -> ScalingPlan:
    """Plan how to get from the `current` workers, in order of rank, to `target` workers. Raises RequestError.

    The rank `drain` is always retired. If more must go, decode workers go before prefill workers; among those, the
    ones that are not ready go first, and then the highest ranks. The number of prefill workers stays as configured.

    With autoscaling, workers on the nodes that have the fewest go before the highest ranks, so that nodes fall idle.
    """
    num_prefill = config.prefill_workers
    if config.expert_parallel:
        raise RequestError("these workers divide the experts among them, so their number is fixed at start")
    if not num_prefill < target <= _MAX_WORKERS:
        raise RequestError(f"the number of workers must be from {num_prefill + 1} to {_MAX_WORKERS}, not {target}")
    if config.max_workers and not config.fewest_workers <= target <= config.max_workers:
        raise RequestError(
            f"autoscaling keeps from {config.fewest_workers} to {config.max_workers} workers, not {target}"
        )
    ranks = [worker.rank for worker in current]
    if drain is not None and drain not in ranks:
        raise RequestError(f"there is no rank {drain} to drain: the ranks are {', '.join(map(str, ranks))}")
    candidates = [worker for worker in current if worker.rank != drain]
    if config.max_workers:
        candidates = _fullest_nodes_first(candidates)
    candidates.sort(key=lambda worker: (not worker.prefill_only, worker.state is not WorkerState.READY))
    num_missing_prefill = num_prefill - sum(worker.prefill_only for worker in candidates)
    kept = {worker.rank for worker in candidates[: target - num_missing_prefill]}
    return ScalingPlan(
        retire=[rank for rank in ranks if rank not in kept],
        add=[index < num_missing_prefill for index in range(target - len(kept))],
    )


def _fullest_nodes_first(workers: Sequence[WorkerHandle]) -> list[WorkerHandle]:
    """The workers, grouped by their leaders' nodes. Those that have no node yet come last."""
    nodes = {worker: node.id for worker in workers if worker.shards and (node := worker.shards[0].node)}
    places = {node_id: place for place, (node_id, _) in enumerate(Counter(nodes.values()).most_common())}
    return sorted(workers, key=lambda worker: places[nodes[worker]] if worker in nodes else len(places))
