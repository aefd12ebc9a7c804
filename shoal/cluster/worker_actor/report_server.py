"""The worker's end of the connection over which the controller polls for its reports."""

import asyncio
from collections.abc import Awaitable, Callable

from shoal.cluster.remote.connection import Connection
from shoal.cluster.sockets import Endpoint, OneClientListener
from shoal.cluster.supervision.crash_record import WorkerCrashError
from shoal.errors import EngineError


class ReportServer:
    """Offers `report`, which is that of `WorkerActor`, to one controller for each call of `listen`."""

    def __init__(self, report: Callable[[int], Awaitable[bytes]], timeout: float) -> None:
        self._report = report
        self._timeout = timeout
        self._listener = OneClientListener(self._serve)

    async def listen(self, host: str) -> Endpoint:
        return await self._listener.listen(host, self._timeout)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await Connection.of_accepted(reader, writer, self._timeout).run(self)

    async def report(self, controller_epoch: int) -> bytes:
        try:
            return await self._report(controller_epoch)
        except WorkerCrashError:  # which has been logged
            raise EngineError("the worker has crashed") from None
