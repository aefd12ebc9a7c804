"""Creating the worker actors where there is room for them, and loading the same model on each."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import ray

from shoal._fields import format_size
from shoal.cluster.messages import NodeInfo, WorkerInfo
from shoal.cluster.worker_actor import WorkerActor
from shoal.config import EngineConfig
from shoal.errors import ConfigError, EngineError, ShoalError
from shoal.kernels import NO_CPU_KERNELS
from shoal.worker.checkpoint import Checkpoint

_log = logging.getLogger("shoal")
_REMINDER_SECONDS = 10.0


def create_actor(cleanup: ExitStack, kind: type, *arguments: object, **options: Any) -> Any:
    # Readers' long polls must not use up the calls that an async actor takes at once.
    actor: Any = ray.remote(kind).options(max_concurrency=100_000, **options).remote(*arguments)
    cleanup.callback(lambda: ray.is_initialized() and ray.kill(actor))
    return actor


class Placement:
    """What a worker asks of Ray. GPUs are counted across the cluster: the node that runs this may have none."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, private: bool) -> None:
        self._config = config
        self._checkpoint = checkpoint
        self._private = private
        self._gpus = int(ray.cluster_resources().get("GPU", 0))
        self._device = config.device if config.device != "auto" else "cuda" if self._gpus else "cpu"
        if self._device == "cuda":
            self.count = config.workers or max(1, int(ray.available_resources().get("GPU", 0)))
            self._resource, self._each, self._options = "GPU", 1, dict[str, Any](num_gpus=1, num_cpus=0)
        else:
            self.count = config.workers or 1
            self._resource, self._each = "CPU", 0 if private else config.cpu_threads or 1
            self._options = {"num_cpus": self._each, "scheduling_strategy": "SPREAD"}
        self.check(self.count)

    def check(self, count: int) -> None:
        """A private Ray never grows, so there is no use in waiting for more GPUs."""
        if self._private and self._device == "cuda" and count > self._gpus:
            advice = f"set workers to {self._gpus} or fewer" if self._gpus else "set device to cpu"
            raise ConfigError(f"{count} worker(s) need a GPU each, but this machine has {self._gpus}: {advice}")

    def create(self, cleanup: ExitStack) -> Any:
        return create_actor(cleanup, WorkerActor, self._config, self._checkpoint, self._device, **self._options)

    def has_spare_room(self) -> bool:
        return not self._each or ray.available_resources().get(self._resource, 0) >= self._each

    def needs(self) -> str:
        if not self._each:
            return ""
        total, free = (
            int(pool.get(self._resource, 0)) for pool in (ray.cluster_resources(), ray.available_resources())
        )
        return f". Each needs {self._each} {self._resource}; the cluster has {total}, of which {free} free"

    def wait(self, actors: Sequence[Any]) -> list[NodeInfo]:
        nodes, timeout = [actor.node.remote() for actor in actors], self._config.placement_timeout
        deadline = time.monotonic() + timeout
        while True:
            patience = min(_REMINDER_SECONDS, max(0, deadline - time.monotonic()))
            placed, pending = ray.wait(nodes, num_returns=len(nodes), timeout=patience)
            if not pending:
                return results(nodes)
            state = f"{len(placed)} of {len(nodes)} worker(s) have started{self.needs()}"
            if time.monotonic() >= deadline:
                fewer = f"set workers to {len(placed)}, " if placed else ""
                raise ConfigError(f"after {timeout:g} s, {state}: {fewer}add nodes, or raise placement_timeout")
            _log.info("Waiting: %s", state)


def start_loading(config: EngineConfig, actor: Any, node: NodeInfo, sharing: int) -> Any:
    """The `sharing` workers on one node split its cores and its memory, as measured before any of them loaded."""
    host_pool = config.kv_cache_config.host_cache_size or 0
    if host_pool * sharing >= node.free_memory:
        raise ConfigError(
            f"{sharing} host pool(s) of {format_size(host_pool)} exceed the {format_size(node.free_memory)} "
            f"that node {node.address} can give: set host_cache_size to "
            f"{format_size(node.free_memory / sharing / 2)}, say"
        )
    return actor.load.remote(config.cpu_threads or max(1, node.cores // sharing), node.free_memory // sharing)


def load_workers(config: EngineConfig, actors: Sequence[Any], nodes: Sequence[NodeInfo]) -> list[WorkerInfo]:
    neighbours = Counter(node.id for node in nodes)
    placed = zip(actors, nodes, strict=True)
    infos: list[WorkerInfo] = results([start_loading(config, a, node, neighbours[node.id]) for a, node in placed])
    for rank, (info, node) in enumerate(zip(infos, nodes, strict=True)):
        refuse_if_different(rank, info, infos[0], node)
        mode = "exact" if info.exact else "not exact"
        _log.info("Worker %d on %s, %s kernels, %s: %s", rank, node.address, info.kernels, mode, info.plan)
    if any(info.kernels == "reference" for info in infos):
        _log.warning("Using the slow reference ops, without exact mode: %s.", NO_CPU_KERNELS)
    return infos


def refuse_if_different(rank: int, info: WorkerInfo, first: WorkerInfo, node: NodeInfo) -> None:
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
