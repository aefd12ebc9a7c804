"""The controller actor: routes requests, and gathers every worker's load and KV events. Outputs bypass it.

The supervisor tells it who the workers are, and it learns all else from them, so a new one can take over at any time.
"""

import asyncio
import contextlib
import os
import time
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.exceptions import RayError

from shoal.cache.events import EventBatch, EventFollower
from shoal.cluster.messages import (
    GatheredEvents,
    Report,
    RoutedDeployment,
    RoutingDecision,
    RoutingRequest,
    decode,
    encode,
)
from shoal.cluster.routing.cache_map import CacheMap
from shoal.cluster.routing.event_buffer import EventBuffer
from shoal.cluster.routing.router import Router
from shoal.config import EngineConfig

_MAX_POLL_SECONDS = 5.0  # so that the calls of event readers that have disconnected do not pile up
_ATTACH_TIMEOUT_SECONDS = 3.0  # a worker whose snapshot takes longer gets requests before its cache is known


@dataclass
class _AttachedWorker:
    """A worker whose reports the controller is reading."""

    rank: int
    epoch: int
    actor: Any
    router: Router  # that of its deployment
    follower: EventFollower = field(default_factory=EventFollower)
    event_lag_ms: float = 0.0  # from the oldest item of its latest report to that report's being indexed


def _new_router(deployment: RoutedDeployment) -> Router:
    config, cache = deployment.config, deployment.config.kv_cache_config
    cache = cache if deployment.reuses_blocks else replace(cache, enable_block_reuse=False)
    cache_map = CacheMap(cache, deployment.namespace, deployment.specs)
    return Router(
        config.routing,
        0,
        cache_map,
        prefill_min_tokens=config.prefill_min_tokens,
        max_loras=config.max_loras,
        eviction_policy=config.eviction_policy,
    )


