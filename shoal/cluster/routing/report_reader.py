"""The controller's reader of one worker's reports, which it passes to the router and to the event buffer."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ray.exceptions import RayError

from shoal.cache.events import EventBatch, EventFollower
from shoal.cluster.backoff import next_backoff
from shoal.cluster.messages import GatheredEvents, Report, decode
from shoal.cluster.remote.connection import Connection
from shoal.cluster.routing.event_buffer import EventBuffer
from shoal.cluster.routing.rates import TransferRate
from shoal.cluster.routing.router import Router
from shoal.cluster.sockets import failure_reason
from shoal.errors import EngineError, ShoalError

_log = logging.getLogger("shoal")


@dataclass(frozen=True)
class RoutingStats:
    """The controller's additions to a worker's entry in the public status. A rate is 0 until it has been measured."""

    predicted_cached_tokens: int = 0
    actual_cached_tokens: int = 0
    event_lag_ms: float = 0.0  # from the oldest item of its latest report to that report's being indexed
    prefill_tokens_per_second: float = 0.0
    pull_bytes_per_second: float = 0.0
    restore_bytes_per_second: float = 0.0
    indexed_store_blocks: int = 0


class GatherClock:
    """Divides time into gather periods, so that all workers' events are taken in together."""

    def __init__(self, period_seconds: float) -> None:
        self.num_gathers = 0
        self._period = period_seconds
        self._ended = asyncio.Event()  # of the latest period
        self._ended.set()

    async def next_gather(self) -> int:
        """Wait for the end of the current period, and return its number. No timer runs while nothing waits."""
        if self._ended.is_set():
            loop = asyncio.get_running_loop()
            self.num_gathers, self._ended = self.num_gathers + 1, asyncio.Event()
            loop.call_later(self._period - loop.time() % self._period, self._ended.set)
        number = self.num_gathers
        await self._ended.wait()
        return number


