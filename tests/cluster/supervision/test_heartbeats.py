"""Telling a frozen or hung worker from a busy one, on a simulated clock."""

import asyncio
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from shoal.cluster.messages import Heartbeat
from shoal.cluster.supervision import worker_group
from shoal.cluster.supervision.worker_group import watch_heartbeats
from shoal.cluster.supervision.worker_handle import Shard
from shoal.config import EngineConfig


@pytest.mark.parametrize(
    ("heartbeat_at", "seconds", "crashed"),
    [
        pytest.param(lambda second: None, 15, False, id="frozen"),
        pytest.param(lambda second: Heartbeat(1, 1.0, "7"), 16, True, id="a step waits for ever"),
        pytest.param(lambda second: Heartbeat(1, second, "7"), 301, True, id="a step computes for ever"),
    ],
)
def test_a_worker_whose_steps_stop_fails_after_its_timeout(monkeypatch, heartbeat_at, seconds, crashed):
    waited, failure = watch(monkeypatch, heartbeat_at)
    assert (waited, failure.crashed, failure.isolated_id) == (seconds, crashed, "7" if crashed else None)
    assert not failure.gpu_hung and failure.froze != crashed


@pytest.mark.parametrize(
    ("heartbeat_at", "seconds", "hung"),
    [
        pytest.param(lambda second: Heartbeat(1, 1.0, None, 0.5), 16, True, id="a small step hangs"),
        pytest.param(lambda second: Heartbeat(1, 1.0, None, 40.0), 41, True, id="a large step hangs"),
        pytest.param(lambda second: Heartbeat(min(second // 39, 3), 1.0, None, 40.0), 158, True, id="3 long steps"),
        pytest.param(lambda second: Heartbeat(second > 9, 1.0, None, 40.0 * (second <= 9)), 51, True, id="an abort"),
        pytest.param(lambda second: Heartbeat(1, min(second, 60), None, 0.5), 76, True, id="it compiles first"),
        pytest.param(lambda second: Heartbeat(1, second, None, 0.5), 301, False, id="it compiles for ever"),
        pytest.param(lambda second: second < 30 and Heartbeat(1, 1.0, None, 99.0), 45, False, id="it freezes"),
    ],
)
def test_a_gpu_gets_worker_timeout_or_the_time_that_its_step_needs(monkeypatch, heartbeat_at, seconds, hung):
    waited, failure = watch(monkeypatch, heartbeat_at)
    assert (waited, failure.gpu_hung) == (seconds, hung)


def watch(monkeypatch, heartbeat_at):
    """Watch one shard that has this heartbeat at each second. Returns the seconds until it failed, and the failure."""
    slept = []
    simulated = SimpleNamespace(sleep=lambda seconds: slept.append(seconds) or asyncio.sleep(0))
    monkeypatch.setattr(worker_group, "asyncio", simulated)  # only there: other tests' servers sleep on other threads

    def call():
        answer = Future()
        if heartbeat := heartbeat_at(len(slept)):
            answer.set_result(heartbeat)
        return SimpleNamespace(future=lambda: answer)

    shard = Shard(SimpleNamespace(heartbeat=SimpleNamespace(remote=call)))
    failure = asyncio.run(watch_heartbeats([shard], EngineConfig(model="m")))
    return sum(slept), failure
