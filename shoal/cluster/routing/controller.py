"""The controller actor: routes requests, and gathers every worker's load and KV events. Outputs bypass it.

The supervisor tells it who the workers are, and it learns all else from them, so a new one can take over at any time.
"""

import asyncio
import contextlib
import gc
import os
from dataclasses import asdict, replace
from typing import Any

import ray

from shoal.cluster.messages import RoutedDeployment, RoutingDecision, RoutingRequest, decode, encode
from shoal.cluster.routing.cache_map import CacheMap
from shoal.cluster.routing.event_buffer import EventBuffer
from shoal.cluster.routing.rates import Rates
from shoal.cluster.routing.report_reader import GatherClock, ReportReader
from shoal.cluster.routing.router import Router
from shoal.config import EngineConfig

_YOUNG_OBJECTS = 20_000  # between collections: nearly all belong to one call or report, and need none
_MAX_POLL_SECONDS = 5.0  # so that the calls of event readers that have disconnected do not pile up
_ATTACH_TIMEOUT_SECONDS = 3.0  # a worker whose snapshot takes longer gets requests before its cache is known


def _new_router(deployment: RoutedDeployment) -> Router:
    config, cache = deployment.config, deployment.config.kv_cache_config
    cache = cache if deployment.reuses_blocks else replace(cache, enable_block_reuse=False)
    cache_map = CacheMap(cache, deployment.namespace, deployment.specs)
    return Router(
        config.routing,
        0,
        cache_map,
        prefill_min_tokens=config.prefill_min_tokens,
        rates=Rates(config.peer_bytes_per_second),
        max_loras=config.max_loras,
        eviction_policy=config.eviction_policy,
    )


def _route(router: Router | None, request: RoutingRequest) -> RoutingDecision | None:
    if router is None:
        return None
    prompt = router.map.hash_prompt(request.tokens, request.salt, request.lora)
    rank = router.route(request.id, prompt, has_kv_source=request.has_kv_source)
    if rank is None:
        return None
    return rank, router.kv_source(request.id), router.eviction_hint(prompt, is_counted=request.has_kv_source)


class Controller:
    """The calls of the controller, around the `EventBuffer` and each deployment's `Router`."""

    def __init__(self, config: EngineConfig, epoch: int) -> None:
        """`epoch` counts earlier controllers."""
        self._epoch = epoch
        self._routers: dict[int, Router] = {}  # by deployment
        self._readers: dict[int, ReportReader] = {}  # by rank
        self._report_tasks: dict[int, asyncio.Task[None]] = {}  # by rank
        self._buffer = EventBuffer(config.kv_cache_config.event_buffer_max_size)
        self._clock = GatherClock(config.kv_cache_config.attention_dp_events_gather_period_ms / 1000)

    async def attach(self, deployments: list[RoutedDeployment]) -> None:
        """Set the workers to route to, and index the new ones' caches."""
        epochs = {rank: epoch for each in deployments for rank, epoch, *_ in each.workers}
        for rank, reader in list(self._readers.items()):
            if epochs.get(rank) != reader.epoch:
                self._report_tasks.pop(rank).cancel()
                reader.router.remove_rank(rank)
                del self._readers[rank]
        self._routers = {each.number: self._routers.get(each.number) or _new_router(each) for each in deployments}
        indexed = []
        for deployment in deployments:
            router = self._routers[deployment.number]
            router.map.namespace = deployment.namespace  # a weight update changes it; workers then remove their blocks
            for worker in deployment.workers:
                if (rank := worker[0]) not in self._readers:
                    reader = self._readers[rank] = ReportReader(worker, router, self._buffer, self._clock)
                    self._report_tasks[rank] = asyncio.create_task(reader.run(self._epoch))
                    indexed.append(reader.indexed)
        self._buffer.wake_readers()
        if indexed:
            await asyncio.wait(indexed, timeout=_ATTACH_TIMEOUT_SECONDS)

    async def route(self, data: bytes, unsent: list[str]) -> list[RoutingDecision | None]:
        """Route an encoded list of `RoutingRequest`. A decision is None if there is no worker.

        `unsent` has the ids of requests that were routed earlier but never submitted, so no worker will report them.
        """
        for router in self._routers.values():
            for request_id in unsent:
                router.ended(request_id)
        return [_route(self._routers.get(each.deployment), each) for each in decode(data, list[RoutingRequest])]

    async def read_events(self, cursor: int | None) -> bytes:
        """The encoded `EventSlice` after `cursor`. It is a long poll: with nothing new, it waits for a while."""
        if cursor == self._buffer.end:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_MAX_POLL_SECONDS):  # `wait_for` would start to wait an iteration late
                    await self._buffer.wait()
        return encode(replace(self._buffer.read(cursor), batch=self._clock.num_gathers))

    async def status(self) -> dict[str, Any]:
        """The controller's entry in the public status, and under "ranks" its additions to each worker's entry."""
        ranks = {rank: asdict(reader.stats()) for rank, reader in self._readers.items()}
        num_indexed = sum(len(router.map) for router in self._routers.values())
        own = {"pid": os.getpid(), "node": ray.util.get_node_ip_address(), "indexed_blocks": num_indexed}
        num_booked = sum(int(reader.router.loads.requests[rank]) for rank, reader in self._readers.items())
        return own | {"booked_requests": num_booked, "ranks": ranks}


class ControllerActor(Controller):
    """A `Controller` that has a process to itself, and so may tune the garbage collector."""

    def __init__(self, config: EngineConfig, epoch: int) -> None:
        super().__init__(config, epoch)
        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS)
