"""The HTTP door: routes, errors in OpenAI's form, and noticing when a client hangs up."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from shoal.api.completions import CompletionBody, CompletionCall
from shoal.api.frontend import Frontend
from shoal.errors import EngineError, RequestError

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def _json(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def _error_body(message: str, status: int) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    printable = message.encode(errors="backslashreplace").decode()
    return {"error": {"message": printable, "type": kind, "param": None, "code": status}}


def _explain(error: RequestValidationError) -> str:
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return f"the body is not valid JSON: {first['ctx']['error']} at character {first['loc'][-1]}"
    if len(first["loc"]) < 2:
        return "the body must be a JSON object, sent with Content-Type: application/json"
    if first["loc"][1] == "prompt":
        return "prompt must be text, a list of token ids, or a list of either"
    return f"{'.'.join(map(str, first['loc'][1:]))}: {first['msg']}"


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message, status = error.detail, error.status_code
    elif isinstance(error, RequestValidationError):
        message, status = _explain(error), 400
    else:
        message, status = str(error), 400 if isinstance(error, RequestError) else 503
    return _json(_error_body(message, status), status)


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


async def _send_whole(call: CompletionCall, send: Send) -> None:
    response = _json(await call.whole())
    await send({"type": "http.response.start", "status": 200, "headers": response.raw_headers})
    await send({"type": "http.response.body", "body": response.body})


async def _send_chunks(call: CompletionCall, send: Send) -> None:
    def event(data: bytes, *, last: bool = False) -> Awaitable[None]:
        return send({"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": not last})

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        async with aclosing(call.chunks()) as chunks:
            async for chunk in chunks:
                await event(msgspec.json.encode(chunk))
    except EngineError as error:
        await event(msgspec.json.encode(_error_body(str(error), 503)))
    await event(b"[DONE]", last=True)


def create_app(frontend: Frontend) -> FastAPI:
    app = FastAPI(title="Shoal", docs_url=None, redoc_url=None)  # those pages load scripts from elsewhere
    for kind in (RequestError, EngineError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _on_error)
    started = int(time.time())

    @app.post("/v1/completions")
    async def completions(body: CompletionBody) -> Response:
        if body.model not in (None, frontend.model_name):
            raise HTTPException(404, f"the model here is {frontend.model_name!r}, not {body.model!r:.200}")
        call = await CompletionCall.prepare(frontend, body)
        return _WhileConnected(partial(_send_chunks if body.stream else _send_whole, call))

    @app.get("/v1/models")
    async def models() -> Response:
        model = {"id": frontend.model_name, "object": "model", "created": started, "owned_by": "shoal"}
        return _json({"object": "list", "data": [model | {"max_model_len": frontend.supervisor.max_model_len}]})

    @app.get("/health")
    async def health() -> Response:
        if frontend.supervisor.failure:
            raise EngineError(frontend.supervisor.failure)
        return Response()

    @app.get("/status")
    async def status() -> Response:
        return _json(await frontend.status())

    return app
