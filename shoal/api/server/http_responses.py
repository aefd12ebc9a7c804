"""HTTP responses: JSON, errors and server-sent events, and cancelling a request when its client disconnects."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress

import msgspec
from fastapi import Response
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Scope, Send

from shoal.api.protocol.errors import HttpError
from shoal.api.protocol.handler import Event, RequestHandler, StreamHandler
from shoal.api.routes import error_response
from shoal.api.server.admission import Admission
from shoal.errors import ShoalError

ID_HEADERS = ("x-request-id", "request-id")  # OpenAI's name and Anthropic's
_KEEP_ALIVE_SECONDS = 5.0  # well within the idle limits of proxies, which start at about 30 s
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_ERROR_HEADERS = {
    401: {"WWW-Authenticate": 'Basic realm="Shoal: the password is the API key"'},
    429: {"Retry-After": "1"},
}


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, _ERROR_HEADERS.get(status), "application/json")


def exception_response(error: Exception, path: str) -> Response:
    """The response for a ShoalError, an HTTPException or a ClientDisconnect, in the format of the API at `path`."""
    if isinstance(error, HTTPException):
        error = HttpError(error.detail, error.status_code)
    if isinstance(error, ShoalError):
        status, body = error_response(error, path)
        return json_response(body, status)
    return Response(status_code=400)  # the client has disconnected, so nobody reads it


class CancelOnDisconnect(Response):
    """A response that `respond` writes. It is cancelled as soon as the client disconnects, even before any output."""

    def __init__(self, respond: Callable[[Send], Awaitable[None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so the next message can only be the disconnect.
        work, disconnect = asyncio.ensure_future(self._respond(send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait((work, disconnect), return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            disconnect.cancel()


async def send_response(admission: Admission, handler: RequestHandler, send_without_timeout: Send) -> None:
    """Admit and run a request, and send its response. A client that stops reading loses it after `reader_timeout`."""

    async def send(message: Message) -> None:
        async with asyncio.timeout(admission.reader_timeout):
            await send_without_timeout(message)

    async with admission.admit_request(handler.num_choices):
        with suppress(TimeoutError):
            await handler.prepare()
            id_header = [(name.encode(), handler.id.encode()) for name in ID_HEADERS]
            if isinstance(handler, StreamHandler) and handler.is_streaming:
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS + id_header})
                await _EventSender(handler, send).run()
            else:
                response = json_response(await handler.full_response())
                await send({"type": "http.response.start", "status": 200, "headers": response.raw_headers + id_header})
                await send({"type": "http.response.body", "body": response.body})


class _EventSender:
    """Sends a handler's events as server-sent events, and its keep-alives whenever it has been silent."""

    def __init__(self, handler: StreamHandler, send: Send) -> None:
        self._handler = handler
        self._send = send
        self._silent_since = time.monotonic()  # infinite during a send

    async def run(self) -> None:
        """Send the whole stream. Its status has been sent already, so an error becomes an event too."""
        handler, last_events = self._handler, []
        keep_alive = asyncio.create_task(self._keep_alive())
        try:
            async with aclosing(handler.stream_chunks()) as events:
                async for event in events:
                    await self._send_events([event])
        except ShoalError as error:
            last_events = handler.error_events(error)
        finally:
            keep_alive.cancel()
        end = b"" if handler.NAMES_EVENTS else b"data: [DONE]\n\n"
        await self._send({"type": "http.response.body", "body": self._encode(last_events) + end})

    async def _keep_alive(self) -> None:
        with suppress(TimeoutError):  # the client has stopped reading, which `run` will find too
            while True:
                silence = max(0.0, time.monotonic() - self._silent_since)
                if silence < _KEEP_ALIVE_SECONDS:
                    await asyncio.sleep(_KEEP_ALIVE_SECONDS - silence)
                elif events := self._handler.keep_alive_events():
                    await self._send_events(events)
                else:
                    return

    async def _send_events(self, events: list[Event]) -> None:
        self._silent_since = math.inf
        await self._send({"type": "http.response.body", "body": self._encode(events), "more_body": True})
        self._silent_since = time.monotonic()

    def _encode(self, events: list[Event]) -> bytes:
        lines = []
        for event in events:
            if self._handler.NAMES_EVENTS:
                lines.append(b"event: %b\n" % event["type"].encode())
            lines.append(b"data: %b\n\n" % msgspec.json.encode(event))
        return b"".join(lines)
