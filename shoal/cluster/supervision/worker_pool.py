"""The worker pool: replaces a worker group when it fails or its node drains, and adds and retires workers."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Iterable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Protocol, TypeVar

import ray
from ray.exceptions import RayError

from shoal.cluster.messages import Failure, NodeInfo
from shoal.cluster.runtime import ray_internals
from shoal.cluster.runtime.placement import Placement
from shoal.cluster.supervision import startup
from shoal.cluster.supervision.group_calls import StartHook
from shoal.cluster.supervision.scaling import plan_scaling
from shoal.cluster.supervision.worker_group import WorkerGroup
from shoal.cluster.supervision.worker_handle import WorkerHandle, WorkerState
from shoal.config import EngineConfig
from shoal.errors import ConfigError, RequestError, ShoalError
from shoal.request import Output
from shoal.worker.loading.checkpoint import Checkpoint

T = TypeVar("T")

_log = logging.getLogger("shoal")
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.25, 30.0  # between restarts
_BACKOFF_RESET_SECONDS = 10.0  # a group that served this long is restarted at once
_MAX_FAILED_STARTS = 3  # in a row, with no worker ready, before open requests are failed
_DRAIN_POLL_SECONDS = 2.0
_LOAD_POLL_SECONDS = 10.0
_HANDOVER_TIMEOUT_SECONDS = 10.0
_FLUSH_TIMEOUT_SECONDS = 5.0


class PoolListener(Protocol):
    """Whoever has requests on the pool's workers. `RequestTracker` implements it."""

    def on_outputs(self, outputs: list[Output]) -> None:
        """A worker has sent these outputs."""

    def on_workers_changed(self) -> None:
        """The set of ready workers may have changed."""

    def on_worker_lost(self, worker: WorkerHandle, diagnosis: asyncio.Future[Failure] | None) -> None:
        """A worker has stopped serving. `diagnosis` will give its failure, and is None if the worker was drained."""

    def on_unavailable(self, reason: str) -> None:
        """No worker is ready, and new ones keep failing to start."""


@dataclass(eq=False)
class _WorkerSlot:
    """A worker group's place in the pool, which outlives restarts: each replacement group takes over the slot."""

    group: WorkerGroup
    node_ids: list[str] = field(default_factory=list)  # one for each shard; kept until the next group is placed
    last_failure: str | None = None
    retiring: bool = False  # the slot is removed when its group stops

    @property
    def worker(self) -> WorkerHandle:
        """The group's first worker, which is its only one except under expert parallelism."""
        return self.group.workers[0]

    def record_failure(self, group: WorkerGroup, reason: str) -> None:
        """Log the failure of this slot's current or earlier group, and keep it for the status."""
        self.last_failure = f"epoch {group.workers[0].epoch}: {reason}"
        _log.error("Worker %s failed in %s", ", ".join(str(worker.rank) for worker in group.workers), self.last_failure)


