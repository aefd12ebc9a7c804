"""The worker's end of the connection over which the controller polls for its reports."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from types import SimpleNamespace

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
        self._current: Connection | None = None

    async def listen(self, host: str) -> Endpoint:
        return await self._listener.listen(host, self._timeout)

    def forget_connection(self) -> None:
        """Refuse the polls still on their way. Their controller has attached anew, and would not read the answers."""
        self._current = None

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = self._current = Connection.of_accepted(reader, writer, self._timeout)
        await connection.run(SimpleNamespace(report=partial(self._poll, connection)), is_one_of_many=True)

    async def _poll(self, connection: Connection, controller_epoch: int) -> bytes:
        if connection is not self._current:
            raise EngineError("a controller has attached since this connection was made")
        try:
            return await self._report(controller_epoch)
        except WorkerCrashError:  # which has been logged
            raise EngineError("the worker has crashed") from None
