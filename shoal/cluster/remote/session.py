"""One front end's session with the supervisor: the calls that it may make, and all that it holds there."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from shoal.cluster.messages import GatheredEvents, encode
from shoal.cluster.remote.connection import Connection
from shoal.cluster.remote.messages import Hello
from shoal.cluster.supervision.tracked_request import TrackedRequest
from shoal.cluster.training.control import Upload
from shoal.errors import ShoalError
from shoal.request import Output, Request
from shoal.training import UpdateParams
from shoal.worker.loading.tensor_bytes import Bucket

if TYPE_CHECKING:
    from shoal.cluster.remote.server import SupervisorServer


class FrontendSession:
    """The handler of a front end's `Connection`. The front end chooses every id, and no other front end sees them."""

    def __init__(self, server: "SupervisorServer", connection: Connection) -> None:
        self.connection = connection
        self.process: dict[str, Any] | None = None  # its entry in the status, once it serves
        self.num_reserved = 0
        self.names: set[str] = set()
        self._server = server
        self._reservations: dict[int, int] = {}
        self._requests: dict[str, TrackedRequest] = {}
        self._unsent: list[Output] = []
        self._uploads: dict[int, Upload] = {}
        self._event_streams: dict[int, tuple[asyncio.Task[None], asyncio.Semaphore]] = {}

    def hello(self, hello: Hello) -> None:
        self._reservations, self.names = hello.reservations, hello.names
        self.num_reserved = sum(hello.reservations.values())
        self.connection.notify("on_state", self._server.publish_state())

    def announce(self, pid: int, node: str) -> None:
        self.process = {"pid": pid, "node": node}

    def abort_all(self) -> int:
        """Release all that the front end holds, and return the number of its requests."""
        for task, _ in self._event_streams.values():
            task.cancel()
        for tracked in self._requests.values():
            self._server.tracker.abort(tracked)
        return len(self._requests)

    # Requests

    def command(self, commands: list[tuple[str, str, Request | None]]) -> None:
        """Apply (method of `RequestTracker`, id, the request if it is submitted) in order."""
        tracker = self._server.tracker
        for method, request_id, request in commands:
            if request:
                try:
                    self._requests[request_id] = tracker.submit(request, partial(self._on_output, request_id))
                except ShoalError as error:
                    self._on_output(request_id, error)
            elif tracked := self._requests.get(request_id):
                getattr(tracker, method)(tracked)
                if method == "abort":
                    del self._requests[request_id]

    def _on_output(self, request_id: str, output: Output | ShoalError) -> None:
        if isinstance(output, ShoalError):
            self._requests.pop(request_id, None)
            self._send_outputs()
            return self.connection.notify("on_error", request_id, output)
        if output.finish_reason:
            del self._requests[request_id]
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._send_outputs)
        output.request_id = request_id
        self._unsent.append(output)

    def _send_outputs(self) -> None:
        if self._unsent:
            self.connection.notify("on_outputs", encode(self._unsent))
            self._unsent = []

    # What the front ends share

    def reserve(self, reservation: int, num_choices: int, limit: int) -> int | None:
        """Count choices as open. If that would pass the limit, return the number that are open instead."""
        num_open = sum(session.num_reserved for session in self._server.sessions)
        if num_open and num_open + num_choices > limit:
            return num_open
        self._reservations[reservation] = num_choices
        self.num_reserved += num_choices
        return None

    def release(self, reservation: int) -> None:
        self.num_reserved -= self._reservations.pop(reservation, 0)

    def claim_name(self, name: str) -> bool:
        if any(name in session.names for session in self._server.sessions):
            return False
        self.names.add(name)
        return True

    def release_name(self, name: str) -> None:
        self.names.discard(name)

    def abort_named(self, name: str) -> bool:
        owners = [session for session in self._server.sessions if name in session.names]
        for session in owners:
            session.connection.notify("on_abort", name)
        return bool(owners)

    def add_metrics(self, increases: Mapping[Any, float]) -> None:
        self._server.metric_totals.update(increases)

    async def gather_metrics(self, with_recent: bool) -> tuple[dict[Any, float], list[bytes]]:
        """The metrics' totals, and each front end's recent statistics if they are asked for."""
        recent = await self._server.ask_all("on_metrics", with_recent)
        return dict(self._server.metric_totals), recent

    # The cluster

    async def status(self) -> dict[str, Any]:
        server = self._server
        status = await server.supervisor.status() | server.tracker.stats()
        return status | {"front_ends": [session.process for session in server.sessions if session.process]}

    async def change(self, path: str, *arguments: object) -> object:
        """Await a method such as "supervisor.scale" or "training.pause", and let every front end see its effect."""
        try:
            return await attrgetter(path)(self._server)(*arguments)
        finally:
            await self._server.synchronise()

    async def start_upload(self, upload: int) -> int:
        assert self._server.training
        started = self._uploads[upload] = await self._server.training.start_upload()
        return started.max_bytes

    async def add_to_upload(self, upload: int, bucket: Bucket) -> None:
        await self._uploads[upload].add(bucket)

    async def finish_upload(self, upload: int, params: UpdateParams) -> str:
        version = await self._uploads[upload].finish(params)
        await self._server.synchronise()
        return version

    async def close_upload(self, upload: int) -> None:
        if started := self._uploads.pop(upload, None):
            await started.aclose()

    # KV events

    def open_events(self, stream: int, window: int) -> None:
        """Send KV events, of which at most `window` batches are unacknowledged at any time."""
        events, credits = self._server.supervisor.events(), asyncio.Semaphore(window)
        self._event_streams[stream] = asyncio.create_task(self._send_events(stream, events, credits)), credits

    async def _send_events(
        self, stream: int, events: AsyncGenerator[GatheredEvents], credits: asyncio.Semaphore
    ) -> None:
        async with aclosing(events):
            async for gathered in events:
                await credits.acquire()
                self.connection.notify("on_events", stream, encode(gathered))

    def acknowledge_events(self, stream: int) -> None:
        self._event_streams[stream][1].release()

    def close_events(self, stream: int) -> None:
        if opened := self._event_streams.pop(stream, None):
            opened[0].cancel()
