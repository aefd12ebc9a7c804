"""Creating the worker actors where there is room for them, and loading the same model on each."""

import logging
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shoal._fields import format_size
from shoal.cluster.messages import NodeInfo, WorkerInfo
from shoal.cluster.supervision.worker_group import WorkerGroup
from shoal.cluster.supervision.worker_handle import Process, WorkerHandle
from shoal.cluster.worker_actor.actor import WorkerActor
from shoal.config import EngineConfig
from shoal.errors import ConfigError, EngineError, ShoalError
from shoal.kernels import NO_CPU_KERNELS
from shoal.worker.distributed.parallel_config import ParallelConfig
from shoal.worker.loading.checkpoint import Checkpoint

_log = logging.getLogger("shoal")
_REMINDER_SECONDS = 10.0
_LEAST_BUNDLE = 0.001  # Ray refuses an empty one


def create_actor(cleanup: ExitStack, kind: type, *arguments: object, **options: Any) -> Any:
    # Readers' long polls must not use up the calls that an async actor takes at once.
    actor: Any = ray.remote(kind).options(max_concurrency=100_000, **options).remote(*arguments)
    cleanup.callback(lambda: ray.is_initialized() and ray.kill(actor))
    return actor


def least_workers(config: EngineConfig) -> int:
    return 2 if config.expert_parallel else config.prefill_workers + 1


class Placement:
    """What a worker asks of Ray. GPUs are counted across the cluster: the node that runs this may have none."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, private: bool) -> None:
        self._config = config
        self._checkpoint = checkpoint
        self._private = private
        self._shards = config.tensor_parallel_size
        self._gpus = int(ray.cluster_resources().get("GPU", 0))
        self._device = config.device if config.device != "auto" else "cuda" if self._gpus else "cpu"
        least = least_workers(config)
        if self._device == "cuda":
            self.count = config.workers or max(least, int(ray.available_resources().get("GPU", 0)) // self._shards)
            self._resource, self._each, self._options = "GPU", 1, dict[str, Any](num_gpus=1, num_cpus=0)
        else:
            self.count = config.workers or least
            self._resource, self._each = "CPU", 0 if private else config.cpu_threads or 1
            self._options = {"num_cpus": self._each, "scheduling_strategy": "SPREAD"}
        self.check(self.count)

    def check(self, count: int) -> None:
        """A private Ray never grows, so there is no use in waiting for more GPUs."""
        if self._private and self._device == "cuda" and count * self._shards > self._gpus:
            most, each = self._gpus // self._shards, "a GPU" if self._shards == 1 else f"{self._shards} GPUs"
            advice = f"set workers to {most} or fewer" if most else "lower tensor_parallel_size"
            advice = advice if self._gpus else "set device to cpu"
            raise ConfigError(f"{count} worker(s) need {each} each, but this machine has {self._gpus}: {advice}")

    def create(self, team: WorkerGroup) -> None:
        for number, member in enumerate(team.members):
            for shard, place in enumerate(self._places(team.cleanup)):
                parallel = ParallelConfig(shard, self._shards, number, len(team.members))
                arguments = (self._config, self._checkpoint, self._device, parallel)
                options = self._options | place | {"name": None if shard else member.name}
                member.processes.append(Process(create_actor(team.cleanup, WorkerActor, *arguments, **options)))

    def _places(self, cleanup: ExitStack) -> list[dict[str, Any]]:
        """A rank's shards talk at every layer, so they are packed on as few nodes as will hold them."""
        if self._shards == 1:
            return [{}]
        group = placement_group([{self._resource: self._each or _LEAST_BUNDLE}] * self._shards, "PACK")
        cleanup.callback(lambda: ray.is_initialized() and remove_placement_group(group))
        return [
            {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, shard)} for shard in range(self._shards)
        ]

    def has_spare_room(self) -> bool:
        return not self._each or ray.available_resources().get(self._resource, 0) >= self._each * self._shards

    def needs(self) -> str:
        if not self._each:
            return ""
        total, free = (
            int(pool.get(self._resource, 0)) for pool in (ray.cluster_resources(), ray.available_resources())
        )
        return (
            f". Each needs {self._each * self._shards} {self._resource}; the cluster has {total}, of which {free} free"
        )

    def wait(self, processes: Sequence[Process]) -> list[NodeInfo]:
        nodes, timeout = [process.actor.node.remote() for process in processes], self._config.placement_timeout
        deadline = time.monotonic() + timeout
        while True:
            patience = min(_REMINDER_SECONDS, max(0, deadline - time.monotonic()))
            placed, pending = ray.wait(nodes, num_returns=len(nodes), timeout=patience)
            if not pending:
                return results(nodes)
            started = len(placed) // self._shards
            state = f"{started} of {len(nodes) // self._shards} worker(s) have started{self.needs()}"
            if time.monotonic() >= deadline:
                fewer = f"set workers to {started}, " if started else ""
                raise ConfigError(f"after {timeout:g} s, {state}: {fewer}add nodes, or raise placement_timeout")
            _log.info("Waiting: %s", state)