class WorkerPool:
    """All the workers of a cluster. One task for each slot starts its worker group, serves it, and replaces it.

    The constructor blocks until the first workers are ready, and raises if any fails to start. After that, use the
    pool only from the event loop that awaits `run`.
    """

    def __init__(
        self, cleanup: ExitStack, config: EngineConfig, checkpoint: Checkpoint, is_private: bool, validated: Future[Any]
    ) -> None:
        # Held by whatever changes all workers, and by a starting group while it is given the cluster's state. So do
        # not hold it while waiting for a worker to start.
        self.lock = asyncio.Lock()
        self.start_hooks: list[StartHook] = []
        self.may_start = asyncio.Event()  # while it is clear, a new group waits before it loads the model
        self.may_start.set()
        self._config = config
        self._is_private = is_private  # whether Ray is Shoal's own, on this one node
        self._placement = Placement(config, checkpoint, is_private)
        self._next_epochs = Counter[int]()  # by rank; a rank that is retired and added again reuses no epoch
        self._nodes: dict[str, NodeInfo] = {}  # by node id, as measured before any worker loaded there
        self._changed = asyncio.Event()  # wakes `run`
        ranks = range(self._placement.num_workers)
        grouped = [list(ranks)] if config.expert_parallel else [[rank] for rank in ranks]
        self._slots = [_WorkerSlot(self._new_group(each, each[0] < config.prefill_workers)) for each in grouped]
        cleanup.callback(self._shut_down)

        groups = [slot.group for slot in self._slots]
        for group in groups:
            startup.create_shards(self._placement, group)
        node_calls = [shard.actor.node_info.remote() for group in groups for shard in group.shards]
        self._placement.wait_until_placed(node_calls)
        nodes = iter(startup.startup_results(node_calls))
        for slot in self._slots:
            self._record_nodes(slot, nodes)
        validated.result()
        first_actors = [shard.actor for shard in groups[0].shards]
        startup.startup_results([first_actors[0].validate.remote(first_actors)])
        if is_private and config.load_format != "dummy":
            checkpoint.weight_files()  # download once, and in this process, where the user can see the progress
        self.model = startup.served_model(startup.load_workers(config, groups))
        self.namespace = self.model.namespace  # of the current weights; the model's is that of the first

    def workers(self) -> list[WorkerHandle]:
        """The current worker of every rank, in any state, in order of rank."""
        return [worker for slot in self._slots for worker in slot.group.workers]

    def ready_workers(self) -> list[WorkerHandle]:
        """The workers that take requests: the ready ones or, while there are none, the draining ones."""
        workers = self.workers()
        ready = [worker for worker in workers if worker.state is WorkerState.READY]
        return ready or [worker for worker in workers if worker.state is WorkerState.DRAINING and worker.info]

    def serving_groups(self) -> list[WorkerGroup]:
        """The groups that may have requests. While `lock` is held, no other joins them."""
        serving = (WorkerState.READY, WorkerState.DRAINING)
        return [slot.group for slot in self._slots if slot.group.state in serving and slot.worker.info]

    async def run(self, listener: PoolListener) -> None:
        """Supervise every slot, including those that `scale` adds, until cancelled."""
        supervised: set[_WorkerSlot] = set()
        async with asyncio.TaskGroup() as tasks:
            if not self._is_private:
                tasks.create_task(self._watch_draining_nodes())
            while True:
                for slot in self._slots:
                    if slot not in supervised:
                        tasks.create_task(self._supervise(slot, listener, tasks))
                supervised = set(self._slots)
                await self._changed.wait()
                self._changed.clear()
                listener.on_workers_changed()

    def scale(self, num_workers: int, drain: int | None = None) -> None:
        """Begin to retire and add workers as `plan_scaling` decides. New workers take the lowest free ranks."""
        plan = plan_scaling(self._config, [s.worker for s in self._slots if not s.retiring], num_workers, drain)
        try:
            self._placement.check_fits(num_workers)
        except ConfigError as error:
            raise RequestError(str(error)) from None
        for slot in self._slots:
            if slot.worker.rank in plan.retire:
                slot.retiring = True
                if slot.group.state is WorkerState.READY:
                    slot.group.state = WorkerState.DRAINING
        taken = {worker.rank for worker in self.workers()}
        free_ranks = (rank for rank in count() if rank not in taken)
        self._slots += [_WorkerSlot(self._new_group([next(free_ranks)], prefill_only)) for prefill_only in plan.add]
        self._slots.sort(key=lambda slot: slot.worker.rank)
        self._on_change()

    async def status(self) -> list[dict[str, Any]]:
        """Each worker's entry in the public status. One that has not loaded yet has the same keys, with zeros."""
        entries = [(slot, worker) for slot in self._slots for worker in slot.group.workers]
        statuses = await asyncio.gather(*(worker.status() for _, worker in entries))
        return [
            {"rank": worker.rank, "epoch": worker.epoch, "state": worker.state.value, "last_failure": slot.last_failure}
            | {"prefills": worker.prefill_only, "stale": False}
            | (status or _zeroed(self.model.status))
            | ({"running": 0, "waiting": 0} if worker.state is WorkerState.DEAD else {})
            for (slot, worker), status in zip(entries, statuses, strict=True)
        ]

    def _new_group(self, ranks: list[int], prefill_only: bool) -> WorkerGroup:
        """A group of these ranks in their next epoch. It has no actors yet."""
        group = WorkerGroup([WorkerHandle(rank, self._next_epochs[rank], prefill_only) for rank in ranks])
        self._next_epochs.update(ranks)
        return group

    def _record_nodes(self, slot: _WorkerSlot, nodes: Iterable[NodeInfo]) -> None:
        """Record where a slot's shards were placed, taking one item of `nodes` for each shard."""
        for shard, node in zip(slot.group.shards, nodes, strict=False):
            shard.node = self._nodes.setdefault(node.id, node)
        slot.node_ids = [shard.node.id for shard in slot.group.shards if shard.node]

    def _on_change(self) -> None:
        """After any change of slots or states: stop the retiring groups that are not needed, and wake `run`.

        A draining group serves on while no other is ready, unless the cluster is full: then its successor may be
        waiting for the very GPU that it holds.
        """
        has_ready = any(slot.group.state is WorkerState.READY for slot in self._slots if not slot.retiring)
        for slot in self._slots:
            is_needed = not has_ready and slot.group.state is WorkerState.DRAINING
            if slot.retiring and not (is_needed and self._placement.has_spare_room()):
                slot.group.stop_requested.set()
        self._changed.set()

    def _shut_down(self) -> None:
        """Give the workers a moment to finish writing to the KV store, and then kill them."""
        try:
            if (self._config.kv_connector or self._config.kv_cache_config.disk_cache_dir) and ray.is_initialized():
                flushes = [worker.actor.finish_kv_transfers.remote() for worker in self.ready_workers()]
                ray.wait(flushes, num_returns=len(flushes), timeout=_FLUSH_TIMEOUT_SECONDS)
        finally:
            for slot in self._slots:
                slot.group.cleanup.close()

    # The life of one slot

    async def _supervise(self, slot: _WorkerSlot, listener: PoolListener, tasks: asyncio.TaskGroup) -> None:
        """Start, serve and replace a slot's group, with exponential back-off, until the slot is retired."""
        backoff, num_failed_starts = 0.0, 0
        while True:
            group = slot.group
            if error := await self._try_start(slot):
                num_failed_starts += 1
                slot.record_failure(group, f"it did not start: {error}")
                if num_failed_starts >= _MAX_FAILED_STARTS and not self.ready_workers():
                    listener.on_unavailable(f"no worker is left, and a new one did not start: {error}")
            elif slot.worker.info:
                num_failed_starts, began = 0, time.monotonic()
                await self._serve(slot, listener, tasks)
                if time.monotonic() - began >= _BACKOFF_RESET_SECONDS:
                    backoff = 0.0
            group.state = WorkerState.DEAD
            group.cleanup.close()
            if slot.retiring:
                break
            await asyncio.sleep(backoff)
            backoff = min(max(2 * backoff, _MIN_BACKOFF_SECONDS), _MAX_BACKOFF_SECONDS)
            if slot.retiring:
                break
            slot.group = self._new_group([worker.rank for worker in group.workers], slot.worker.prefill_only)
        self._slots.remove(slot)
        _log.info("Worker %d has left", slot.worker.rank)
        self._on_change()

    async def _try_start(self, slot: _WorkerSlot) -> ShoalError | None:
        """Start a slot's group unless it has loaded already, and return any error. A stop request cancels the start."""
        if slot.worker.info:
            return None
        start = asyncio.create_task(self._start(slot))
        stop_request = asyncio.create_task(slot.group.stop_requested.wait())
        try:
            await asyncio.wait((start, stop_request), return_when=asyncio.FIRST_COMPLETED)
            return start.result() if start.done() else None
        except RayError as error:
            return startup.startup_error(error)
        except ShoalError as error:
            return error
        finally:
            start.cancel()
            stop_request.cancel()

    async def _start(self, slot: _WorkerSlot) -> None:
        """Create, place and load a slot's group while the other workers serve."""
        group, config = slot.group, self._config
        await self._placement.wait_for_bundles()
        startup.create_shards(self._placement, group)
        try:
            self._record_nodes(slot, await _ask_nodes(group, config.placement_timeout))
        except TimeoutError:
            resources = self._placement.describe_resources()
            raise ConfigError(f"no room in {config.placement_timeout:g} s{resources}") from None
        await self.may_start.wait()
        async with self.lock:
            for hook in self.start_hooks:
                await _unless_frozen(group, hook.before_load(group), config.step_timeout)
        shards_per_node = Counter(node_id for other in self._slots for node_id in other.node_ids)
        loading = asyncio.gather(*startup.start_loading(config, group, shards_per_node, self.model.max_model_len))
        infos = await _unless_frozen(group, loading, config.step_timeout)
        if (longest := min(info.max_model_len for info in infos)) < self.model.max_model_len:
            raise ConfigError(f"its KV cache holds {longest} tokens, but max_model_len is {self.model.max_model_len}")
        async with self.lock:
            for hook in self.start_hooks:
                await _unless_frozen(group, hook.before_ready(group), config.step_timeout)
            startup.mark_ready(group, infos, self.model)
        self._on_change()

    async def _serve(self, slot: _WorkerSlot, listener: PoolListener, tasks: asyncio.TaskGroup) -> None:
        """Serve a slot's group until it fails or is drained, and then tell the listener that its workers are lost."""
        group = slot.group
        failure = await group.serve(self._config, listener.on_outputs)
        group.state = WorkerState.DEAD
        diagnosis = None
        if failure:
            slot.record_failure(group, failure.reason)
            diagnosis = tasks.create_task(_diagnose(slot, group, failure))  # the restart does not wait for it
        for worker in group.workers:
            listener.on_worker_lost(worker, diagnosis)
        self._on_change()
        if not failure:
            with suppress(RayError, TimeoutError):
                await asyncio.wait_for(self._hand_over_blocks(slot.worker), _HANDOVER_TIMEOUT_SECONDS)

    async def _hand_over_blocks(self, drained: WorkerHandle) -> None:
        """Copy a drained worker's hottest blocks to the emptiest decode worker, and wait until all transfers end.

        Those include the pulls by which its former requests fetch their own blocks.
        """
        hot_blocks = await drained.actor.export_hot_blocks.remote()
        ready = [worker for worker in self.workers() if worker.state is WorkerState.READY]
        if self._config.peer_bytes_per_second and ready:
            statuses = await asyncio.gather(*(worker.status() for worker in ready))
            num_cached = {w: status["cache"]["cached_num_blocks"] for w, status in zip(ready, statuses, strict=True)}
            recipient = min(ready, key=lambda worker: (worker.prefill_only, num_cached[worker]))
            await recipient.actor.import_blocks.remote(drained.name, hot_blocks)
        await drained.actor.finish_kv_transfers.remote()

    async def _watch_draining_nodes(self) -> None:
        """Stop each ready group that has a shard on a node that Ray is draining, so that it restarts elsewhere."""
        while True:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
            try:
                draining = await asyncio.to_thread(ray_internals.draining_node_ids)
            except RayError:
                continue  # if the head node stays unreachable, Ray ends this process
            for slot in self._slots:
                node_id = next((node_id for node_id in slot.node_ids if node_id in draining), None)
                if node_id and slot.group.state is WorkerState.READY:
                    slot.record_failure(slot.group, f"its node {self._nodes[node_id].address} is draining")
                    slot.group.stop_requested.set()


