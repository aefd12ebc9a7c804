"""KV events over ZeroMQ in vLLM's format, for routers outside Shoal such as Dynamo and llm-d."""

import asyncio
import logging
import re
import time
from array import array
from collections import deque
from collections.abc import AsyncGenerator, Iterable
from contextlib import ExitStack, aclosing
from functools import partial
from typing import Any, NamedTuple

import msgpack
import zmq
import zmq.asyncio

from shoal.cache.events import Created, Event, Removed, Stored
from shoal.cache.hashing import TOKEN_BYTES
from shoal.cluster.messages import GatheredEvents
from shoal.config import KvCacheConfig, ServerConfig
from shoal.errors import ConfigError

_log = logging.getLogger("shoal")
_MEDIUMS = ("GPU", "CPU")  # vLLM's names for the device tier and the host tier
_END_OF_REPLAY = (-1).to_bytes(8, signed=True)
_MAX_QUEUED_MESSAGES = 100_000  # for each subscriber; one that falls further behind sees a gap, and asks for a replay


class _PublishedBlock(NamedTuple):
    """What is needed to publish a block again, when it moves to another tier."""

    parent: int | None
    tokens: bytes
    tier: int
    lora_name: str | None


class VllmEventTranslator:
    """Translates one worker's KV events into vLLM's, which differ in three ways.

    - vLLM has no event for a move between tiers. A move becomes a store and a removal, so tokens are kept here.
    - Its subscribers hash the tokens again. So partial blocks and approximate blocks are left out.
    - Its events name no cache group. So only the first group is followed, which has the longest window.
    """

    def __init__(self, tokens_per_block: int) -> None:
        self._block_size = tokens_per_block
        self._blocks: dict[int, _PublishedBlock] = {}  # parents first
        self._window_size: int | None = None

    def translate(self, shoal_events: Iterable[Event]) -> list[dict[str, Any]]:
        events: list[dict[str, Any]] = []
        for event in shoal_events:
            change = event.change
            if self._window_size is None:
                self._window_size = event.window_size
            if event.window_size != self._window_size and change != Created([]):
                continue
            if isinstance(change, Created):
                self._blocks.clear()
                events.append({"type": "AllBlocksCleared"})
            elif isinstance(change, Stored):
                parent = change.parent_hash
                for block_hash, tokens, tier, _ in change.blocks:
                    if len(tokens) == self._block_size * TOKEN_BYTES and not change.approximate:
                        self._blocks[block_hash] = _PublishedBlock(parent, tokens, tier, change.lora_name)
                        self._append_stored(events, block_hash)
                    parent = block_hash
            elif isinstance(change, Removed):
                for block_hash in change.block_hashes:
                    if block := self._blocks.pop(block_hash, None):
                        self._append_removed(events, block_hash, block.tier)
            elif (block := self._blocks.get(change.block_hash)) and block.tier != change.cache_level[1]:
                self._blocks[change.block_hash] = block._replace(tier=change.cache_level[1])
                self._append_stored(events, change.block_hash)
                self._append_removed(events, change.block_hash, block.tier)
        return events

    def snapshot(self) -> list[dict[str, Any]]:
        """The events that rebuild the current state from nothing."""
        events: list[dict[str, Any]] = [{"type": "AllBlocksCleared"}]
        for block_hash in self._blocks:
            self._append_stored(events, block_hash)
        return events

    def _append_stored(self, events: list[dict[str, Any]], block_hash: int) -> None:
        """Add a block to the last event if it continues that event's chain, or else to a new BlockStored."""
        parent, tokens, tier, lora_name = self._blocks[block_hash]
        if not (_ends_with(events, "BlockStored", tier) and events[-1]["block_hashes"][-1] == parent):
            events.append({"type": "BlockStored", "block_hashes": [], "parent_block_hash": parent, "token_ids": []})
            events[-1] |= {"block_size": self._block_size, "lora_id": None, "medium": _MEDIUMS[tier]}
            events[-1]["lora_name"] = lora_name
        events[-1]["block_hashes"].append(block_hash)
        events[-1]["token_ids"] += array("i", tokens)

    @staticmethod
    def _append_removed(events: list[dict[str, Any]], block_hash: int, tier: int) -> None:
        if not _ends_with(events, "BlockRemoved", tier):
            events.append({"type": "BlockRemoved", "block_hashes": [], "medium": _MEDIUMS[tier]})
        events[-1]["block_hashes"].append(block_hash)


