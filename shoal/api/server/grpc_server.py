"""The gRPC door, with the standard health and reflection services."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from shoal.api import protobufs
from shoal.api.frontend import Frontend
from shoal.api.generation import Generation
from shoal.api.proto import inference_pb2 as pb
from shoal.api.protobufs import SERVICE, STATUS_CODES
from shoal.api.results import Prompt
from shoal.api.server.access import is_allowed
from shoal.api.server.admission import Admission
from shoal.config import ServerConfig
from shoal.errors import EngineError, RequestError, ShoalError

Context = grpc.aio.ServicerContext[Any, Any]

KEEPALIVE_MS = 20_000  # a client that answers no ping for as long again has hung up
_ADMIN_METHODS = [f"/{SERVICE.full_name}/{name}" for name in ("Scale", "SubscribeKvEvents")]
_MAX_REQUEST_ID = 128


@asynccontextmanager
async def _errors_as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except ShoalError as error:
        code = next(code for kind, code in STATUS_CODES.items() if isinstance(error, kind))
        await context.abort(code, str(error)[:1000])  # it travels in a header, which has a limit


class _Guard(grpc.aio.ServerInterceptor):
    def __init__(self, config: ServerConfig) -> None:
        self._config = config

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        header = dict(details.invocation_metadata or ()).get("authorization", "")
        admin = details.method in _ADMIN_METHODS
        if details.method.startswith(f"/{health.SERVICE_NAME}/") or is_allowed(self._config, header, admin=admin):
            return await continuation(details)
        key = "admin" if admin and self._config.admin_key else "API"
        known = self._config.api_key and is_allowed(self._config, header)

        async def refuse(_: object, context: Context) -> None:
            code = grpc.StatusCode.PERMISSION_DENIED if known else grpc.StatusCode.UNAUTHENTICATED
            await context.abort(code, f"this needs the server's {key} key, as 'authorization: Bearer KEY'")

        return grpc.stream_stream_rpc_method_handler(refuse)


class _Inference:
    def __init__(self, frontend: Frontend, admission: Admission) -> None:
        self._frontend = frontend
        self._admission = admission
        self._named: dict[str, Generation] = {}

    async def _read_prompt(self, request: pb.GenerateRequest | pb.TokenizeRequest) -> Prompt:
        return await self._frontend.work_on(request.ByteSize(), partial(protobufs.read_prompt, request))

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        async with _errors_as_status(context):
            if len(name := request.request_id) > _MAX_REQUEST_ID:
                raise RequestError(f"request_id may have at most {_MAX_REQUEST_ID} characters")
            params = protobufs.read_params(request.params)
            with self._admission.admit(params.n):
                generation = await self._frontend.prepare(await self._read_prompt(request), params, name)
                if name in self._named:
                    await context.abort(grpc.StatusCode.ALREADY_EXISTS, "a running call has this request_id")
                if name:
                    self._named[name] = generation
                try:
                    async with aclosing(generation.pieces()) as pieces:
                        async for piece in pieces:
                            async with asyncio.timeout(self._admission.reader_timeout):
                                await context.write(protobufs.write_piece(piece))
                except TimeoutError:
                    raise EngineError("this stream was left unread for longer than reader_timeout") from None
                finally:
                    self._named.pop(name, None)

    async def Abort(self, request: pb.AbortRequest, context: Context) -> pb.AbortResponse:
        if generation := self._named.get(request.request_id):
            generation.abort()
        return pb.AbortResponse(found=generation is not None)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with _errors_as_status(context):
            with self._admission.admit(1):
                return pb.TokenizeResponse(token_ids=await self._frontend.tokenize(await self._read_prompt(request)))

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        async with _errors_as_status(context):
            with self._admission.admit(1):
                return pb.DetokenizeResponse(text=await self._frontend.detokenize(list(request.token_ids)))

    async def GetStatus(self, request: pb.GetStatusRequest, context: Context) -> pb.Status:
        return pb.Status(**await self._frontend.status())

    async def Scale(self, request: pb.ScaleRequest, context: Context) -> pb.Status:
        async with _errors_as_status(context):
            drain = request.drain_rank if request.HasField("drain_rank") else None
            self._frontend.supervisor.fleet.scale(request.workers, drain)
            return pb.Status(**await self._frontend.status())

    async def SubscribeKvEvents(self, request: pb.SubscribeKvEventsRequest, context: Context) -> None:
        async with _errors_as_status(context), aclosing(self._frontend.events()) as events:
            async for event in events:
                await context.write(protobufs.write_event(event))


class GrpcServer:
    def __init__(self, frontend: Frontend, config: ServerConfig, admission: Admission, address: str) -> None:
        options = {
            "grpc.max_receive_message_length": config.max_body_size,
            "grpc.so_reuseport": 0,  # or a second server would silently take half of the calls
            "grpc.keepalive_time_ms": KEEPALIVE_MS,
            "grpc.keepalive_timeout_ms": KEEPALIVE_MS,
            "grpc.http2.ping_timeout_ms": KEEPALIVE_MS,
            # Past these, gRPC cancels calls of a burst before admission can refuse them with a reason.
            "grpc.server.max_pending_requests": 100_000,
            "grpc.server.max_pending_requests_hard_limit": 100_000,
        }
        guards = [_Guard(config)] if config.api_key or config.admin_key else []
        self._server = grpc.aio.server(options=list(options.items()), interceptors=guards)
        inference = _Inference(frontend, admission)
        handlers = {}
        for method in SERVICE.methods:
            wrap: Any = (
                grpc.unary_stream_rpc_method_handler if method.server_streaming else grpc.unary_unary_rpc_method_handler
            )
            reader, writer = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
            handlers[method.name] = wrap(getattr(inference, method.name), reader.FromString, writer.SerializeToString)
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)])
        self._health: Any = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )
        if config.ssl_certfile:
            pair = (
                Path(config.ssl_keyfile or config.ssl_certfile).read_bytes(),
                Path(config.ssl_certfile).read_bytes(),
            )
            self.port = self._server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            self.port = self._server.add_insecure_port(address)

    async def start(self) -> None:
        await self._health.set(SERVICE.full_name, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()

    async def announce_shutdown(self) -> None:
        await self._health.enter_graceful_shutdown()

    async def stop(self, grace: float) -> None:
        await self._server.stop(grace)
