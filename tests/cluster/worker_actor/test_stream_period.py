"""How a worker groups tokens into messages. Its clock is a stand-in, on which a step takes 1/64 s."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from shoal import Engine, SamplingParams
from shoal.cluster.worker_actor import actor as worker_actor
from shoal.config import EngineConfig
from tests.worker.driver import Driver, random_tokens, request


@pytest.fixture
def start(tiny, monkeypatch):
    def start(device, period):
        worker, messages = Driver(tiny).worker, []
        worker.core.scheduler.speculate(0, 0)
        monkeypatch.setattr(worker_actor, "gc", Mock())
        monkeypatch.setattr(worker_actor, "CrashRecord", Mock())
        monkeypatch.setattr(worker_actor, "time", SimpleNamespace(monotonic=lambda: worker.core.steps / 64))
        actor = worker_actor.WorkerActor(EngineConfig(model=str(tiny), stream_period_ms=period), None, device)
        actor._worker = worker
        actor._event_loop = SimpleNamespace(call_soon_threadsafe=lambda _, *outputs: messages.append(len(outputs)))
        return actor, messages

    return start


@pytest.mark.parametrize(
    ("device", "period", "expected"),
    [
        ("cpu", None, [1, 2, 2, 2, 1]),
        ("cuda", None, [1] * 8),
        ("cpu", 0, [1] * 8),
        ("cuda", 40, [1, 3, 3, 1]),
        ("cpu", 1000, [1, 7]),
    ],
)
def test_only_the_middle_tokens_wait(start, device, period, expected):
    actor, messages = start(device, period)
    actor._obey([request(random_tokens(5), 8)])
    for _ in range(8):
        actor._turn()
    assert messages == expected


def test_a_newcomers_first_token_does_not_wait(start):
    actor, messages = start("cpu", 1000)
    for seed in range(2):
        actor._obey([request(random_tokens(5, seed), 8)])
        actor._turn()
        actor._turn()
    assert messages == [1, 3]


def test_nothing_is_held_by_a_worker_that_has_stopped(start):
    actor, messages = start("cpu", 1000)
    actor._obey([asked := request(random_tokens(5), 8)])
    for _ in range(3):
        actor._turn()
    assert messages == [1]
    actor._obey([asked.id])
    actor._turn()
    assert messages == [1, 2]


def test_the_setting_reaches_the_worker_and_changes_no_answer(tiny, shared_ray):
    params = SamplingParams(max_tokens=200, ignore_eos=True, temperature=0)
    with Engine(str(tiny), stream_period_ms=600_000, kv_max_tokens=1024) as engine:
        pieces = [piece.token_ids for piece in engine.stream([1, 2, 3], params)]
    assert len(pieces) <= 2
    assert [token for piece in pieces for token in piece] == Driver(tiny).ask([1, 2, 3], 200).tokens
