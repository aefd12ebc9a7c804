"""Interceptors for the calls of shoal.v1.Inference: their ids and their spans."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import grpc

from shoal.api.protobufs import SERVICE
from shoal.api.server.call_id import ID_HEADER, read_call_id

if TYPE_CHECKING:
    from shoal.tracing.tracer import Tracer

Context = grpc.aio.ServicerContext[Any, Any]
_Behaviour = Callable[[Any, Context], Awaitable[Any]]

_UNTRACED_RPCS = ("GetStatus", "SubscribeKvEvents")  # one is polled, and the other never ends


def call_id(context: Context) -> str:
    """The id that `CallIdInterceptor` gave a call."""
    return str(dict(context.trailing_metadata())[ID_HEADER])


def _metadata(context: Context) -> dict[str, Any]:
    return dict(context.invocation_metadata() or ())


def _wrap(handler: Any, around: Callable[[_Behaviour, Any, Context], Awaitable[Any]]) -> Any:
    """A handler of the same kind, which calls `around` with the original's behaviour."""
    kind = "_".join("stream" if each else "unary" for each in (handler.request_streaming, handler.response_streaming))
    make_handler = getattr(grpc, f"{kind}_rpc_method_handler")
    behaviour = partial(around, getattr(handler, kind))
    return make_handler(behaviour, handler.request_deserializer, handler.response_serializer)


class CallIdInterceptor(grpc.aio.ServerInterceptor):
    """Returns each call's `x-request-id`, or a new one.

    The id goes in the trailing metadata: a client's retry policy gives up on a call once initial metadata has come.
    """

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        handler = await continuation(details)
        is_ours = handler and details.method.startswith(f"/{SERVICE.full_name}/")
        return _wrap(handler, self._call) if is_ours else handler

    async def _call(self, behaviour: _Behaviour, request: Any, context: Context) -> Any:
        context.set_trailing_metadata(((ID_HEADER, read_call_id(_metadata(context).get(ID_HEADER, ""))),))
        return await behaviour(request, context)


class TracingInterceptor(grpc.aio.ServerInterceptor):
    """Records a span for each call, in the trace that its `traceparent` names. It goes after `CallIdInterceptor`."""

    def __init__(self, tracer: "Tracer") -> None:
        self._tracer = tracer
        self._paths = {f"/{SERVICE.full_name}/{rpc.name}" for rpc in SERVICE.methods if rpc.name not in _UNTRACED_RPCS}

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        handler = await continuation(details)
        return _wrap(handler, partial(self._call, details.method[1:])) if details.method in self._paths else handler

    async def _call(self, name: str, behaviour: _Behaviour, request: Any, context: Context) -> Any:
        attributes = {"rpc.system.name": "grpc", "rpc.method": name, "shoal.request_id": call_id(context)}
        code = grpc.StatusCode.UNKNOWN
        with self._tracer.serve_call(name, _metadata(context), attributes) as span:
            try:
                response = await behaviour(request, context)
                code = grpc.StatusCode.OK
                return response
            except asyncio.CancelledError:
                code = grpc.StatusCode.CANCELLED
                raise
            finally:
                span.record_grpc((context.code() or code).name)
