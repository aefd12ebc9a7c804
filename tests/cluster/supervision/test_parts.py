"""The parts of fault handling that need no cluster."""

import asyncio
import os
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from shoal.api.generation import Generation
from shoal.api.results import Choice
from shoal.api.server import grpc_server
from shoal.cache.events import EventBatch, EventFollower
from shoal.cluster.messages import EventPage, Heartbeat, decode, encode, merged
from shoal.cluster.routing.controller import Controller
from shoal.cluster.supervision import worker_group as team
from shoal.cluster.supervision import worker_handle as member
from shoal.cluster.supervision.supervisor import Supervisor, TrackedRequest
from shoal.cluster.supervision.worker_pool import WorkerPool, _WorkerSlot
from shoal.config import EngineConfig, ServerConfig
from shoal.request import Output
from tests.cache.rig import Rig
from tests.worker.driver import Driver, random_tokens, request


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


@pytest.mark.parametrize("depth", [1, 2])
def test_suspects_get_steps_of_their_own_in_turn_with_the_rest(depth):
    rig, notes = Rig(slots=64, depth=depth), []
    rig.loop.on_isolated = notes.append
    answers = [rig.add([i, 2, 3], 12) for i in range(4)]
    for answer in answers[:2]:
        rig.abort(answer)
        answer.request = replace(answer.request, quarantined_until=5)
        rig.resume(answer)
    rig.drain()
    lone = [step for step in rig.runner.steps if step.isolated]
    assert [(step.isolated, len(step.scheduled)) for step in lone] == [("1", 1), ("2", 1)] * 5
    assert notes == ["1", None, "2", None] * 5
    assert answers[2].turns[3] < answers[0].turns[4]
    assert max(len(step.scheduled) for step in rig.runner.steps) == 4


@pytest.mark.parametrize("chunk", [16, 512])
def test_blocks_with_nan_are_never_cached(tiny, chunk):
    driver = Driver(tiny, max_num_batched_tokens=chunk, tokens_per_block=4)
    sound = random_tokens(32, vocabulary=200)
    expected, prompt = Driver(tiny).ask(sound), [*sound, 255, *sound]
    embed = driver.worker.ops.embed

    def poisoned(tokens, table, out, scale):
        embed(tokens, table, out, scale)
        out[tokens == 255] = float("nan")

    driver.worker.ops.embed = poisoned
    driver.worker.core._runner._capture_sizes = ()
    failed, beside = driver.run(request(prompt), request(sound))
    assert (failed.finish_reason, failed.tokens, beside) == ("failed", [], expected)
    assert driver.ask([*sound, 255], 0).finish_reason == "failed"
    assert driver.scheduler.cache.snapshot().events[1:] and driver.ask(sound) == expected
    cached = [block.tokens for block in driver.scheduler.cache.groups[0].index.blocks.values()]
    assert not any(tokens.startswith((255).to_bytes(4, sys.byteorder) + bytes([sound[0]])) for tokens in cached)


@pytest.mark.parametrize("depth", [1, 2])
def test_a_grammar_is_followed_at_any_depth_and_after_preemption(tiny, depth):
    def guided(seed):
        return replace(request(random_tokens(30, seed), 60, temperature=1, seed=seed), grammar="start: /[a-z]{40}/")

    roomy, tight = Driver(tiny), Driver(tiny, kv_max_tokens=160)
    tight.worker.core._depth = depth
    answers = tight.run(*map(guided, range(4)))
    assert answers == [roomy.run(guided(seed))[0] for seed in range(4)]
    assert tight.scheduler.preemptions and all(len(a.tokens) == 40 and bytes(a.tokens).isalpha() for a in answers)
    assert roomy.run(replace(guided(0), grammar="start: nothing"))[0].finish_reason == "refused"


def test_a_grpc_client_that_goes_silent_is_hung_up_on(monkeypatch):
    monkeypatch.setattr(grpc_server, "KEEPALIVE_MS", 1000)

    async def scene():
        opened, closed = asyncio.Event(), asyncio.Event()

        async def events():
            opened.set()
            try:
                yield await asyncio.Future()
            finally:
                closed.set()

        admission = SimpleNamespace(admit=nullcontext)
        server = grpc_server.GrpcServer(SimpleNamespace(events=events), ServerConfig(), admission, "127.0.0.1:0")
        await server.start()
        with subprocess.Popen(
            [sys.executable, "-m", "shoal", "events", "--address", f"127.0.0.1:{server.port}"]
        ) as reader:
            try:
                await opened.wait()
                await asyncio.sleep(3)
                assert not closed.is_set()
                os.kill(reader.pid, signal.SIGSTOP)
                await asyncio.wait_for(closed.wait(), 30)  # gRPC's own default is two hours
            finally:
                reader.kill()
        await server.stop(0)

    asyncio.run(scene())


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


def test_a_slow_readers_buffer_is_counted_in_tokens_however_they_were_merged():
    async def scene():
        supervisor, answer = Mock(), Mock(request=request([1]), add=lambda output: Choice(0, token_ids=output.tokens))
        pieces = Generation(supervisor, Mock(), [answer, answer]).pieces()
        first = asyncio.ensure_future(anext(pieces))
        await asyncio.sleep(0)
        receive = supervisor.submit.call_args.args[1]
        receive(Output("", 0, [7] * 2000, 0))
        await first
        for paused in (0, 0, 2):
            receive(Output("", 0, [7] * 300, 0))
            assert supervisor.pause.call_count == paused

    asyncio.run(scene())
