"""Messages on a byte stream. Each is its length, and then its bytes."""

import socket
from collections.abc import AsyncIterator, Awaitable, Callable

from shoal.cluster.sockets import receive_bytes

_LENGTH_BYTES = 8

Read = Callable[[], Awaitable[bytes]]  # gives the stream's next bytes, or none at its end


def frame(message: bytes) -> bytes:
    return len(message).to_bytes(_LENGTH_BYTES) + message


async def read_messages(read: Read) -> AsyncIterator[list[bytearray]]:
    """Yield all the messages that have arrived, again and again, until the stream ends or its connection is lost."""
    buffer = bytearray()
    while data := await _read_or_end(read):
        buffer += data
        messages = []
        while len(buffer) >= (end := _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES])):
            messages.append(buffer[_LENGTH_BYTES:end])
            del buffer[:end]
        if messages:
            yield messages


async def _read_or_end(read: Read) -> bytes:
    try:
        return await read()
    except OSError:
        return b""


def receive_message(connected: socket.socket) -> bytearray:
    """Read one message from a blocking socket, and nothing that follows it. Raises OSError."""
    return receive_bytes(connected, int.from_bytes(receive_bytes(connected, _LENGTH_BYTES)))
