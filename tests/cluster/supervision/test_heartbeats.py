"""Telling a frozen or hung worker from a busy one, on a simulated clock."""

import asyncio
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from shoal.cluster.messages import Heartbeat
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
    slept, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: slept.append(seconds) or sleep(0))

    def call():
        answer = Future()
        if heartbeat := heartbeat_at(len(slept)):
            answer.set_result(heartbeat)
        return SimpleNamespace(future=lambda: answer)

    shard = Shard(SimpleNamespace(heartbeat=SimpleNamespace(remote=call)))
    failure = asyncio.run(watch_heartbeats([shard], EngineConfig(model="m")))
    assert (sum(slept), failure.crashed, failure.isolated_id) == (seconds, crashed, "7" if crashed else None)
