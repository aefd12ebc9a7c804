"""Weight updates, pausing and sleep, across all workers.

An update is all or nothing, since whatever can refuse it comes before its commit point:

    copy to the host -> stage on every shard -> pause -> | commit point | -> copy into place -> resume
    (requests run)      (requests run)

After that point, a worker that fails is replaced by one that loads the update. To pause is to take every request off
its worker, as for a failover. So a request that goes on afterwards recomputes its KV under the new weights.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, ExitStack, aclosing, asynccontextmanager
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from shoal.cache.hashing import digest
from shoal.cluster.supervision.deployment import Deployment
from shoal.cluster.supervision.group_calls import call_groups, call_leaders, call_shards
from shoal.cluster.supervision.request_tracker import RequestTracker
from shoal.cluster.supervision.rolling_upgrade import require_not_rolling
from shoal.cluster.supervision.worker_group import WorkerGroup
from shoal.cluster.supervision.worker_pool import WorkerPool
from shoal.cluster.training.broadcast import BroadcastSession
from shoal.cluster.training.host_weights import HostWeights
from shoal.errors import ConfigError, EngineError, RequestError
from shoal.training import KEEP, SLEEP_TAGS, WAIT, PauseParams, SleepParams, UpdateParams, WakeUpParams
from shoal.worker.loading.checkpoint import read_json
from shoal.worker.loading.tensor_bytes import Bucket

T = TypeVar("T")

_log = logging.getLogger("shoal")
_POLL_SECONDS = 0.05
_MAX_STAGING_ROUNDS = 3
# An update may be in a wider type than the model, and may have parts that Shoal does not load.
_MAX_SIZE_RATIO, _MAX_EXTRA_BYTES = 4, 4 << 30
_BY_CALLER, _BY_ENGINE = "caller", "engine"  # the two reasons for which requests are held


class Upload:
    """An update whose tensors come from a caller, one bucket at a time."""

    def __init__(self, control: "TrainingControl") -> None:
        self.update = control.new_update()
        self.max_bytes = self.update.max_bytes
        self._control = control
        self._is_finished = False

    async def add(self, bucket: Bucket) -> None:
        await asyncio.to_thread(self.update.add, bucket)

    async def finish(self, params: UpdateParams) -> str:
        self._is_finished = True
        return await self._control.update_weights(self.update, params)

    async def aclose(self) -> None:
        if not self._is_finished:
            self.update.discard()


class TrainingControl:
    """A trainer's calls on one cluster. It is also the start hook that brings a new worker to the others' state."""

    def __init__(self, cleanup: ExitStack, pool: WorkerPool, tracker: RequestTracker) -> None:
        self.is_paused = False  # by `pause`, and not for an update or a sleep
        self.sleeping: tuple[str, ...] = ()  # the tags that are asleep
        self.broadcast = BroadcastSession(cleanup, pool.deployment.config, pool, self.new_update)
        self.num_updates = 0
        self._served_config = _config_json(pool.deployment)
        self._pool = pool
        self._tracker = tracker
        self._lock = asyncio.Lock()  # one update, sleep, wake-up or reset at a time
        self._update: HostWeights | None = None  # the latest
        self._why_no_weights: str | None = None  # set from a level-2 sleep until the next update
        self._loaded_updates: WeakKeyDictionary[WorkerGroup, HostWeights] = WeakKeyDictionary()  # of starting groups
        pool.start_hooks.append(self)

    @property
    def why_not_serving(self) -> str | None:
        """The reason for which new requests are refused, or None if they are accepted."""
        if self.sleeping:
            return f"the engine is asleep: wake up its {' and '.join(self.sleeping)}"
        return self._why_no_weights and f"{self._why_no_weights}: update the weights"

    def forget_weights(self, num_updates: int) -> None:
        """Refuse requests until the next update, since so many earlier ones were lost with a supervisor."""
        self.num_updates, self._why_no_weights = num_updates, "the latest update was lost when the supervisor restarted"

    async def without_updates(self, roll: Callable[[], Awaitable[None]]) -> None:
        """Run a rolling upgrade. It waits for requests to finish, so whatever holds them is refused meanwhile."""

        async def checked() -> None:
            if self.num_updates:
                raise RequestError("these weights came from a trainer, and a roll would lose them: use update_weights")
            if reason := "the engine is paused: resume it first" if self.is_paused else self.why_not_serving:
                raise RequestError(reason)
            await roll()
            self._served_config = _config_json(self._pool.deployment)

        await self._exclusively(checked())

    # Pausing

    async def pause(self, params: PauseParams) -> None:
        """Hold all requests until `resume`. It takes no lock, so it can cut short an update's wait for requests."""
        require_not_rolling(self._pool)
        self.is_paused = True
        await self._tracker.hold_all(_BY_CALLER, params.mode)

    async def resume(self) -> None:
        self.is_paused = False
        self._tracker.release_all(_BY_CALLER)

    async def reset_prefix_cache(self) -> None:
        await self._exclusively(self._reset_prefix_cache())

    async def _reset_prefix_cache(self) -> None:
        async with self._workers_paused(WAIT if self.is_paused else KEEP):  # so as not to cut short a pause that waits
            await self._call_workers("reset_prefix_cache")

    # Sleep

    async def sleep(self, params: SleepParams) -> None:
        await self._exclusively(self._sleep(params))

    async def _sleep(self, params: SleepParams) -> None:
        async with self._workers_paused(params.mode):
            self.sleeping = SLEEP_TAGS
            if params.level == 2:
                self._why_no_weights = "the engine dropped its weights in a level-2 sleep"
            self._pool.may_start.clear()  # a replacement would take the memory that the trainer is using
            await self._call_workers("sleep", params.level)

    async def wake_up(self, params: WakeUpParams) -> None:
        await self._exclusively(self._wake_up(params.tags or SLEEP_TAGS))

    async def _wake_up(self, tags: tuple[str, ...]) -> None:
        if self.sleeping:
            async with self._workers_paused(KEEP):
                await self._call_workers("wake_up", tags, may_refuse=True)
                self.sleeping = tuple(tag for tag in self.sleeping if tag not in tags)
                self._pool.may_start.set()

    # Weight updates

    def new_update(self) -> HostWeights:
        """An empty update, to be filled and passed to `update_weights`."""
        config, model = self._pool.deployment.config, self._pool.deployment.model
        num_shards = config.tensor_parallel_size * (len(self._pool.workers()) if config.expert_parallel else 1)
        model_bytes = num_shards * model.status["members"][0]["weight_bytes"]
        return HostWeights(_MAX_SIZE_RATIO * model_bytes + _MAX_EXTRA_BYTES, self._served_config)

    async def start_upload(self) -> Upload:
        return Upload(self)

    async def update_from_folder(self, folder: str, params: UpdateParams) -> str:
        async with aclosing(Upload(self)) as upload:
            await asyncio.to_thread(upload.update.add_folder, folder)
            return await upload.finish(params)

    async def finish_broadcast(self, params: UpdateParams) -> str:
        return await self.update_weights(self.broadcast.finish(), params)

    async def update_weights(self, update: HostWeights, params: UpdateParams) -> str:
        """Give every worker these weights, and return their version. After an error, all have the old ones."""
        if not update.buckets:
            raise RequestError("the update has no tensors")
        return await self._exclusively(self._update_weights(update, params))

    async def _update_weights(self, update: HostWeights, params: UpdateParams) -> str:
        if self._pool.is_mixed:
            update.discard()
            raise RequestError("a failed roll has left workers of two models: roll again first")
        deployment = self._pool.deployment
        namespace, staged = digest(deployment.model.namespace, update.fingerprint), set[WorkerGroup]()
        stage = partial(self._stage, update, staged)
        try:
            for _ in range(_MAX_STAGING_ROUNDS):  # every worker may die meanwhile, and one must have accepted it
                if not staged:
                    await self._wait_for_a_worker()
                    await stage()
            if not staged:
                raise EngineError(
                    "workers keep dying as they load the update, so the weights are unchanged. Each needs host memory "
                    "for a second copy of its weights: see last_failure in the status"
                )
            async with self._workers_paused(params.mode, prepare=stage) as paused_at:
                self._update, deployment.namespace, self._why_no_weights = update, namespace, None
                self.num_updates += 1
                deployment.weight_version = version = params.version or str(self.num_updates)
                await self._call_workers("commit_weights", namespace)
            _log.info("Weight version %r, after a pause of %.1f ms", version, 1000 * (time.monotonic() - paused_at))
            return version
        finally:
            if self._update is not update:
                update.discard()
            if not _is_closing():
                groups = self._pool.serving_groups()
                await call_groups(groups, lambda group: call_shards(group, "discard_staged_weights"))

    async def _wait_for_a_worker(self) -> None:
        if self._pool.serving_groups():
            return
        self._pool.may_start.set()
        config = self._pool.deployment.config
        deadline = time.monotonic() + config.placement_timeout + config.step_timeout
        while not self._pool.serving_groups():
            if time.monotonic() > deadline:
                raise EngineError("no worker is ready to check the update, so the weights are unchanged")
            await asyncio.sleep(_POLL_SECONDS)

    async def _stage(self, update: HostWeights, staged: set[WorkerGroup]) -> None:
        """Stage an update on each serving group that is not yet in `staged`, and add those that survive."""
        groups = [group for group in self._pool.serving_groups() if group not in staged]
        try:
            staged.update(await call_groups(groups, partial(_stage_on, update), may_refuse=True))
        except ConfigError as error:
            raise RequestError(str(error)) from None

    # The start hook

    async def before_load(self, group: WorkerGroup) -> None:
        if update := self._update:
            self._loaded_updates[group] = update
            await call_shards(
                group, "load_from_update", update.buckets, self._pool.deployment.model, self._served_config
            )

    async def before_ready(self, group: WorkerGroup) -> None:
        namespace = group.workers[0].deployment.namespace
        if self._loaded_updates.pop(group, None) is self._update:
            await call_leaders(group, "set_namespace", namespace)
        elif self._update:
            await _stage_on(self._update, group)
            await call_leaders(group, "commit_weights", namespace)
            await call_shards(group, "discard_staged_weights")
        if self.why_not_serving:
            await call_leaders(group, "pause")
            await call_leaders(group, "sleep", 2 if self._why_no_weights else 1)
            await call_leaders(group, "wake_up", [tag for tag in SLEEP_TAGS if tag not in self.sleeping])

    # What the calls share

    async def _exclusively(self, operation: Coroutine[Any, Any, T]) -> T:
        """Run an operation after the earlier ones. It runs to its end even if its caller has gone."""

        async def run() -> T:
            try:
                require_not_rolling(self._pool)
                async with self._lock:
                    return await operation
            finally:
                operation.close()

        task = asyncio.create_task(run())
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return await asyncio.shield(task)

    @asynccontextmanager
    async def _workers_paused(
        self, mode: str, prepare: Callable[[], Awaitable[None]] | None = None
    ) -> AsyncIterator[float]:
        """A context in which no worker has a request, and none joins them. It gives the time at which it began.

        `prepare` is called for the sake of workers that have just joined. If the engine cannot serve when the context
        ends, the pause lasts until the end of a later one.
        """
        async with AsyncExitStack() as locked:

            async def lock_out_new_workers() -> None:
                await locked.enter_async_context(self._pool.lock)
                if prepare:
                    await prepare()

            await lock_out_new_workers()  # before the pause, since a starting worker may hold the lock for long
            holding = asyncio.create_task(self._tracker.hold_all(_BY_ENGINE, mode))
            try:
                while not (await asyncio.wait([holding], timeout=_POLL_SECONDS))[0]:
                    if not self._pool.serving_groups():  # the requests need a new worker in order to finish
                        await locked.aclose()
                        await holding
                        await lock_out_new_workers()
                paused_at = time.monotonic()
                await self._call_workers("pause")
                yield paused_at
            finally:
                if not (self.why_not_serving or _is_closing()):
                    await self._call_workers("resume")
                    self._tracker.release_all(_BY_ENGINE)

    async def _call_workers(self, method: str, *arguments: object, may_refuse: bool = False) -> None:
        groups = self._pool.serving_groups()
        await call_groups(groups, lambda group: call_leaders(group, method, *arguments), may_refuse=may_refuse)


def _config_json(deployment: Deployment) -> dict[str, Any]:
    return read_json(deployment.checkpoint.folder() / "config.json")


def _is_closing() -> bool:
    """Whether this operation has been cancelled, which only a shutdown does. Nothing then ends a call that hangs."""
    task = asyncio.current_task()
    return bool(task and task.cancelling())


async def _stage_on(update: HostWeights, group: WorkerGroup) -> WorkerGroup:
    """Stage an update on a group's shards. Under expert parallelism, a tensor need only be known to one of them."""
    if unknown := set.intersection(*await call_shards(group, "stage_weights", update.buckets)):
        raise RequestError(f"the model has no tensor {min(unknown)}")
    return group