def start_loading(config: EngineConfig, team: WorkerGroup, neighbours: Counter[str]) -> list[Any]:
    """The processes on one node split its cores and its memory, as measured before any of them loaded."""
    host_pool, calls = config.kv_cache_config.host_cache_size or 0, []
    actors, secret = [process.actor for process in team.processes], secrets.token_bytes()
    for process in team.processes:
        assert process.node
        node, sharing = process.node, neighbours[process.node.id]
        if host_pool * sharing >= node.free_memory:
            raise ConfigError(
                f"{sharing} host pool(s) of {format_size(host_pool)} exceed the {format_size(node.free_memory)} "
                f"that node {node.address} can give: set host_cache_size to "
                f"{format_size(node.free_memory / sharing / 2)}, say"
            )
        threads = config.cpu_threads or max(1, node.cores // sharing)
        calls.append(process.actor.load.remote(threads, node.free_memory // sharing, actors, secret))
    return calls


def load_workers(config: EngineConfig, teams: Sequence[WorkerGroup]) -> list[WorkerInfo]:
    neighbours = Counter(process.node.id for team in teams for process in team.processes if process.node)
    infos: list[WorkerInfo] = results([call for team in teams for call in start_loading(config, team, neighbours)])
    size = len(infos) // len(teams)
    for number, team in enumerate(teams):
        accept(team, infos[number * size : (number + 1) * size], infos[0])
    if any(info.kernels == "reference" for info in infos):
        _log.warning("Using the slow reference ops, without exact mode: %s.", NO_CPU_KERNELS)
    return infos


def accept(team: WorkerGroup, infos: Sequence[WorkerInfo], first: WorkerInfo) -> None:
    """It is ready, unless one of its processes has loaded another model than the first."""
    loaded = list(zip(((m, process) for m in team.members for process in m.processes), infos, strict=True))
    for (member, process), info in loaded:
        assert process.node
        _refuse_if_different(member.rank, info, first, process.node)
    for (member, process), info in loaded:
        process.info = info
        if process is member.processes[0]:
            _log.info("Worker %s", _describe(member, info))
    team.state = "ready"


def _describe(member: WorkerHandle, info: WorkerInfo) -> str:
    epoch = f" (epoch {member.epoch})" if member.epoch else ""
    nodes = " and ".join(dict.fromkeys(process.node.address for process in member.processes if process.node))
    each = f", each of {len(member.processes)} shards" if len(member.processes) > 1 else ""
    mode = "exact" if info.exact else "not exact"
    return f"{member.rank}{epoch} on {nodes}, {info.kernels} kernels, {mode}{each}: {info.plan}"


def _refuse_if_different(rank: int, info: WorkerInfo, first: WorkerInfo, node: NodeInfo) -> None:
    if info.weights != first.weights:
        raise ConfigError(
            f"worker {rank} on {node.address} found other weights or another config than the first: "
            "give every node the same files"
        )
    if info.namespace != first.namespace:
        raise ConfigError(
            f"worker {rank} on {node.address} runs {info.kernels} kernels and the first {first.kernels} ones, and "
            "only one is exact: install Shoal alike on every node, or turn exact off"
        )


def as_own_error(error: ray.exceptions.RayError) -> ShoalError:
    cause = getattr(error, "cause", None)
    return cause if isinstance(cause, ShoalError) else EngineError(f"a worker failed to start: {error}")


def results(calls: list[Any]) -> list[Any]:
    try:
        return list(ray.get(calls))
    except ray.exceptions.RayError as error:
        raise as_own_error(error) from None
