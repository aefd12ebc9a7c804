"""The serving process's hold on the cluster. It creates every actor, so they all end when it does.

It also keeps each request's tokens so far, which is all that a request needs in order to go on elsewhere. Each
submission to a worker is an attempt with an id of its own, so whatever an earlier attempt still says is dropped.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from typing import Any

from shoal.cluster.messages import Gathered, Route
from shoal.cluster.routing.controller_link import ControllerLink
from shoal.cluster.routing.event_reader import read_events
from shoal.cluster.runtime.placement import least_workers
from shoal.cluster.runtime.ray_session import ray_session, starts_private
from shoal.cluster.supervision.crash_record import Failure
from shoal.cluster.supervision.worker_handle import WorkerHandle
from shoal.cluster.supervision.worker_pool import WorkerPool
from shoal.config import EngineConfig
from shoal.errors import EngineError, GenerationError, RequestError, ShoalError
from shoal.request import Output, Request
from shoal.worker.loading.checkpoint import Checkpoint

_log = logging.getLogger("shoal")
_ROUTES_PER_CALL = 128
_PING_SECONDS = 1.0
_PROBATION_TOKENS = 8  # past those delivered: a worker may have been a few steps further when it crashed
_MOST_CRASHES = 5  # outside any step no request can be singled out, but none may go on ending workers for ever
_NO_ROUTING = {"predicted_cached_tokens": 0, "actual_cached_tokens": 0, "event_lag_ms": 0.0}

Receiver = Callable[[Output | ShoalError], None]


@dataclass(eq=False)
class TrackedRequest:
    """One request, from its submission to its end."""

    request: Request  # whose `generated` grows
    receiver: Receiver
    attempt: str | None = None  # None while it is paused, or waits for an inquest
    member: WorkerHandle | None = None  # None until it is routed
    holder: WorkerHandle | None = None  # the worker that it has just left, which still has its blocks
    paused: bool = False
    crashes: int = 0  # that it was present at since its last token


class Supervisor:
    """Starting blocks. After that, use it from the one event loop that awaits `run`."""

    def __init__(self, cleanup: ExitStack, config: EngineConfig, checkpoint: Checkpoint, vetted: Future[Any]) -> None:
        """The actors start at once, but no weights are fetched before `vetted` has a result."""
        private = starts_private(config.ray_address)
        processes = (config.workers or least_workers(config)) * config.tensor_parallel_size
        cleanup.enter_context(ray_session(config.ray_address, actors=processes + 1))
        self._config = config
        self._controller = ControllerLink(cleanup, config)
        self.fleet = WorkerPool(cleanup, config, checkpoint, private, vetted)
        self.max_model_len = self.fleet.model.max_model_len
        self.weights = self.fleet.model.weights
        self.failure: str | None = None  # why it can serve no more
        self._flights: dict[TrackedRequest, None] = {}  # all that are open, in order of arrival
        self._attempts: dict[str, TrackedRequest] = {}
        self._unrouted: dict[str, TrackedRequest] = {}
        self._ids = count()
        self._failovers = 0
        self._wake = asyncio.Event()

    @property
    def capacity(self) -> int:
        """How many requests its workers can run at once."""
        return self.fleet.model.max_num_seqs * len(self.fleet.members())

    async def run(self) -> None:
        """Carry requests and outputs until cancelled."""
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self.fleet.run(self))
                await self._route()
        finally:
            self.failure = "the engine has stopped"
            self.give_up(self.failure)

    def submit(self, request: Request, receiver: Receiver) -> TrackedRequest:
        if self.failure:
            raise EngineError(self.failure)
        self._flights[flight := TrackedRequest(request, receiver)] = None
        self._attempt(flight)
        return flight

    def abort(self, flight: TrackedRequest) -> None:
        self._flights.pop(flight, None)
        self._withdraw(flight)

    def pause(self, flight: TrackedRequest) -> None:
        """Take it off its worker, whose cache keeps its blocks for as long as there is room."""
        if flight.attempt:
            self._withdraw(flight)
            flight.paused = True

    def resume(self, flight: TrackedRequest) -> None:
        if flight.paused:
            flight.paused = False
            self._attempt(flight)

    def _attempt(self, flight: TrackedRequest) -> None:
        if flight in self._flights:
            flight.attempt = str(next(self._ids))
            self._attempts[flight.attempt] = self._unrouted[flight.attempt] = flight
            self._wake.set()

    def _withdraw(self, flight: TrackedRequest) -> None:
        if flight.attempt:
            del self._attempts[flight.attempt]
            self._unrouted.pop(flight.attempt, None)
            if flight.member:
                flight.member.commands.put(flight.attempt)
        flight.attempt = flight.member = None

    def _fail(self, flight: TrackedRequest, error: ShoalError) -> None:
        if flight in self._flights:
            self.abort(flight)
            flight.receiver(error)

    async def _route(self) -> None:
        unsent: list[str] = []
        model = self.fleet.model
        while True:
            self._wake.clear()
            ready_workers = self.fleet.ready_workers()
            flights = dict(islice(self._unrouted.items(), _ROUTES_PER_CALL if ready_workers else 0))
            routes = [
                Route.of(name, each.request, model.has_encoder, bool(each.holder)) for name, each in flights.items()
            ]
            choices = await self._controller.route(ready_workers, model, routes, unsent)
            members, unsent = {member.rank: member for member in ready_workers if member.state != "dead"}, []
            for (attempt, flight), choice in zip(flights.items(), choices, strict=True):
                if flight.attempt == attempt and choice and choice[0] in members:
                    self._dispatch(attempt, members[choice[0]], None if choice[1] is None else members.get(choice[1]))
                else:
                    unsent.append(attempt)
            if not (unsent or (self._unrouted and ready_workers)):
                with suppress(TimeoutError):
                    async with asyncio.timeout(_PING_SECONDS):
                        await self._wake.wait()

    def _dispatch(self, attempt: str, member: WorkerHandle, holder: WorkerHandle | None) -> None:
        flight = self._unrouted.pop(attempt)
        holder, flight.holder, flight.member = flight.holder or holder, None, member
        name = holder.name if holder and holder is not member else None
        member.commands.put(replace(flight.request, id=attempt, generated=flight.request.generated[:], kv_source=name))

    def _move(self, flight: TrackedRequest) -> None:
        """Away from a living worker, whose blocks the next one may pull."""
        flight.holder = flight.member if self._config.peer_bytes_per_second else None
        self._withdraw(flight)
        self._attempt(flight)

    def deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            if (flight := self._attempts.get(output.request_id)) is None:
                continue
            if output.finish_reason:
                flight.member = None  # which needs no abort
            if output.error:
                _log.warning("Request %r %s: %s", flight.request.id, output.finish_reason, output.error[:200])
                kind = RequestError if output.finish_reason == "refused" else GenerationError
                self._fail(flight, kind(output.error))
                continue
            assert output.offset == len(flight.request.generated)
            flight.request.generated += output.tokens
            flight.crashes = 0
            if output.finish_reason:
                self.abort(flight)
            flight.receiver(output)
            if (
                flight.member
                and flight.member.prefills
                and not all(each.prefills for each in self.fleet.ready_workers())
            ):
                self._move(flight)

    def ready_workers_changed(self) -> None:
        self._wake.set()

    def lost(self, member: WorkerHandle, inquest: "asyncio.Task[Failure] | None") -> None:
        """Its requests go on at once; but a suspect waits to hear whether it is to blame."""
        flights = {flight.attempt: flight for flight in self._flights if flight.member is member}
        if flights:
            names = ", ".join(repr(flight.request.id) for flight in flights.values())
            _log.warning("These requests leave worker %d: %s", member.rank, names)
        self._failovers += len(flights) * bool(inquest)
        held = []
        for flight in flights.values():
            if not inquest:
                self._move(flight)
                continue
            self._withdraw(flight)
            if len(flight.request.generated) < flight.request.quarantined_until:
                held.append(flight)
            else:
                self._attempt(flight)
        if inquest:
            limits = {flight: len(flight.request.generated) + _PROBATION_TOKENS for flight in flights.values()}
            inquest.add_done_callback(partial(self._judge, flights, limits, held))

    def _judge(
        self,
        flights: dict[str | None, TrackedRequest],
        limits: dict[TrackedRequest, int],
        held: list[TrackedRequest],
        inquest: "asyncio.Task[Failure]",
    ) -> None:
        if inquest.cancelled():
            return
        death = inquest.result()
        if death.culprit in flights:
            culprit = flights[death.culprit]
            _log.error("Request %r crashed a worker while it ran alone", culprit.request.id)
            self._fail(culprit, GenerationError(f"this request crashed a worker, even alone: {death.reason}"))
        elif death.crashed and death.culprit is None:
            for flight, limit in limits.items():
                was_suspect = len(flight.request.generated) < flight.request.quarantined_until
                flight.request.quarantined_until = limit
                flight.crashes += 1
                if flight.crashes == _MOST_CRASHES:
                    self._fail(
                        flight, GenerationError(f"workers keep crashing before this request runs: {death.reason}")
                    )
                elif flight.member and not was_suspect and len(flight.request.generated) < limit:  # it left unjudged
                    self._withdraw(flight)
                    self._attempt(flight)
        for flight in held:
            self._attempt(flight)

    def give_up(self, reason: str) -> None:
        for flight in list(self._flights):
            self._fail(flight, EngineError(reason))

    async def status(self) -> dict[str, Any]:
        controller, workers = await asyncio.gather(self._controller.status(), self.fleet.status())
        routing = controller.pop("ranks")
        return {
            "routing": self._config.routing,
            "open_requests": len(self._flights),
            "failovers": self._failovers,
            "controller": controller,
            "workers": [worker | routing.get(worker["rank"], _NO_ROUTING) for worker in workers],
        }

    def events(self) -> AsyncGenerator[Gathered]:
        if not self._config.kv_cache_config.event_buffer_max_size:
            raise RequestError("KV events are off: set event_buffer_max_size above 0")
        return read_events(self._controller, self.fleet.ready_workers)
