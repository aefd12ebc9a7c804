"""The worker pool: replaces a worker group when it fails or its node drains, and adds and retires workers."""

import asyncio
import logging
import time
from bisect import insort
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from itertools import count
from typing import Any, Protocol

import ray
from ray.exceptions import RayError

from shoal.cluster.backoff import next_backoff
from shoal.cluster.messages import Failure, NodeInfo
from shoal.cluster.runtime import ray_internals
from shoal.cluster.runtime.placement import Placement
from shoal.cluster.supervision import startup
from shoal.cluster.supervision.changed_files import file_versions
from shoal.cluster.supervision.deployment import Deployment, with_events_for_routing
from shoal.cluster.supervision.group_calls import StartHook
from shoal.cluster.supervision.scaling import plan_scaling
from shoal.cluster.supervision.worker_group import WorkerGroup
from shoal.cluster.supervision.worker_handle import WorkerHandle, WorkerState
from shoal.cluster.supervision.worker_slot import WorkerSlot
from shoal.config import EngineConfig
from shoal.errors import ConfigError, RequestError, ShoalError
from shoal.request import Output
from shoal.worker.loading.checkpoint import Checkpoint

_log = logging.getLogger("shoal")
_BACKOFF_RESET_SECONDS = 10.0  # a group that served this long is restarted at once
MAX_FAILED_STARTS = 3  # in a row, with no worker ready, before open requests are failed
_DRAIN_POLL_SECONDS = 2.0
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

    def on_deployment_ended(self, deployment: Deployment) -> None:
        """The last worker of a deployment has left."""


