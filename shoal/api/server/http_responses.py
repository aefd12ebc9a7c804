"""HTTP responses: JSON, errors and server-sent events, and cancelling a request when its client disconnects."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress

import msgspec
from fastapi import Response
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Scope, Send

from shoal.api.openai import RequestHandler
from shoal.api.openai.errors import error_body, error_response
from shoal.api.server.admission import Admission
from shoal.errors import ShoalError

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_ERROR_HEADERS = {
    401: {"WWW-Authenticate": 'Basic realm="Shoal: the password is the API key"'},
    429: {"Retry-After": "1"},
}


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, _ERROR_HEADERS.get(status), "application/json")


def exception_response(error: Exception) -> Response:
    """The response for a ShoalError, an HTTPException or a ClientDisconnect, in the OpenAI API's error format."""
    if isinstance(error, ShoalError):
        status, body = error_response(error)
        return json_response(body, status)
    if isinstance(error, HTTPException):
        return json_response(error_body(error.detail, error.status_code), error.status_code)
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

    with admission.admit(handler.num_choices), suppress(TimeoutError):
        await handler.prepare()
        id_header = [(b"x-request-id", handler.id.encode())]
        if handler.is_streaming:
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS + id_header})
            await _send_chunks(handler, send)
        else:
            response = json_response(await handler.full_response())
            await send({"type": "http.response.start", "status": 200, "headers": response.raw_headers + id_header})
            await send({"type": "http.response.body", "body": response.body})


async def _send_chunks(handler: RequestHandler, send: Send) -> None:
    """Send the chunks as server-sent events. The status has been sent already, so an error becomes an event too."""

    def event(data: bytes, *, last: bool = False) -> Awaitable[None]:
        return send({"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": not last})

    try:
        async with aclosing(handler.stream_chunks()) as chunks:
            async for chunk in chunks:
                await event(msgspec.json.encode(chunk))
    except ShoalError as error:
        await event(msgspec.json.encode(error_response(error)[1]))
    await event(b"[DONE]", last=True)
