"""Worker slots: the places in the worker pool."""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from typing import Any

from shoal.cluster.messages import Failure
from shoal.cluster.supervision.deployment import Deployment
from shoal.cluster.supervision.worker_group import WorkerGroup
from shoal.cluster.supervision.worker_handle import WorkerHandle, WorkerState
from shoal.errors import ShoalError

_log = logging.getLogger("shoal")


@dataclass(eq=False)
class WorkerSlot:
    """A worker group's place in the pool, which outlives restarts: each replacement group takes over the slot."""

    group: WorkerGroup
    node_ids: list[str] = field(default_factory=list)  # one for each shard; kept until the next group is placed
    num_restarts: int = 0
    last_failure: str | None = None
    last_failure_time: float | None = None  # in Unix time
    retirement: asyncio.Event = field(default_factory=asyncio.Event)  # set by `start_retiring`
    finishes_requests: bool = False  # though it is retiring, its group serves until a stop is requested
    replaces: "WorkerSlot | None" = None  # a slot that retires when this one is ready, and so leaves it its cores
    # If there is one, it gets the error of the slot's first start, or None. After an error, the slot is removed.
    first_start: asyncio.Future[ShoalError | None] | None = None
    removed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def worker(self) -> WorkerHandle:
        """The group's first worker, which is its only one except under expert parallelism."""
        return self.group.workers[0]

    @property
    def deployment(self) -> Deployment:
        return self.worker.deployment

    @property
    def is_ready(self) -> bool:
        return self.group.state is WorkerState.READY

    @property
    def retiring(self) -> bool:
        """Whether the slot is removed when its group stops."""
        return self.retirement.is_set()

    def start_retiring(self) -> None:
        self.retirement.set()
        if self.is_ready:
            self.group.state = WorkerState.DRAINING

    def record_failure(self, group: WorkerGroup, reason: str) -> None:
        """Log the failure of this slot's current or earlier group, and keep it for the status."""
        self.last_failure, self.last_failure_time = f"epoch {group.workers[0].epoch}: {reason}", time.time()
        _log.error("Worker %s failed in %s", ", ".join(str(worker.rank) for worker in group.workers), self.last_failure)

    async def diagnose(self, group: WorkerGroup, failure: Failure) -> Failure:
        """Diagnose a group's failure, and correct the record if it turns out to be a crash."""
        diagnosed = await group.diagnose(failure)
        if diagnosed is not failure:
            self.record_failure(group, diagnosed.reason)
        return diagnosed

    async def status(self, worker: WorkerHandle, sample: dict[str, Any]) -> dict[str, Any]:
        """A worker's entry in the public status. One that has not loaded yet has the keys of `sample`, with zeros."""
        own = await worker.status() or _zeroed(sample)
        has_stopped = worker.state is WorkerState.DEAD
        # A retired worker has stopped serving while it hands over its blocks, but it has not died.
        state = WorkerState.DRAINING if has_stopped and self.retiring else worker.state
        return (
            {"rank": worker.rank, "epoch": worker.epoch, "state": state.value, "restarts": self.num_restarts}
            | {"last_failure": self.last_failure, "last_failure_time": self.last_failure_time}
            | {"prefills": worker.prefill_only, "weight_version": worker.deployment.weight_version, "stale": False}
            | own
            | ({"running": 0, "waiting": 0} if has_stopped else {})
        )


def _zeroed(status: dict[str, Any]) -> dict[str, Any]:
    """A worker's status with the same keys, and a zero or empty value for each."""
    return {key: _zeroed(value) if key == "cache" else type(value)() for key, value in status.items()}
