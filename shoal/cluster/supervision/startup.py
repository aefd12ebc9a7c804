"""Starting a worker group: creating its actors, loading the model on them, and checking that it is the same model."""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError

from shoal._fields import format_size
from shoal.cluster.messages import NodeInfo, WorkerInfo
from shoal.cluster.runtime import ray_internals
from shoal.cluster.runtime.placement import Placement
from shoal.cluster.supervision.worker_group import WorkerGroup
from shoal.cluster.supervision.worker_handle import Shard, WorkerHandle, WorkerState
from shoal.config import EngineConfig
from shoal.errors import ConfigError, EngineError, ShoalError
from shoal.kernels import NO_CPU_KERNELS

T = TypeVar("T")

_log = logging.getLogger("shoal")
_LOAD_POLL_SECONDS = 10.0
_NODE_POLL_SECONDS = 1.0


def create_shards(placement: Placement, group: WorkerGroup) -> None:
    """Create the actors of a group's workers. Ray places and starts them in the background."""
    for ep_rank, worker in enumerate(group.workers):
        worker.shards += map(Shard, placement.create_actors(group.cleanup, worker.name, ep_rank, len(group.workers)))


def start_loading(
    config: EngineConfig,
    group: WorkerGroup,
    shards_per_node: Counter[str],
    min_model_len: int = 1,
    *,
    requires_store: bool = True,
) -> list[Any]:
    """Tell each shard of a placed group to load the model. Returns the Ray calls, which each give a `WorkerInfo`.

    The shards on a node get equal parts of its cores, and of its free memory as measured before any of them loaded.
    `min_model_len` is the longest request that the server already accepts. Unless it `requires_store`, a shard starts
    even if the disk tier or the KV connector cannot be opened.
    """
    host_cache_size = config.kv_cache_config.host_cache_size or 0
    actors, secret = [shard.actor for shard in group.shards], secrets.token_bytes()
    calls = []
    for shard in group.shards:
        assert shard.node
        node, num_shards = shard.node, shards_per_node[shard.node.id]
        if host_cache_size * num_shards >= node.free_memory:
            raise ConfigError(
                f"{num_shards} host pool(s) of {format_size(host_cache_size)} exceed the "
                f"{format_size(node.free_memory)} that node {node.address} can give: set host_cache_size to "
                f"{format_size(node.free_memory / num_shards / 2)}, say"
            )
        threads = config.cpu_threads or max(1, node.cores // num_shards)
        memory = node.free_memory // num_shards
        calls.append(shard.actor.load.remote(threads, memory, actors, secret, min_model_len, requires_store))
    return calls


def load_workers(
    config: EngineConfig, groups: Sequence[WorkerGroup], *, requires_store: bool = True
) -> list[WorkerInfo]:
    """Load the model on all placed groups at once, and block until they are ready. Returns each shard's info."""
    shards_per_node = Counter(shard.node.id for group in groups for shard in group.shards if shard.node)
    calls = []
    for group in groups:
        calls += start_loading(config, group, shards_per_node, requires_store=requires_store)
    infos: list[WorkerInfo] = startup_results(calls)
    group_size = len(infos) // len(groups)
    for index, group in enumerate(groups):
        mark_ready(group, infos[index * group_size : (index + 1) * group_size], infos[0])
    if config.kernels == "auto" and any(info.kernels == "reference" for info in infos):
        _log.warning("Using the slow reference ops, without exact mode: %s.", NO_CPU_KERNELS)
    return infos


def served_model(infos: Sequence[WorkerInfo]) -> WorkerInfo:
    """The model as clients see it. The first shards set its `max_model_len`, and every later one must hold as much."""
    tightest = min(infos, key=lambda info: info.promised_model_len)
    if tightest.promised_model_len < tightest.max_model_len:
        _log.info("max_model_len is %d, so that a worker with less memory can take over", tightest.promised_model_len)
    if warning := next((info.margin_warning for info in infos if info.margin_warning), None):
        _log.warning("%s", warning)
    return replace(tightest, max_model_len=tightest.promised_model_len)


def successor_model(infos: Sequence[WorkerInfo], served: WorkerInfo) -> WorkerInfo:
    """The model of a new deployment. Raises ConfigError unless it can run every request that `served` accepts."""
    model = served_model(infos)
    if model.vocab_size != served.vocab_size:
        raise ConfigError(f"its vocabulary has {model.vocab_size} tokens, and the served model's {served.vocab_size}")
    if any(getattr(model, kind) != getattr(served, kind) for kind in ("has_encoder", "is_encoder_only", "has_logits")):
        raise ConfigError("it is another kind of model (decoder, encoder-decoder or embedding) than the served one")
    return replace(model, max_model_len=max(model.max_model_len, served.max_model_len))


def mark_ready(group: WorkerGroup, infos: Sequence[WorkerInfo], expected: WorkerInfo) -> None:
    """Mark a group as ready, given each shard's info. Raises ConfigError if a shard's model is not `expected`."""
    loaded = list(zip(((worker, shard) for worker in group.workers for shard in worker.shards), infos, strict=True))
    for (worker, shard), info in loaded:
        assert shard.node
        _check_same_model(worker.rank, info, expected, shard.node)
    for (worker, shard), info in loaded:
        shard.info = info
        if shard is worker.shards[0]:
            _log.info("Worker %s", _describe(worker, info))
    group.state = WorkerState.READY


def _describe(worker: WorkerHandle, info: WorkerInfo) -> str:
    epoch = f" (epoch {worker.epoch})" if worker.epoch else ""
    nodes = " and ".join(dict.fromkeys(shard.node.address for shard in worker.shards if shard.node))
    each = f", each of {len(worker.shards)} shards" if len(worker.shards) > 1 else ""
    mode = "exact" if info.exact else "not exact"
    return f"{worker.rank}{epoch} on {nodes}, {info.kernels} kernels, {mode}{each}: {info.plan}"


def _check_same_model(rank: int, info: WorkerInfo, expected: WorkerInfo, node: NodeInfo) -> None:
    if info.weights != expected.weights:
        raise ConfigError(
            f"worker {rank} on {node.address} found other weights or another config than the first: "
            "give every node the same files or, to serve new ones, use `shoal roll`"
        )
    if info.namespace != expected.namespace:
        raise ConfigError(
            f"worker {rank} on {node.address} runs {info.kernels} kernels and the first {expected.kernels} ones, and "
            "only one is exact: install Shoal alike on every node, or turn exact off"
        )


def startup_results(calls: list[Any]) -> list[Any]:
    """Block for the results of calls to starting actors. A failure is raised as `startup_error` makes it."""
    try:
        return list(ray.get(calls))
    except RayError as error:
        raise startup_error(error) from None


def startup_error(error: RayError) -> ShoalError:
    """The error to show for a failed start: the actor's own if it raised a ShoalError, or else an EngineError."""
    cause = getattr(error, "cause", None)
    return cause if isinstance(cause, ShoalError) else EngineError(f"a worker failed to start: {error}")


async def wait_for_nodes(group: WorkerGroup) -> None:
    """Wait, however long it takes, until Ray has given each shard a process. Until then they are demand for nodes."""
    for shard in group.shards:
        while await asyncio.to_thread(ray_internals.waits_for_node, shard.actor):
            await asyncio.sleep(_NODE_POLL_SECONDS)


async def ask_nodes(group: WorkerGroup, timeout: float) -> list[NodeInfo]:
    """Ask each shard for its node. Raises TimeoutError if one is not placed, or does not answer, in time."""
    calls = asyncio.gather(*(shard.actor.node_info.remote() for shard in group.shards))
    return list(await asyncio.wait_for(calls, timeout))


async def unless_frozen(group: WorkerGroup, work: Awaitable[T], timeout: float) -> T:
    """Await a starting group's work. That may take any time, but its shards must answer calls within `timeout`."""
    task = asyncio.ensure_future(work)
    # If the start is cancelled, nothing else reads the error, and asyncio would log it.
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    try:
        while not (await asyncio.wait([task], timeout=_LOAD_POLL_SECONDS))[0]:
            await ask_nodes(group, timeout)
    except TimeoutError:
        raise ConfigError("it froze while it loaded") from None
    finally:
        task.cancel()
    return task.result()
