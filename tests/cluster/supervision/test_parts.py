"""The parts of fault handling that need no cluster."""

import asyncio
from collections import Counter
from concurrent.futures import Future
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from shoal.cache.events import EventBatch, EventFollower
from shoal.cluster.messages import EventPage, Heartbeat, decode, encode, merged
from shoal.cluster.routing.controller import Controller
from shoal.cluster.supervision import worker_group as team
from shoal.cluster.supervision import worker_handle as member
from shoal.cluster.supervision.supervisor import Supervisor, TrackedRequest
from shoal.cluster.supervision.worker_pool import WorkerPool, _WorkerSlot
from shoal.config import EngineConfig
from shoal.request import Output
from tests.worker.driver import request


@pytest.mark.parametrize(
    ("heartbeat", "beats", "crashed"),
    [
        (lambda beat: None, 15, False),  # frozen
        (lambda beat: Heartbeat(1, 1.0, "7"), 16, True),  # a step that waits for ever
        (lambda beat: Heartbeat(1, beat, "7"), 301, True),  # a step that computes for ever
    ],
)
def test_health_means_steps_advancing(monkeypatch, heartbeat, beats, crashed):
    slept, sleep = [], asyncio.sleep
    monkeypatch.setattr(team.asyncio, "sleep", lambda seconds: slept.append(seconds) or sleep(0))

    def ask():
        answer = Future()
        if found := heartbeat(len(slept)):
            answer.set_result(found)
        return SimpleNamespace(future=lambda: answer)

    actor = SimpleNamespace(heartbeat=SimpleNamespace(remote=ask))
    watched = team.WorkerGroup([member.WorkerHandle(0, 0, processes=[member.Process(actor)])])
    death = asyncio.run(watched._watch(EngineConfig(model="m")))
    assert (sum(slept), death.crashed, death.culprit) == (beats, crashed, "7" if crashed else None)


def test_outputs_that_a_busy_door_has_not_taken_are_merged_and_an_error_stays_last():
    outputs = [
        Output("a", 0, [1], 5, [10], prompt_logprobs=[7]),
        Output("b", 3, [2], 0),
        Output("a", 1, [3, 4], 5, [30, 40], finish_reason="stop"),
        error := Output("b", -1, [], 0, finish_reason="failed", error="NaN"),
    ]
    whole = Output("a", 0, [1, 3, 4], 5, [10, 30, 40], [7], "stop")
    assert merged(outputs) == [whole, Output("b", 3, [2], 0), error]


def test_a_prefill_worker_that_is_drained_is_replaced_even_when_scaling_down():
    fleet = WorkerPool.__new__(WorkerPool)
    fleet._config, fleet._lives, fleet._placement = EngineConfig(model="m", prefill_workers=1), Counter(), Mock()
    fleet._listener, fleet._spawn, fleet._keep = Mock(), Mock(), Mock()
    fleet._posts = [
        _WorkerSlot(team.WorkerGroup([member.WorkerHandle(rank, 0, rank == 0, "ready")])) for rank in range(4)
    ]
    fleet.scale(3, drain=0)
    staying = {post.first.rank: post.first.prefills for post in fleet._posts if not post.retiring}
    assert staying == {1: False, 2: False, 4: True}


def test_crashes_that_nobody_can_be_blamed_for_end_in_an_error():
    supervisor, errors = Supervisor.__new__(Supervisor), []
    flight = TrackedRequest(request([1]), errors.append)
    supervisor._flights, inquest = {flight: None}, Future()
    inquest.set_result(member.Failure("it crashed", crashed=True))
    for _ in range(5):
        assert not errors
        supervisor._judge({"0": flight}, {flight: 8}, [], inquest)
    assert "workers keep crashing" in str(*errors) and not supervisor._flights


def test_a_late_verdict_leaves_a_suspect_in_the_attempt_that_may_be_blamed():
    supervisor = Supervisor.__new__(Supervisor)
    flight, supervisor._withdraw, supervisor._attempt = (
        TrackedRequest(request([1]), Mock(), "1", Mock()),
        Mock(),
        Mock(),
    )
    (inquest := Future()).set_result(member.Failure("it crashed", crashed=True))
    for _ in range(2):
        supervisor._judge({"0": flight}, {flight: 8}, [], inquest)
        assert supervisor._attempt.call_count == 1


def test_a_new_controller_shows_readers_the_events_that_went_to_the_old_one():
    async def scene():
        async def attach(_):
            return encode(EventBatch(0, 9, snapshot=True)), []

        actor = SimpleNamespace(attach=Mock(remote=attach), report=Mock(remote=lambda _: asyncio.Future()))
        controller = Controller(EngineConfig(model="m"), 1)
        cursor = decode(await controller.read_events(None), EventPage).cursor
        await controller.attach([(0, 0, False, actor)], b"", [])
        return decode(await controller.read_events(cursor), EventPage).entries

    [entry] = asyncio.run(scene())
    for seen, news in ((7, None), (9, [])):
        (reader := EventFollower()).accept(EventBatch(0, seen, snapshot=True))
        assert reader.accept(entry.events) == news
