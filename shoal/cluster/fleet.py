"""Keeps each rank alive: replaces its worker when it dies or its node drains, and adds and retires ranks."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from typing import Any, Protocol

import ray
from ray.exceptions import RayError

from shoal.cluster.crash_record import Death
from shoal.cluster.member import Member
from shoal.cluster.messages import NodeInfo
from shoal.cluster.placement import Placement, as_own_error, load_workers, refuse_if_different, results, start_loading
from shoal.config import EngineConfig
from shoal.errors import ConfigError, RequestError, ShoalError
from shoal.request import Output
from shoal.worker.checkpoint import Checkpoint

_log = logging.getLogger("shoal")
_MAX_WORKERS = 4096
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.25, 30.0
_STEADY_SECONDS = 10.0  # a worker that lived this long starts the back-off anew
_STARTS_BEFORE_GIVING_UP = 3
_DRAIN_POLL_SECONDS = 2.0
_LOAD_POLL_SECONDS = 10.0


class Listener(Protocol):
    def deliver(self, outputs: list[Output]) -> None: ...

    def roster_changed(self) -> None: ...

    def lost(self, member: Member, inquest: "asyncio.Task[Death] | None") -> None:
        """There is no inquest for a worker that was dismissed."""

    def give_up(self, reason: str) -> None:
        """No worker is ready, and new ones keep failing to start."""


@dataclass
class _Rank:
    member: Member
    last_failure: str | None = None
    retiring: bool = False


class Fleet:
    """Starting blocks. After that, use it from the one event loop that awaits `run`."""

    def __init__(
        self, cleanup: ExitStack, config: EngineConfig, checkpoint: Checkpoint, private: bool, vetted: Future[Any]
    ) -> None:
        self._config = config
        self._private = private
        self._placement = Placement(config, checkpoint, private)
        self._ranks = {rank: _Rank(Member(rank, 0)) for rank in range(self._placement.count)}
        self._lives = Counter(self._ranks.keys())  # a rank that is retired and added again does not reuse an epoch
        cleanup.callback(self._kill_all)
        members = self.members()
        for member in members:
            member.actor = self._placement.create(member.cleanup)
        nodes = self._placement.wait([member.actor for member in members])
        self._nodes: dict[str, NodeInfo] = {node.id: node for node in nodes}  # as they were before any worker loaded
        vetted.result()
        results([members[0].actor.vet.remote()])
        if private and config.load_format != "dummy":
            checkpoint.weight_files()  # once, and here, where the user can watch the download
        infos = load_workers(config, [member.actor for member in members], nodes)
        for member, node, info in zip(members, nodes, infos, strict=True):
            member.node, member.info, member.state, member.last_status = node, info, "ready", info.status
        self.model = min(infos, key=lambda info: info.max_model_len)  # which every later worker must match

    def members(self) -> list[Member]:
        return [self._ranks[rank].member for rank in sorted(self._ranks)]

    def roster(self) -> list[Member]:
        """Those that take requests. One that drains does so for as long as no other can."""
        members = self.members()
        return [m for m in members if m.state == "ready"] or [m for m in members if m.state == "draining" and m.info]

    def _kill_all(self) -> None:
        for member in self.members():
            member.cleanup.close()

    async def run(self, listener: Listener) -> None:
        self._listener = listener
        async with asyncio.TaskGroup() as group:
            self._spawn: Callable[[Coroutine[Any, Any, Any]], asyncio.Task[Any]] = group.create_task
            for rank in self._ranks.values():
                self._spawn(self._keep(rank))
            await (asyncio.Event().wait() if self._private else self._follow_draining_nodes())

    def scale(self, workers: int, drain: int | None = None) -> None:
        """The rank `drain` leaves in any case. Beyond it, those that are not ready leave first, then the highest."""
        staying = [rank for rank in self._ranks.values() if not rank.retiring]
        if not 1 <= workers <= _MAX_WORKERS:
            raise RequestError(f"the number of workers must be from 1 to {_MAX_WORKERS}, not {workers}")
        if drain is not None and drain not in (ranks := sorted(rank.member.rank for rank in staying)):
            raise RequestError(f"there is no rank {drain} to drain: the ranks are {', '.join(map(str, ranks))}")
        try:
            self._placement.check(workers)
        except ConfigError as error:
            raise RequestError(str(error)) from None
        staying.sort(key=lambda rank: (rank.member.rank == drain, rank.member.state != "ready", rank.member.rank))
        kept = min(workers, len(staying) - (drain is not None))
        for rank in staying[kept:]:
            rank.retiring = True
            if rank.member.state == "ready":
                rank.member.state = "draining"
        free = (number for number in count() if number not in self._ranks)
        for _ in range(workers - kept):
            number = next(free)
            self._ranks[number] = _Rank(self._new_member(number))
            self._spawn(self._keep(self._ranks[number]))
        self._changed()

    def _new_member(self, rank: int) -> Member:
        self._lives[rank] += 1
        return Member(rank, self._lives[rank] - 1)

    def _changed(self) -> None:
        # A worker that waits for room may be waiting for the very GPU that a retiring one holds.
        others = [rank.member for rank in self._ranks.values() if not rank.retiring]
        relieved = any(member.state == "ready" for member in others)
        for rank in self._ranks.values():
            if rank.retiring and (relieved or rank.member.state != "draining" or not self._placement.has_spare_room()):
                rank.member.dismissed.set()
        self._listener.roster_changed()

    async def _keep(self, rank: _Rank) -> None:
        backoff, failed_starts = 0.0, 0
        while True:
            member = rank.member
            if failure := await self._try_start(member):
                failed_starts += 1
                self._record(rank, member, f"it did not start: {failure}")
                if failed_starts >= _STARTS_BEFORE_GIVING_UP and not self.roster():
                    self._listener.give_up(f"no worker is left, and a new one did not start: {failure}")
            elif member.info:
                failed_starts, began = 0, time.monotonic()
                await self._serve(rank, member)
                backoff *= time.monotonic() - began < _STEADY_SECONDS
            member.state = "dead"
            member.cleanup.close()
            if rank.retiring:
                break
            await asyncio.sleep(backoff)
            backoff = min(max(2 * backoff, _FIRST_BACKOFF), _LONGEST_BACKOFF)
            if rank.retiring:
                break
            rank.member = self._new_member(member.rank)
            rank.member.node = member.node  # until it is placed, its share of that node is kept for it
        del self._ranks[rank.member.rank]
        _log.info("Worker %d has left", rank.member.rank)
        self._changed()

    async def _try_start(self, member: Member) -> ShoalError | None:
        if member.info:
            return None
        starting, dismissal = asyncio.create_task(self._start(member)), asyncio.create_task(member.dismissed.wait())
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

    async def _start(self, member: Member) -> None:
        member.actor = self._placement.create(member.cleanup)
        try:
            found = await asyncio.wait_for(member.actor.node.remote(), self._config.placement_timeout)
        except TimeoutError:
            raise ConfigError(f"no room in {self._config.placement_timeout:g} s{self._placement.needs()}") from None
        node = member.node = self._nodes.setdefault(found.id, found)
        sharing = sum(other.node is node for other in self.members())
        loading = start_loading(self._config, member.actor, node, sharing).future()
        loaded = asyncio.wrap_future(loading)
        loaded.add_done_callback(lambda done: done.cancelled() or done.exception())  # it is read from `loading`
        while not (await asyncio.wait([loaded], timeout=_LOAD_POLL_SECONDS))[0]:
            try:  # a load may take any time, but a worker that loads still answers
                await asyncio.wait_for(member.actor.node.remote(), self._config.step_timeout)
            except TimeoutError:
                raise ConfigError("it froze while it loaded") from None
        info = loading.result()
        refuse_if_different(member.rank, info, self.model, node)
        if info.max_model_len < self.model.max_model_len:
            raise ConfigError(
                f"its pool holds {info.max_model_len} tokens, but {self.model.max_model_len} are promised"
            )
        member.info, member.state, member.last_status = info, "ready", info.status
        _log.info("Worker %d (epoch %d) is ready on %s: %s", member.rank, member.epoch, node.address, info.plan)
        self._changed()

    async def _serve(self, rank: _Rank, member: Member) -> None:
        death = await member.serve(self._config, self._listener.deliver)
        member.state = "dead"
        if death:
            self._record(rank, member, death.reason)
        self._listener.lost(member, self._spawn(self._inquire(rank, member, death)) if death else None)
        self._changed()

    async def _inquire(self, rank: _Rank, member: Member, death: Death) -> Death:
        if (found := await member.inquest(death)) is not death:
            self._record(rank, member, found.reason)
        return found

    @staticmethod
    def _record(rank: _Rank, member: Member, reason: str) -> None:
        rank.last_failure = f"epoch {member.epoch}: {reason}"
        _log.error("Worker %d failed in %s", member.rank, rank.last_failure)

    async def _follow_draining_nodes(self) -> None:
        while True:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
            try:
                draining = await asyncio.to_thread(ray._private.state.state.get_draining_nodes)
            except RayError:
                continue  # if the head stays away, Ray ends this process
            for rank in self._ranks.values():
                member = rank.member
                if member.node and member.node.id in draining and member.state == "ready":
                    self._record(rank, member, f"its node {member.node.address} is draining")
                    member.dismissed.set()

    async def status(self) -> list[dict[str, Any]]:
        ranks = [(self._ranks[number], self._ranks[number].member) for number in sorted(self._ranks)]
        statuses = await asyncio.gather(*(member.status() for _, member in ranks))
        return [
            {"rank": member.rank, "epoch": member.epoch, "state": member.state, "last_failure": rank.last_failure}
            | (status or _blank(self.model.status))
            | ({"running": 0, "waiting": 0} if member.state == "dead" else {})
            for (rank, member), status in zip(ranks, statuses, strict=True)
        ]


def _blank(status: dict[str, Any]) -> dict[str, Any]:
    return {key: _blank(value) if key == "cache" else type(value)() for key, value in status.items()}
