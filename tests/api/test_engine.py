"""`Engine` when its front end crashes. tests/cluster runs it with real workers."""

import asyncio

import pytest

from shoal import Engine, EngineError
from shoal.api import frontend
from tests.api.scripted import ScriptedCluster


class CrashingSupervisor(ScriptedCluster):
    """Has no workers, and crashes as soon as a request is open."""

    has_encoder = False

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
            lambda: next(engine.events()),
        ):
            with pytest.raises(EngineError, match="has stopped: ZeroDivisionError: a bug in the supervisor") as raised:
                call()
            assert isinstance(raised.value.__cause__, ZeroDivisionError)
    assert "a bug in the supervisor" in caplog.text
