"""The HTTP door: routes, keys, limits, and noticing when a client hangs up."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from functools import cache, partial
from importlib.metadata import version
from typing import Any, TypeVar

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shoal._fields import format_size
from shoal.api.frontend import Frontend
from shoal.api.monitoring.routes import add_routes
from shoal.api.openai import CALLS, Call
from shoal.api.openai.bodies import Body, DetokenizeBody, TokenizeBody
from shoal.api.openai.call import check_model
from shoal.api.openai.errors import error_body, error_response
from shoal.api.openai.schema import describe_bodies
from shoal.api.server.access import is_allowed
from shoal.api.server.admission import Admission
from shoal.config import ServerConfig
from shoal.errors import AccessError, EngineError, RequestError, ShoalError

T = TypeVar("T")

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_ERROR_HEADERS = {
    401: {"WWW-Authenticate": 'Basic realm="Shoal: the password is the API key"'},
    429: {"Retry-After": "1"},
}
_OPEN_PATHS = ("/health", "/ready")
_TURNS_A_CALL = 4


def _json(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, _ERROR_HEADERS.get(status), "application/json")


def _error(error: Exception) -> Response:
    if isinstance(error, ShoalError):
        status, body = error_response(error)
        return _json(body, status)
    if isinstance(error, HTTPException):
        return _json(error_body(error.detail, error.status_code), error.status_code)
    return Response(status_code=400)  # to a client that has left


async def _on_error(request: Request, error: Exception) -> Response:
    return _error(error)


class _Guard:
    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app = app
        self._config = config
        self._turnstile = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] not in _OPEN_PATHS:
            # The loop accepts one connection a turn. A flood's calls go in more slowly than that, so that a health
            # check behind them is accepted, and answered, before their work is done.
            async with self._turnstile:
                for _ in range(_TURNS_A_CALL):
                    await asyncio.sleep(0)
            if not is_allowed(self._config, Headers(scope=scope).get("authorization", "")):
                app = _error(AccessError("this server needs its API key, as 'Authorization: Bearer KEY'"))
        await app(scope, receive, send)


async def _read_body(request: Request, limit: int) -> bytearray:
    # A page on another site can send other types without asking first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise RequestError("the body must be a JSON object, sent with Content-Type: application/json")
    too_large = HTTPException(413, f"the body is larger than {format_size(limit)}, the server's max_body_size")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return body


def _parse(body: bytearray) -> object:
    try:
        return json.loads(body)
    except RecursionError:
        raise RequestError("the body is nested too deeply") from None
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None


class _WhileConnected(Response):
    """Cancels its work as soon as the client hangs up, whether or not anything has been sent."""

    def __init__(self, respond: Callable[[Send], Awaitable[None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so the next message can only be the disconnect.
        work, hang_up = asyncio.ensure_future(self._respond(send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait((work, hang_up), return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            hang_up.cancel()


async def _answer(admission: Admission, call: Call, send_at_any_pace: Send) -> None:
    async def send(message: Message) -> None:
        async with asyncio.timeout(admission.reader_timeout):
            await send_at_any_pace(message)

    with admission.admit(call.choices), suppress(TimeoutError):
        await call.prepare()
        named = [(b"x-request-id", call.id.encode())]
        if call.streams:
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS + named})
            await _send_chunks(call, send)
        else:
            response = _json(await call.whole())
            await send({"type": "http.response.start", "status": 200, "headers": response.raw_headers + named})
            await send({"type": "http.response.body", "body": response.body})


async def _send_chunks(call: Call, send: Send) -> None:
    def event(data: bytes, *, last: bool = False) -> Awaitable[None]:
        return send({"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": not last})

    try:
        async with aclosing(call.chunks()) as chunks:
            async for chunk in chunks:
                await event(msgspec.json.encode(chunk))
    except ShoalError as error:
        await event(msgspec.json.encode(error_response(error)[1]))
    await event(b"[DONE]", last=True)


def create_app(frontend: Frontend, config: ServerConfig, admission: Admission) -> FastAPI:
    # FastAPI's pages of documentation load scripts from elsewhere.
    app = FastAPI(title="Shoal", version=version("shoal"), docs_url=None, redoc_url=None)
    app.add_middleware(_Guard, config=config)
    for kind in (ShoalError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _on_error)
    _add_model_routes(app, frontend, config.max_body_size, admission)
    add_routes(app, frontend)

    @app.get("/health")
    async def health() -> Response:
        if frontend.supervisor.failure:
            raise EngineError(frontend.supervisor.failure)
        return Response()

    @app.get("/ready")
    async def ready() -> Response:
        if not admission.ready:
            raise EngineError("this server is shutting down" if admission.draining else "no worker is ready")
        return Response()

    @app.get("/status")
    async def status() -> Response:
        return _json(await frontend.status())

    @app.get("/version")
    async def get_version() -> Response:
        return _json({"version": app.version})

    routes_alone = app.openapi
    app.openapi = cache(lambda: describe_bodies(routes_alone()))  # type: ignore[method-assign]
    return app


def _add_model_routes(app: FastAPI, frontend: Frontend, max_body_size: int, admission: Admission) -> None:
    limit = {"max_model_len": frontend.supervisor.max_model_len}
    model = {"id": frontend.model_name, "object": "model", "created": int(time.time()), "owned_by": "shoal"} | limit

    async def read(request: Request, check: Callable[[object], T]) -> T:
        body = await _read_body(request, max_body_size)
        with admission.admit(1):
            return await frontend.work_on(len(body), lambda: check(_parse(body)))

    def add_generating_route(path: str) -> None:
        @app.post(path)
        async def generate(request: Request) -> Response:
            call = await read(request, partial(CALLS[path], frontend))
            return _WhileConnected(partial(_answer, admission, call))

    for path in CALLS:
        add_generating_route(path)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body, prompt = await read(request, TokenizeBody.read_with_prompt)
        check_model(frontend, body)
        with admission.admit(1):
            tokens = await frontend.tokenize(prompt, body.add_special_tokens)
        names: Any = list(map(frontend.vocabulary.spell, tokens)) if body.return_token_strs else None
        return _json({"count": len(tokens), "tokens": tokens, "token_strs": names} | limit)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = await read(request, DetokenizeBody.read)
        check_model(frontend, body)
        with admission.admit(1):
            return _json({"prompt": await frontend.detokenize(body.tokens)})

    @app.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [model]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        check_model(frontend, Body(model=name))
        return _json(model)
