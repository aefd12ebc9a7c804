"""`Engine` when its front end crashes or is closed. tests/cluster runs it with real workers."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from shoal import Engine, EngineError, RequestError, SamplingParams
from shoal.api import frontend
from tests.api.scripted import ScriptedCluster
from tests.processes import wait_for


class CrashingSupervisor(ScriptedCluster):
    """Has no workers, and crashes as soon as a request is open."""

    has_encoder = False

    def training_control(self, cleanup, tracker):
        return Mock(why_not_serving=None, is_paused=False, sleeping=())

    def ready_workers(self):
        return []

    async def route(self, requests, unsent):
        return []

    async def run(self, tracker):
        while not tracker.stats()["open_requests"]:
            await asyncio.sleep(0)
        raise ZeroDivisionError("a bug in the supervisor")


def test_the_supervisors_exception_reaches_the_caller(tiny, monkeypatch, caplog):
    monkeypatch.setattr(frontend, "Supervisor", lambda *_: CrashingSupervisor())
    with Engine(tiny) as engine:
        open_request = later_request = lambda: engine.generate("Hello")
        for call in (
            open_request,
            later_request,
            engine.status,
            lambda: engine.scale(2),
            lambda: engine.update_weights(tiny),
            engine.sleep,
            lambda: next(engine.events()),
        ):
            with pytest.raises(EngineError, match="has stopped: ZeroDivisionError: a bug in the supervisor") as raised:
                call()
            assert isinstance(raised.value.__cause__, ZeroDivisionError)
    assert "a bug in the supervisor" in caplog.text


class IdleSupervisor(CrashingSupervisor):
    """Has no workers, so every request stays open."""

    async def run(self, tracker):
        await asyncio.Future()

    async def status(self):
        return {}


def test_closing_with_work_in_flight_logs_nothing(tiny, monkeypatch, caplog):
    monkeypatch.setattr(frontend, "Supervisor", lambda *_: IdleSupervisor())
    with ThreadPoolExecutor() as threads, Engine(tiny) as engine:
        calls = [threads.submit(engine.generate_many, ["a"] * 5) for _ in range(4)]
        wait_for(lambda: engine.status()["open_requests"] == 20)
    assert [str(call.exception()) for call in calls] == ["this Engine was closed"] * 4
    del calls
    gc.collect()  # asyncio logs an exception that nobody retrieved when its future is collected
    assert not [record for record in caplog.records if record.name == "asyncio"]


def test_generate_many_takes_params_for_each_prompt(client):
    params = [SamplingParams(max_tokens=count, n=count, ignore_eos=True) for count in (1, 3)]
    results = client.generate_many(["a", "b"], params)
    assert [[len(choice.token_ids) for choice in each.choices] for each in results] == [[1], [3, 3, 3]]
    with pytest.raises(RequestError, match="3 prompts but 2 params"):
        client.generate_many(["a", "b", "c"], params)
    with pytest.raises(RequestError, match="must be a SamplingParams, not a dict"):
        client.generate_many(["a"], {"max_tokens": 1})
