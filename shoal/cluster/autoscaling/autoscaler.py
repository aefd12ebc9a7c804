"""The autoscaler: samples a worker pool's load, and scales the pool as the policy decides.

It never calls Ray's autoscaler. A new worker's actors are pending until a node has room for them, which Ray's
autoscaler takes as demand; and a node whose last worker has left is idle, so Ray's autoscaler removes it.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from shoal.cluster.autoscaling.policy import SAMPLE_PERIOD_SECONDS, AutoscalingPolicy, LoadSample, requests_to_move
from shoal.cluster.supervision.deployment import Deployment
from shoal.cluster.supervision.request_tracker import RequestTracker
from shoal.cluster.supervision.worker_handle import WorkerHandle, WorkerState
from shoal.cluster.supervision.worker_pool import MAX_FAILED_STARTS, WorkerPool
from shoal.errors import RequestError

_log = logging.getLogger("shoal")


class Autoscaler:
    """Scales `pool` while its deployment has `max_workers`.

    `scale` is the call behind `shoal scale`. It holds still during a rolling upgrade, and while the tracker holds
    requests back for a pause, a sleep or a weight update.
    """

    def __init__(self, pool: WorkerPool, tracker: RequestTracker, scale: Callable[[int], Awaitable[None]]) -> None:
        self._pool = pool
        self._tracker = tracker
        self._scale = scale
        self._policy: tuple[Deployment, AutoscalingPolicy] | None = None  # what it measured holds for no other model
        self._counted = time.monotonic(), 0  # when the tracker's `num_computed_tokens` was last read, and its value
        self._known_ready = set(pool.ready_workers())
        self._seconds_without_node = 0.0
        self._last_refusal = ""

    async def run(self) -> None:
        while True:
            await asyncio.sleep(SAMPLE_PERIOD_SECONDS)
            await self.take_sample()

    async def take_sample(self) -> None:
        """Give the policy one sample of the load, and act on its decision."""
        if not (deployment := self._pool.deployment).config.max_workers:
            return
        self._fail_requests_without_node()
        if not self._policy or self._policy[0] is not deployment:
            self._policy = deployment, AutoscalingPolicy(deployment.config)
        policy, workers = self._policy[1], self._decode_workers()
        ready = [worker for worker in workers if worker.state is WorkerState.READY]
        statuses = await asyncio.gather(*(worker.status() for worker in ready))
        tokens_per_second = self._tokens_per_second()
        if self._pool.is_rolling or self._tracker.is_holding or workers != self._decode_workers():
            policy.restart_delays()
            return
        loads = [(status["running"], status["waiting"]) for status in statuses]
        if not self._known_ready.issuperset(ready):
            for worker, number in zip(ready, requests_to_move(loads), strict=True):
                self._tracker.route_waiting_again(worker, number)
        self._known_ready = set(ready)
        running, waiting = sum(load[0] for load in loads), sum(load[1] for load in loads)
        max_num_seqs = deployment.model.max_num_seqs
        if change := policy.decide(
            LoadSample(len(workers), len(ready), running, waiting, tokens_per_second, max_num_seqs)
        ):
            current = self._pool.target_size
            await self._apply(current, current + change, f"{running} request(s) running and {waiting} waiting")

    def _decode_workers(self) -> list[WorkerHandle]:
        return [slot.worker for slot in self._pool.slots if not (slot.retiring or slot.worker.prefill_only)]

    def _tokens_per_second(self) -> float:
        """The decode workers' throughput since the previous call."""
        (then, before), self._counted = self._counted, (time.monotonic(), self._tracker.num_computed_tokens)
        return (self._counted[1] - before) / (self._counted[0] - then)

    async def _apply(self, current: int, target: int, load: str) -> None:
        try:
            await self._scale(target)
        except RequestError as error:
            if str(error) != self._last_refusal:
                _log.error("Autoscaling cannot go from %d to %d workers: %s", current, target, error)
            self._last_refusal = str(error)
        else:
            _log.info("Autoscaling from %d to %d workers, with %s", current, target, load)
            self._last_refusal = ""

    def _fail_requests_without_node(self) -> None:
        """While no worker has a node, fail the open requests as often as a fixed pool would. The workers wait on."""
        if any(worker.is_placed for worker in self._pool.workers()):
            self._seconds_without_node = 0.0
            return
        self._seconds_without_node += SAMPLE_PERIOD_SECONDS
        if self._seconds_without_node >= (limit := MAX_FAILED_STARTS * self._pool.deployment.config.placement_timeout):
            self._seconds_without_node = 0.0
            self._tracker.on_unavailable(f"no worker is left, and Ray has found no node for a new one in {limit:g} s")


def retire_unplaced_workers(pool: WorkerPool) -> None:
    """Give up the added workers that still wait for a node. A rolling upgrade would fail for want of room for them."""
    config = pool.deployment.config
    unplaced = [slot for slot in pool.slots if not (slot.retiring or slot.worker.prefill_only or slot.worker.is_placed)]
    if config.max_workers and unplaced:
        pool.scale(max(config.fewest_workers, pool.target_size - len(unplaced)))