async def _diagnose(slot: _WorkerSlot, group: WorkerGroup, failure: Failure) -> Failure:
    """Diagnose a group's failure, and correct the slot's record if it turns out to be a crash."""
    diagnosed = await group.diagnose(failure)
    if diagnosed is not failure:
        slot.record_failure(group, diagnosed.reason)
    return diagnosed


async def _ask_nodes(group: WorkerGroup, timeout: float) -> list[NodeInfo]:
    """Ask each shard for its node. Raises TimeoutError if one is not placed, or does not answer, in time."""
    calls = asyncio.gather(*(shard.actor.node_info.remote() for shard in group.shards))
    return list(await asyncio.wait_for(calls, timeout))


async def _unless_frozen(group: WorkerGroup, work: Awaitable[T], timeout: float) -> T:
    """Await a starting group's work. That may take any time, but its shards must answer calls within `timeout`."""
    task = asyncio.ensure_future(work)
    # If the start is cancelled, nothing else reads the error, and asyncio would log it.
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    try:
        while not (await asyncio.wait([task], timeout=_LOAD_POLL_SECONDS))[0]:
            await _ask_nodes(group, timeout)
    except TimeoutError:
        raise ConfigError("it froze while it loaded") from None
    finally:
        task.cancel()
    return task.result()


def _zeroed(status: dict[str, Any]) -> dict[str, Any]:
    """A worker's status with the same keys, and a zero or empty value for each."""
    return {key: _zeroed(value) if key == "cache" else type(value)() for key, value in status.items()}
