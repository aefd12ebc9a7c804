"""TCP between Shoal's own processes. Each end first shows a secret, which it can get only through Ray."""

import asyncio
import hmac
import os
import secrets
import socket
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
                if not hmac.compare_digest(await reader.readexactly(_SECRET_BYTES), self.server_secret):
                    raise ConnectionError("another program listens there")
            except BaseException:
                writer.close()
                raise
        return reader, writer

    async def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
        """The other side of `connect`. Returns False, having closed the socket, unless the client has the secret."""
        with suppress(OSError, EOFError):
            secret = await asyncio.wait_for(reader.readexactly(_SECRET_BYTES), HANDSHAKE_SECONDS)
            if hmac.compare_digest(secret, self.client_secret):
                writer.write(self.server_secret)
                return True
        writer.close()
        return False


class OneClientListener:
    """Listens until one client has shown the secret, and gives its connection to `serve`."""

    def __init__(self, serve: Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]) -> None:
        self._serve = serve
        self._server: asyncio.Server | None = None
        self._endpoint: Endpoint | None = None  # while it listens
        self._tasks: set[asyncio.Task[None]] = set()

    async def listen(self, host: str, timeout: float) -> Endpoint:
        """Listen on a free port of `host`, with new secrets. An earlier port is closed. Raises OSError."""
        self.close()
        if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
            raise PermissionError("RAY_USE_TLS is set, and a socket's traffic would not be encrypted")
        listener = listen_on_free_port(host)
        endpoint = self._endpoint = Endpoint(host, listener.getsockname()[1], timeout)

        def on_connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._tasks.add(task := asyncio.create_task(self._accept(endpoint, reader, writer)))
            task.add_done_callback(self._tasks.discard)

        self._server = await asyncio.start_server(on_connect, sock=listener)
        return endpoint

    async def _accept(self, endpoint: Endpoint, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            if await endpoint.accept(reader, writer) and endpoint is self._endpoint:
                self.close()
                await self._serve(reader, writer)

    def close(self) -> None:
        """Stop listening, and refuse the clients that have yet to show the secret."""
        if self._server:
            self._server.close()
        self._server = self._endpoint = None
