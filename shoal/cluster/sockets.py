"""TCP between Shoal's own processes. Each end first shows a secret, which it can get only through Ray."""

import asyncio
import hmac
import os
import secrets
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial

HANDSHAKE_SECONDS = 10.0
BUFFER_BYTES = 8 << 20
_SECRET_BYTES = 32


def address_family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def failure_reason(error: Exception) -> str:
    """Why a connection could not be opened. An actor's error is given without Ray's traceback."""
    return str(getattr(error, "cause", error)) or "it did not answer"


def listen_on_free_port(host: str) -> socket.socket:
    """A listening socket, whose connections send each message at once."""
    listener = socket.create_server((host, 0), family=address_family(host))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted sockets inherit it
    return listener


def set_blocking_timeout(connected: socket.socket, *, receive: float, send: float) -> None:
    """Make a socket blocking, with the kernel's timeouts. With Python's, one call would move only a buffer's worth."""
    connected.setblocking(True)
    for option, seconds in ((socket.SO_RCVTIMEO, receive), (socket.SO_SNDTIMEO, send)):
        connected.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", *divmod(round(seconds * 1e6), 1_000_000)))


def receive_into(connected: socket.socket, buffer: memoryview) -> None:
    """Fill a contiguous buffer from a blocking socket. Raises OSError."""
    rest = buffer.cast("B")
    while rest:
        try:
            count = connected.recv_into(rest, 0, socket.MSG_WAITALL)
        except BlockingIOError:
            raise TimeoutError("it did not answer") from None
        if not count:
            raise ConnectionError("it closed the connection")
        rest = rest[count:]


def receive_bytes(connected: socket.socket, count: int) -> bytearray:
    receive_into(connected, memoryview(data := bytearray(count)))
    return data


@dataclass(frozen=True)
class Endpoint:
    """Where a process listens, and the secrets by which it and its clients know each other."""

    host: str
    port: int
    timeout: float  # a connection that is silent for so many seconds is closed
    client_secret: bytes = field(default_factory=partial(secrets.token_bytes, _SECRET_BYTES), repr=False)
    server_secret: bytes = field(default_factory=partial(secrets.token_bytes, _SECRET_BYTES), repr=False)

    async def connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """Connect, and exchange the secrets. Raises OSError or EOFError."""
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            reader, writer = await asyncio.open_connection(self.host, self.port, limit=BUFFER_BYTES)
            try:
                writer.write(self.client_secret)
                self._check_server(await reader.readexactly(_SECRET_BYTES))
            except BaseException:
                writer.close()
                raise
        return reader, writer

    def connect_blocking(self, timeout: float) -> socket.socket:
        """`connect`, for a thread that has no event loop. Raises OSError."""
        connected = socket.create_connection((self.host, self.port), timeout)
        try:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connected.sendall(self.client_secret)
            self._check_server(receive_bytes(connected, _SECRET_BYTES))
        except BaseException:
            connected.close()
            raise
        return connected

    def _check_server(self, secret: bytes | bytearray) -> None:
        if not hmac.compare_digest(secret, self.server_secret):
            raise ConnectionError("another program listens there")

    async def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
        """The other side of `connect`. Returns False, having closed the socket, unless the client has the secret."""
        with suppress(OSError, EOFError):
            secret = await asyncio.wait_for(reader.readexactly(_SECRET_BYTES), HANDSHAKE_SECONDS)
            if hmac.compare_digest(secret, self.client_secret):
                writer.write(self.server_secret)
                return True
        writer.close()
        return False


class Listener:
    """Gives `serve` the connection of each client that shows the secret."""

    def __init__(self, serve: Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]) -> None:
        self.endpoint: Endpoint | None = None  # while it listens
        self._serve = serve
        self._server: asyncio.Server | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    async def listen(self, host: str, timeout: float) -> Endpoint:
        """Listen on a free port of `host`, with new secrets. An earlier port is closed. Raises OSError."""
        self.close()
        if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
            raise PermissionError("RAY_USE_TLS is set, and a socket's traffic would not be encrypted")
        listener = listen_on_free_port(host)
        endpoint = self.endpoint = Endpoint(host, listener.getsockname()[1], timeout)

        def on_connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._tasks.add(task := asyncio.create_task(self._accept(endpoint, reader, writer)))
            task.add_done_callback(self._tasks.discard)

        self._server = await asyncio.start_server(on_connect, sock=listener)
        return endpoint

    async def _accept(self, endpoint: Endpoint, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            if await endpoint.accept(reader, writer) and endpoint is self.endpoint:
                await self._on_client(reader, writer)

    async def _on_client(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await self._serve(reader, writer)

    def close(self) -> None:
        """Stop listening, and refuse the clients that have yet to show the secret."""
        if self._server:
            self._server.close()
        self._server = self.endpoint = None


class OneClientListener(Listener):
    """Listens only until one client has shown the secret."""

    async def _on_client(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.close()
        await super()._on_client(reader, writer)
