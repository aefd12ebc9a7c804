"""The controller and its event buffer, with fake workers and without Ray."""

import asyncio
from types import SimpleNamespace

from shoal.cache.events import EventBatch, EventFollower
from shoal.cache.specs import FullAttention
from shoal.cluster.messages import EventSlice, GatheredEvents, RoutedDeployment, RoutingRequest, decode, encode
from shoal.cluster.routing.controller import Controller
from shoal.cluster.routing.event_buffer import EventBuffer
from shoal.config import EngineConfig


def silent_worker(snapshot):
    """An actor handle that gives this snapshot, and then never reports."""

    async def attach(controller_epoch):
        return encode(snapshot), []

    return SimpleNamespace(
        attach=SimpleNamespace(remote=attach), report=SimpleNamespace(remote=lambda _: asyncio.Future())
    )


def test_a_new_controller_shows_readers_the_gap_left_by_the_old_one():
    async def run():
        controller = Controller(EngineConfig(model="m"), 1)
        cursor = decode(await controller.read_events(None), EventSlice).cursor
        workers = [(0, 0, False, silent_worker(EventBatch(0, 9, snapshot=True)))]
        await controller.attach([RoutedDeployment(0, EngineConfig(model="m"), workers, b"", [])])
        return decode(await controller.read_events(cursor), EventSlice).entries

    [entry] = asyncio.run(run())
    for seen, new_events in ((7, None), (9, [])):
        (reader := EventFollower()).accept(EventBatch(0, seen, snapshot=True))
        assert reader.accept(entry.events) == new_events


def test_the_router_for_the_model_has_the_configured_prefill_threshold():
    async def run():
        controller = Controller(config := EngineConfig(model="m", prefill_workers=1, prefill_min_tokens=100), 0)
        workers = [(rank, 0, rank == 0, silent_worker(EventBatch(snapshot=True))) for rank in range(2)]
        await controller.attach([RoutedDeployment(0, config, workers, b"model", [FullAttention(4096)])])
        return await controller.route(encode([RoutingRequest(str(n), [n] * n, None) for n in (99, 100)]), [])

    assert asyncio.run(run()) == [(1, None, None), (0, None, None)]


def test_the_buffer_serves_many_readers_and_tells_one_that_fell_behind():
    buffer = EventBuffer(3)
    cursor = buffer.read(None).cursor
    for number in range(3):
        buffer.append(GatheredEvents(number, 0, 0, EventBatch()))
    assert buffer.read(cursor) == buffer.read(cursor)
    assert [entry.batch for entry in buffer.read(cursor + 1).entries] == [1, 2]
    buffer.append(GatheredEvents(3, 0, 0, EventBatch()))
    assert (buffer.read(cursor).skipped, buffer.read(cursor + 1).skipped) == (True, False)
