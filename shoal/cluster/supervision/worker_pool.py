"""Keeps each rank alive: replaces its team when it dies or its node drains, and adds and retires ranks."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Protocol

import ray
from ray.exceptions import RayError

from shoal.cluster.messages import NodeInfo
from shoal.cluster.runtime.placement import Placement, accept, as_own_error, load_workers, results, start_loading
from shoal.cluster.supervision.crash_record import Failure
from shoal.cluster.supervision.worker_group import WorkerGroup
from shoal.cluster.supervision.worker_handle import WorkerHandle
from shoal.config import EngineConfig
from shoal.errors import ConfigError, RequestError, ShoalError
from shoal.request import Output
from shoal.worker.loading.checkpoint import Checkpoint

_log = logging.getLogger("shoal")
_MAX_WORKERS = 4096
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.25, 30.0
_STEADY_SECONDS = 10.0  # a worker that lived this long starts the back-off anew
_STARTS_BEFORE_GIVING_UP = 3
_DRAIN_POLL_SECONDS = 2.0
_LOAD_POLL_SECONDS = 10.0
_HANDOVER_SECONDS = 10.0
_FLUSH_SECONDS = 5.0


class Listener(Protocol):
    def deliver(self, outputs: list[Output]) -> None: ...

    def ready_workers_changed(self) -> None: ...

    def lost(self, member: WorkerHandle, inquest: "asyncio.Task[Failure] | None") -> None:
        """There is no inquest for a worker that was dismissed."""

    def give_up(self, reason: str) -> None:
        """No worker is ready, and new ones keep failing to start."""


@dataclass(eq=False)
class _WorkerSlot:
    """What one team after another fills."""

    team: WorkerGroup
    nodes: list[str] = field(default_factory=list)  # of its processes. They are kept for it until the next is placed
    last_failure: str | None = None
    retiring: bool = False

    @property
    def first(self) -> WorkerHandle:
        return self.team.members[0]


class WorkerPool:
    """Starting blocks. After that, use it from the one event loop that awaits `run`."""

    def __init__(
        self, cleanup: ExitStack, config: EngineConfig, checkpoint: Checkpoint, private: bool, vetted: Future[Any]
    ) -> None:
        self._config = config
        self._private = private
        self._placement = Placement(config, checkpoint, private)
        self._lives = Counter[int]()  # a rank that is retired and added again does not reuse an epoch
        self._nodes: dict[str, NodeInfo] = {}  # as they were before any worker loaded
        ranks = range(self._placement.count)
        together = [list(ranks)] if config.expert_parallel else [[rank] for rank in ranks]
        self._posts = [_WorkerSlot(self._new_team(each, each[0] < config.prefill_workers)) for each in together]
        cleanup.callback(self._kill_all)
        teams = [post.team for post in self._posts]
        for team in teams:
            self._placement.create(team)
        found = iter(self._placement.wait([process for team in teams for process in team.processes]))
        for post in self._posts:
            self._place(post, found)
        vetted.result()
        results([self._posts[0].first.actor.validate.remote()])
        if private and config.load_format != "dummy":
            checkpoint.weight_files()  # once, and here, where the user can watch the download
        infos = load_workers(config, teams)
        self.model = min(infos, key=lambda info: info.max_model_len)  # which every later worker must match

    def _new_team(self, ranks: list[int], prefills: bool) -> WorkerGroup:
        self._lives.update(ranks)
        return WorkerGroup([WorkerHandle(rank, self._lives[rank] - 1, prefills) for rank in ranks])

    def _place(self, post: _WorkerSlot, found: Iterable[NodeInfo]) -> None:
        for process, node in zip(post.team.processes, found, strict=False):
            process.node = self._nodes.setdefault(node.id, node)
        post.nodes = [process.node.id for process in post.team.processes if process.node]

    def members(self) -> list[WorkerHandle]:
        return [member for post in self._posts for member in post.team.members]

    def ready_workers(self) -> list[WorkerHandle]:
        """Those that take requests. One that drains does so for as long as no other can."""
        members = self.members()
        return [m for m in members if m.state == "ready"] or [m for m in members if m.state == "draining" and m.info]

    def _kill_all(self) -> None:
        try:
            if (self._config.kv_connector or self._config.kv_cache_config.disk_cache_dir) and ray.is_initialized():
                storing = [member.actor.settle.remote() for member in self.ready_workers()]
                ray.wait(storing, num_returns=len(storing), timeout=_FLUSH_SECONDS)
        finally:
            for post in self._posts:
                post.team.cleanup.close()

    async def run(self, listener: Listener) -> None:
        self._listener = listener
        async with asyncio.TaskGroup() as group:
            self._spawn: Callable[[Coroutine[Any, Any, Any]], asyncio.Task[Any]] = group.create_task
            for post in self._posts:
                self._spawn(self._keep(post))
            await (asyncio.Event().wait() if self._private else self._follow_draining_nodes())

    def scale(self, workers: int, drain: int | None = None) -> None:
        """The rank `drain` leaves in any case. Beyond it, those that are not ready leave first, then the highest."""
        staying, prefillers = [post for post in self._posts if not post.retiring], self._config.prefill_workers
        if self._config.expert_parallel:
            raise RequestError("these workers divide the experts among them, so their number is fixed at start")
        if not prefillers < workers <= _MAX_WORKERS:
            raise RequestError(f"the number of workers must be from {prefillers + 1} to {_MAX_WORKERS}, not {workers}")
        if drain is not None and drain not in (ranks := [post.first.rank for post in staying]):
            raise RequestError(f"there is no rank {drain} to drain: the ranks are {', '.join(map(str, ranks))}")
        try:
            self._placement.check(workers)
        except ConfigError as error:
            raise RequestError(str(error)) from None
        staying.sort(key=lambda post: (post.first.rank == drain, not post.first.prefills, post.team.state != "ready"))
        missing = prefillers - sum(post.first.prefills and post.first.rank != drain for post in staying)
        kept = min(workers - missing, len(staying) - (drain is not None))
        for post in staying[kept:]:
            post.retiring = True
            if post.team.state == "ready":
                post.team.state = "draining"
        taken = {member.rank for member in self.members()}
        for added, rank in zip(range(workers - kept), (rank for rank in count() if rank not in taken), strict=False):
            self._posts.append(post := _WorkerSlot(self._new_team([rank], added < missing)))
            self._spawn(self._keep(post))
        self._posts.sort(key=lambda post: post.first.rank)
        self._changed()

    def _changed(self) -> None:
        # A worker that waits for room may be waiting for the very GPU that a retiring one holds.
        others = [post.team.state for post in self._posts if not post.retiring]
        for post in self._posts:
            is_needed = "ready" not in others and post.team.state == "draining"
            if post.retiring and not (is_needed and self._placement.has_spare_room()):
                post.team.dismissed.set()
        self._listener.ready_workers_changed()

    async def _keep(self, post: _WorkerSlot) -> None:
        backoff, failed_starts = 0.0, 0
        while True:
            team = post.team
            if failure := await self._try_start(post):
                failed_starts += 1
                self._record(post, team, f"it did not start: {failure}")
                if failed_starts >= _STARTS_BEFORE_GIVING_UP and not self.ready_workers():
                    self._listener.give_up(f"no worker is left, and a new one did not start: {failure}")
            elif post.first.info:
                failed_starts, began = 0, time.monotonic()
                await self._serve(post, team)
                backoff *= time.monotonic() - began < _STEADY_SECONDS
            team.state = "dead"
            team.cleanup.close()
            if post.retiring:
                break
            await asyncio.sleep(backoff)
            backoff = min(max(2 * backoff, _FIRST_BACKOFF), _LONGEST_BACKOFF)
            if post.retiring:
                break
            post.team = self._new_team([member.rank for member in team.members], post.first.prefills)
        self._posts.remove(post)
        _log.info("Worker %d has left", post.first.rank)
        self._changed()

    async def _try_start(self, post: _WorkerSlot) -> ShoalError | None:
        if post.first.info:
            return None
        starting, dismissal = asyncio.create_task(self._start(post)), asyncio.create_task(post.team.dismissed.wait())
        try:
            await asyncio.wait((starting, dismissal), return_when=asyncio.FIRST_COMPLETED)
            return starting.result() if starting.done() else None
        except RayError as error:
            return as_own_error(error)
        except ShoalError as error:
            return error
        finally:
            starting.cancel()
            dismissal.cancel()

    async def _start(self, post: _WorkerSlot) -> None:
        team, config = post.team, self._config
        self._placement.create(team)
        try:
            self._place(post, await _answers(team, config.placement_timeout))
        except TimeoutError:
            raise ConfigError(f"no room in {config.placement_timeout:g} s{self._placement.needs()}") from None
        neighbours = Counter(node for other in self._posts for node in other.nodes)
        loaded = asyncio.gather(*start_loading(config, team, neighbours))
        loaded.add_done_callback(lambda done: done.cancelled() or done.exception())  # in case nobody waits any more
        while not (await asyncio.wait([loaded], timeout=_LOAD_POLL_SECONDS))[0]:
            try:  # a load may take any time, but a worker that loads still answers
                await _answers(team, config.step_timeout)
            except TimeoutError:
                raise ConfigError("it froze while it loaded") from None
        if (held := min(info.max_model_len for info in loaded.result())) < self.model.max_model_len:
            raise ConfigError(f"its pool holds {held} tokens, but {self.model.max_model_len} are promised")
        accept(team, loaded.result(), self.model)
        self._changed()

    async def _serve(self, post: _WorkerSlot, team: WorkerGroup) -> None:
        death = await team.serve(self._config, self._listener.deliver)
        team.state = "dead"
        if death:
            self._record(post, team, death.reason)
        inquest = self._spawn(self._inquire(post, team, death)) if death else None
        for member in team.members:
            self._listener.lost(member, inquest)
        self._changed()
        if not death:
            with suppress(RayError, TimeoutError):
                await asyncio.wait_for(self._hand_over(post.first), _HANDOVER_SECONDS)

    async def _hand_over(self, leaver: WorkerHandle) -> None:
        """Its hottest blocks go to the worker with the fewest, and its requests pull their own."""
        wanted = await leaver.actor.export_hot_blocks.remote()
        if self._config.peer_bytes_per_second and (heirs := [m for m in self.members() if m.state == "ready"]):
            statuses = zip(heirs, await asyncio.gather(*(heir.status() for heir in heirs)), strict=True)
            heir, _ = min(statuses, key=lambda each: (each[0].prefills, each[1]["cache"]["cached_num_blocks"]))
            await heir.actor.import_blocks.remote(leaver.name, wanted)
        await leaver.actor.settle.remote()

    async def _inquire(self, post: _WorkerSlot, team: WorkerGroup, death: Failure) -> Failure:
        if (found := await team.inquest(death)) is not death:
            self._record(post, team, found.reason)
        return found

    @staticmethod
    def _record(post: _WorkerSlot, team: WorkerGroup, reason: str) -> None:
        post.last_failure = f"epoch {team.members[0].epoch}: {reason}"
        _log.error("Worker %s failed in %s", ", ".join(str(member.rank) for member in team.members), post.last_failure)

    async def _follow_draining_nodes(self) -> None:
        while True:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
            try:
                draining = await asyncio.to_thread(ray._private.state.state.get_draining_nodes)
            except RayError:
                continue  # if the head stays away, Ray ends this process
            for post in self._posts:
                if (node := next((x for x in post.nodes if x in draining), None)) and post.team.state == "ready":
                    self._record(post, post.team, f"its node {self._nodes[node].address} is draining")
                    post.team.dismissed.set()

    async def status(self) -> list[dict[str, Any]]:
        ranks = [(post, member) for post in self._posts for member in post.team.members]
        statuses = await asyncio.gather(*(member.status() for _, member in ranks))
        return [
            {"rank": member.rank, "epoch": member.epoch, "state": member.state, "last_failure": post.last_failure}
            | {"prefills": member.prefills, "stale": False}
            | (status or _blank(self.model.status))
            | ({"running": 0, "waiting": 0} if member.state == "dead" else {})
            for (post, member), status in zip(ranks, statuses, strict=True)
        ]


async def _answers(team: WorkerGroup, seconds: float) -> list[NodeInfo]:
    asked = asyncio.gather(*(process.actor.node.remote() for process in team.processes))
    return list(await asyncio.wait_for(asked, seconds))


def _blank(status: dict[str, Any]) -> dict[str, Any]:
    return {key: _blank(value) if key == "cache" else type(value)() for key, value in status.items()}
