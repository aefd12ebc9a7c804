"""Failover on a real server: killed, frozen and crashing processes, and workers that are added and drained."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import psutil
import pytest

from shoal import Client, GenerationError, RequestError, SamplingParams
from tests.cluster.supervision.streams import (
    holding,
    unaffected_streams,
    wait_until_ready,
    with_faults,
    workers,
)
from tests.mirror import Mirror, assert_index_is_true
from tests.processes import Server, is_alive, progress, shoal, total, wait_for
from tests.worker.driver import random_tokens

BRIEF = {"max_tokens": 6, "seed": 1, "ignore_eos": True, "logprobs": 0}


def epochs(client):
    return {rank: worker["epoch"] for rank, worker in workers(client).items()}


@pytest.mark.parametrize(
    ("number", "reason"), [(signal.SIGKILL, "is gone"), pytest.param(signal.SIGSTOP, "froze", marks=pytest.mark.slow)]
)
def test_a_worker_is_killed_or_frozen(client, server, number, reason):
    before, failovers = workers(client), client.status()["failovers"]
    victim = psutil.Process(before[0]["pid"])
    with closing(client.events()) as events:
        mirror = Mirror(events).catch_up(client)
        with unaffected_streams(client):
            victim.send_signal(number)
            wait_for(lambda: client.status()["workers"][0]["stale"])
            wait_for(lambda: workers(client)[1]["running"] == 6)
        assert client.status()["failovers"] == failovers + 3
        assert reason in workers(client)[0]["last_failure"]
        assert "These requests leave worker 0: '" in server.log
        wait_for(lambda: not is_alive(victim))
        wait_until_ready(client)
        assert epochs(client) == {0: before[0]["epoch"] + 1, 1: before[1]["epoch"]}
        while mirror.read()["epoch"] != before[0]["epoch"] + 1 or mirror.ranks[0]:
            pass
    assert_index_is_true(client)


@pytest.mark.slow
@pytest.mark.sets_speculation
def test_a_worker_that_speculates_is_killed(client, tiny):
    repeats = SamplingParams(max_tokens=120, seed=2, logprobs=1, temperature=8, logit_bias={97: 100, 98: 100})
    expected = client.generate("abba" * 9, repeats)
    with (
        Server(tiny, "--workers", 2, "--speculative-tokens", 4, "--kv-max-tokens", 4096, env=with_faults()) as server,
        Client(server.address) as drafting,
        ThreadPoolExecutor(1) as thread,
    ):
        with holding(60) as salt:
            answer = thread.submit(drafting.generate, "abba" * 9, replace(repeats, cache_salt=salt))
            wait_for(lambda: progress(drafting) == 60)
            victim, survivor = sorted(workers(drafting).values(), key=lambda worker: -worker["running"])
            os.kill(victim["pid"], signal.SIGKILL)
            wait_for(lambda: drafting.status()["failovers"] == 1)
        assert answer.result().choices == expected.choices
        assert all(
            0 < w["accepted_tokens"] < w["drafted_tokens"] for w in (victim, workers(drafting)[survivor["rank"]])
        )


@pytest.mark.slow
def test_the_controller_is_killed(client):
    prompts = [random_tokens(100, seed=seed) for seed in range(40, 44)]
    client.generate_many(prompts, SamplingParams(**BRIEF))
    before, old = epochs(client), client.status()["controller"]
    with unaffected_streams(client):
        os.kill(old["pid"], signal.SIGKILL)
        for prompt in reversed(prompts[1:]):  # these wait for the new one, which must know where tsurvivor blocks are
            assert client.generate(prompt, SamplingParams(**BRIEF)).usage.cached_tokens == 99
        wait_for(lambda: client.status()["controller"]["booked_requests"] == 6)
    new = client.status()["controller"]
    assert (new["epoch"], epochs(client)) == (old["epoch"] + 1, before)
    assert new["pid"] != old["pid"] and "is gone" in new["last_failure"]
    wait_for(lambda: total(client, "predicted_cached_tokens") == 3 * 96)
    assert_index_is_true(client)


@pytest.mark.slow
def test_with_every_worker_killed_requests_wait_and_none_fails(client):
    with unaffected_streams(client):
        before = epochs(client)
        for worker in workers(client).values():
            os.kill(worker["pid"], signal.SIGKILL)
        wait_for(lambda: all(epoch > before[rank] for rank, epoch in epochs(client).items()))


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "cause"), [("raise", "MemoryError"), ("segfault", "Segmentation fault")])
def test_a_request_that_crashes_workers_is_the_only_one_to_fail(client, server, fault, cause):
    before = sum(epochs(client).values())
    with unaffected_streams(client), pytest.raises(GenerationError, match=f"even in isolation.*{cause}"):
        client.generate("a secret", SamplingParams(**BRIEF, cache_salt=fault))
    wait_until_ready(client)
    assert sum(epochs(client).values()) - before in (2, 3)  # a hard crash is recognised only after a while
    assert any(cause in (worker["last_failure"] or "") for worker in workers(client).values())
    assert "crashed a worker while it ran in isolation" in server.log
    assert "a secret" not in server.log


@pytest.mark.slow
def test_a_busy_worker_is_not_taken_for_a_dead_one(client):
    before = epochs(client)
    assert len(client.generate("Hello", SamplingParams(**BRIEF, cache_salt="busy:9")).token_ids) == 6
    assert epochs(client) == before


def test_a_nan_fails_only_its_own_request(client):
    before = epochs(client)
    with unaffected_streams(client), pytest.raises(GenerationError, match="NaN"):
        client.generate("Hello", SamplingParams(**BRIEF, cache_salt="nan"))
    assert epochs(client) == before


@pytest.mark.slow
def test_workers_are_added_and_drained_in_mid_stream(client, server):
    leaving = psutil.Process(workers(client)[0]["pid"])
    with unaffected_streams(client):
        assert shoal("scale", 1, "--drain", 0, "--address", server.address).returncode == 0
        wait_for(lambda: {rank: worker["running"] for rank, worker in workers(client).items()} == {1: 6})
    wait_for(lambda: not is_alive(leaving))
    with pytest.raises(RequestError, match="no rank 0 to drain: the ranks are 1"):
        client.scale(1, drain=0)
    client.scale(2)
    assert workers(client)[0]["state"] == "starting"
    wait_until_ready(client)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda seed: client.generate(random_tokens(50, seed), SamplingParams(**BRIEF)), range(4)))
    assert workers(client)[0]["requests_served"] > 0
    assert_index_is_true(client)
