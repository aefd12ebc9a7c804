"""The serving process's line to the controller. All that one knows can be rebuilt, so a lost one is replaced."""

import asyncio
import logging
from contextlib import ExitStack, suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shoal.cluster.messages import Choice, EventPage, Route, WorkerInfo, decode, encode
from shoal.cluster.routing.controller import Controller
from shoal.cluster.runtime.placement import create_actor
from shoal.cluster.supervision.worker_handle import WorkerHandle
from shoal.config import EngineConfig

_log = logging.getLogger("shoal")
_STATUS_SECONDS = 1.0
_RETRY_SECONDS = 0.2


class ControllerLink:
    def __init__(self, cleanup: ExitStack, config: EngineConfig) -> None:
        self.epoch = 0
        self._config = config
        self._cleanup = cleanup.enter_context(ExitStack())
        self._last_failure: str | None = None
        self._last_status: dict[str, Any] = {
            "pid": 0,
            "node": "",
            "indexed_blocks": 0,
            "booked_requests": 0,
            "ranks": {},
        }
        self._create()

    def _create(self) -> None:
        # Every request waits for it, so it sits beside this process, and is not lost with a worker's node.
        # Under a soft affinity, Ray would put an actor that asks for no resources on any node.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._actor = create_actor(
            self._cleanup, Controller, self._config, self.epoch, num_cpus=0, scheduling_strategy=here
        )
        self._told: list[WorkerHandle] | None = None

    async def route(
        self, ready_workers: list[WorkerHandle], model: WorkerInfo, routes: list[Route], unsent: list[str]
    ) -> list[Choice | None]:
        """Each request's choice, or None to ask again. `unsent` were routed before, but never went to a worker.

        Call it one at a time, and now and then with nothing to route: it is also how a loss is noticed.
        """
        config = self._config
        patience = config.worker_timeout + (config.placement_timeout if self._told is None else 0)
        try:
            if ready_workers != self._told:
                workers = [(member.rank, member.epoch, member.prefills, member.actor) for member in ready_workers]
                await _within(patience, self._actor.attach.remote(workers, model.namespace, model.kinds))
                self._told = ready_workers
            return list(await _within(patience, self._actor.route.remote(encode(routes), unsent)))
        except (RayError, TimeoutError) as error:
            reason = "it did not answer" if isinstance(error, TimeoutError) else "its process or its node is gone"
            self._last_failure = f"epoch {self.epoch}: {getattr(error, 'cause', None) or reason}"
            _log.error("The controller failed in %s", self._last_failure)
            self._cleanup.close()
            self.epoch += 1
            await asyncio.sleep(_RETRY_SECONDS)
            self._create()
            return [None] * len(routes)

    async def read_events(self, cursor: tuple[int, int] | None) -> tuple[EventPage, tuple[int, int]]:
        """A cursor is (the controller's epoch, a place in its buffer). Waits for a controller, if need be."""
        while True:
            epoch = self.epoch
            try:
                place = cursor[1] if cursor and cursor[0] == epoch else None
                page = decode(await self._actor.read_events.remote(place), EventPage)
                return page, (epoch, page.cursor)
            except RayError:
                await asyncio.sleep(_RETRY_SECONDS)

    async def status(self) -> dict[str, Any]:
        """The last that a controller gave, if this one gives none in time."""
        stale = True
        with suppress(RayError, TimeoutError):
            self._last_status = await asyncio.wait_for(self._actor.status.remote(), _STATUS_SECONDS)
            stale = False
        return self._last_status | {"epoch": self.epoch, "last_failure": self._last_failure, "stale": stale}


async def _within(seconds: float, call: Any) -> Any:
    """Counted in beats of this loop, so that a pause of our own is not held against the callee."""
    answer = asyncio.wrap_future(call.future())
    try:
        for _ in range(round(seconds)):
            if (await asyncio.wait([answer], timeout=1))[0]:
                return answer.result()
        raise TimeoutError
    finally:
        answer.cancel()
