"""The supervisor: the owner of the cluster. It starts Ray, the controller and the workers, which all end with it."""

import asyncio
import os
from collections.abc import AsyncGenerator
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import count
from typing import Any

from shoal.cluster.autoscaling.autoscaler import Autoscaler, retire_unplaced_workers
from shoal.cluster.messages import GatheredEvents, RoutingRequest
from shoal.cluster.routing.controller_handle import ControllerHandle
from shoal.cluster.routing.event_reader import read_events
from shoal.cluster.routing.report_reader import RoutingStats
from shoal.cluster.runtime.ray_session import node_address, ray_session, uses_private_ray
from shoal.cluster.supervision.changed_files import file_versions, require_same_files
from shoal.cluster.supervision.deployment import Deployment, with_events_for_routing
from shoal.cluster.supervision.lora_registry import LoraRegistry, read_lora_modules
from shoal.cluster.supervision.request_tracker import RequestTracker
from shoal.cluster.supervision.rolling_upgrade import RollingUpgrade, RollRequest, require_not_rolling, rolling
from shoal.cluster.supervision.state import ClusterState
from shoal.cluster.supervision.worker_handle import WorkerHandle, WorkerState
from shoal.cluster.supervision.worker_pool import WorkerPool
from shoal.cluster.training.control import TrainingControl
from shoal.config import EngineConfig
from shoal.errors import ConfigError, RequestError
from shoal.request import EvictionHint, LoadLoraRequest, LoraRef
from shoal.tracing import start_tracer
from shoal.worker.loading.checkpoint import Checkpoint

# The routing figures in the status of a worker that the controller does not know.
_NO_ROUTING_STATS = asdict(RoutingStats())


