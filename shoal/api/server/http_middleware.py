"""ASGI middleware for every route but the health checks: pacing and authentication."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from shoal.api.server.auth import is_authorised
from shoal.api.server.http_responses import exception_response
from shoal.config import ServerConfig
from shoal.errors import AccessError

_HEALTH_PATHS = ("/health", "/ready")
_LOOP_ITERATIONS_PER_REQUEST = 4


def _is_exempt(scope: Scope) -> bool:
    return scope["type"] != "http" or scope["path"] in _HEALTH_PATHS


class PacingMiddleware:
    """Keeps health checks responsive during a burst of requests.

    The event loop accepts one connection in each iteration. Requests are let in more slowly than that, so a health
    check that connects behind a burst is accepted, and answered, before the burst's work is done.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._lock = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not _is_exempt(scope):
            async with self._lock:
                for _ in range(_LOOP_ITERATIONS_PER_REQUEST):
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
