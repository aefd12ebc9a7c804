"""The controller and its event buffer, with fake workers and without Ray."""

import asyncio
from array import array
from concurrent.futures import Future
from itertools import count
from types import SimpleNamespace

import pytest

from shoal.cache.events import EventBatch, EventFollower, EventLog, Stored, StoredBlock
from shoal.cache.specs import FullAttention
from shoal.cluster.messages import EventSlice, GatheredEvents, Report, RoutedDeployment, RoutingRequest, decode, encode
from shoal.cluster.remote.connection import Connection
from shoal.cluster.routing import report_reader
from shoal.cluster.routing.controller import Controller
from shoal.cluster.routing.event_buffer import EventBuffer
from shoal.cluster.worker_actor.report_server import ReportServer
from shoal.cluster.worker_actor.reporter import ControllerReporter
from shoal.config import EngineConfig
from shoal.errors import EngineError
from tests.worker.driver import Driver, random_tokens


class FakeWorker:
    """An actor handle that gives `snapshot` and `open_ids`, and then the reports that are put in `reports`."""

    def __init__(self, snapshot, *, can_listen=True):
        self.snapshot, self.open_ids, self.can_listen = snapshot, [], can_listen
        self.reports, self.polls = asyncio.Queue(), asyncio.Queue()
        self.num_listens = 0
        server = ReportServer(lambda _: self._report("socket"), 60)

        async def attach(controller_epoch):
            return encode(self.snapshot), self.open_ids

        async def listen():
            self.num_listens += 1
            if not self.can_listen:
                raise OSError("no such address")
            return await server.listen("127.0.0.1")

        self.attach, self.listen_for_controller = SimpleNamespace(remote=attach), SimpleNamespace(remote=listen)
        self.report = SimpleNamespace(remote=lambda _: self._report("Ray"))

    async def _report(self, way):
        self.polls.put_nowait(way)
        if isinstance(report := await self.reports.get(), Exception):
            raise report
        return encode(report)


def routing_requests(*lengths):
    return encode([RoutingRequest(str(n), array("i", [n] * n).tobytes(), None) for n in lengths])


def test_a_new_controller_shows_readers_the_gap_left_by_the_old_one():
    async def run():
        controller = Controller(EngineConfig(model="m"), 1)
        cursor = decode(await controller.read_events(None), EventSlice).cursor
        workers = [(0, 0, False, FakeWorker(EventBatch(0, 9, snapshot=True)))]
        await controller.attach([RoutedDeployment(0, EngineConfig(model="m"), workers, b"", [])])
        return decode(await controller.read_events(cursor), EventSlice).entries

    [entry] = asyncio.run(run())
    for seen, new_events in ((7, None), (9, [])):
        (reader := EventFollower()).accept(EventBatch(0, seen, snapshot=True))
        assert reader.accept(entry.events) == new_events


def test_the_router_for_the_model_has_the_configured_prefill_threshold():
    async def run():
        controller = Controller(config := EngineConfig(model="m", prefill_workers=1, prefill_min_tokens=100), 0)
        workers = [(rank, 0, rank == 0, FakeWorker(EventBatch(snapshot=True))) for rank in range(2)]
        await controller.attach([RoutedDeployment(0, config, workers, b"model", [FullAttention(4096)])])
        return await controller.route(routing_requests(99, 100), [])

    assert asyncio.run(run()) == [(1, None, None), (0, None, None)]


def log_of(*blocks):
    (log := EventLog(10)).append(4096, Stored(None, [StoredBlock(block, b"", 0, 35) for block in blocks]))
    return log.take()


async def with_two_requests(worker):
    controller = Controller(config := EngineConfig(model="m"), 0)
    await controller.attach([RoutedDeployment(0, config, [(0, 0, False, worker)], b"model", [FullAttention(4096)])])
    await controller.route(routing_requests(1, 2), [])
    return controller


async def blocks_and_requests(controller):
    status = await controller.status()
    return status["indexed_blocks"], status["booked_requests"]


@pytest.mark.parametrize("way", ["socket", "Ray"])
def test_reports_come_over_a_socket_or_else_through_ray(way, caplog):
    async def run():
        controller = await with_two_requests(worker := FakeWorker(EventBatch(), can_listen=way == "socket"))
        worker.reports.put_nowait(Report(log_of(7, 8, 9), ended=["1"]))
        assert [await worker.polls.get() for _ in range(2)] == [way, way]
        assert await blocks_and_requests(controller) == (3, 1)

    asyncio.run(run())
    assert ("go through Ray" in caplog.text) == (way == "Ray")


