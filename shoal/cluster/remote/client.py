"""The supervisor's client: a front end's stand-in for a `Supervisor` in another process."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any, Protocol

from shoal.cluster.messages import GatheredEvents, decode
from shoal.cluster.remote.connection import Connection, ConnectionLostError
from shoal.cluster.remote.messages import Hello, SharedState
from shoal.cluster.remote.tracker import RemoteTracker
from shoal.cluster.sockets import Endpoint
from shoal.cluster.supervision.rolling_upgrade import RollRequest
from shoal.cluster.supervision.state import ClusterState
from shoal.errors import EngineError, ShoalError
from shoal.request import LoadLoraRequest, Output

_log = logging.getLogger("shoal")
_RETRY_SECONDS = 0.2
_METRICS_SECONDS = 1.0  # so a front end that is killed takes at most this much of its counts with it
_EVENT_WINDOW = 64  # batches of KV events that may be on their way to a reader


class MetricsSource(Protocol):
    """A front end's request metrics."""

    def take_increases(self) -> Mapping[Any, float]:
        """By how much each series has grown since the last call."""

    def export_recent(self) -> bytes:
        """The live page's statistics."""


class SupervisorClient:
    """Keeps a front end connected to the supervisor. Call `start`, and keep `run` running.

    While there is no connection, requests and changes wait for one, up to `placement_timeout`, and
    the cluster is taken to have no ready worker.
    """

    shared_state: SharedState  # it exists once `start` has returned

    def __init__(self, endpoint: Endpoint, node: str) -> None:
        self.endpoint = endpoint  # set it when the supervisor has restarted
        self.metrics: MetricsSource | None = None
        self._node = node
        self._connection: Connection | None = None
        self._is_connected = asyncio.Event()
        self._is_announced = False
        self._ids = count()
        self._reservations: dict[int, int] = {}
        self._aborts: dict[str, Callable[[], None]] = {}  # by the names that the supervisor has granted
        self._event_queues: dict[int, asyncio.Queue[bytes | None]] = {}  # None marks a lost connection

    @cached_property
    def tracker(self) -> RemoteTracker:
        return RemoteTracker(self.state)

    def new_id(self) -> int:
        return next(self._ids)

    async def start(self) -> None:
        """Make the first connection, and fetch the cluster's state. Raises ShoalError."""
        self._carrying = await self._connect()

    async def run(self) -> None:
        """Connect again whenever the connection is lost. When cancelled, fail the open requests."""
        reporting = asyncio.create_task(self._report_metrics())
        try:
            while True:
                await asyncio.shield(self._carrying)
                self._on_disconnected()
                _log.warning("The front end with pid %d has lost the supervisor, and waits for it", os.getpid())
                deadline = time.monotonic() + self.state.config.placement_timeout
                while not self._connection:
                    if time.monotonic() > deadline:
                        self.tracker.fail_all(str(_unreachable()))
                    await asyncio.sleep(_RETRY_SECONDS)
                    with suppress(ConnectionLostError):
                        self._carrying = await self._connect()
        finally:
            reporting.cancel()
            self.tracker.stop()
            self._send_metrics()

    async def _connect(self) -> asyncio.Task[None]:
        """Returns the task that carries the new connection."""
        connection = await Connection.connect(self.endpoint)
        carrying = asyncio.create_task(connection.run(self))
        sent = Hello(dict(self._reservations), set(self._aborts))
        await connection.call("hello", sent)  # which calls `on_state` before it returns
        for reservation in sent.reservations.keys() - self._reservations.keys():  # their requests ended meanwhile
            connection.notify("release", reservation)
        for name in sent.names - self._aborts.keys():
            connection.notify("release_name", name)
        self._connection = connection
        self._is_connected.set()
        training = self.shared_state.training
        self.tracker.on_connected(connection, has_weights=not (training and training.why_not_serving))
        if self._is_announced:
            self.announce()
        return carrying

    def _on_disconnected(self) -> None:
        self._connection = None
        self._is_connected.clear()
        self.shared_state = replace(self.shared_state, cluster=replace(self.state, has_ready_worker=False))
        self.tracker.on_disconnected()
        for queue in self._event_queues.values():
            queue.put_nowait(None)

    async def connected(self) -> Connection:
        """The connection, once there is one. Raises EngineError after `placement_timeout`."""
        while not self._connection:
            try:
                await asyncio.wait_for(self._is_connected.wait(), self.state.config.placement_timeout)
            except TimeoutError:
                raise _unreachable() from None
        return self._connection

    async def _call_now(self, method: str, *arguments: object) -> Any:
        if not self._connection:
            raise _unreachable()
        return await self._connection.call(method, *arguments)

    async def _call_until_answered(self, method: str, *arguments: object) -> Any:
        """For a call whose effect ends with its connection, so that it can be made again on the next."""
        while True:
            with suppress(ConnectionLostError):
                return await (await self.connected()).call(method, *arguments)
            await asyncio.sleep(_RETRY_SECONDS)

    def _notify(self, method: str, *arguments: object) -> None:
        if self._connection:
            self._connection.notify(method, *arguments)

    def announce(self) -> None:
        """List this front end in the status."""
        self._is_announced = True
        self._notify("announce", os.getpid(), self._node)

    # As `Supervisor`

    @property
    def state(self) -> ClusterState:
        return self.shared_state.cluster

    async def status(self) -> dict[str, Any]:
        return dict(await self._call_now("status"))

    async def change(self, path: str, *arguments: object) -> object:
        """See `FrontendSession.change`."""
        return await (await self.connected()).call("change", path, *arguments)

    async def scale(self, workers: int, drain: int | None = None) -> None:
        await self.change("supervisor.scale", workers, drain)

    async def roll(self, request: RollRequest) -> None:
        await self.change("supervisor.roll", request)

    async def load_lora_adapter(self, request: LoadLoraRequest) -> None:
        await self.change("supervisor.load_lora_adapter", request)

    async def unload_lora_adapter(self, name: str) -> None:
        await self.change("supervisor.unload_lora_adapter", name)

    async def events(self) -> AsyncGenerator[GatheredEvents]:
        """It raises ConnectionLostError if the connection is lost: a new stream begins with new snapshots."""
        connection, stream = await self.connected(), self.new_id()
        queue = self._event_queues[stream] = asyncio.Queue()
        try:
            await connection.call("open_events", stream, _EVENT_WINDOW)
            while (data := await queue.get()) is not None:
                connection.notify("acknowledge_events", stream)
                yield decode(data, GatheredEvents)
            raise ConnectionLostError("the cluster's supervisor was lost: subscribe again")
        finally:
            del self._event_queues[stream]
            connection.notify("close_events", stream)

    # What the front ends share

    @asynccontextmanager
    async def reserve(self, num_choices: int, limit: int) -> AsyncIterator[int | None]:
        """A context in which choices count as open. If they would pass the limit, it gives the number that are open."""
        reservation = self.new_id()
        try:
            if (num_open := await self._call_until_answered("reserve", reservation, num_choices, limit)) is None:
                self._reservations[reservation] = num_choices
            yield num_open
        finally:
            self._reservations.pop(reservation, None)
            self._notify("release", reservation)

    @asynccontextmanager
    async def claim_name(self, name: str, abort: Callable[[], None]) -> AsyncIterator[bool]:
        """A context in which any front end's `abort_named` calls `abort`. It gives False if the name is taken."""
        try:
            if is_granted := await self._call_until_answered("claim_name", name):
                self._aborts[name] = abort
            yield is_granted
        finally:
            self._aborts.pop(name, None)
            self._notify("release_name", name)

    async def abort_named(self, name: str) -> bool:
        return bool(await self._call_now("abort_named", name))

    async def gather_metrics(self, *, with_recent: bool) -> tuple[dict[Any, float], list[bytes]]:
        totals, recent = await self._call_now("gather_metrics", with_recent)
        return totals, recent

    async def _report_metrics(self) -> None:
        while True:
            await asyncio.sleep(_METRICS_SECONDS)
            self._send_metrics()

    def _send_metrics(self) -> None:
        if self._connection and self.metrics and (increases := self.metrics.take_increases()):
            self._connection.notify("add_metrics", increases)

    # Calls from the supervisor

    def on_state(self, state: SharedState) -> None:
        self.shared_state = state
        self.tracker.on_state(state.cluster)

    def on_ping(self) -> None:
        pass

    def on_outputs(self, data: bytes) -> None:
        self.tracker.on_outputs(decode(data, list[Output]))

    def on_error(self, request_id: str, error: ShoalError) -> None:
        self.tracker.on_error(request_id, error)

    def on_abort(self, name: str) -> None:
        if abort := self._aborts.get(name):
            abort()

    def on_events(self, stream: int, data: bytes) -> None:
        if queue := self._event_queues.get(stream):
            queue.put_nowait(data)

    def on_metrics(self, with_recent: bool) -> bytes:
        self._send_metrics()
        return self.metrics.export_recent() if self.metrics and with_recent else b""


def _unreachable() -> EngineError:
    return EngineError("the cluster's supervisor is restarting, or is out of reach: try again later")
