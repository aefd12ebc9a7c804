"""The controller actor: routes requests, and gathers every rank's load and KV events. Tokens bypass it.

It is told who the workers are, and learns all else from them, so a new one can take over at any time.
"""

import asyncio
import contextlib
import os
import time
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.exceptions import RayError

from shoal.cache.events import EventBatch, EventFollower
from shoal.cache.specs import CacheSpec
from shoal.cluster.messages import Choice, Gathered, Report, Route, decode, encode
from shoal.cluster.routing.cache_map import CacheMap
from shoal.cluster.routing.event_buffer import EventBuffer
from shoal.cluster.routing.router import Router
from shoal.config import EngineConfig

_LONGEST_POLL = 5.0  # so that the calls of readers who have left do not pile up
_ATTACH_SECONDS = 3.0  # a worker that takes longer is routed to before its cache is known


@dataclass
class _Rank:
    actor: Any
    epoch: int
    follower: EventFollower = field(default_factory=EventFollower)
    listening: asyncio.Task[None] | None = None
    event_lag_ms: float = 0.0


class Controller:
    def __init__(self, config: EngineConfig, epoch: int) -> None:
        self._epoch = epoch
        self._cache = config.kv_cache_config
        self._router = Router(config.routing, 0, CacheMap(self._cache, b"", []))  # until it is told the model
        self._router.prefill_min_tokens = config.prefill_min_tokens
        self._ranks: dict[int, _Rank] = {}
        self._buffer = EventBuffer(self._cache.event_buffer_max_size)
        self._gathers = 0
        self._next_gather: asyncio.Future[int] | None = None
        self._news = asyncio.Event()

    async def attach(self, workers: list[tuple[int, int, bool, Any]], namespace: bytes, kinds: list[CacheSpec]) -> None:
        """From now on these are the workers: (rank, epoch, whether it only prefills, actor)."""
        if self._router.map.namespace != namespace:
            self._router.map = CacheMap(self._cache, namespace, kinds)
        epochs = {rank: epoch for rank, epoch, *_ in workers}
        for rank, state in list(self._ranks.items()):
            if epochs.get(rank) != state.epoch and state.listening:
                state.listening.cancel()
                self._router.lose(rank)
                del self._ranks[rank]
        known = []
        for rank, epoch, prefills, actor in workers:
            if rank not in self._ranks:
                state = self._ranks[rank] = _Rank(actor, epoch)
                self._router.welcome(rank, prefills)
                known.append(asyncio.get_running_loop().create_future())
                state.listening = asyncio.create_task(self._listen(rank, state, known[-1]))
        self._tell_readers()
        if known:
            await asyncio.wait(known, timeout=_ATTACH_SECONDS)

    async def route(self, data: bytes, unsent: list[str]) -> list[Choice | None]:
        for request_id in unsent:
            self._router.ended(request_id)
        return list(map(self._choose, decode(data, list[Route])))

    def _choose(self, route: Route) -> Choice | None:
        router = self._router
        rank = router.route(route.id, router.map.prompt(route.tokens, route.salt), has_kv_source=route.has_kv_source)
        return None if rank is None else (rank, router.holder(route.id))

    async def _listen(self, rank: int, state: _Rank, known: asyncio.Future[None]) -> None:
        """A rank is asked again only after its report was gathered. A slow one delays nobody else."""
        with contextlib.suppress(RayError):  # the supervisor notices a death too, and will say so
            snapshot, holding = await state.actor.attach.remote(self._epoch)
            await self._apply(rank, state, index := decode(snapshot, EventBatch))
            # Events up to here may have gone to a dead controller. A reader that lacks any will see the gap.
            self._buffer.append(Gathered(self._gathers, rank, state.epoch, EventBatch(index.next_id, index.next_id)))
            self._tell_readers()
            for request_id in holding:
                self._router.adopt(request_id, rank)
            known.set_result(None)
            while True:
                report = decode(await state.actor.report.remote(self._epoch), Report)
                received, gather = time.monotonic(), await asyncio.shield(self._gather())
                if report.events.next_id > report.events.first_id:
                    self._buffer.append(Gathered(gather, rank, state.epoch, report.events))
                    self._tell_readers()
                await self._apply(rank, state, report.events)
                state.event_lag_ms = 1000 * (report.age_seconds + time.monotonic() - received)
                self._router.pull_cost = report.pull_cost or self._router.pull_cost
                for request_id, cached_tokens in report.prefilled:
                    self._router.prefilled(request_id, cached_tokens)
                for request_id in report.ended:
                    self._router.ended(request_id)

    async def _apply(self, rank: int, state: _Rank, batch: EventBatch) -> None:
        events = state.follower.accept(batch)
        if events is None:
            events = state.follower.accept(decode(await state.actor.snapshot.remote(), EventBatch))
        for event in events or ():
            self._router.map.apply(rank, event)

    def _gather(self) -> asyncio.Future[int]:
        """The end of the current period, with its number. No timer runs while no report waits."""
        if self._next_gather is None or self._next_gather.done():
            loop, period = asyncio.get_running_loop(), self._cache.attention_dp_events_gather_period_ms / 1000
            self._gathers += 1
            self._next_gather = loop.create_future()
            loop.call_later(period - loop.time() % period, self._next_gather.set_result, self._gathers)
        return self._next_gather

    def _tell_readers(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

    async def read_events(self, cursor: int | None) -> bytes:
        if cursor == self._buffer.end:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), _LONGEST_POLL)
        return encode(replace(self._buffer.read(cursor), batch=self._gathers))

    async def status(self) -> dict[str, Any]:
        loads = self._router.loads
        ranks = {
            rank: {
                "predicted_cached_tokens": loads[rank].predicted_cached_tokens,
                "actual_cached_tokens": loads[rank].actual_cached_tokens,
                "event_lag_ms": state.event_lag_ms,
            }
            for rank, state in self._ranks.items()
        }
        own = {"pid": os.getpid(), "node": ray.util.get_node_ip_address(), "indexed_blocks": len(self._router.map)}
        return own | {"booked_requests": sum(load.requests for load in loads), "ranks": ranks}
