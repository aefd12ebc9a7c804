"""Calls that change every serving worker, and that stay right if a worker dies at any point.

A group whose call fails is in an unknown state, so it is killed. Its replacement gets the cluster's state from the
pool's start hooks. A frozen group is killed by its heartbeats, which also ends the calls to it.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, TypeVar

from ray.exceptions import RayError, RayTaskError

from shoal.cluster.supervision.worker_group import WorkerGroup
from shoal.cluster.supervision.worker_handle import WorkerState
from shoal.errors import EngineError, ShoalError

T = TypeVar("T")

_log = logging.getLogger("shoal")


class StartHook(Protocol):
    """Gives a starting worker group a part of the cluster's state. The pool holds its lock during each call.

    The state may change between the two calls. A ShoalError or a RayError fails the start.
    """

    async def before_load(self, group: WorkerGroup) -> None:
        """The group's shards have been placed, and have not loaded the model."""

    async def before_ready(self, group: WorkerGroup) -> None:
        """The group has loaded the model. It takes requests as soon as every hook has returned."""


async def call_leaders(group: WorkerGroup, method: str, *arguments: object) -> list[Any]:
    """Call a method of `WorkerActor` on the leader of each of a group's workers at once, and return the results."""
    return await all_results([getattr(worker.actor, method).remote(*arguments) for worker in group.workers])


async def call_shards(group: WorkerGroup, method: str, *arguments: object) -> list[Any]:
    """Call a method of `WorkerActor` on each of a group's shards at once, and return the results."""
    return await all_results([getattr(shard.actor, method).remote(*arguments) for shard in group.shards])


async def all_results(calls: Sequence[Awaitable[T]]) -> list[T]:
    """The results of one group's Ray calls.

    A dead process raises at once, since the others may be waiting for it. An error that a call itself raised waits
    for the other calls, so that none is still running when the caller undoes them.
    """

    async def result_or_refusal(call: Awaitable[T]) -> T | RayTaskError:
        try:
            return await call
        except RayTaskError as error:
            if isinstance(error.cause, ShoalError):
                return error
            raise

    results = await asyncio.gather(*map(result_or_refusal, calls))
    if refusal := next((each for each in results if isinstance(each, RayTaskError)), None):
        raise refusal
    return results  # type: ignore[return-value]


async def call_groups(
    groups: Sequence[WorkerGroup], call: Callable[[WorkerGroup], Awaitable[T]], *, may_refuse: bool = False
) -> list[T]:
    """Await `call` for all groups at once. Returns the results of those that are still alive.

    With `may_refuse`, an error in a live process leaves its group as it is, and is raised as a ShoalError once all
    calls have ended. Use it for calls that change nothing when they fail.
    """
    results: list[T] = []
    refusals: list[ShoalError] = []

    async def call_one(group: WorkerGroup) -> None:
        try:
            results.append(await call(group))
        except (RayError, ShoalError) as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if may_refuse and not isinstance(cause, RayError):
                failure = f"worker {group.workers[0].rank} failed: {type(cause).__name__}: {cause}"
                refusals.append(cause if isinstance(cause, ShoalError) else EngineError(failure))
                return
            if not isinstance(cause, RayError):
                _log.error("Worker %d is replaced, since a call to it failed: %s", group.workers[0].rank, error)
            group.state = WorkerState.DEAD
            group.cleanup.close()

    await asyncio.gather(*map(call_one, groups))
    if refusals:
        raise refusals[0]
    return results
