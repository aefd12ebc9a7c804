"""How a worker groups tokens into messages. Its clock is a stand-in, on which a step takes 1/64 s."""

from dataclasses import replace
from unittest.mock import AsyncMock

import pytest

from shoal import Engine, SamplingParams
from shoal.cluster.sockets import Endpoint
from shoal.cluster.worker_actor.engine_loop import EngineLoop
from shoal.cluster.worker_actor.output_batcher import OutputBatcher
from shoal.cluster.worker_actor.reporter import ControllerReporter
from shoal.config import EngineConfig
from tests.worker.driver import Driver, random_tokens, request


@pytest.fixture
def start(tiny):
    def start(device, period):
        core, messages = (worker := Driver(tiny).worker).core, []
        core.scheduler.config = replace(core.scheduler.config, num_speculative_tokens=0)  # even under --speculate
        config = EngineConfig(model=str(tiny), stream_period_ms=period)
        batcher = OutputBatcher(config, device, lambda sent: messages.append(len(sent)), lambda: core.num_steps / 64)
        return EngineLoop(core, batcher, ControllerReporter(worker, config, "")), messages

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
    loop, messages = start(device, period)
    loop.apply([request(random_tokens(5), 8)])
    for _ in range(8):
        loop.iterate()
    assert messages == expected


def test_a_newcomers_first_token_does_not_wait(start):
    loop, messages = start("cpu", 1000)
    for seed in range(2):
        loop.apply([request(random_tokens(5, seed), 8)])
        loop.iterate()
        loop.iterate()
    assert messages == [1, 3]


def test_nothing_is_held_by_a_worker_that_has_stopped(start):
    loop, messages = start("cpu", 1000)
    loop.apply([asked := request(random_tokens(5), 8)])
    for _ in range(3):
        loop.iterate()
    assert messages == [1]
    loop.apply([asked.id])
    loop.iterate()
    assert messages == [1, 2]


@pytest.mark.slow
def test_neither_the_setting_nor_a_relay_through_ray_changes_an_answer(tiny, shared_ray, monkeypatch):
    monkeypatch.setattr(Endpoint, "connect", refused := AsyncMock(side_effect=TimeoutError))  # as behind a firewall
    params = SamplingParams(max_tokens=200, ignore_eos=True, temperature=0)
    with Engine(str(tiny), stream_period_ms=600_000, kv_max_tokens=1024) as engine:
        pieces = [piece.token_ids for piece in engine.stream([1, 2, 3], params)]
    assert len(pieces) <= 2 and refused.await_count == 1
    assert [token for piece in pieces for token in piece] == Driver(tiny).ask([1, 2, 3], 200).tokens
