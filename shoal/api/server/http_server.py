"""The HTTP server's routes: the OpenAI and Anthropic APIs, tokenisation, health and status."""

import socket
import time
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import version
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from shoal.api.anthropic.bodies import CountTokensBody, without_beta_fields
from shoal.api.frontend import Frontend
from shoal.api.monitoring.routes import add_monitoring_routes
from shoal.api.openai.bodies import DetokenizeBody, TokenizeBody
from shoal.api.protocol.handler import resolve_model
from shoal.api.routes import HANDLERS
from shoal.api.server.admission import Admission
from shoal.api.server.body_budget import BodyBudget, BodyBudgetMiddleware
from shoal.api.server.http_body import is_mostly_token_ids, parse_json, read_body
from shoal.api.server.http_middleware import (
    AuthMiddleware,
    CallIdMiddleware,
    PacingMiddleware,
    TracingMiddleware,
    with_call_id,
)
from shoal.api.server.http_responses import (
    ID_HEADERS,
    CancelOnDisconnect,
    exception_response,
    json_response,
    send_response,
)
from shoal.api.server.lora_routes import add_lora_routes
from shoal.api.server.openapi import add_body_schemas
from shoal.api.training.routes import add_training_routes
from shoal.config import ServerConfig
from shoal.errors import EngineError, ShoalError

T = TypeVar("T")


async def _on_error(request: Request, error: Exception) -> Response:
    return exception_response(error, request.scope["path"])


def create_app(
    frontend: Frontend, config: ServerConfig, admission: Admission, listener: socket.socket | None = None
) -> FastAPI:
    # FastAPI's documentation pages are off, since they load scripts from other sites.
    app = FastAPI(title="Shoal", version=version("shoal"), docs_url=None, redoc_url=None)
    app.add_middleware(BodyBudgetMiddleware, budget=BodyBudget(config))
    if frontend.tracer:
        app.add_middleware(TracingMiddleware, tracer=frontend.tracer)
    app.add_middleware(AuthMiddleware, config=config)
    app.add_middleware(PacingMiddleware, listener=listener)  # the last to be added runs first
    app.add_middleware(CallIdMiddleware)
    if config.allowed_origins:  # a browser's preflight carries no key, so it is answered before authentication
        app.add_middleware(
            CORSMiddleware,
            allow_origins=[origin.lower().rstrip("/") for origin in config.allowed_origins],
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=[*ID_HEADERS, "retry-after"],
        )
    for kind in (ShoalError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _on_error)
    _add_model_routes(app, frontend, config.max_body_size, admission)
    _add_model_list(app, frontend)
    add_monitoring_routes(app, frontend, admission)
    add_lora_routes(app, frontend, config)
    if frontend.has_training:
        add_training_routes(app, frontend, config)

    @app.get("/health")
    async def health() -> Response:
        if frontend.failure:
            raise EngineError(frontend.failure)
        return Response()

    @app.get("/ready")
    async def ready() -> Response:
        if reason := admission.why_not_ready:
            raise EngineError(reason)
        return Response()

    @app.get("/status")
    async def status() -> Response:
        return json_response(await frontend.status())

    @app.get("/version")
    async def get_version() -> Response:
        return json_response({"version": app.version})

    generate_openapi = app.openapi
    app.openapi = cache(lambda: add_body_schemas(generate_openapi()))  # type: ignore[method-assign]
    return app


def _add_model_routes(app: FastAPI, frontend: Frontend, max_body_size: int, admission: Admission) -> None:
    """Add the routes that use the model or its tokenizer: generation, tokenisation and counting tokens."""

    async def read(request: Request, validate: Callable[[object], T]) -> T:
        body = await read_body(request, max_body_size)
        is_beta = "anthropic-beta" in request.headers and request.scope["path"].startswith("/v1/messages")

        def parse_and_validate() -> T:
            return validate(without_beta_fields(parse_json(body)) if is_beta else parse_json(body))

        with admission.admit(1):
            if is_mostly_token_ids(body):
                return parse_and_validate()
            return await frontend.process_input(len(body), parse_and_validate)

    def add_generation_route(path: str) -> None:
        @app.post(path)
        async def generate(request: Request) -> Response:
            handler = await read(request, lambda body: HANDLERS[path](frontend, with_call_id(body, request.scope)))
            return CancelOnDisconnect(partial(send_response, admission, handler))

    for path in HANDLERS:
        add_generation_route(path)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        body, chat, params = await read(request, CountTokensBody.read_with_chat)
        resolve_model(frontend, body.model)
        with admission.admit(1):
            return json_response({"input_tokens": len(await frontend.tokenize(chat, params.add_special_tokens))})

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body, prompt = await read(request, TokenizeBody.read_with_prompt)
        resolve_model(frontend, body.model)
        with admission.admit(1):
            tokens = await frontend.tokenize(prompt, body.add_special_tokens)
        token_strs: Any = list(map(frontend.tokenizer.token_text, tokens)) if body.return_token_strs else None
        limit = {"max_model_len": frontend.max_model_len}
        return json_response({"count": len(tokens), "tokens": tokens, "token_strs": token_strs} | limit)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = await read(request, DetokenizeBody.read)
        resolve_model(frontend, body.model)
        with admission.admit(1):
            return json_response({"prompt": await frontend.detokenize(body.tokens)})


def _add_model_list(app: FastAPI, frontend: Frontend) -> None:
    """Add /v1/models, which lists the model once under each of its names, and then its LoRA adapters."""
    about = {"object": "model", "created": int(time.time()), "owned_by": "shoal"}

    def describe(name: str) -> dict[str, object]:
        parent = {} if name in frontend.model_names else {"parent": frontend.model_name}
        return {"id": name} | about | {"max_model_len": frontend.max_model_len} | parent

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response(
            {"object": "list", "data": [*map(describe, (*frontend.model_names, *frontend.lora_names))]}
        )

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        return json_response(describe(resolve_model(frontend, name)))
