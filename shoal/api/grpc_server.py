"""The gRPC door, with the standard health and reflection services."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from shoal.api import protobufs
from shoal.api.frontend import Frontend
from shoal.api.generation import Generation
from shoal.api.proto import inference_pb2 as pb
from shoal.api.protobufs import MAX_MESSAGE_BYTES, SERVICE
from shoal.errors import EngineError, RequestError

Context = grpc.aio.ServicerContext[Any, Any]


@asynccontextmanager
async def _errors_as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except RequestError as error:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    except EngineError as error:
        await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))


class _Inference:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._named: dict[str, Generation] = {}

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        async with _errors_as_status(context):
            prompt, params = protobufs.read_prompt(request), protobufs.read_params(request.params)
            generation = await self._frontend.prepare(prompt, params)
            if request.request_id in self._named:
                await context.abort(grpc.StatusCode.ALREADY_EXISTS, "a running call has this request_id")
            if request.request_id:
                self._named[request.request_id] = generation
            try:
                async with aclosing(generation.pieces()) as pieces:
                    async for piece in pieces:
                        await context.write(protobufs.write_piece(piece))
            finally:
                self._named.pop(request.request_id, None)

    async def Abort(self, request: pb.AbortRequest, context: Context) -> pb.AbortResponse:
        if generation := self._named.get(request.request_id):
            generation.abort()
        return pb.AbortResponse(found=generation is not None)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with _errors_as_status(context):
            return pb.TokenizeResponse(token_ids=await self._frontend.tokenize(protobufs.read_prompt(request)))

    async def GetStatus(self, request: pb.GetStatusRequest, context: Context) -> pb.Status:
        async with _errors_as_status(context):
            return pb.Status(**await self._frontend.status())

    async def SubscribeKvEvents(self, request: pb.SubscribeKvEventsRequest, context: Context) -> None:
        async with _errors_as_status(context), aclosing(self._frontend.events()) as events:
            async for event in events:
                await context.write(protobufs.write_event(event))


class GrpcServer:
    def __init__(self, frontend: Frontend, address: str) -> None:
        # With port reuse, which is the default, a second server would silently take half of the calls.
        options = [("grpc.max_receive_message_length", MAX_MESSAGE_BYTES), ("grpc.so_reuseport", 0)]
        self._server = grpc.aio.server(options=options)
        inference = _Inference(frontend)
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
        self.port = self._server.add_insecure_port(address)

    async def start(self) -> None:
        await self._health.set(SERVICE.full_name, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()

    async def stop(self, grace: float) -> None:
        await self._health.enter_graceful_shutdown()
        await self._server.stop(grace)