def test_reports_return_to_a_socket_once_one_can_be_opened_and_none_is_lost(caplog, monkeypatch):
    async def run():
        controller = await with_two_requests(worker := FakeWorker(EventBatch(), can_listen=False))
        log, blocks = EventLog(10), count(1)
        while await worker.polls.get() == "Ray":
            worker.can_listen = worker.num_listens >= 3
            log.append(4096, Stored(None, [StoredBlock(next(blocks), b"", 0, 35)]))
            worker.reports.put_nowait(Report(log.take()))
        assert worker.num_listens == 4
        assert await blocks_and_requests(controller) == (next(blocks) - 1, 2)

    monkeypatch.setattr(report_reader, "next_backoff", lambda _: 0)
    asyncio.run(run())
    assert caplog.text.count("go through Ray until") == 1


def test_a_report_that_is_lost_leaves_no_block_and_no_request_behind():
    async def run():
        controller = await with_two_requests(worker := FakeWorker(log_of(7, 8, 9)))
        await worker.polls.get()
        worker.snapshot, worker.open_ids = log_of(7), ["2"]
        worker.reports.put_nowait(EngineError("lost"))
        assert await worker.polls.get() == "socket"
        assert await blocks_and_requests(controller) == (1, 1)

    asyncio.run(run())


def test_events_with_only_hashes_are_indexed_and_show_a_reader_only_their_position():
    async def run():
        controller = await with_two_requests(worker := FakeWorker(EventBatch()))
        cursor = decode(await controller.read_events(None), EventSlice).cursor
        worker.reports.put_nowait(Report(log_of(7, 8, 9).hashes_only()))
        [entry] = decode(await controller.read_events(cursor), EventSlice).entries
        assert [await worker.polls.get() for _ in range(2)] == ["socket"] * 2
        assert (entry.events, await blocks_and_requests(controller)) == (EventBatch(1, 1), (3, 2))

    asyncio.run(run())


@pytest.mark.parametrize("cache_reuse", [0, 64])
def test_a_worker_reports_tokens_only_for_cache_reuse_or_once_a_reader_has_its_snapshot(tiny, cache_reuse):
    driver = Driver(tiny)
    config = EngineConfig.from_dict({"model": "m", "cache_reuse": cache_reuse})
    reporter = ControllerReporter(driver.worker, config, "node")
    reporter.attach(0)

    def reports_tokens(seed):
        driver.ask(random_tokens(64, seed=seed), 1)
        reporter.poll(0, answer := Future())
        reporter.report_if_polled()
        stored = decode(answer.result(), Report).events.events[-1].stored
        assert len(stored.blocks or stored.device_hashes) == 2
        return bool(stored.blocks)

    assert reports_tokens(0) == bool(cache_reuse)
    reporter.snapshot(is_for_reader=False)
    assert reports_tokens(1) == bool(cache_reuse)
    assert decode(reporter.snapshot(is_for_reader=True), EventBatch).events[-1].stored.blocks[0].tokens
    assert reports_tokens(2)


def test_a_poll_from_before_the_latest_attach_takes_no_report():
    async def run():
        server = ReportServer(pytest.fail, 60)
        connection = await Connection.connect(await server.listen("127.0.0.1"))
        carrying = asyncio.create_task(connection.run(None))
        server.forget_connection()
        with pytest.raises(EngineError, match="has attached since"):
            await connection.call("report", 0)
        carrying.cancel()

    asyncio.run(run())


def test_the_buffer_serves_many_readers_and_tells_one_that_fell_behind():
    buffer = EventBuffer(3)
    cursor = buffer.read(None).cursor
    for number in range(3):
        buffer.append(GatheredEvents(number, 0, 0, EventBatch()))
    assert buffer.read(cursor) == buffer.read(cursor)
    assert [entry.batch for entry in buffer.read(cursor + 1).entries] == [1, 2]
    buffer.append(GatheredEvents(3, 0, 0, EventBatch()))
    assert (buffer.read(cursor).skipped, buffer.read(cursor + 1).skipped) == (True, False)


def test_a_long_poll_sees_what_happens_in_the_iteration_in_which_it_began():
    async def run():
        controller = Controller(EngineConfig(model="m"), 0)
        cursor = decode(await controller.read_events(None), EventSlice).cursor
        poll = asyncio.create_task(controller.read_events(cursor))
        await asyncio.create_task(controller.attach([]))
        for _ in range(10):
            await asyncio.sleep(0)
        assert poll.done()

    asyncio.run(run())
