"""The controller actor: routes requests, and gathers every rank's load and KV events. Tokens bypass it."""

import asyncio
import contextlib
import os
from array import array
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError

from shoal.cache.events import EventBatch, Follower
from shoal.cache.keys import KeyChain
from shoal.cluster.event_buffer import EventBuffer
from shoal.cluster.messages import Command, Gathered, Mailbox, Report, decode, encode
from shoal.cluster.router import Router, routing_blocks
from shoal.config import EngineConfig
from shoal.request import Request

_STATUS_TIMEOUT = 2.0
_LONGEST_POLL = 5.0  # so that the calls of readers who have left do not pile up


@dataclass
class _Rank:
    actor: Any
    status: dict[str, Any]  # the last that it gave
    epoch: int = 0
    last_failure: str | None = None
    commands: Mailbox[Command] = field(default_factory=Mailbox)
    follower: Follower = field(default_factory=Follower)


class Controller:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._cache = config.kv_cache_config
        self._ranks: list[_Rank] = []
        self._buffer = EventBuffer(self._cache.event_buffer_max_size)
        self._gathers = 0
        self._next_gather: asyncio.Future[int] | None = None
        self._gathered = asyncio.Event()

    async def attach(self, workers: list[Any], namespace: bytes) -> None:
        self._namespace = namespace
        self._router = Router(self._config.routing, len(workers), self._cache.tokens_per_block)
        self._ranks = [_Rank(actor, await actor.status.remote()) for actor in workers]
        self._tasks = [
            asyncio.create_task(self._until_lost(rank, job(rank)))
            for rank in range(len(workers))
            for job in (self._forward, self._listen)
        ]

    async def submit(self, data: bytes) -> list[tuple[str, int | None]]:
        """Returns each new request's rank, or None if no worker lives."""
        placements = []
        for command in decode(data, list[Command]):
            if isinstance(command, Request):
                rank = self._router.route(command.id, len(command.prompt), self._blocks(command))
                placements.append((command.id, rank))
            else:
                rank = self._router.rank_of(command)
            if rank is not None:
                self._ranks[rank].commands.put(command)
        return placements

    def _blocks(self, request: Request) -> list[int]:
        tokens = array("i", request.prompt)
        chain = KeyChain(self._namespace, request.params.cache_salt, tokens, self._cache.tokens_per_block)
        return routing_blocks(chain, self._cache)

    async def _until_lost(self, rank: int, job: Coroutine[Any, Any, None]) -> None:
        try:
            await job
        except RayError as error:
            state = self._ranks[rank]
            state.last_failure = state.last_failure or describe_failure(error)
            self._router.lose(rank)

    async def _forward(self, rank: int) -> None:
        """One call at a time, so that an abort cannot overtake its request."""
        state = self._ranks[rank]
        while True:
            await state.actor.submit.remote(encode(await state.commands.take()))

    async def _listen(self, rank: int) -> None:
        """A rank is asked again only after its report was gathered. A slow one delays nobody else."""
        state = self._ranks[rank]
        while True:
            report = decode(await state.actor.report.remote(), Report)
            gather = await self._gather()
            if report.events.next_id > report.events.first_id:
                self._buffer.append(Gathered(gather, rank, state.epoch, report.events))
                self._gathered.set()
                self._gathered = asyncio.Event()
            events = state.follower.accept(report.events)
            if events is None:
                events = state.follower.accept(decode(await state.actor.snapshot.remote(), EventBatch))
            for event in events or ():
                self._router.index.apply(rank, event.change)
            for request_id, cached_tokens in report.prefilled:
                self._router.prefilled(request_id, cached_tokens)
            for request_id in report.ended:
                self._router.ended(request_id)

    def _gather(self) -> asyncio.Future[int]:
        """The end of the current period, with its number. No timer runs while no report waits."""
        if self._next_gather is None or self._next_gather.done():
            loop, period = asyncio.get_running_loop(), self._cache.attention_dp_events_gather_period_ms / 1000
            self._gathers += 1
            self._next_gather = loop.create_future()
            loop.call_later(period - loop.time() % period, self._next_gather.set_result, self._gathers)
        return self._next_gather

    async def read_events(self, cursor: int | None) -> bytes:
        if cursor == self._buffer.end:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._gathered.wait(), _LONGEST_POLL)
        return encode(self._buffer.read(cursor))

    async def snapshot(self, rank: int) -> bytes | None:
        """From the worker itself, so the controller need not keep any tokens. None if it is dead."""
        state = self._ranks[rank]
        try:
            events = decode(await state.actor.snapshot.remote(), EventBatch)
        except RayError:
            return None
        return encode(Gathered(self._gathers, rank, state.epoch, events))

    async def status(self) -> dict[str, Any]:
        workers = await asyncio.gather(*map(self._rank_status, range(len(self._ranks))))
        node = ray.util.get_node_ip_address()
        own = {"pid": os.getpid(), "node": node, "indexed_blocks": len(self._router.index)}
        return {"routing": self._config.routing, "controller": own, "workers": workers}

    async def _rank_status(self, rank: int) -> dict[str, Any]:
        state, load = self._ranks[rank], self._router.loads[rank]
        with contextlib.suppress(RayError, TimeoutError):
            state.status = await asyncio.wait_for(state.actor.status.remote(), _STATUS_TIMEOUT)
        return {
            "rank": rank,
            "epoch": state.epoch,
            "state": "ready" if load.alive else "dead",
            "last_failure": state.last_failure,
            **state.status,
            "predicted_cached_tokens": load.predicted_cached_tokens,
            "actual_cached_tokens": load.actual_cached_tokens,
        }


def describe_failure(error: RayError) -> str:
    cause = getattr(error, "cause", None)
    return f"{type(cause).__name__}: {cause}" if cause else "its process died, or its node was lost"
