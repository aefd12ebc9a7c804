"""Placement: the resources that workers ask of Ray, and the creation of their actors."""

import logging
import time
from contextlib import ExitStack
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shoal.cluster.runtime.bundles import CallersPlacementGroup, WorkerBundles
from shoal.cluster.worker_actor.actor import WorkerActor
from shoal.config import EngineConfig
from shoal.errors import ConfigError
from shoal.worker.distributed.parallel_config import ParallelConfig
from shoal.worker.loading.checkpoint import Checkpoint

_log = logging.getLogger("shoal")
_PROGRESS_LOG_SECONDS = 10.0
_MIN_BUNDLE_SIZE = 0.001  # Ray refuses an empty bundle


def create_actor(cleanup: ExitStack, actor_class: type, *arguments: object, **options: Any) -> Any:
    """Create an async actor with the given Ray options, and return its handle. Closing `cleanup` kills it."""
    # By default an async actor takes 1,000 calls at once, which event readers' long polls could use up.
    actor: Any = ray.remote(actor_class).options(max_concurrency=100_000, **options).remote(*arguments)
    cleanup.callback(lambda: ray.is_initialized() and ray.kill(actor))
    return actor


class Placement:
    """Chooses the device and the initial number of workers, and creates actors with the resources that they need.

    GPUs are counted across the whole cluster, since the node that runs the front end may have none. With a
    `placement_group`, only its bundles count.
    """

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, is_private: bool) -> None:
        self._config = config
        self._checkpoint = checkpoint
        self._is_private = is_private
        self._tp_size = config.tensor_parallel_size
        self._num_gpus = int(ray.cluster_resources().get("GPU", 0))
        callers = CallersPlacementGroup(config) if config.placement_group else None
        has_gpus = callers.has_gpus if callers else self._num_gpus > 0
        self._device = "cuda" if config.needs_gpu or (config.device == "auto" and has_gpus) else "cpu"
        default_workers = 0
        if self._device == "cuda":
            self._resource, self._per_shard = "GPU", config.gpus_per_worker or 1
            self._actor_options: dict[str, Any] = {"num_gpus": self._per_shard, "num_cpus": 0}
            if self._per_shard == 1:  # Ray packs fractions on one GPU, so their number says nothing of how many to use
                default_workers = int(ray.available_resources().get("GPU", 0)) // self._tp_size
        else:
            # On a private Ray nothing competes for CPUs, so the actors reserve none.
            self._resource, self._per_shard = "CPU", 0 if is_private and not callers else config.cpu_threads or 1
            self._actor_options = {"num_cpus": self._per_shard, "scheduling_strategy": "SPREAD"}
        self._bundles = WorkerBundles(callers, config, self._resource, self._per_shard) if callers else None
        default_workers = self._bundles.max_workers if self._bundles else default_workers
        self.num_workers = config.workers or max(config.fewest_workers, 0 if config.max_workers else default_workers)
        self.check_fits(self.num_workers)
        try:
            self.check_fits(config.max_workers or 0)
        except ConfigError as error:
            raise ConfigError(f"max_workers is too high: {error}") from None
        self._check_gpus_apart()

    def for_upgrade(self, config: EngineConfig, checkpoint: Checkpoint) -> "Placement":
        """The placement of the workers that replace these. The two share any placement group's bundles."""
        placement = Placement(config, checkpoint, self._is_private)
        placement._bundles = self._bundles
        return placement

    def _check_gpus_apart(self) -> None:
        """Refuse fractions that Ray might put on one GPU, if their processes share a collective: NCCL would fail."""
        has_collectives = self._tp_size > 1 or self._config.expert_parallel
        if self._device == "cpu" or self._per_shard > 0.5 or not has_collectives:
            return
        if not (self._bundles and self._bundles.keeps_gpus_apart(across_workers=self._config.expert_parallel)):
            raise ConfigError(
                f"with gpus_per_worker {self._per_shard:g}, Ray may put two shards of a model on one GPU, which NCCL "
                "refuses: give a placement_group in which each has a bundle of its own, with a whole GPU"
            )

    def check_fits(self, num_workers: int) -> None:
        """Raise ConfigError if a placement group or a private Ray is too small. Any other cluster may yet grow."""
        if self._bundles:
            self._bundles.check_fits(num_workers)
        elif self._is_private and self._device == "cuda":
            if num_workers <= (most := self._num_gpus * int(1 / self._per_shard) // self._tp_size):
                return
            each = "a GPU" if (needed := self._per_shard * self._tp_size) == 1 else f"{needed:g} GPUs"
            advice = f"set workers to {most} or fewer" if most else "lower tensor_parallel_size"
            advice = advice if self._num_gpus else "check that the GPU's driver is found, or set device to cpu"
            raise ConfigError(
                f"{num_workers} worker(s) need {each} each, but this machine has {self._num_gpus}: {advice}"
            )

    async def wait_for_bundles(self) -> None:
        """Return when `create_actors` can be called. Raises ConfigError if the placement group is gone."""
        if self._bundles:
            await self._bundles.wait_until_free()

    def create_actors(self, cleanup: ExitStack, name: str, ep_rank: int, ep_size: int) -> list[Any]:
        """Create one worker's actors, one for each shard. The first, the leader, is registered under `name`."""
        actors = []
        for tp_rank, scheduling in enumerate(self._scheduling_options(cleanup)):
            parallel = ParallelConfig(tp_rank, self._tp_size, ep_rank, ep_size)
            arguments = (self._config, self._checkpoint, self._device, parallel)
            options = self._actor_options | scheduling | {"name": None if tp_rank else name}
            actors.append(create_actor(cleanup, WorkerActor, *arguments, **options))
        return actors

    def _scheduling_options(self, cleanup: ExitStack) -> list[dict[str, Any]]:
        """Each shard's actor options. Shards communicate at every layer, so they are packed on the fewest nodes."""
        if self._bundles:
            return [{"scheduling_strategy": strategy} for strategy in self._bundles.take(cleanup)]
        if self._tp_size == 1:
            return [{}]
        bundles = placement_group([{self._resource: self._per_shard or _MIN_BUNDLE_SIZE}] * self._tp_size, "PACK")
        cleanup.callback(lambda: ray.is_initialized() and remove_placement_group(bundles))
        return [{"scheduling_strategy": PlacementGroupSchedulingStrategy(bundles, i)} for i in range(self._tp_size)]

    def has_spare_room(self) -> bool:
        """Whether the cluster has the free resources for one more worker."""
        if self._bundles:
            return self._bundles.has_free
        needed = self._per_shard * self._tp_size
        return not needed or ray.available_resources().get(self._resource, 0) >= needed

    def describe_resources(self) -> str:
        """A sentence to append to a message, on what a worker needs and the cluster has. Empty if it needs nothing."""
        if self._bundles:
            return f". {self._bundles.describe()}"
        if not (needed := self._per_shard * self._tp_size):
            return ""
        total = int(ray.cluster_resources().get(self._resource, 0))
        free = ray.available_resources().get(self._resource, 0)
        return f". Each needs {needed:g} {self._resource}; the cluster has {total}, of which {free:g} free"

    def wait_until_placed(self, calls: list[Any]) -> None:
        """Block until the first call to each shard has ended. Raises ConfigError after `placement_timeout`."""
        timeout = self._config.placement_timeout
        deadline = time.monotonic() + timeout
        while True:
            seconds = min(_PROGRESS_LOG_SECONDS, max(0, deadline - time.monotonic()))
            placed, pending = ray.wait(calls, num_returns=len(calls), timeout=seconds)
            if not pending:
                return
            started = len(placed) // self._tp_size
            progress = f"{started} of {len(calls) // self._tp_size} worker(s) have started{self.describe_resources()}"
            if time.monotonic() >= deadline:
                fewer = f"set workers to {started}, " if started else ""
                room = "make room in the group" if self._bundles else "add nodes"
                raise ConfigError(f"after {timeout:g} s, {progress}: {fewer}{room}, or raise placement_timeout")
            _log.info("Waiting: %s", progress)