class Supervisor:
    """Owns the cluster's actors, and offers their status, KV events, routing, scaling and rolling upgrades.

    The constructor blocks until the workers are ready. After that, use it only from the event loop that awaits `run`.
    """

    def __init__(
        self,
        cleanup: ExitStack,
        config: EngineConfig,
        checkpoint: Checkpoint,
        validated: Future[Any],
        *,
        is_restart: bool = False,
    ) -> None:
        """Start the cluster. Closing `cleanup` stops it.

        `validated` is the caller's own check of the model, which runs while the actors start. No weights are
        downloaded before it has a result, and its exception is raised here. If it `is_restart` of a cluster that has
        served, a disk tier or connector that cannot be opened does not stop it.
        """
        self.tracer = start_tracer(cleanup, config)
        adapters = read_lora_modules(config)
        is_private = uses_private_ray(config.ray_address)
        num_shards = (config.workers or config.fewest_workers) * config.tensor_parallel_size
        holds_weights = config.enable_weight_updates or config.enable_lora
        cleanup.enter_context(ray_session(config.ray_address, num_actors=num_shards + 1, holds_weights=holds_weights))
        self._is_private = is_private
        self._node = node_address()
        self._controller = ControllerHandle(cleanup, with_events_for_routing(config))
        self._pool = WorkerPool(cleanup, config, checkpoint, is_private, validated, is_restart=is_restart)
        self._loras = LoraRegistry(self._pool, adapters)
        self._training: TrainingControl | None = None
        self._tracker: RequestTracker | None = None  # set by `run`
        self._roll_tasks: set[asyncio.Task[None]] = set()
        self._upgrade: RollingUpgrade | None = None
        self._deployment_numbers = count(1)

    @property
    def state(self) -> ClusterState:
        """A snapshot of the cluster's state."""
        current, workers = self._pool.deployment, self._pool.workers()
        return ClusterState(
            deployment=current.id,
            config=current.config,
            checkpoint=current.checkpoint,
            model=current.model,
            namespace=current.namespace,
            weight_version=current.weight_version,
            is_rolling=self._pool.is_rolling or self._pool.is_mixed,
            target_workers=self._pool.target_size,
            num_workers=len(workers),
            # A worker with less memory may have lowered its default.
            capacity=sum((worker.info or current.model).max_num_seqs for worker in workers),
            has_ready_worker=bool(self._pool.ready_workers()),
            loras=self._loras.named,
        )

    @property
    def has_encoder(self) -> bool:
        return self._pool.deployment.model.has_encoder

    @property
    def weight_version(self) -> str:
        return self._pool.deployment.weight_version

    def follow_weights(self, weights: bytes, version: str) -> None:
        """Take over the weight version of an earlier supervisor's workers, if they had the same `weights`."""
        self._pool.deployment.follow_weights(weights, version)

    def ready_workers(self) -> list[WorkerHandle]:
        """The workers that take requests."""
        return self._pool.ready_workers()

    def training_control(self, cleanup: ExitStack, tracker: RequestTracker) -> TrainingControl:
        """Make the object through which a trainer updates and pauses this cluster. Call it once, before `run`."""
        self._training = TrainingControl(cleanup, self._pool, tracker)
        return self._training

    async def run(self, tracker: RequestTracker) -> None:
        """Keep the workers running until cancelled, and report their outputs and failures to `tracker`."""
        self._tracker = tracker
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._loras.run())
                tasks.create_task(Autoscaler(self._pool, tracker, self.scale).run())
                await self._pool.run(tracker)
        finally:
            for task in self._roll_tasks:
                task.cancel()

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
        require_not_rolling(self._pool)
        loads_files = not (self._training and self._training.num_updates)
        if loads_files and (drain is not None or workers > self._pool.target_size):
            await require_same_files(self._pool.deployment)
            require_not_rolling(self._pool)
        self._pool.scale(workers, drain)

    async def roll(self, request: RollRequest) -> None:
        """Replace every worker, one at a time. It runs to its end even if its caller has gone."""

        async def roll() -> None:
            with rolling(self._pool):
                await self._roll(request)

        task = asyncio.create_task(self._training.without_updates(roll) if self._training else roll())
        self._roll_tasks.add(task)
        task.add_done_callback(self._roll_tasks.discard)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.shield(task)

    async def _roll(self, request: RollRequest) -> None:
        if request.base != self._pool.deployment.id:
            raise RequestError("another roll has ended while this one was being checked: try again")
        assert self._tracker
        retire_unplaced_workers(self._pool)
        try:
            deployment = await asyncio.to_thread(self._new_deployment, request)
        except ConfigError as error:
            raise RequestError(str(error)) from None
        self._upgrade = RollingUpgrade(
            self._pool, deployment, self._tracker.finish_pinned, drains_first=request.drain_first
        )
        try:
            await self._upgrade.run()
        finally:
            self._upgrade = None

    def _new_deployment(self, request: RollRequest) -> Deployment:
        current, num_workers = self._pool.deployment, self._pool.target_size
        config = request.config
        for_actors = replace(with_events_for_routing(config), workers=num_workers)
        placement = current.placement.for_upgrade(for_actors, request.checkpoint)
        if self._is_private and config.load_format != "dummy":
            request.checkpoint.download_weights()  # download them before any worker is drained
        version = request.version or current.weight_version
        deployment = Deployment(next(self._deployment_numbers), config, request.checkpoint, placement, version)
        deployment.has_given_version, deployment.file_versions = (
            bool(request.version),
            file_versions(request.checkpoint),
        )
        return deployment

    async def route(
        self, requests: list[RoutingRequest], unsent: list[str]
    ) -> list[tuple[WorkerHandle, WorkerHandle | None, EvictionHint | None] | None]:
        """For each request, (its worker, a worker to pull its prefix from, a hint), or None to route it again.

        `unsent` has the ids that were routed earlier but never submitted. Make one call at a time, and call it now
        and then with no requests: that is how a lost controller is noticed and replaced.
        """
        workers = self._pool.ready_workers()
        ranks = [worker.rank for worker in workers]  # a roll may change one during the call
        decisions = await self._controller.route(workers, requests, unsent)
        alive: dict[int | None, WorkerHandle] = {
            rank: worker for rank, worker in zip(ranks, workers, strict=True) if worker.state is not WorkerState.DEAD
        }
        return [
            (alive[decision[0]], alive.get(decision[1]), decision[2]) if decision and decision[0] in alive else None
            for decision in decisions
        ]

    async def status(self) -> dict[str, Any]:
        """The cluster's entries in the public status."""
        controller, workers = await asyncio.gather(self._controller.status(), self._pool.status())
        routing_stats = controller.pop("ranks")
        process = {"pid": os.getpid(), "node": self._node}
        return {
            "supervisor": process,
            "front_ends": [process],  # a `SupervisorServer` lists its own in place of this
            "routing": self._pool.deployment.config.routing,
            "roll": self._upgrade.status() if self._upgrade else None,
            "controller": controller,
            "workers": [worker | routing_stats.get(worker["rank"], _NO_ROUTING_STATS) for worker in workers],
        }

    def events(self) -> AsyncGenerator[GatheredEvents]:
        """A new stream of every worker's KV events, which starts with a snapshot of each worker's cache."""
        if not self._pool.deployment.config.kv_cache_config.event_buffer_max_size:
            raise RequestError("KV events are off: set event_buffer_max_size above 0")
        return read_events(self._controller, self._pool.ready_workers)
