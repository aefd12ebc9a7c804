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
from shoal.cluster.messages import Gathered
from shoal.config import KvCacheConfig, ServerConfig
from shoal.errors import ConfigError

_log = logging.getLogger("shoal")
_MEDIUMS = ("GPU", "CPU")
_END_OF_REPLAY = (-1).to_bytes(8, signed=True)
_MAX_QUEUED_MESSAGES = 100_000  # for each reader, who past that sees a gap and asks for a replay


class _Block(NamedTuple):
    parent: int | None
    tokens: bytes
    level: int


class Translator:
    """One rank's changes as vLLM's events.

    Those have no word for a move between tiers, and their readers hash the tokens again. So a move is a store
    and a removal, for which the tokens are kept here, and a block that is not full or not exact is left out. Nor do
    they name a group of layers, so only the first is followed, which is the one that sees furthest.
    """

    def __init__(self, tokens_per_block: int) -> None:
        self._size = tokens_per_block
        self._blocks: dict[int, _Block] = {}  # parents first
        self._window_size: int | None = None

    def translate(self, own_events: Iterable[Event]) -> list[dict[str, Any]]:
        events: list[dict[str, Any]] = []
        for event in own_events:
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
                for name, tokens, level, _ in change.blocks:
                    if len(tokens) == self._size * TOKEN_BYTES and not change.approximate:
                        self._blocks[name] = _Block(parent, tokens, level)
                        self._store(events, name)
                    parent = name
            elif isinstance(change, Removed):
                for name in change.block_hashes:
                    if block := self._blocks.pop(name, None):
                        self._remove(events, name, block.level)
            elif (block := self._blocks.get(change.block_hash)) and block.level != change.cache_level[1]:
                self._blocks[change.block_hash] = block._replace(level=change.cache_level[1])
                self._store(events, change.block_hash)
                self._remove(events, change.block_hash, block.level)
        return events

    def snapshot(self) -> list[dict[str, Any]]:
        events: list[dict[str, Any]] = [{"type": "AllBlocksCleared"}]
        for name in self._blocks:
            self._store(events, name)
        return events

    def _store(self, events: list[dict[str, Any]], name: int) -> None:
        parent, tokens, level = self._blocks[name]
        if not (_ends_with(events, "BlockStored", level) and events[-1]["block_hashes"][-1] == parent):
            events.append({"type": "BlockStored", "block_hashes": [], "parent_block_hash": parent, "token_ids": []})
            events[-1] |= {"block_size": self._size, "lora_id": None, "medium": _MEDIUMS[level], "lora_name": None}
        events[-1]["block_hashes"].append(name)
        events[-1]["token_ids"] += array("i", tokens)

    @staticmethod
    def _remove(events: list[dict[str, Any]], name: int, level: int) -> None:
        if not _ends_with(events, "BlockRemoved", level):
            events.append({"type": "BlockRemoved", "block_hashes": [], "medium": _MEDIUMS[level]})
        events[-1]["block_hashes"].append(name)


def _ends_with(events: list[dict[str, Any]], kind: str, level: int) -> bool:
    return bool(events) and events[-1]["type"] == kind and events[-1]["medium"] == _MEDIUMS[level]


class _RankPublisher:
    def __init__(self, context: zmq.asyncio.Context, config: ServerConfig, cache: KvCacheConfig, rank: int) -> None:
        assert config.kv_events_endpoint
        self._rank = rank
        self._topic = (config.kv_events_topic or "").encode()
        self._translator = Translator(cache.tokens_per_block)
        self._sequence = -1
        self._kept: deque[tuple[int, bytes]] = deque(maxlen=min(cache.event_buffer_max_size, _MAX_QUEUED_MESSAGES - 1))
        self._stream = _open(context, zmq.PUB, config.kv_events_endpoint, rank)
        replay = config.kv_events_replay_endpoint
        self._replay = _open(context, zmq.ROUTER, replay, rank) if replay else None

    def _pack(self, events: list[dict[str, Any]]) -> bytes:
        return bytes(msgpack.packb([time.time(), events, self._rank]))

    async def publish(self, entry: Gathered) -> None:
        if events := self._translator.translate(entry.events.events):
            self._sequence += 1
            payload = self._pack(events)
            if self._replay:
                self._kept.append((self._sequence, payload))
            await self._stream.send_multipart([self._topic, self._sequence.to_bytes(8), payload])

    async def answer_replays(self) -> None:
        """A reader who asks for more than is kept gets a snapshot, under the latest sequence number."""
        while self._replay:
            *envelope, request = await self._replay.recv_multipart()
            if len(request) != 8:
                continue
            start = int.from_bytes(request)
            messages = [message for message in self._kept if message[0] >= start]
            if messages and messages[0][0] > start:
                messages = [(self._sequence, self._pack(self._translator.snapshot()))]
            for sequence, payload in messages:
                await self._replay.send_multipart([*envelope, self._topic, sequence.to_bytes(8), payload])
            await self._replay.send_multipart([*envelope, b"", _END_OF_REPLAY, b""])


def _open(context: zmq.asyncio.Context, kind: int, endpoint: str, rank: int) -> zmq.asyncio.Socket:
    """On the endpoint's port plus the rank."""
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
    def __init__(self, cleanup: ExitStack, config: ServerConfig, cache: KvCacheConfig, ranks: int) -> None:
        context = zmq.asyncio.Context()
        cleanup.callback(context.destroy, linger=0)
        self._open = partial(_RankPublisher, context, config, cache)
        self._ranks: dict[int, _RankPublisher | None] = {rank: self._open(rank) for rank in range(ranks)}

    async def run(self, entries: AsyncGenerator[Gathered]) -> None:
        async with asyncio.TaskGroup() as group, aclosing(entries):
            for publisher in filter(None, self._ranks.values()):
                group.create_task(publisher.answer_replays())
            async for entry in entries:
                if entry.rank not in self._ranks:  # it was added while serving
                    try:
                        added = self._ranks[entry.rank] = self._open(entry.rank)
                        group.create_task(added.answer_replays())
                    except ConfigError as error:
                        self._ranks[entry.rank] = None
                        _log.error("%s", error)
                if rank := self._ranks[entry.rank]:
                    await rank.publish(entry)
