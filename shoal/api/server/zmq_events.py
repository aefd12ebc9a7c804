"""KV events over ZeroMQ in vLLM's format, for routers outside Shoal such as Dynamo and llm-d."""

import asyncio
import logging
import re
import time
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from functools import partial
from typing import ClassVar

import msgpack
import zmq
import zmq.asyncio

from shoal.api.server.vllm_events import VllmEvent, VllmEventTranslator, is_last_event
from shoal.cluster.messages import GatheredEvents
from shoal.config import KvCacheConfig, ServerConfig
from shoal.errors import ConfigError

_log = logging.getLogger("shoal")
_END_OF_REPLAY = (-1).to_bytes(8, signed=True)
_MAX_QUEUED_MESSAGES = 100_000  # for each subscriber; one that falls further behind sees a gap, and asks for a replay
_SNAPSHOT_PART_TOKENS = 2**16  # in one message of a merged snapshot; the event loop serves requests between two
_SNAPSHOT_PAUSE_SECONDS = 1.0  # after a merged snapshot, so that a burst of subscribers costs only one more

_Message = tuple[int, bytes]  # (sequence number, payload)


class _EventStream:
    """One sequence of messages: its PUB socket, and the optional socket on which subscribers ask for missed ones."""

    _SOCKET_TYPE: ClassVar[int] = zmq.PUB

    def __init__(self, context: zmq.asyncio.Context, config: ServerConfig, cache: KvCacheConfig, rank: int) -> None:
        assert config.kv_events_endpoint
        self._rank = rank
        self._topic = (config.kv_events_topic or "").encode()
        self._translator = VllmEventTranslator(cache.tokens_per_block, publish_salts=config.kv_events_salts)
        self._sequence_number = -1
        self._num_kept = min(cache.event_buffer_max_size, _MAX_QUEUED_MESSAGES - 1)
        self._replay_buffer: deque[_Message] = deque(maxlen=self._num_kept)
        with ExitStack() as on_error:
            self._pub_socket = _open_socket(context, self._SOCKET_TYPE, config.kv_events_endpoint, rank)
            on_error.callback(self._pub_socket.close, linger=0)
            replay = config.kv_events_replay_endpoint
            self._replay_socket = _open_socket(context, zmq.ROUTER, replay, rank) if replay else None
            on_error.pop_all()

    async def publish(self, gathered: GatheredEvents) -> None:
        if events := self._translator.translate(gathered.events.events, gathered.rank):
            await self._send(events)

    async def forget_workers(self) -> None:
        """Call it only while `serve_subscribers` is not running."""
        if events := self._translator.forget_workers():
            await self._send(events)

    async def serve_subscribers(self) -> None:
        """Answer requests for the messages from a sequence number on."""
        while self._replay_socket:
            *envelope, request = await self._replay_socket.recv_multipart()
            if len(request) != 8:
                continue
            start = int.from_bytes(request)
            messages = self._messages_from(start)
            if messages and messages[0][0] > start:
                messages = await self._replay_dropped(start)
            for sequence_number, payload in messages:
                await self._replay_socket.send_multipart([*envelope, self._topic, sequence_number.to_bytes(8), payload])
            await self._replay_socket.send_multipart([*envelope, b"", _END_OF_REPLAY, b""])

    def _pack(self, events: list[VllmEvent]) -> bytes:
        return bytes(msgpack.packb([time.time(), events, self._rank]))

    async def _send(self, events: list[VllmEvent]) -> None:
        self._sequence_number += 1
        payload = self._pack(events)
        if self._replay_socket:
            self._replay_buffer.append((self._sequence_number, payload))
        await self._pub_socket.send_multipart([self._topic, self._sequence_number.to_bytes(8), payload])

    def _messages_from(self, start: int) -> list[_Message]:
        return [message for message in self._replay_buffer if message[0] >= start]

    async def _replay_dropped(self, start: int) -> list[_Message]:
        """The answer when message `start` has left the buffer: a snapshot, under the latest sequence number."""
        return [(self._sequence_number, self._pack(self._translator.snapshot()))]