def _ends_with(events: list[dict[str, Any]], kind: str, tier: int) -> bool:
    return bool(events) and events[-1]["type"] == kind and events[-1]["medium"] == _MEDIUMS[tier]


class _WorkerPublisher:
    """One worker's PUB socket, and the optional socket on which subscribers ask for messages that they missed."""

    def __init__(self, context: zmq.asyncio.Context, config: ServerConfig, cache: KvCacheConfig, rank: int) -> None:
        assert config.kv_events_endpoint
        self._rank = rank
        self._topic = (config.kv_events_topic or "").encode()
        self._translator = VllmEventTranslator(cache.tokens_per_block)
        self._sequence_number = -1
        self._replay_buffer: deque[tuple[int, bytes]] = deque(
            maxlen=min(cache.event_buffer_max_size, _MAX_QUEUED_MESSAGES - 1)
        )
        self._pub_socket = _open_socket(context, zmq.PUB, config.kv_events_endpoint, rank)
        replay = config.kv_events_replay_endpoint
        self._replay_socket = _open_socket(context, zmq.ROUTER, replay, rank) if replay else None

    def _pack(self, events: list[dict[str, Any]]) -> bytes:
        return bytes(msgpack.packb([time.time(), events, self._rank]))

    async def publish(self, gathered: GatheredEvents) -> None:
        if events := self._translator.translate(gathered.events.events):
            self._sequence_number += 1
            payload = self._pack(events)
            if self._replay_socket:
                self._replay_buffer.append((self._sequence_number, payload))
            await self._pub_socket.send_multipart([self._topic, self._sequence_number.to_bytes(8), payload])

    async def serve_replays(self) -> None:
        """Answer replay requests.

        If the first message asked for has left the buffer, send a snapshot instead, with the latest sequence number.
        """
        while self._replay_socket:
            *envelope, request = await self._replay_socket.recv_multipart()
            if len(request) != 8:
                continue
            start = int.from_bytes(request)
            messages = [message for message in self._replay_buffer if message[0] >= start]
            if messages and messages[0][0] > start:
                messages = [(self._sequence_number, self._pack(self._translator.snapshot()))]
            for sequence_number, payload in messages:
                await self._replay_socket.send_multipart([*envelope, self._topic, sequence_number.to_bytes(8), payload])
            await self._replay_socket.send_multipart([*envelope, b"", _END_OF_REPLAY, b""])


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
    """Publishes each worker's KV events on a port of its own."""

    def __init__(self, cleanup: ExitStack, config: ServerConfig, cache: KvCacheConfig, num_workers: int) -> None:
        context = zmq.asyncio.Context()
        cleanup.callback(context.destroy, linger=0)
        self._make_publisher = partial(_WorkerPublisher, context, config, cache)
        self._publishers: dict[int, _WorkerPublisher | None] = {
            rank: self._make_publisher(rank) for rank in range(num_workers)
        }

    async def run(self, batches: AsyncGenerator[GatheredEvents]) -> None:
        async with asyncio.TaskGroup() as group, aclosing(batches):
            for each in filter(None, self._publishers.values()):
                group.create_task(each.serve_replays())
            async for gathered in batches:
                if gathered.rank not in self._publishers:  # a worker that was added while serving
                    try:
                        added = self._publishers[gathered.rank] = self._make_publisher(gathered.rank)
                        group.create_task(added.serve_replays())
                    except ConfigError as error:
                        self._publishers[gathered.rank] = None
                        _log.error("%s", error)
                if publisher := self._publishers[gathered.rank]:
                    await publisher.publish(gathered)
