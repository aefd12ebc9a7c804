"""The supervisor: the owner of the cluster. It starts Ray, the controller and the workers, which all end with it."""

import asyncio
from collections.abc import AsyncGenerator
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from shoal.cluster.messages import GatheredEvents, RoutingRequest
from shoal.cluster.routing.controller_handle import ControllerHandle
from shoal.cluster.routing.event_reader import read_events
from shoal.cluster.runtime.placement import min_workers
from shoal.cluster.runtime.ray_session import ray_session, uses_private_ray
from shoal.cluster.supervision.lora_registry import LoraRegistry, read_lora_modules
from shoal.cluster.supervision.request_tracker import RequestTracker
from shoal.cluster.supervision.state import ClusterState
from shoal.cluster.supervision.worker_handle import WorkerHandle, WorkerState
from shoal.cluster.supervision.worker_pool import PoolListener, WorkerPool
from shoal.cluster.training.control import TrainingControl
from shoal.config import EngineConfig, KvCacheConfig
from shoal.errors import RequestError
from shoal.request import LoadLoraRequest, LoraRef
from shoal.worker.loading.checkpoint import Checkpoint

# The routing figures in the status of a worker that the controller does not know.
_NO_ROUTING_STATS = {"predicted_cached_tokens": 0, "actual_cached_tokens": 0, "event_lag_ms": 0.0}


def _with_events_for_routing(config: EngineConfig) -> EngineConfig:
    """The config for the actors. An event_buffer_max_size of 0 is for outside readers, and not for the router."""
    cache = config.kv_cache_config
    if cache.event_buffer_max_size or config.routing != "cache-aware":
        return config
    return replace(config, kv_cache_config=replace(cache, event_buffer_max_size=KvCacheConfig.event_buffer_max_size))


class Supervisor:
    """Owns the cluster's actors, and offers their status, KV events, routing and scaling. It keeps no requests.

    The constructor blocks until the workers are ready. After that, use it only from the event loop that awaits `run`.
    """

    def __init__(
        self, cleanup: ExitStack, config: EngineConfig, checkpoint: Checkpoint, validated: Future[Any]
    ) -> None:
        """Start the cluster. Closing `cleanup` stops it.

        `validated` is the caller's own check of the model, which runs while the actors start. No weights are
        downloaded before it has a result, and its exception is raised here.
        """
        adapters = read_lora_modules(config)
        is_private = uses_private_ray(config.ray_address)
        num_shards = (config.workers or min_workers(config)) * config.tensor_parallel_size
        holds_weights = config.enable_weight_updates or config.enable_lora
        cleanup.enter_context(ray_session(config.ray_address, num_actors=num_shards + 1, holds_weights=holds_weights))
        self._config = config
        self._checkpoint = checkpoint
        config = _with_events_for_routing(config)
        self._controller = ControllerHandle(cleanup, config)
        self._pool = WorkerPool(cleanup, config, checkpoint, is_private, validated)
        self._loras = LoraRegistry(config, self._pool, adapters)

    @property
    def state(self) -> ClusterState:
        """A snapshot of the cluster's state."""
        model, workers = self._pool.model, self._pool.workers()
        return ClusterState(
            model=model,
            num_workers=len(workers),
            # A worker with less memory may have lowered its default.
            capacity=sum((worker.info or model).max_num_seqs for worker in workers),
            has_ready_worker=bool(self._pool.ready_workers()),
            loras=self._loras.named,
        )

    @property
    def has_encoder(self) -> bool:
        return self._pool.model.has_encoder

    def ready_workers(self) -> list[WorkerHandle]:
        """The workers that take requests."""
        return self._pool.ready_workers()

    def training_control(self, cleanup: ExitStack, tracker: RequestTracker) -> TrainingControl:
        """Make the object through which a trainer updates and pauses this cluster. Call it once, before `run`."""
        return TrainingControl(cleanup, self._config, self._checkpoint, self._pool, tracker)

    async def run(self, listener: PoolListener) -> None:
        """Keep the workers running until cancelled, and report their outputs and failures to `listener`."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._loras.run())
            await self._pool.run(listener)

    async def load_lora_adapter(self, request: LoadLoraRequest) -> None:
        await self._loras.load(request)

    async def unload_lora_adapter(self, name: str) -> None:
        self._loras.unload(name)

    def acquire_lora(self, name: str) -> LoraRef:
        return self._loras.acquire(name)

    def release_lora(self, lora: LoraRef) -> None:
        self._loras.release(lora)

    async def scale(self, workers: int, drain: int | None = None) -> None:
        """Start or retire workers until there are `workers`, and retire the rank `drain`. It returns at once."""
        self._pool.scale(workers, drain)

    async def route(
        self, requests: list[RoutingRequest], unsent: list[str]
    ) -> list[tuple[WorkerHandle, WorkerHandle | None] | None]:
        """For each request, (its worker, a worker to pull its prefix from), or None if it must be routed again.

        `unsent` has the ids that were routed earlier but never submitted. Make one call at a time, and call it now
        and then with no requests: that is how a lost controller is noticed and replaced.
        """
        workers = self._pool.ready_workers()
        decisions = await self._controller.route(workers, self._pool.model, self._pool.namespace, requests, unsent)
        alive: dict[int | None, WorkerHandle] = {w.rank: w for w in workers if w.state is not WorkerState.DEAD}
        return [
            (alive[decision[0]], alive.get(decision[1])) if decision and decision[0] in alive else None
            for decision in decisions
        ]

    async def status(self) -> dict[str, Any]:
        """The cluster's entries in the public status."""
        controller, workers = await asyncio.gather(self._controller.status(), self._pool.status())
        routing_stats = controller.pop("ranks")
        return {
            "routing": self._config.routing,
            "controller": controller,
            "workers": [worker | routing_stats.get(worker["rank"], _NO_ROUTING_STATS) for worker in workers],
        }

    def events(self) -> AsyncGenerator[GatheredEvents]:
        """A new stream of every worker's KV events, which starts with a snapshot of each worker's cache."""
        if not self._config.kv_cache_config.event_buffer_max_size:
            raise RequestError("KV events are off: set event_buffer_max_size above 0")
        return read_events(self._controller, self._pool.ready_workers)
