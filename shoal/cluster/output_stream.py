"""The stream of outputs from a worker to the request tracker: a socket, to which the engine thread writes directly.

A Ray call would wake half a dozen threads for each step. A message is an encoded list of outputs.

Neither end waits for the other. While the socket is full, the worker merges each request's outputs, and a reader that
is behind merges all the messages that have arrived. So a busy front end gets fewer, longer outputs.

The worker listens only until the supervisor has connected. If a firewall lets only Ray's own ports through, or if
Ray encrypts its traffic, the same bytes are relayed by Ray calls.
"""

import asyncio
import logging
import math
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain
from typing import Any

from shoal.cluster.framing import Read, frame, read_messages
from shoal.cluster.messages import decode, encode, merge_outputs
from shoal.cluster.sockets import BUFFER_BYTES, Endpoint, OneClientListener, failure_reason
from shoal.request import Output

_log = logging.getLogger("shoal")
_RELAY_BYTES = 64 << 10  # Ray would put a much larger result in its object store
_KEEPALIVE_PROBES = 4
_MAX_KEEPALIVE_SECONDS = 60  # well within the time after which NAT gateways forget an idle connection


class OutputSender:
    """The worker's end. The engine thread calls `send` and `close`, and the actor's event loop all else."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.listener = OneClientListener(self._on_connected)  # for the supervisor
        self._socket: socket.socket | None = None  # until there is one, the supervisor submits no request
        self._relay_end: socket.socket | None = None
        self._lock = threading.Lock()  # for `_held`
        self._held: list[Output] | None = None  # None unless the event loop is writing an earlier message
        self._catching_up: Future[None] | None = None
        self._is_closed = False

    async def _on_connected(self, _: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._write_to(writer.get_extra_info("socket").dup())  # only the loop's thread may use a transport

    def start_relay(self) -> None:
        """Write for `relay` from now on, since the supervisor could not connect."""
        self.listener.close()
        writing_end, self._relay_end = socket.socketpair()
        self._relay_end.setblocking(False)
        self._write_to(writing_end)

    async def relay(self) -> bytes:
        """Return the stream's next bytes, or none at its end."""
        assert self._relay_end
        return await self._loop.sock_recv(self._relay_end, _RELAY_BYTES)

    def _write_to(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        self._socket = connected
        self._end_if_closed()

    def send(self, outputs: list[Output]) -> None:
        """Send outputs without blocking. They are dropped if the reader has gone, as it has from a drained worker."""
        with self._lock:
            if self._held is not None:
                self._held += outputs
            elif self._socket and (rest := _write_some(self._socket, _message(outputs))):
                self._held = []
                self._catching_up = asyncio.run_coroutine_threadsafe(self._catch_up(self._socket, rest), self._loop)

    async def _catch_up(self, connected: socket.socket, data: bytes) -> None:
        """Write the rest of a message, and then the outputs that were held meanwhile, until none is left."""
        while data:
            with suppress(OSError):
                await self._loop.sock_sendall(connected, data)
            with self._lock:
                held, self._held = self._held, [] if self._held else None
            data = _message(held) if held else b""

    def close(self) -> None:
        """End the stream, once all outputs have been written. A reader that comes later finds it ended."""
        if self._catching_up:
            self._catching_up.result()
        self._is_closed = True
        self._loop.call_soon_threadsafe(self._end_if_closed)

    def _end_if_closed(self) -> None:
        if self._is_closed and self._socket:
            self._socket.close()


def _message(outputs: list[Output]) -> bytes:
    return frame(encode(merge_outputs(outputs)))


def _write_some(connected: socket.socket, data: bytes) -> bytes:
    """Write as much as the socket takes now, and return the rest."""
    try:
        return data[connected.send(data) :]
    except BlockingIOError:
        return data
    except OSError:
        return b""


async def open_stream(cleanup: ExitStack, actor: Any) -> Read:
    """Open the stream of a `WorkerActor`. Closing `cleanup` closes it."""
    try:
        endpoint: Endpoint = await actor.listen_for_supervisor.remote()
        reader, writer = await endpoint.connect()
    except (OSError, EOFError) as error:  # Ray raises an actor's error as its own type too
        reason = failure_reason(error)
        _log.warning("Cannot connect to a worker (%s), so its tokens go through Ray, which is slower", reason)
        await actor.start_relay.remote()
        return actor.relay_outputs.remote  # type: ignore[no-any-return]
    cleanup.callback(writer.close)
    if not writer.is_closing():  # as it is if the worker has just died
        _keep_alive(writer.get_extra_info("socket"), endpoint.timeout)
    return partial(reader.read, BUFFER_BYTES)


def _keep_alive(connected: socket.socket, timeout: float) -> None:
    """Have the kernel end a connection that the network has dropped. Ray's own may work, and hide the loss."""
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    period = min(math.ceil(timeout / _KEEPALIVE_PROBES), _MAX_KEEPALIVE_SECONDS)
    for name, value in {"TCP_KEEPIDLE": period, "TCP_KEEPINTVL": period, "TCP_KEEPCNT": _KEEPALIVE_PROBES}.items():
        if option := getattr(socket, name, None):  # Linux has all three
            connected.setsockopt(socket.IPPROTO_TCP, option, value)


async def read_stream(read: Read, on_outputs: Callable[[list[Output]], None]) -> None:
    """Pass a stream's outputs to `on_outputs`, and return when it has ended."""
    async for messages in read_messages(read):
        lists = [decode(message, list[Output]) for message in messages]
        on_outputs(lists[0] if len(lists) == 1 else merge_outputs(list(chain.from_iterable(lists))))
