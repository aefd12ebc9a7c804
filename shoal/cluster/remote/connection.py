"""A two-way RPC connection between two of Shoal's own processes.

It is a plain socket, since a Ray call costs a millisecond, and since a socket closes as soon as its process dies.
Messages are pickled, so a TCP peer must first show its `Endpoint`'s secret.
"""

import asyncio
import inspect
import logging
import pickle
import socket
from collections.abc import Awaitable
from functools import partial
from importlib.metadata import version
from itertools import count
from typing import Any, Self

from shoal.cluster.framing import frame, read_messages
from shoal.cluster.sockets import BUFFER_BYTES, HANDSHAKE_SECONDS, Endpoint
from shoal.errors import ConfigError, EngineError, ShoalError

_log = logging.getLogger("shoal")
SHOAL_VERSION = version("shoal")
_HEARTBEAT_SECONDS = 0.5  # a quarter of the shortest `worker_timeout`
_VERSION_BYTES = 128
_CALL, _RESULT, _ERROR, _HEARTBEAT = range(4)
_NO_REPLY = 0  # the call id of a notification


class ConnectionLostError(EngineError):
    """The other process has died, has frozen or is out of reach."""


def require_same_version(supervisors: str) -> None:
    if supervisors != SHOAL_VERSION:
        raise ConfigError(
            f"this is Shoal {SHOAL_VERSION}, but the cluster runs Shoal {supervisors}: install that version here, or "
            "start a new cluster under another name"
        )


class Connection:
    """One end of a connection. The other end's calls go to the methods of the handler that `run` is given.

    Calls begin in the order in which they were made. A call runs to its end even if its caller is cancelled.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, timeout: float) -> None:
        self.has_timed_out = False
        self._reader, self._writer = reader, writer
        self._timeout = timeout
        self._call_ids = count(_NO_REPLY + 1)
        self._replies: dict[int, asyncio.Future[Any]] = {}  # by call id
        self._running: set[asyncio.Task[None]] = set()  # the other end's calls
        self._silent_seconds: float | None = None  # None until the first message: the other end may still be starting

    @classmethod
    async def of_socket(cls, end: socket.socket, timeout: float) -> Self:
        """The connection over one end of a socket pair."""
        return cls(*await asyncio.open_connection(sock=end, limit=BUFFER_BYTES), timeout)

    @classmethod
    async def connect(cls, endpoint: Endpoint) -> Self:
        """Connect to another process. Raises ConnectionLostError, or ConfigError if it is of another version."""
        try:
            reader, writer = await endpoint.connect()
            try:
                theirs = await asyncio.wait_for(reader.readexactly(_VERSION_BYTES), HANDSHAKE_SECONDS)
                require_same_version(theirs.decode().strip())
            except BaseException:
                writer.close()
                raise
        except (OSError, EOFError) as error:
            reason = str(error) or "it did not answer"
            raise ConnectionLostError(
                f"cannot reach the supervisor at {endpoint.host}:{endpoint.port}: {reason}"
            ) from None
        return cls(reader, writer, endpoint.timeout)

    @classmethod
    async def accept(
        cls, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, endpoint: Endpoint
    ) -> Self | None:
        """The other side of `connect`. Returns None, having closed the socket, unless the client has the secret."""
        return cls.of_accepted(reader, writer, endpoint.timeout) if await endpoint.accept(reader, writer) else None

    @classmethod
    def of_accepted(cls, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, timeout: float) -> Self:
        """The connection to a client that has shown the secret."""
        writer.write(SHOAL_VERSION.encode().ljust(_VERSION_BYTES))
        return cls(reader, writer, timeout)

    def notify(self, method: str, *arguments: object) -> None:
        """Call a method of the other end's handler, without waiting. On a lost connection it does nothing."""
        self._send(_CALL, _NO_REPLY, (method, arguments))

    async def call(self, method: str, *arguments: object) -> Any:
        """Call a method of the other end's handler. Raises its ShoalError, or ConnectionLostError."""
        if self._writer.is_closing():
            raise _lost()
        call_id = next(self._call_ids)
        reply = self._replies[call_id] = asyncio.get_running_loop().create_future()
        try:
            self._send(_CALL, call_id, (method, arguments))
            return await reply
        finally:
            del self._replies[call_id]

    async def run(self, handler: object, *, is_one_of_many: bool = False) -> None:
        """Carry calls and replies, and return when the connection is lost.

        Heartbeats on hundreds of connections add up. So if it `is_one_of_many`, there are only four in each timeout.
        """
        period = self._timeout / 4 if is_one_of_many else _HEARTBEAT_SECONDS
        heartbeats = asyncio.create_task(self._exchange_heartbeats(period))
        try:
            async for messages in read_messages(partial(self._reader.read, BUFFER_BYTES)):
                self._silent_seconds = 0.0
                for message in messages:
                    self._dispatch(handler, *pickle.loads(message))
        finally:
            self._writer.close()
            for task in (heartbeats, *self._running):
                task.cancel()
            for reply in self._replies.values():
                if not reply.done():
                    reply.set_exception(_lost())

    def _send(self, kind: int, call_id: int, content: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(pickle.dumps((kind, call_id, content), pickle.HIGHEST_PROTOCOL)))

    def _dispatch(self, handler: object, kind: int, call_id: int, content: Any) -> None:
        if kind == _CALL:
            method, arguments = content
            try:
                result = getattr(handler, method)(*arguments)
            except Exception as error:
                return self._send_error(call_id, error)
            if inspect.isawaitable(result):
                self._running.add(task := asyncio.create_task(self._finish_call(call_id, result)))
                task.add_done_callback(self._running.discard)
            elif call_id != _NO_REPLY:
                self._send(_RESULT, call_id, result)
        elif (reply := self._replies.get(call_id)) and not reply.done():
            (reply.set_result if kind == _RESULT else reply.set_exception)(content)

    async def _finish_call(self, call_id: int, result: Awaitable[object]) -> None:
        try:
            self._send(_RESULT, call_id, await result)
        except Exception as error:
            self._send_error(call_id, error)

    def _send_error(self, call_id: int, error: Exception) -> None:
        if not isinstance(error, ShoalError):
            _log.error("A call from another process failed", exc_info=error)
            error = EngineError(f"the call failed: {type(error).__name__}: {error}")
        self._send(_ERROR, call_id, error)

    async def _exchange_heartbeats(self, period: float) -> None:
        """Time is counted in iterations of this loop, so a pause of this process does not count against the other."""
        while (self._silent_seconds or 0) < self._timeout:
            self._send(_HEARTBEAT, _NO_REPLY, None)
            await asyncio.sleep(period)
            if self._silent_seconds is not None:
                self._silent_seconds += period
        self.has_timed_out = True
        self._writer.transport.abort()


def _lost() -> ConnectionLostError:
    return ConnectionLostError("the connection to the cluster's supervisor was lost: try again")