class Controller:
    """The Ray actor around the `EventBuffer` and each deployment's `Router`. `epoch` counts earlier controllers."""

    def __init__(self, config: EngineConfig, epoch: int) -> None:
        self._config = config
        self._epoch = epoch
        self._routers: dict[int, Router] = {}  # by deployment
        self._workers: dict[int, _AttachedWorker] = {}  # by rank
        self._report_tasks: dict[int, asyncio.Task[None]] = {}  # by rank
        self._buffer = EventBuffer(config.kv_cache_config.event_buffer_max_size)
        self._num_gathers = 0
        self._gather_due: asyncio.Future[int] | None = None
        self._readers_wakeup = asyncio.Event()

    async def attach(self, deployments: list[RoutedDeployment]) -> None:
        """Set the workers to route to, and index the new ones' caches."""
        epochs = {rank: epoch for each in deployments for rank, epoch, *_ in each.workers}
        for rank, worker in list(self._workers.items()):
            if epochs.get(rank) != worker.epoch:
                self._report_tasks.pop(rank).cancel()
                worker.router.remove_rank(rank)
                del self._workers[rank]
        self._routers = {each.number: self._routers.get(each.number) or _new_router(each) for each in deployments}
        indexed = []
        for deployment in deployments:
            router = self._routers[deployment.number]
            router.map.namespace = deployment.namespace  # a weight update changes it; workers then remove their blocks
            for rank, epoch, prefill_only, actor in deployment.workers:
                if rank not in self._workers:
                    worker = self._workers[rank] = _AttachedWorker(rank, epoch, actor, router)
                    router.add_rank(rank, prefill_only)
                    indexed.append(asyncio.get_running_loop().create_future())
                    self._report_tasks[rank] = asyncio.create_task(self._read_reports(worker, indexed[-1]))
        self._wake_readers()
        if indexed:
            await asyncio.wait(indexed, timeout=_ATTACH_TIMEOUT_SECONDS)

    async def route(self, data: bytes, unsent: list[str]) -> list[RoutingDecision | None]:
        """Route an encoded list of `RoutingRequest`. A decision is None if there is no worker.

        `unsent` has the ids of requests that were routed earlier but never submitted, so no worker will report them.
        """
        for router in self._routers.values():
            for request_id in unsent:
                router.ended(request_id)
        return list(map(self._route_one, decode(data, list[RoutingRequest])))

    def _route_one(self, request: RoutingRequest) -> RoutingDecision | None:
        if (router := self._routers.get(request.deployment)) is None:
            return None
        prompt = router.map.hash_prompt(request.tokens, request.salt, request.lora)
        rank = router.route(request.id, prompt, has_kv_source=request.has_kv_source)
        return None if rank is None else (rank, router.kv_source(request.id), router.eviction_hint(prompt))

    async def read_events(self, cursor: int | None) -> bytes:
        """The encoded `EventSlice` after `cursor`. It is a long poll: with nothing new, it waits for a while."""
        if cursor == self._buffer.end:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._readers_wakeup.wait(), _MAX_POLL_SECONDS)
        return encode(replace(self._buffer.read(cursor), batch=self._num_gathers))

    async def status(self) -> dict[str, Any]:
        """The controller's entry in the public status, and under "ranks" its additions to each worker's entry."""
        loads = {rank: worker.router.loads[rank] for rank, worker in self._workers.items()}
        ranks = {
            rank: {
                "predicted_cached_tokens": loads[rank].predicted_cached_tokens,
                "actual_cached_tokens": loads[rank].actual_cached_tokens,
                "event_lag_ms": worker.event_lag_ms,
            }
            for rank, worker in self._workers.items()
        }
        num_indexed = sum(len(router.map) for router in self._routers.values())
        own = {"pid": os.getpid(), "node": ray.util.get_node_ip_address(), "indexed_blocks": num_indexed}
        return own | {"booked_requests": sum(load.requests for load in loads.values()), "ranks": ranks}

    async def _read_reports(self, worker: _AttachedWorker, indexed: asyncio.Future[None]) -> None:
        """Index a worker's snapshot, resolve `indexed`, and then apply the worker's reports until it fails.

        Each worker has its own task and one report in flight, so a slow worker delays no other.
        """
        with contextlib.suppress(RayError):  # the supervisor sees the failure too, and calls `attach`
            data, request_ids = await worker.actor.attach.remote(self._epoch)
            snapshot = decode(data, EventBatch)
            await self._index_events(worker, snapshot)
            # Earlier events may have gone to a controller that died. An empty batch at the snapshot's position
            # shows the gap to any reader that lacks some of them.
            self._buffer_events(worker, self._num_gathers, EventBatch(snapshot.next_id, snapshot.next_id))
            for request_id in request_ids:
                worker.router.adopt(request_id, worker.rank)
            indexed.set_result(None)
            while True:
                await self._apply_report(worker, decode(await worker.actor.report.remote(self._epoch), Report))

    async def _apply_report(self, worker: _AttachedWorker, report: Report) -> None:
        """Wait for the end of the gather period, and then pass a report to the event buffer and the router."""
        received = time.monotonic()
        gather_number = await asyncio.shield(self._next_gather())
        if report.events.next_id > report.events.first_id:
            self._buffer_events(worker, gather_number, report.events)
        await self._index_events(worker, report.events)
        worker.event_lag_ms = 1000 * (report.age_seconds + time.monotonic() - received)
        worker.router.loads[worker.rank].adapters.reported = frozenset(report.loras)
        if report.pull_cost:
            worker.router.update_pull_cost(report.pull_cost)
        for request_id, cached_tokens in report.prefilled:
            worker.router.prefilled(request_id, cached_tokens)
        for request_id in report.ended:
            worker.router.ended(request_id)

    async def _index_events(self, worker: _AttachedWorker, batch: EventBatch) -> None:
        """Apply a worker's events to the cache map. If some are missing, apply a fresh snapshot instead."""
        events = worker.follower.accept(batch)
        if events is None:
            events = worker.follower.accept(decode(await worker.actor.snapshot.remote(), EventBatch))
        for event in events or ():
            worker.router.map.apply(worker.rank, event)

    def _next_gather(self) -> asyncio.Future[int]:
        """A future that is set when the current gather period ends, to that period's number.

        Reports wait for it, so that all workers' events are taken in together. No timer runs while none waits.
        """
        if self._gather_due is None or self._gather_due.done():
            loop = asyncio.get_running_loop()
            period = self._config.kv_cache_config.attention_dp_events_gather_period_ms / 1000
            self._num_gathers += 1
            self._gather_due = loop.create_future()
            loop.call_later(period - loop.time() % period, self._gather_due.set_result, self._num_gathers)
        return self._gather_due

    def _buffer_events(self, worker: _AttachedWorker, gather_number: int, batch: EventBatch) -> None:
        self._buffer.append(GatheredEvents(gather_number, worker.rank, worker.epoch, batch))
        self._wake_readers()

    def _wake_readers(self) -> None:
        """End the long polls that are waiting in `read_events`."""
        self._readers_wakeup.set()
        self._readers_wakeup = asyncio.Event()
