"""HTTP responses: JSON, errors and server-sent events, and cancelling a request when its client disconnects."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress

import msgspec
from fastapi import Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shoal.api.protocol.errors import HttpError
from shoal.api.protocol.handler import Event, RequestHandler, StreamHandler
from shoal.api.routes import error_response
from shoal.api.server.admission import Admission
from shoal.errors import ShoalError

ID_HEADERS = ("x-request-id", "request-id")  # OpenAI's name and Anthropic's
_SERVERS_SEND = "shoal.send"  # a key in the scope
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


def with_direct_send(app: ASGIApp) -> ASGIApp:
    """Let streams send their events straight to the server. Each layer of middleware would add to every event."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        scope[_SERVERS_SEND] = send
        await app(scope, receive, send)

    return call


class CancelOnDisconnect(Response):
    """A response that `respond` writes. It is cancelled as soon as the client disconnects, even before any output.

    `respond` is given `send`, and a way to send that no middleware sees.
    """

    def __init__(self, respond: Callable[[Send, Send | None], Awaitable[None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so the next message can only be the disconnect.
        disconnect = asyncio.ensure_future(receive())
        work = asyncio.ensure_future(self._respond(send, scope.get(_SERVERS_SEND)))
        try:
            await asyncio.wait((work, disconnect), return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            disconnect.cancel()


async def send_response(
    admission: Admission, handler: RequestHandler, send: Send, send_directly: Send | None = None
) -> None:
    """Admit and run a request, and send its response. A client that stops reading loses it after `reader_timeout`."""
    sender = _Sender(send, send_directly or send)
    async with admission.admit_request(handler.num_choices):
        await handler.prepare()
        id_header = [(name.encode(), handler.id.encode()) for name in ID_HEADERS]
        if isinstance(handler, StreamHandler) and handler.is_streaming:
            async with sender.giving_up_after(admission.reader_timeout):
                await sender.send(
                    {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS + id_header}
                )
                await sender.send_stream(handler)
        else:
            response = json_response(await handler.full_response())
            async with sender.giving_up_after(admission.reader_timeout):
                headers = response.raw_headers + id_header
                await sender.send({"type": "http.response.start", "status": 200, "headers": headers})
                await sender.send({"type": "http.response.body", "body": response.body})


class _Sender:
    """Sends one response, and notes when: a timer for each event would cost as much as sending it."""

    def __init__(self, send: Send, send_directly: Send) -> None:
        self._send, self._send_directly = send, send_directly
        self._is_sending = False
        self._last_send = time.monotonic()  # when it began
        self._timer: asyncio.TimerHandle  # for the next `_check_progress`

    @asynccontextmanager
    async def giving_up_after(self, seconds: float) -> AsyncIterator[None]:
        """A context that ends early, without an error, once a single send has taken so long."""
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                self._check_progress(timeout, seconds)
                try:
                    yield
                finally:
                    self._timer.cancel()

    def _check_progress(self, timeout: asyncio.Timeout, limit: float) -> None:
        loop, waited = asyncio.get_running_loop(), time.monotonic() - self._last_send if self._is_sending else 0.0
        if waited < limit:
            self._timer = loop.call_later(limit - waited, self._check_progress, timeout, limit)
        else:
            timeout.reschedule(loop.time())

    async def send(self, message: Message) -> None:
        self._is_sending, self._last_send = True, time.monotonic()
        await self._send(message)
        self._is_sending = False

    async def _send_events(self, data: bytes) -> None:
        self._is_sending, self._last_send = True, time.monotonic()
        await self._send_directly({"type": "http.response.body", "body": data, "more_body": True})
        self._is_sending = False

    async def send_stream(self, handler: StreamHandler) -> None:
        """Send a handler's events as server-sent events. The status has been sent, so an error becomes an event too."""
        encode, last_events = _named_event if handler.NAMES_EVENTS else _unnamed_event, []
        keep_alive = asyncio.create_task(self._keep_alive(handler, encode))
        try:
            async with aclosing(handler.stream_chunks()) as events:
                async for event in events:
                    await self._send_events(encode(event))
        except ShoalError as error:
            last_events = handler.error_events(error)
        finally:
            keep_alive.cancel()
        end = b"" if handler.NAMES_EVENTS else b"data: [DONE]\n\n"
        await self.send({"type": "http.response.body", "body": b"".join(map(encode, last_events)) + end})

    async def _keep_alive(self, handler: StreamHandler, encode: Callable[[Event], bytes]) -> None:
        """Send the handler's keep-alives whenever its stream has been silent."""
        while True:
            silence = 0.0 if self._is_sending else time.monotonic() - self._last_send
            if silence < _KEEP_ALIVE_SECONDS:
                await asyncio.sleep(_KEEP_ALIVE_SECONDS - silence)
            elif events := handler.keep_alive_events():
                await self._send_events(b"".join(map(encode, events)))
            else:
                return


def _unnamed_event(event: Event) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(event)


def _named_event(event: Event) -> bytes:
    return b"event: %b\n%b" % (event["type"].encode(), _unnamed_event(event))
