"""The supervisor's handle on the controller actor. A controller's state can be rebuilt, so a lost one is replaced."""

import asyncio
import logging
import time
from contextlib import ExitStack, suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shoal.cluster.messages import EventSlice, RoutedDeployment, RoutingDecision, RoutingRequest, decode, encode
from shoal.cluster.routing.controller import ControllerActor
from shoal.cluster.runtime.placement import create_actor
from shoal.cluster.supervision.deployment import with_events_for_routing
from shoal.cluster.supervision.worker_handle import WorkerHandle
from shoal.config import EngineConfig

_log = logging.getLogger("shoal")
_STATUS_TIMEOUT_SECONDS = 1.0
_RETRY_SECONDS = 0.2
_EMPTY_STATUS: dict[str, Any] = {"pid": 0, "node": "", "indexed_blocks": 0, "booked_requests": 0, "ranks": {}}

EventCursor = tuple[int, int]  # (a controller's epoch, a position in its event buffer)


class ControllerHandle:
    """Creates the controller, makes all calls to it, and replaces it when it dies or freezes."""

    def __init__(self, cleanup: ExitStack, config: EngineConfig) -> None:
        self._config = config
        self._cleanup = cleanup.enter_context(ExitStack())  # closing it kills the current controller
        self._epoch = 0
        self._actor = self._create_actor()
        self._attached: list[tuple[WorkerHandle, int, bytes]] | None = None  # what the current controller has been told
        self._last_failure: str | None = None
        self._last_failure_time: float | None = None
        self._last_status = _EMPTY_STATUS

    def _create_actor(self) -> Any:
        # Every request waits for the controller, so it runs on this node, and is not lost with a worker's node.
        # The affinity is hard: under a soft one, Ray puts an actor that reserves nothing on any node.
        this_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        return create_actor(
            self._cleanup, ControllerActor, self._config, self._epoch, num_cpus=0, scheduling_strategy=this_node
        )

    async def route(
        self, workers: list[WorkerHandle], requests: list[RoutingRequest], unsent: list[str]
    ) -> list[RoutingDecision | None]:
        """Call `Controller.route`, having told the controller of any change in the ready `workers` or their weights.

        If the controller fails, it is replaced, and every decision is None.
        """
        config = self._config
        timeout = config.worker_timeout + (config.placement_timeout if self._attached is None else 0)
        try:
            if (attached := [(w, w.rank, w.deployment.namespace) for w in workers]) != self._attached:
                await _result_within(timeout, self._actor.attach.remote(_by_deployment(workers)))
                self._attached = attached
            return list(await _result_within(timeout, self._actor.route.remote(encode(requests), unsent)))
        except (RayError, TimeoutError) as error:
            await self._replace(error)
            return [None] * len(requests)

    async def _replace(self, error: Exception) -> None:
        reason = "it did not answer" if isinstance(error, TimeoutError) else "its process or its node is gone"
        self._last_failure = f"epoch {self._epoch}: {getattr(error, 'cause', None) or reason}"
        self._last_failure_time = time.time()
        _log.error("The controller failed in %s", self._last_failure)
        self._cleanup.close()
        self._epoch += 1
        await asyncio.sleep(_RETRY_SECONDS)
        self._actor, self._attached = self._create_actor(), None

    async def read_events(self, cursor: EventCursor | None) -> tuple[EventSlice, EventCursor]:
        """The KV events after `cursor`, and the next cursor. It waits while the controller is being replaced."""
        while True:
            epoch = self._epoch
            try:
                position = cursor[1] if cursor and cursor[0] == epoch else None
                events = decode(await self._actor.read_events.remote(position), EventSlice)
                return events, (epoch, events.cursor)
            except RayError:
                await asyncio.sleep(_RETRY_SECONDS)

    async def status(self) -> dict[str, Any]:
        """The controller's status; or the last one received, marked stale, if it does not answer in time."""
        stale = True
        with suppress(RayError, TimeoutError):
            self._last_status = await asyncio.wait_for(self._actor.status.remote(), _STATUS_TIMEOUT_SECONDS)
            stale = False
        failure = {"last_failure": self._last_failure, "last_failure_time": self._last_failure_time}
        return self._last_status | {"epoch": self._epoch, "stale": stale} | failure


def _by_deployment(workers: list[WorkerHandle]) -> list[RoutedDeployment]:
    return [
        RoutedDeployment(
            each.number,
            with_events_for_routing(each.config),
            [(w.rank, w.epoch, w.prefill_only, w.actor) for w in workers if w.deployment is each],
            each.namespace,
            each.model.cache_specs,
            reuses_blocks=not each.model.is_encoder_only,
        )
        for each in dict.fromkeys(worker.deployment for worker in workers)
    ]


async def _result_within(seconds: float, call: Any) -> Any:
    """Await a Ray call, or raise TimeoutError.

    Time is counted in waits of one second, so a pause of this process does not count against the callee.
    """
    result = asyncio.wrap_future(call.future())
    try:
        for _ in range(round(seconds)):
            if (await asyncio.wait([result], timeout=1))[0]:
                return result.result()
        raise TimeoutError
    finally:
        result.cancel()