class _MergedEventStream(_EventStream):
    """All workers' events as those of one cache, for llm-d. It also publishes a snapshot on three occasions.

    - A subscriber has connected. It may have no way to ask for a replay, and the workers may be older than this stream.
    - A worker has left. llm-d knows a block by its tokens, so it takes the removal of a block from old weights to be
      that of the same tokens' block from new ones.
    - A replay is to start at a message that has left the buffer: see `_replay_dropped`.
    """

    _SOCKET_TYPE = zmq.XPUB  # a PUB socket from which subscriptions can be read

    def __init__(self, context: zmq.asyncio.Context, config: ServerConfig, cache: KvCacheConfig, rank: int) -> None:
        super().__init__(context, config, cache, rank)
        self._pub_socket.xpub_verbose = True  # or a second subscriber to the same topic would not be reported
        self._blocks_per_part = max(1, _SNAPSHOT_PART_TOKENS // cache.tokens_per_block)
        self._sending = asyncio.Lock()  # no change may come between the parts of a snapshot
        self._snapshot_due = asyncio.Event()

    async def publish(self, gathered: GatheredEvents) -> None:
        async with self._sending:
            await super().publish(gathered)
        if gathered.events.snapshot and any(map(is_last_event, gathered.events.events)):
            self._snapshot_due.set()

    async def serve_subscribers(self) -> None:
        """Answer requests for replays, and publish the snapshots that fall due."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch_subscriptions())
            tasks.create_task(super().serve_subscribers())
            while True:
                await self._snapshot_due.wait()
                async with self._sending:
                    self._snapshot_due.clear()
                    await self._send_snapshot()
                await asyncio.sleep(_SNAPSHOT_PAUSE_SECONDS)

    async def _watch_subscriptions(self) -> None:
        while True:
            if (await self._pub_socket.recv()).startswith(b"\x01"):  # and not 0, which ends a subscription
                self._snapshot_due.set()

    async def _send_snapshot(self) -> None:
        """Publish a snapshot. It supersedes the buffered messages, so they keep only their numbers."""
        empty = self._pack([])
        self._replay_buffer = deque((number, empty) for number, _ in list(self._replay_buffer)[-self._num_kept :])
        num_parts = 0
        try:
            for part in self._translator.snapshot_in_parts(self._blocks_per_part):
                await self._send(part)
                await asyncio.sleep(0)
                num_parts += 1
        finally:
            self._replay_buffer = deque(self._replay_buffer, maxlen=self._num_kept + num_parts)

    async def _replay_dropped(self, start: int) -> list[_Message]:
        """Start the sequence again from 0, with a snapshot.

        llm-d accepts a replay only if it starts at the number asked for, and skips none. But it takes a number that
        goes back for a restarted server: it drops what it knew, and asks for a replay from 0.
        """
        async with self._sending:
            self._sequence_number = -1
            self._replay_buffer.clear()
            await self._send_snapshot()
        return [] if start else list(self._replay_buffer)


def _open_socket(context: zmq.asyncio.Context, kind: int, endpoint: str, rank: int) -> zmq.asyncio.Socket:
    """Open a socket on the endpoint's port plus `rank`. It binds, or connects if the endpoint starts with ">"."""
    address = re.sub(r"\d+$", lambda port: str(int(port[0]) + rank), endpoint.removeprefix(">"))
    socket = context.socket(kind)
    socket.sndhwm, socket.maxmsgsize, socket.ipv6 = _MAX_QUEUED_MESSAGES, 4096, "[" in address
    try:
        (socket.connect if endpoint.startswith(">") else socket.bind)(address)
    except zmq.ZMQError as error:
        socket.close()
        raise ConfigError(
            f"cannot open {address} for rank {rank}'s KV events ({zmq.strerror(error.errno or 0)}). Each rank adds "
            "its number to the port. To connect to a reader that listens, start the endpoint with >"
        ) from None
    return socket


class ZmqPublisher:
    """Publishes each worker's KV events on a port of its own or, for llm-d, those of all workers as rank 0's."""

    def __init__(self, cleanup: ExitStack, config: ServerConfig, cache: KvCacheConfig, num_workers: int) -> None:
        context = zmq.asyncio.Context()
        cleanup.callback(context.destroy, linger=0)
        self._is_merged = config.kv_events_format == "llm-d"
        self._open_stream = partial(_MergedEventStream if self._is_merged else _EventStream, context, config, cache)
        self._streams = {rank: self._open_stream(rank) for rank in range(1 if self._is_merged else num_workers)}

    async def run(self, batches: AsyncGenerator[GatheredEvents]) -> None:
        """Publish the batches. It may be called again with a new stream of them, which may be of other workers."""
        for stream in self._streams.values():
            await stream.forget_workers()
        async with asyncio.TaskGroup() as group, aclosing(batches):
            for stream in self._streams.values():
                group.create_task(stream.serve_subscribers())
            async for gathered in batches:
                rank = 0 if self._is_merged else gathered.rank
                # A worker that was added while serving. If its port is taken, its next snapshot tries again.
                if rank not in self._streams and gathered.events.snapshot:
                    try:
                        self._streams[rank] = self._open_stream(rank)
                        group.create_task(self._streams[rank].serve_subscribers())
                    except ConfigError as error:
                        _log.error("%s", error)
                if rank in self._streams:
                    await self._streams[rank].publish(gathered)
