"""Another worker as a source of KV blocks. They come over TCP from its `BlockServer`, and bypass the controller.

If a firewall lets only Ray's own ports through, or if Ray encrypts its traffic, they come through Ray's object store.
"""

import logging
import math
import socket
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

import ray

from shoal.cache.transfer import BlockRef
from shoal.cluster.framing import frame, receive_message
from shoal.cluster.messages import decode, encode
from shoal.cluster.sockets import Endpoint, failure_reason, receive_into, set_blocking_timeout
from shoal.cluster.worker_actor.block_server import IDLE_SECONDS, BlockQuery, LoadHeader
from shoal.worker.step import BlockBytes
from shoal.worker.transfer.source import FETCH_TIMEOUT_SECONDS, LoadResult

T = TypeVar("T")

_log = logging.getLogger(__name__)
_CONNECT_SECONDS = 3.0  # a firewall may drop packets silently, and the fetch must still have time to go through Ray
_RECONNECT_SECONDS = 60.0


def wait_for(call: Any, seconds: float | None = None) -> Any:
    """Return a Ray call's result, on a thread of an async actor, where `ray.get` would warn that it blocks."""
    return call.future().result(seconds)


class Peer:
    """A `BlockSource` that calls the worker of this name. Calls that overlap each have a connection of their own."""

    def __init__(self, name: str, hardware_fingerprint: bytes) -> None:
        self._name = name
        self._hardware_fingerprint = hardware_fingerprint
        self._endpoint: Endpoint | None = None
        self._idle: deque[tuple[socket.socket, float]] = deque()  # with the time of its last use, oldest first
        self._reconnect_at = -math.inf
        self._connect_failure: str | None = None  # logged once Ray has shown that the peer is alive
        self._has_warned = False
        weakref.finalize(self, _close_all, self._idle)

    @cached_property
    def _actor(self) -> Any:
        return ray.get_actor(self._name)

    def contains(self, refs: Sequence[BlockRef]) -> list[bool]:
        query = BlockQuery(list(refs), self._hardware_fingerprint, is_load=False)
        if connected := self._connection():
            return self._ask(connected, query, lambda: decode(receive_message(connected), list[bool]))
        return list(self._ask_through_ray(self._actor.contains_blocks, query))

    def load(self, refs: Sequence[BlockRef], out: BlockBytes) -> LoadResult:
        query = BlockQuery(list(refs), self._hardware_fingerprint, is_load=True)
        if connected := self._connection():
            return self._ask(connected, query, lambda: _receive_blocks(connected, out))
        blocks, retentions = self._ask_through_ray(self._actor.export_blocks, query)
        if retentions:
            out[: len(retentions)] = blocks
        return LoadResult(retentions)

    def _ask(self, connected: socket.socket, query: BlockQuery, receive: Callable[[], T]) -> T:
        """Send a query, and keep the connection for the next if the whole answer arrives."""
        try:
            connected.sendall(frame(encode(query)))
            answer = receive()
        except BaseException:
            connected.close()
            _close_all(self._idle)  # whatever broke this one has probably broken them
            raise
        self._idle.append((connected, time.monotonic()))
        return answer

    def _ask_through_ray(self, method: Any, query: BlockQuery) -> Any:
        answer = wait_for(method.remote(query), FETCH_TIMEOUT_SECONDS)
        if not self._has_warned:
            self._has_warned = True
            message = "Cannot connect to a peer (%s), so its KV blocks go through Ray, which is slower"
            _log.warning(message, self._connect_failure)
        return answer

    def _connection(self) -> socket.socket | None:
        """Return an idle connection or a new one. After a failure to connect, return None for a while."""
        with suppress(IndexError):
            connected, last_used = self._idle.popleft()
            while time.monotonic() > last_used + IDLE_SECONDS / 2:  # the peer may be about to close it
                connected.close()
                connected, last_used = self._idle.popleft()
            return connected
        if time.monotonic() < self._reconnect_at:
            return None
        try:
            self._endpoint = self._endpoint or wait_for(self._actor.listen_for_peers.remote(), FETCH_TIMEOUT_SECONDS)
            connected = self._endpoint.connect_blocking(_CONNECT_SECONDS)
        except OSError as error:  # Ray raises an actor's error as its own type too
            self._connect_failure, self._reconnect_at = failure_reason(error), time.monotonic() + _RECONNECT_SECONDS
            return None
        set_blocking_timeout(connected, receive=FETCH_TIMEOUT_SECONDS, send=FETCH_TIMEOUT_SECONDS)
        return connected


def _receive_blocks(connected: socket.socket, out: BlockBytes) -> LoadResult:
    asked_at = time.monotonic()
    header = decode(receive_message(connected), LoadHeader)
    wait_seconds = time.monotonic() - asked_at if header.is_busy else None
    if header.retentions:
        if header.block_bytes != out.shape[1]:
            raise ValueError(f"its blocks have {header.block_bytes} bytes, and ours {out.shape[1]}")
        receive_into(connected, out[: len(header.retentions)].data)
    return LoadResult(header.retentions, wait_seconds)


def _close_all(idle: deque[tuple[socket.socket, float]]) -> None:
    with suppress(IndexError):
        while True:
            idle.pop()[0].close()
