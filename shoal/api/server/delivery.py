"""Lets finished answers reach their clients before the process ends.

Admission counts an answer as sent once it is in a buffer. It is lost if the process ends first: even from the kernel's
buffer, if a container's network ends with the process.
"""

import asyncio
import fcntl
import termios
from contextlib import suppress

import uvicorn

from shoal.api.server.admission import Admission
from shoal.api.server.grpc_server import GrpcServer

_POLL_SECONDS = 0.05


async def deliver_answers(
    admission: Admission, http_server: uvicorn.Server, grpc_server: GrpcServer, grace: float
) -> None:
    """Return when the open requests have finished, and every client has its answer.

    gRPC tells that only by stopping. A later `grpc_server.stop` with a shorter grace ends this wait.
    """
    await admission.idle.wait()
    await _wait_until_sent(http_server)
    await grpc_server.stop(grace)


async def _wait_until_sent(server: uvicorn.Server) -> None:
    """Wait until no connection has bytes to send. uvicorn waits for them to close, which an idle TLS client delays."""
    num_clear_polls = 0
    while num_clear_polls < 2:  # a TLS transport hides the buffer below it, which refills the kernel's between polls
        await asyncio.sleep(_POLL_SECONDS)
        is_sending = any(_has_unsent_bytes(connection.transport) for connection in server.server_state.connections)
        num_clear_polls = 0 if is_sending else num_clear_polls + 1


def _has_unsent_bytes(transport: asyncio.Transport) -> bool:
    """Whether the transport's buffer has bytes, or the kernel has some that the client has not acknowledged."""
    with suppress(OSError, ValueError, AttributeError):  # it has just closed, or this is not Linux
        descriptor = transport.get_extra_info("socket").fileno()
        return bool(transport.get_write_buffer_size()) or any(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))
    return False
