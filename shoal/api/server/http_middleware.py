"""ASGI middleware: each call's id and span and, for every route but the health checks, pacing and authentication."""

import asyncio
import select
import socket
from typing import TYPE_CHECKING

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shoal.api.server.auth import is_authorised
from shoal.api.server.call_id import ID_HEADER, read_call_id
from shoal.api.server.http_responses import ID_HEADERS, exception_response
from shoal.config import ServerConfig
from shoal.errors import AccessError

if TYPE_CHECKING:
    from shoal.tracing.tracer import Tracer

_CALL_ID = "shoal.call_id"  # a key in the scope
_HEALTH_PATHS = ("/health", "/ready")
_LOOP_ITERATIONS_PER_REQUEST = 4  # while connections wait to be accepted
_REQUESTS_PER_LOOP_ITERATION = 16  # at other times


def _is_exempt(scope: Scope) -> bool:
    return scope["type"] != "http" or scope["path"] in _HEALTH_PATHS


def with_call_id(body: object, scope: Scope) -> object:
    """Give a JSON body its call's id as `request_id`, unless it has its own."""
    if isinstance(body, dict) and body.get("request_id") is None:
        body["request_id"] = scope[_CALL_ID].replace(" ", "_")  # that field takes no spaces
    return body


class CallIdMiddleware:
    """Returns each call's `X-Request-Id`, or a new one in place of an invalid one.

    A call without one gets the id of its answer, if it has an answer with an id, and otherwise a new one.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = Headers(scope=scope).get(ID_HEADER, "")
        scope[_CALL_ID] = call_id = read_call_id(given)
        has_started = False

        async def send_with_id(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started, headers = True, MutableHeaders(scope=message)
                if given or ID_HEADER not in headers:
                    headers.update(dict.fromkeys(ID_HEADERS, call_id))
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            if not has_started:  # Starlette's own 500 is made outside all middleware, so it would have no id
                await PlainTextResponse("Internal Server Error", 500)(scope, receive, send_with_id)
            raise


class TracingMiddleware:
    """Records a span for each POST, in the trace that its `traceparent` names. The GET routes are mostly polled."""

    def __init__(self, app: ASGIApp, tracer: "Tracer") -> None:
        self._app = app
        self._tracer = tracer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        status = None

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        attributes = {"http.request.method": "POST", "shoal.request_id": scope[_CALL_ID]}
        with self._tracer.serve_call("POST", Headers(scope=scope), attributes) as span:
            try:
                await self._app(scope, receive, send_and_note)
            except Exception:
                status = 500
                raise
            finally:
                span.record_http("POST", getattr(scope.get("route"), "path", None), status)


class PacingMiddleware:
    """Keeps streams and health checks responsive during a burst of requests, by letting in only a few at a time.

    The event loop accepts one connection in each iteration. While any wait at the `listener`, requests are let in more
    slowly than that. So a health check that connects behind a burst is answered before the burst's work is done.
    """

    def __init__(self, app: ASGIApp, listener: socket.socket | None) -> None:
        self._app = app
        self._turns = asyncio.Semaphore(_REQUESTS_PER_LOOP_ITERATION)
        self._lock = asyncio.Lock()
        self._backlog = select.poll()
        if listener:
            self._backlog.register(listener, select.POLLIN)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not _is_exempt(scope):
            async with self._turns:
                await asyncio.sleep(0)
                async with self._lock:
                    for _ in range(_LOOP_ITERATIONS_PER_REQUEST if self._backlog.poll(0) else 0):
                        await asyncio.sleep(0)
        await self._app(scope, receive, send)


class AuthMiddleware:
    """Answers 401 to a request that lacks the server's API key."""

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app = app
        self._config = config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if not (_is_exempt(scope) or self._has_key(Headers(scope=scope))):
            error = AccessError("this server needs its API key, as 'Authorization: Bearer KEY' or 'x-api-key: KEY'")
            app = exception_response(error, scope["path"])
        await app(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        return is_authorised(self._config, headers.get("authorization", ""), x_api_key=headers.get("x-api-key", ""))