class WorkerPool:
    """All the workers of a cluster. One task for each slot starts its worker group, serves it, and replaces it.

    The constructor blocks until the first workers are ready, and raises if any fails to start. After that, use the
    pool only from the event loop that awaits `run`.
    """

    def __init__(
        self,
        cleanup: ExitStack,
        config: EngineConfig,
        checkpoint: Checkpoint,
        is_private: bool,
        validated: Future[Any],
        *,
        is_restart: bool = False,
    ) -> None:
        # Held by whatever changes all workers, and by a starting group while it is given the cluster's state. So do
        # not hold it while waiting for a worker to start.
        self.lock = asyncio.Lock()
        self.start_hooks: list[StartHook] = []
        self.may_start = asyncio.Event()  # while it is clear, a new group waits before it loads the model
        self.may_start.set()
        self.is_rolling = False  # from a roll's preparation to its end: see `rolling_upgrade.rolling`
        self._is_private = is_private  # whether Ray is Shoal's own, on this one node
        placement = Placement(with_events_for_routing(config), checkpoint, is_private)
        self.deployment = Deployment(0, config, checkpoint, placement)  # the one from which `scale` adds workers
        self._next_epochs = Counter[int]()  # by rank; a rank that is retired and added again reuses no epoch
        self._nodes: dict[str, NodeInfo] = {}  # by node id, as measured before any worker loaded there
        self._changed = asyncio.Event()  # wakes `run`
        self.deployment.file_versions = file_versions(checkpoint)
        ranks = range(placement.num_workers)
        grouped = [list(ranks)] if config.expert_parallel else [[rank] for rank in ranks]
        self.slots = [
            WorkerSlot(self._new_group(self.deployment, each, each[0] < config.prefill_workers)) for each in grouped
        ]
        cleanup.callback(self._shut_down)

        groups = [slot.group for slot in self.slots]
        for group in groups:
            startup.create_shards(placement, group)
        node_calls = [shard.actor.node_info.remote() for group in groups for shard in group.shards]
        placement.wait_until_placed(node_calls)
        nodes = iter(startup.startup_results(node_calls))
        for slot in self.slots:
            self._record_nodes(slot, nodes)
        validated.result()
        first_actors = [shard.actor for shard in groups[0].shards]
        startup.startup_results([first_actors[0].validate.remote(first_actors)])
        if is_private and config.load_format != "dummy":
            checkpoint.download_weights()  # download once, and in this process, where the user can see the progress
        self.deployment.model = startup.served_model(
            startup.load_workers(config, groups, requires_store=not is_restart)
        )

    @property
    def target_size(self) -> int:
        """The number of workers, without those that are leaving."""
        return sum(len(slot.group.workers) for slot in self.slots if not slot.retiring)

    def workers(self) -> list[WorkerHandle]:
        """The current worker of every rank, in any state, in order of rank."""
        return [worker for slot in self.slots for worker in slot.group.workers]

    def ready_workers(self) -> list[WorkerHandle]:
        """The workers that take requests: the ready ones, and the draining ones of a deployment that has no other."""
        workers = self.workers()
        ready = [worker for worker in workers if worker.state is WorkerState.READY]
        if len(ready) == len(workers):
            return ready
        served = {worker.deployment for worker in ready}
        return ready + [w for w in workers if w.state is WorkerState.DRAINING and w.info and w.deployment not in served]

    def serving_groups(self) -> list[WorkerGroup]:
        """The groups that may have requests. While `lock` is held, no other joins them."""
        serving = (WorkerState.READY, WorkerState.DRAINING)
        return [slot.group for slot in self.slots if slot.group.state in serving and slot.worker.info]

    async def run(self, listener: PoolListener) -> None:
        """Supervise every slot, including those that `scale` adds, until cancelled."""
        supervised: set[WorkerSlot] = set()
        async with asyncio.TaskGroup() as tasks:
            if not self._is_private:
                tasks.create_task(self._watch_draining_nodes())
            while True:
                for slot in self.slots:
                    if slot not in supervised:
                        tasks.create_task(self._supervise(slot, listener, tasks))
                supervised = set(self.slots)
                await self._changed.wait()
                self._changed.clear()
                listener.on_workers_changed()

    def scale(self, num_workers: int, drain: int | None = None) -> None:
        """Begin to retire and add workers as `plan_scaling` decides."""
        current = [slot.worker for slot in self.slots if not slot.retiring]
        plan = plan_scaling(self.deployment.config, current, num_workers, drain)
        try:
            self.deployment.placement.check_fits(num_workers)
        except ConfigError as error:
            raise RequestError(str(error)) from None
        for slot in self.slots:
            if slot.worker.rank in plan.retire:
                slot.start_retiring()
        for prefill_only in plan.add:
            self._add_slot(self.deployment, prefill_only)
        self._on_change()

    async def start_worker(
        self, deployment: Deployment, prefill_only: bool, replaces: WorkerSlot | None = None
    ) -> WorkerSlot:
        """Add a worker, and return when it is ready. If it does not start, remove it again and raise the reason."""
        slot = self._add_slot(deployment, prefill_only)
        slot.replaces, slot.first_start = replaces, asyncio.get_running_loop().create_future()
        self._on_change()
        if error := await slot.first_start:
            await slot.removed.wait()
            raise error
        return slot

    def move_to_rank(self, slot: WorkerSlot, rank: int) -> None:
        """Give a slot's worker a free rank, in that rank's next epoch. Only the supervisor knows a worker's rank."""
        _log.info("Worker %d is now worker %d", slot.worker.rank, rank)
        slot.worker.rank, slot.worker.epoch = rank, self._next_epochs[rank]
        self._next_epochs[rank] += 1
        self.slots.sort(key=_rank)
        self._on_change()

    @property
    def is_mixed(self) -> bool:
        """Whether any worker is of another deployment than the current one: during a roll, or after a failed one."""
        return any(slot.deployment is not self.deployment for slot in self.slots)

    async def status(self) -> list[dict[str, Any]]:
        """Each worker's entry in the public status."""
        sample = self.deployment.model.status
        return await asyncio.gather(*(slot.status(each, sample) for slot in self.slots for each in slot.group.workers))

    def _add_slot(self, deployment: Deployment, prefill_only: bool) -> WorkerSlot:
        """Add a slot for one worker, which takes the lowest free rank."""
        taken = {worker.rank for worker in self.workers()}
        rank = next(rank for rank in count() if rank not in taken)
        insort(self.slots, slot := WorkerSlot(self._new_group(deployment, [rank], prefill_only)), key=_rank)
        return slot

    def _new_group(self, deployment: Deployment, ranks: list[int], prefill_only: bool) -> WorkerGroup:
        """A group of these ranks in their next epoch. It has no actors yet."""
        workers = [WorkerHandle(rank, self._next_epochs[rank], prefill_only, deployment=deployment) for rank in ranks]
        self._next_epochs.update(ranks)
        return WorkerGroup(workers)

    def _record_nodes(self, slot: WorkerSlot, nodes: Iterable[NodeInfo]) -> None:
        """Record where a slot's shards were placed, taking one item of `nodes` for each shard."""
        for shard, node in zip(slot.group.shards, nodes, strict=False):
            shard.node = self._nodes.setdefault(node.id, node)
        slot.node_ids = [shard.node.id for shard in slot.group.shards if shard.node]

    def _on_change(self) -> None:
        """After any change of slots or states: stop the retiring groups that are not needed, and wake `run`.

        A draining group serves on while no other is ready, unless the cluster is full: then its successor may be
        waiting for the very GPU that it holds.
        """
        served = {slot.deployment for slot in self.slots if slot.is_ready and not slot.retiring}
        for slot in self.slots:
            if slot.retiring and not slot.finishes_requests:
                has_successor = slot.deployment is self.deployment and slot.deployment not in served
                is_needed = has_successor and slot.group.state is WorkerState.DRAINING
                if not (is_needed and slot.deployment.placement.has_spare_room()):
                    slot.group.stop_requested.set()
        self._changed.set()

    def _shut_down(self) -> None:
        """Give the workers a moment to finish writing to the KV store, and then kill them."""
        config = self.deployment.config
        try:
            if (config.kv_connector or config.kv_cache_config.disk_cache_dir) and ray.is_initialized():
                flushes = [worker.actor.finish_kv_transfers.remote() for worker in self.ready_workers()]
                ray.wait(flushes, num_returns=len(flushes), timeout=_FLUSH_TIMEOUT_SECONDS)
        finally:
            for slot in self.slots:
                slot.group.cleanup.close()

    # The life of one slot

    async def _supervise(self, slot: WorkerSlot, listener: PoolListener, tasks: asyncio.TaskGroup) -> None:
        """Start, serve and replace a slot's group, with exponential back-off, until the slot is retired."""
        backoff, num_failed_starts = 0.0, 0
        while True:
            group = slot.group
            error = await self._try_start(slot)
            if slot.first_start and not slot.first_start.done():
                slot.first_start.set_result(error)
                if error:
                    slot.start_retiring()
            if error:
                num_failed_starts += 1
                slot.record_failure(group, f"it did not start: {error}")
                if num_failed_starts >= MAX_FAILED_STARTS and not self.ready_workers():
                    listener.on_unavailable(f"no worker is left, and a new one did not start: {error}")
            elif slot.worker.info:
                num_failed_starts, began = 0, time.monotonic()
                await self._serve(slot, listener, tasks)
                if time.monotonic() - began >= _BACKOFF_RESET_SECONDS:
                    backoff = 0.0
            group.state = WorkerState.DEAD
            group.cleanup.close()
            if slot.deployment is not self.deployment and not (self.is_rolling or slot.retiring):
                slot.start_retiring()  # a failed roll has left it, and its deployment could not start a worker
                self._add_slot(self.deployment, slot.worker.prefill_only)
            if slot.retiring:
                break
            with suppress(TimeoutError):
                await asyncio.wait_for(slot.retirement.wait(), backoff)
            backoff = next_backoff(backoff)
            if slot.retiring:
                break
            ranks = [worker.rank for worker in group.workers]
            slot.group = self._new_group(slot.deployment, ranks, slot.worker.prefill_only)
            slot.num_restarts += 1
        self.slots.remove(slot)
        slot.removed.set()
        if not any(other.deployment is slot.deployment for other in self.slots):
            listener.on_deployment_ended(slot.deployment)
        _log.info("Worker %d has left", slot.worker.rank)
        self._on_change()

    async def _try_start(self, slot: WorkerSlot) -> ShoalError | None:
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

    async def _start(self, slot: WorkerSlot) -> None:
        """Create, place and load a slot's group while the other workers serve."""
        group, deployment, served = slot.group, slot.deployment, self.deployment.model
        config, placement = deployment.config, deployment.placement
        await placement.wait_for_bundles()
        startup.create_shards(placement, group)
        if config.max_workers and (slot.first_start is None or slot.first_start.done()):  # a roll needs an outcome
            await startup.wait_for_nodes(group)
        try:
            self._record_nodes(slot, await startup.ask_nodes(group, config.placement_timeout))
        except TimeoutError:
            raise ConfigError(f"no room in {config.placement_timeout:g} s{placement.describe_resources()}") from None
        await self.may_start.wait()
        async with self.lock:
            for hook in self.start_hooks:
                await startup.unless_frozen(group, hook.before_load(group), config.step_timeout)
        shards_per_node = Counter(node for other in self.slots if other is not slot.replaces for node in other.node_ids)
        min_model_len = (deployment.model if deployment.has_loaded else served).max_model_len
        is_new = not deployment.has_loaded
        calls = startup.start_loading(config, group, shards_per_node, min_model_len, requires_store=is_new)
        infos = await startup.unless_frozen(group, asyncio.gather(*calls), config.step_timeout)
        if (longest := min(info.max_model_len for info in infos)) < min_model_len:
            raise ConfigError(f"it holds {longest} tokens, but the server accepts a max_model_len of {min_model_len}")
        if not deployment.has_loaded:
            deployment.model = startup.successor_model(infos, served)
            deployment.follow_weights(served.weights, self.deployment.weight_version)
        async with self.lock:
            for hook in self.start_hooks:
                await startup.unless_frozen(group, hook.before_ready(group), config.step_timeout)
            startup.mark_ready(group, infos, deployment.model)
        slot.replaces = None
        self._on_change()

    async def _serve(self, slot: WorkerSlot, listener: PoolListener, tasks: asyncio.TaskGroup) -> None:
        """Serve a slot's group until it fails or is drained, and then tell the listener that its workers are lost."""
        group = slot.group
        failure = await group.serve(slot.deployment.config, listener.on_outputs)
        group.state = WorkerState.DEAD
        diagnosis = None
        if failure:
            slot.record_failure(group, failure.reason)
            diagnosis = tasks.create_task(slot.diagnose(group, failure))  # the restart does not wait for it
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
        namespace = drained.deployment.namespace
        ready = [w for w in self.workers() if w.state is WorkerState.READY and w.deployment.namespace == namespace]
        if ready := [worker for worker in ready if worker.deployment.config.peer_bytes_per_second != 0]:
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
            for slot in self.slots:
                node_id = next((node_id for node_id in slot.node_ids if node_id in draining), None)
                if node_id and slot.is_ready:
                    slot.record_failure(slot.group, f"its node {self._nodes[node_id].address} is draining")
                    slot.group.stop_requested.set()


def _rank(slot: WorkerSlot) -> int:
    return slot.worker.rank
