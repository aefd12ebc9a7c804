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


def place_workers(
    cleanup: ExitStack, config: EngineConfig, checkpoint: Checkpoint, private: bool
) -> tuple[list[Any], list[NodeInfo]]:
    """GPUs are counted by Ray, across the cluster: the node that runs this may have none."""
    gpus = int(ray.cluster_resources().get("GPU", 0))
    device = config.device if config.device != "auto" else "cuda" if gpus else "cpu"
    if device == "cuda":
        count = config.workers or max(1, int(ray.available_resources().get("GPU", 0)))
        resource, each, options = "GPU", 1, dict[str, Any](num_gpus=1, num_cpus=0)
        if private and count > gpus:
            advice = f"set workers to {gpus} or fewer" if gpus else "set device to cpu"
            raise ConfigError(f"{count} worker(s) need a GPU each, but this machine has {gpus}: {advice}")
    else:
        count, resource, each = config.workers or 1, "CPU", 0 if private else config.cpu_threads or 1
        options = {"num_cpus": each, "scheduling_strategy": "SPREAD"}
    actors = [create_actor(cleanup, WorkerActor, config, checkpoint, device, **options) for _ in range(count)]

    nodes = [actor.node.remote() for actor in actors]
    deadline = time.monotonic() + config.placement_timeout
    while True:
        patience = min(_REMINDER_SECONDS, max(0, deadline - time.monotonic()))
        placed, pending = ray.wait(nodes, num_returns=count, timeout=patience)
        if not pending:
            return actors, _results(nodes)
        total, free = (int(pool.get(resource, 0)) for pool in (ray.cluster_resources(), ray.available_resources()))
        state = f"{len(placed)} of {count} worker(s) have started"
        if each:
            state += f". Each needs {each} {resource}; the cluster has {total}, of which {free} free"
        if time.monotonic() >= deadline:
            fewer = f"set workers to {len(placed)}, " if placed else ""
            raise ConfigError(
                f"after {config.placement_timeout:g} s, {state}: {fewer}add nodes, or raise placement_timeout"
            )
        _log.info("Waiting: %s", state)


def load_workers(config: EngineConfig, actors: Sequence[Any], nodes: Sequence[NodeInfo]) -> list[WorkerInfo]:
    """Workers on one node split its cores and its memory, as measured before any of them loaded."""
    neighbours = Counter(node.id for node in nodes)
    host_pool = config.kv_cache_config.host_cache_size or 0
    for node in nodes:
        sharing = neighbours[node.id]
        if host_pool * sharing >= node.free_memory:
            raise ConfigError(
                f"{sharing} host pool(s) of {format_size(host_pool)} exceed the {format_size(node.free_memory)} "
                f"that node {node.address} can give: set host_cache_size to "
                f"{format_size(node.free_memory / sharing / 2)}, say"
            )
    loading = []
    for actor, node in zip(actors, nodes, strict=True):
        sharing = neighbours[node.id]
        threads = config.cpu_threads or max(1, node.cores // sharing)
        loading.append(actor.load.remote(threads, node.free_memory // sharing))
    infos: list[WorkerInfo] = _results(loading)
    for rank, (info, node) in enumerate(zip(infos, nodes, strict=True)):
        _refuse_if_different(rank, info, infos[0], node)
        mode = "exact" if info.exact else "not exact"
        _log.info("Worker %d on %s, %s kernels, %s: %s", rank, node.address, info.kernels, mode, info.plan)
    if any(info.kernels == "reference" for info in infos):
        _log.warning("Using the slow reference ops, without exact mode: %s.", NO_CPU_KERNELS)
    return infos


def _refuse_if_different(rank: int, info: WorkerInfo, first: WorkerInfo, node: NodeInfo) -> None:
    if info.weights != first.weights:
        raise ConfigError(
            f"worker {rank} on {node.address} found other weights or another config than worker 0: "
            "give every node the same files"
        )
    if info.namespace != first.namespace:
        raise ConfigError(
            f"worker {rank} on {node.address} runs {info.kernels} kernels and worker 0 {first.kernels} ones, and "
            "only one is exact: install Shoal alike on every node, or turn exact off"
        )


def _results(calls: list[Any]) -> list[Any]:
    try:
        return list(ray.get(calls))
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), ShoalError):
            raise cause from None
        raise EngineError(f"a worker failed to start: {error}") from None
