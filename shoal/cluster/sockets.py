"""TCP between Shoal's own processes. Each end first shows a secret, which it can get only through Ray."""

import asyncio
import hmac
import secrets
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

HANDSHAKE_SECONDS = 10.0
_SECRET_BYTES = 32
BUFFER_BYTES = 8 << 20


def address_family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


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