class ReportReader:
    """Follows one worker. Each has its own task and one report in flight, so a slow worker delays no other.

    Reports come over a socket, since a Ray call costs more than routing a long prompt. While none can be opened, they
    come by Ray calls.
    """

    def __init__(
        self, worker: tuple[int, int, bool, Any], router: Router, buffer: EventBuffer, clock: GatherClock
    ) -> None:
        """Add a worker, which is given as in `RoutedDeployment`, to its deployment's router."""
        self.rank, self.epoch, self._prefill_only, self._actor = worker
        self.router = router
        self.indexed: asyncio.Future[None] = asyncio.get_running_loop().create_future()  # its first snapshot
        self._buffer = buffer
        self._clock = clock
        self._follower = EventFollower()
        self._event_lag_ms = self._prefill_tokens_per_second = 0.0
        self._pulls, self._restores = TransferRate(), TransferRate()
        router.add_rank(self.rank, self._prefill_only)

    def stats(self) -> RoutingStats:
        return RoutingStats(
            predicted_cached_tokens=int(self.router.loads.predicted_cached_tokens[self.rank]),
            actual_cached_tokens=int(self.router.loads.actual_cached_tokens[self.rank]),
            event_lag_ms=self._event_lag_ms,
            prefill_tokens_per_second=self._prefill_tokens_per_second,
            pull_bytes_per_second=self._pulls.bytes_per_second or 0.0,
            restore_bytes_per_second=self._restores.bytes_per_second or 0.0,
            indexed_store_blocks=self.router.map.stores.num_keys(self.rank),
        )

    async def run(self, controller_epoch: int) -> None:
        """Index the worker's snapshot, and then apply its reports until it fails."""
        with suppress(RayError):  # the supervisor sees the failure too, and tells the controller
            await self._index_snapshot(*await self._actor.attach.remote(controller_epoch))
            self.indexed.set_result(None)
            while True:
                connection = await self._connect(warns=True) or await self._use_ray_until_connected(controller_epoch)
                carrying = asyncio.create_task(connection.run(None, is_one_of_many=True))
                try:
                    while True:
                        await self._apply_report(await connection.call("report", controller_epoch))
                except EngineError:
                    await self._attach_again(controller_epoch)
                finally:
                    carrying.cancel()

    async def _connect(self, *, warns: bool) -> Connection | None:
        """Open a connection to the worker, or else return None."""
        try:
            return await Connection.connect(await self._actor.listen_for_controller.remote())
        except (OSError, ShoalError) as error:  # Ray raises an actor's error as its own type too
            if warns:
                message = "Cannot connect to worker %d (%s), so its reports go through Ray until that succeeds"
                _log.warning(message, self.rank, failure_reason(error))
            return None

    async def _use_ray_until_connected(self, controller_epoch: int) -> Connection:
        """Apply reports that come by Ray calls, while trying to connect with a growing back-off.

        It returns between two reports, so none is lost.
        """
        connecting = asyncio.create_task(self._connect_later(backoff := next_backoff(0)))
        try:
            while True:
                await self._apply_report(await self._actor.report.remote(controller_epoch))
                if connecting.done():
                    if connection := connecting.result():
                        _log.info("Connected to worker %d, whose reports no longer go through Ray", self.rank)
                        return connection
                    connecting = asyncio.create_task(self._connect_later(backoff := next_backoff(backoff)))
        finally:
            connecting.cancel()

    async def _connect_later(self, seconds: float) -> Connection | None:
        await asyncio.sleep(seconds)
        with suppress(RayError):  # the poll for reports meets it too
            return await self._connect(warns=False)
        return None

    async def _attach_again(self, controller_epoch: int) -> None:
        """Replace all that is known of the worker, since a report may have been lost with its connection."""
        data, request_ids = await self._actor.attach.remote(controller_epoch)
        self.router.remove_rank(self.rank)
        self.router.add_rank(self.rank, self._prefill_only)
        self._follower = EventFollower()
        await self._index_snapshot(data, request_ids)

    async def _index_snapshot(self, data: bytes, request_ids: list[str]) -> None:
        snapshot = decode(data, EventBatch)
        await self._index_events(snapshot)
        # Earlier events may have gone to a controller that died. An empty batch at the snapshot's position
        # shows the gap to any reader that lacks some of them.
        position = EventBatch(snapshot.next_id, snapshot.next_id)
        self._buffer.append(GatheredEvents(self._clock.num_gathers, self.rank, self.epoch, position))
        for request_id in request_ids:
            self.router.adopt(request_id, self.rank)

    async def _apply_report(self, data: bytes) -> None:
        """Wait for the end of the gather period, and then pass a report to the event buffer and the router."""
        received = time.monotonic()
        gather_number = await self._clock.next_gather()
        report, router = decode(data, Report), self.router
        if (batch := report.events).next_id > batch.first_id:
            # A worker sends only hashes until a reader asks for its snapshot, which then covers these events.
            for_readers = EventBatch(batch.next_id, batch.next_id) if batch.has_hashes_only else batch
            self._buffer.append(GatheredEvents(gather_number, self.rank, self.epoch, for_readers))
        await self._index_events(batch)
        self._event_lag_ms = 1000 * (report.age_seconds + time.monotonic() - received)
        router.loads.adapters[self.rank].reported = frozenset(report.loras)
        router.record_rates(self.rank, report.measured)
        self._prefill_tokens_per_second = report.measured.prefill_tokens_per_second
        self._pulls.record(*report.measured.pulled)
        if report.store:
            router.map.stores.apply(self.rank, report.store)
            self._restores.record(*report.store.loaded)
        for request_id, cached_tokens in report.prefilled:
            router.prefilled(request_id, cached_tokens)
        for request_id in report.ended:
            router.ended(request_id)

    async def _index_events(self, batch: EventBatch) -> None:
        """Apply the worker's events to the cache map. If some are missing, apply a fresh snapshot instead."""
        events = self._follower.accept(batch)
        if events is None:
            snapshot = await self._actor.snapshot.remote(is_for_reader=False)
            events = self._follower.accept(decode(snapshot, EventBatch))
        for event in events or ():
            self.router.map.apply(self.rank, event)
