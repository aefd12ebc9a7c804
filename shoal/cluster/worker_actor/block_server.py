"""The worker's end of the connections over which its peers pull KV blocks.

    peer:    a `BlockQuery`
    worker:  for a look-up, a list of bools; for a load, a `LoadHeader` and then the blocks' plain bytes

Each connection has a thread, and a blocking socket. So a batch is sent by one system call, which takes the GIL once. An
event loop would take it for every few megabytes, and wait each time for the engine thread to release it.
"""

import asyncio
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass

from shoal.cache.group import Retention
from shoal.cache.transfer import BlockRef
from shoal.cluster.framing import frame, receive_message
from shoal.cluster.messages import decode, encode
from shoal.cluster.sockets import Endpoint, Listener, set_blocking_timeout
from shoal.worker.transfer.export import ExportedBlocks
from shoal.worker.transfer.source import FETCH_TIMEOUT_SECONDS, MAX_CONCURRENT_LOADS

IDLE_SECONDS = 60.0  # after which a connection is closed
# In progress for all peers together. Each holds a batch in host memory, and one frozen peer must not hold them all.
_MAX_LOADS = 2 * MAX_CONCURRENT_LOADS


@dataclass(frozen=True)
class BlockQuery:
    """Peer to worker: which of these blocks it has or, for a load, their content up to the first that it lacks."""

    refs: list[BlockRef]  # for a load, of one cache group
    hardware_fingerprint: bytes  # the peer's. Other hardware would have computed other bits
    is_load: bool


@dataclass(frozen=True)
class LoadHeader:
    """Worker to peer: the blocks that follow."""

    block_bytes: int
    retentions: list[Retention]  # one for each block
    is_busy: bool  # the worker is running requests, so a read has to wait for its steps


class BlockServer:
    """Answers the peers' queries. It calls the three functions from its connections' threads."""

    def __init__(
        self,
        contains: Callable[[BlockQuery], list[bool]],
        export: Callable[[BlockQuery], Future[ExportedBlocks]],
        is_busy: Callable[[], bool],
    ) -> None:
        self._contains = contains
        self._export = export
        self._is_busy = is_busy
        self._listener = Listener(self._on_connected)
        self._listening = asyncio.Lock()
        self._loads = threading.Semaphore(_MAX_LOADS)

    async def endpoint(self, host: str) -> Endpoint:
        """Return where peers can connect. The port is opened when the first one asks. Raises OSError."""
        async with self._listening:
            return self._listener.endpoint or await self._listener.listen(host, IDLE_SECONDS)

    async def _on_connected(self, _: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connected = writer.get_extra_info("socket").dup()
        writer.close()  # at once, or the event loop would read the peer's first query
        threading.Thread(target=self._serve, args=(connected,), name="shoal-kv-serve", daemon=True).start()

    def _serve(self, connected: socket.socket) -> None:
        with connected, suppress(OSError):  # the peer has gone, or the engine thread does not answer
            set_blocking_timeout(connected, receive=IDLE_SECONDS, send=FETCH_TIMEOUT_SECONDS)
            while True:
                query = decode(receive_message(connected), BlockQuery)
                if query.is_load:
                    with self._loads:
                        self._send_blocks(connected, query)
                else:
                    connected.sendall(frame(encode(self._contains(query))))

    def _send_blocks(self, connected: socket.socket, query: BlockQuery) -> None:
        blocks, retentions = self._export(query).result(FETCH_TIMEOUT_SECONDS)
        connected.sendall(frame(encode(LoadHeader(blocks.shape[1], retentions, self._is_busy()))))
        if retentions:
            connected.sendall(blocks.data)
