"""gRPC's standard health service, which reports what HTTP's /ready does."""

import asyncio
from typing import Any

from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from shoal.api.protobufs import SERVICE
from shoal.api.server.admission import Admission

_POLL_SECONDS = 0.1
_Response = health_pb2.HealthCheckResponse


class HealthServicer(health_pb2_grpc.HealthServicer):
    """Reports the server's readiness under the service's name, and under the empty name of the whole server."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._standard: Any = health.aio.HealthServicer()
        self._status: int | None = None
        self._lock = asyncio.Lock()

    async def run(self) -> None:
        """Keep the callers of Watch up to date, until cancelled. Readiness has several sources, so it is polled."""
        while True:
            await self.refresh()
            await asyncio.sleep(_POLL_SECONDS)

    async def refresh(self) -> None:
        async with self._lock:
            status = _Response.NOT_SERVING if self._admission.why_not_ready else _Response.SERVING
            if status != self._status:
                for name in (health.OVERALL_HEALTH, SERVICE.full_name):
                    await self._standard.set(name, status)
                self._status = status

    async def Check(self, request: health_pb2.HealthCheckRequest, context: Any) -> Any:
        await self.refresh()
        return await self._standard.Check(request, context)

    async def Watch(self, request: health_pb2.HealthCheckRequest, context: Any) -> Any:
        await self.refresh()
        await self._standard.Watch(request, context)
