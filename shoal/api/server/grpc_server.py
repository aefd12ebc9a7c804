"""The gRPC server: shoal.v1.Inference, with the standard health and reflection services."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import msgspec
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from shoal.api import protobufs
from shoal.api.embedding.inputs import validate_num_inputs
from shoal.api.frontend import Frontend
from shoal.api.proto import inference_pb2 as pb
from shoal.api.protobufs import SERVICE, STATUS_CODES
from shoal.api.request_stream import RequestStream
from shoal.api.results import Prompt
from shoal.api.server.admission import Admission
from shoal.api.server.auth import is_authorised
from shoal.api.server.grpc_health import HealthServicer
from shoal.api.server.grpc_interceptors import CallIdInterceptor, Context, TracingInterceptor, call_id
from shoal.api.server.grpc_messages import FLOW_CONTROL_OPTIONS, MessageReader
from shoal.api.server.grpc_subscriptions import SubscriptionInterceptor
from shoal.api.server.listeners import trusts_its_admins
from shoal.api.server.request_names import RequestNames
from shoal.api.training.grpc_calls import ACCEPTED, apply_upload
from shoal.config import ServerConfig
from shoal.errors import EngineError, RequestError, ShoalError
from shoal.request import LoadLoraRequest
from shoal.training import PauseParams, SleepParams, WakeUpParams

KEEPALIVE_MS = 20_000  # between pings; a client that leaves one unanswered for as long is disconnected
_TRAINING_RPCS = ("UpdateWeights", "Pause", "Resume", "Sleep", "WakeUp", "ResetPrefixCache")
_ADMIN_RPCS = ("Scale", "Roll", "SubscribeKvEvents", "LoadLoraAdapter", "UnloadLoraAdapter", *_TRAINING_RPCS)
_ADMIN_METHODS = [f"/{SERVICE.full_name}/{name}" for name in _ADMIN_RPCS]
_MAX_REQUEST_ID_LENGTH = 128


@asynccontextmanager
async def _errors_as_status(context: Context) -> AsyncIterator[None]:
    """End the RPC with the status code that belongs to a ShoalError."""
    try:
        yield
    except ShoalError as error:
        code = next(code for kind, code in STATUS_CODES.items() if isinstance(error, kind))
        await context.abort(code, str(error)[:1000])  # the message is sent in a header, whose size is limited


class _AuthInterceptor(grpc.aio.ServerInterceptor):
    """Refuses an RPC that lacks the key it needs. Health checks need none."""

    def __init__(self, config: ServerConfig) -> None:
        self._config = config

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        header = dict(details.invocation_metadata or ()).get("authorization", "")
        admin = details.method in _ADMIN_METHODS
        if details.method.startswith(f"/{health.SERVICE_NAME}/") or is_authorised(self._config, header, admin=admin):
            return await continuation(details)
        key = "admin" if admin and self._config.admin_key else "API"
        has_api_key = self._config.api_key and is_authorised(self._config, header)

        async def refuse(_: object, context: Context) -> None:
            code = grpc.StatusCode.PERMISSION_DENIED if has_api_key else grpc.StatusCode.UNAUTHENTICATED
            await context.abort(code, f"this needs the server's {key} key, as 'authorization: Bearer KEY'")

        return grpc.stream_stream_rpc_method_handler(refuse)


class _InferenceServicer:
    """The RPCs of shoal.v1.Inference, which inference.proto documents."""

    def __init__(self, frontend: Frontend, config: ServerConfig, admission: Admission) -> None:
        self._frontend = frontend
        self._admission = admission
        self._config = config
        self._names = RequestNames(frontend)

    async def _read_prompt(self, request: pb.GenerateRequest | pb.TokenizeRequest) -> Prompt:
        return await self._frontend.process_input(request.ByteSize(), partial(protobufs.read_prompt, request))

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        async with _errors_as_status(context):
            if len(request_id := request.request_id) > _MAX_REQUEST_ID_LENGTH:
                raise RequestError(f"request_id may have at most {_MAX_REQUEST_ID_LENGTH} characters")
            read_params = partial(protobufs.read_params, request.params)
            params = await self._frontend.process_input(request.params.ByteSize(), read_params)
            async with self._admission.admit_request(params.n):
                prompt = await self._read_prompt(request)
                stream = await self._frontend.prepare(prompt, params, request_id or call_id(context))
                async with self._names.claim(request_id, stream.abort) as is_free:
                    if not is_free:
                        await context.abort(grpc.StatusCode.ALREADY_EXISTS, "a running call has this request_id")
                    await self._write_stream(stream, context)

    async def _write_stream(self, stream: RequestStream, context: Context) -> None:
        try:
            async with aclosing(stream.deltas()) as deltas:
                async for delta in deltas:
                    async with asyncio.timeout(self._admission.reader_timeout):
                        await context.write(protobufs.write_delta(delta))
        except TimeoutError:
            raise EngineError("this stream was left unread for longer than reader_timeout") from None

    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        async with _errors_as_status(context):
            validate_num_inputs(len(request.inputs))
            async with self._admission.admit_request(len(request.inputs)):
                read = partial(protobufs.read_embed_request, request)
                inputs, params = await self._frontend.process_input(request.ByteSize(), read)
                job = await self._frontend.prepare_embedding(inputs, params, call_id(context))
                return await asyncio.to_thread(protobufs.write_embeddings, await job.run())

    async def Abort(self, request: pb.AbortRequest, context: Context) -> pb.AbortResponse:
        async with _errors_as_status(context):
            return pb.AbortResponse(found=await self._names.abort(request.request_id))

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with _errors_as_status(context):
            with self._admission.admit(1):
                return pb.TokenizeResponse(token_ids=await self._frontend.tokenize(await self._read_prompt(request)))

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        async with _errors_as_status(context):
            with self._admission.admit(1):
                return pb.DetokenizeResponse(text=await self._frontend.detokenize(list(request.token_ids)))

    async def GetStatus(self, request: pb.GetStatusRequest, context: Context) -> pb.Status:
        async with _errors_as_status(context):
            return pb.Status(**await self._frontend.status())

    async def Roll(self, request: pb.RollRequest, context: Context) -> pb.Status:
        async with _errors_as_status(context):
            if not trusts_its_admins(self._config):
                message = "a roll replaces the model, so this server takes none unless it has an --admin-key"
                await context.abort(grpc.StatusCode.PERMISSION_DENIED, message)
            try:
                changes = msgspec.json.decode(request.settings_json or "{}", type=dict)
            except (msgspec.DecodeError, RecursionError) as error:
                raise RequestError(f"settings_json must be a JSON object: {error}") from None
            await self._frontend.roll(changes, request.version or None, request.drain_first)
            return pb.Status(**await self._frontend.status())

    async def Scale(self, request: pb.ScaleRequest, context: Context) -> pb.Status:
        async with _errors_as_status(context):
            drain = request.drain_rank if request.HasField("drain_rank") else None
            await self._frontend.supervisor.scale(request.workers, drain)
            return pb.Status(**await self._frontend.status())

    async def LoadLoraAdapter(self, request: pb.LoadLoraAdapterRequest, context: Context) -> pb.Done:
        async with _errors_as_status(context):
            await self._frontend.supervisor.load_lora_adapter(LoadLoraRequest(**protobufs.to_dict(request)))
            return pb.Done()

    async def UnloadLoraAdapter(self, request: pb.UnloadLoraAdapterRequest, context: Context) -> pb.Done:
        async with _errors_as_status(context):
            await self._frontend.supervisor.unload_lora_adapter(request.lora_name)
            return pb.Done()

    async def SubscribeKvEvents(self, request: pb.SubscribeKvEventsRequest, context: Context) -> None:
        async with _errors_as_status(context), aclosing(self._frontend.events()) as events:
            async for event in events:
                await context.write(protobufs.write_event(event))

    async def UpdateWeights(
        self, requests: AsyncIterator[pb.UpdateWeightsRequest], context: Context
    ) -> pb.UpdateWeightsResponse:
        async with _errors_as_status(context):
            training = self._frontend.training
            await context.send_initial_metadata([ACCEPTED])
            return pb.UpdateWeightsResponse(weight_version=await apply_upload(training, requests))

    async def Pause(self, request: pb.PauseRequest, context: Context) -> pb.Done:
        async with _errors_as_status(context):
            await self._frontend.training.pause(PauseParams.from_dict(protobufs.to_dict(request, only_set=True)))
            return pb.Done()

    async def Resume(self, request: pb.ResumeRequest, context: Context) -> pb.Done:
        async with _errors_as_status(context):
            await self._frontend.training.resume()
            return pb.Done()

    async def Sleep(self, request: pb.SleepRequest, context: Context) -> pb.Done:
        async with _errors_as_status(context):
            await self._frontend.training.sleep(SleepParams.from_dict(protobufs.to_dict(request, only_set=True)))
            return pb.Done()

    async def WakeUp(self, request: pb.WakeUpRequest, context: Context) -> pb.Done:
        async with _errors_as_status(context):
            await self._frontend.training.wake_up(WakeUpParams(tags=tuple(request.tags)))
            return pb.Done()

    async def ResetPrefixCache(self, request: pb.ResetPrefixCacheRequest, context: Context) -> pb.Done:
        async with _errors_as_status(context):
            await self._frontend.training.reset_prefix_cache()
            return pb.Done()


async def _read_and_call(reader: MessageReader, rpc: Any, kind: type[Message], _: object, context: Context) -> Any:
    async with _errors_as_status(context):
        return await reader.call(rpc, kind, context)


def _rpc_handlers(servicer: _InferenceServicer, reader: MessageReader) -> grpc.GenericRpcHandler:
    """Bind each RPC of the service's descriptor to the servicer's method of the same name."""
    handlers = {}
    for method in SERVICE.methods:
        wrap = (
            grpc.stream_stream_rpc_method_handler if method.server_streaming else grpc.stream_unary_rpc_method_handler
        )
        request, response = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        rpc = getattr(servicer, method.name)
        if method.client_streaming:
            handlers[method.name] = wrap(rpc, request.FromString, response.SerializeToString)
        else:
            handlers[method.name] = wrap(
                partial(_read_and_call, reader, rpc, request), None, response.SerializeToString
            )
    return grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)


class GrpcServer:
    """Serves the front end over gRPC. The constructor binds `address`, and `port` is the port that it got."""

    def __init__(self, frontend: Frontend, config: ServerConfig, admission: Admission, address: str) -> None:
        options = {
            "grpc.max_receive_message_length": config.max_body_size,
            # Only for one launcher's front ends, or a second server would silently take half of the calls.
            "grpc.so_reuseport": int(config.has_frontend_processes),
            "grpc.keepalive_time_ms": KEEPALIVE_MS,
            "grpc.keepalive_timeout_ms": KEEPALIVE_MS,
            "grpc.http2.ping_timeout_ms": KEEPALIVE_MS,
            # Past these, gRPC cancels calls of a burst before admission can refuse them with a reason.
            "grpc.server.max_pending_requests": 100_000,
            "grpc.server.max_pending_requests_hard_limit": 100_000,
            **FLOW_CONTROL_OPTIONS,
        }
        self._subscriptions = SubscriptionInterceptor()
        interceptors: list[grpc.aio.ServerInterceptor] = [CallIdInterceptor()]  # the first is the outermost
        if config.api_key or config.admin_key:
            interceptors.append(_AuthInterceptor(config))
        if frontend.tracer:
            interceptors.append(TracingInterceptor(frontend.tracer))
        self._server = grpc.aio.server(options=list(options.items()), interceptors=[*interceptors, self._subscriptions])
        handlers = _rpc_handlers(_InferenceServicer(frontend, config, admission), MessageReader(frontend, config))
        self._server.add_generic_rpc_handlers([handlers])
        self._health = HealthServicer(admission)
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
        self._health_task = asyncio.create_task(self._health.run())
        await self._server.start()

    async def announce_shutdown(self) -> None:
        """Tell those who watch the server's health at once that admission has begun to drain."""
        await self._health.refresh()

    async def stop(self, grace: float) -> None:
        self._subscriptions.stopping.set()
        self._health_task.cancel()
        await self._server.stop(grace)
