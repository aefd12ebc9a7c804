"""Subscriptions: the gRPC calls that never end by themselves, and that a graceful stop would so wait for in vain."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1 import health

from shoal.api.protobufs import SERVICE

_METHODS = (f"/{health.SERVICE_NAME}/Watch", f"/{SERVICE.full_name}/SubscribeKvEvents")


class SubscriptionInterceptor(grpc.aio.ServerInterceptor):
    """Ends every subscription with UNAVAILABLE once `stopping` is set."""

    def __init__(self) -> None:
        self.stopping = asyncio.Event()

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        handler = await continuation(details)
        if details.method not in _METHODS:
            return handler

        async def subscribe(request: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
            work = asyncio.ensure_future((handler.unary_stream or handler.stream_stream)(request, context))
            stopping = asyncio.ensure_future(self.stopping.wait())
            try:
                await asyncio.wait((work, stopping), return_when=asyncio.FIRST_COMPLETED)
                if work.done():
                    work.result()
                    return
            finally:
                work.cancel()
                stopping.cancel()
            await context.abort(grpc.StatusCode.UNAVAILABLE, "this server is shutting down")

        wrap = grpc.unary_stream_rpc_method_handler if handler.unary_stream else grpc.stream_stream_rpc_method_handler
        return wrap(subscribe, handler.request_deserializer, handler.response_serializer)
