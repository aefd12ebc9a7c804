"""KV transfer between real workers, and through a restart. The model is a hybrid, so states are transferred too."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from shoal import Client, Engine, RequestError, SamplingParams
from tests.cluster.supervision.injected.sitecustomize import HELD_AT
from tests.cluster.supervision.streams import holding, wait_until_ready, with_faults, workers
from tests.models import save_model
from tests.processes import Server, progress, total, wait_for, wait_until_idle, wait_until_routable
from tests.worker.driver import Driver, random_tokens

pytestmark = pytest.mark.slow

PARAMS = SamplingParams(max_tokens=HELD_AT + 10, temperature=0, ignore_eos=True, logprobs=3)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("hybrid"), "qwen3_next")
    return folder


@pytest.fixture(scope="module")
def is_cold_answer(hybrid):
    plain = Driver(hybrid, enable_block_reuse=False)
    return lambda answer, prompt: answer.logprobs == plain.ask(prompt, PARAMS.max_tokens).logprobs


@pytest.fixture(scope="module")
def client(hybrid):
    """Rank 0 prefills prompts of 1,000 tokens or more."""
    flags = ("--workers", 3, "--prefill-workers", 1, "--prefill-min-tokens", 1000, "--kv-max-tokens", 16384)
    with Server(hybrid, *flags, env=with_faults()) as server, Client(server.address) as connected:
        yield connected
        wait_until_idle(connected)
        wait_until_routable(connected)
        assert not total(connected, "failed_loads")


def changes(client, before, key):
    return [worker["cache"][key] - before[rank]["cache"][key] for rank, worker in workers(client).items()]


def test_a_long_prompt_is_prefilled_apart_and_a_short_one_is_not(client, is_cold_answer):
    before, prompt = workers(client), random_tokens(1500)
    assert [worker["prefills"] for worker in before.values()] == [True, False, False]
    with ThreadPoolExecutor(1) as thread, holding(1) as salt:  # or so short an answer may end before it is moved
        params = replace(PARAMS, cache_salt=salt)
        future = thread.submit(client.generate, prompt, params)
        wait_for(lambda: [worker["running"] for worker in workers(client).values()] == [0, 1, 0])
    answer = future.result()
    assert is_cold_answer(answer, prompt) and answer.usage.cached_tokens == 0
    assert changes(client, before, "missed_blocks") == [47, 1, 0]
    assert changes(client, before, "pulled_blocks") == [0, 46 + 1, 0]  # and a snapshot
    assert [worker["requests_served"] for worker in workers(client).values()] == [0, 1, 0]

    wait_until_idle(client)
    steps = workers(client)[0]["steps"]
    client.generate(random_tokens(900, seed=1), PARAMS)
    wait_until_routable(client)
    assert client.generate([*prompt, *answer.token_ids, 7], params).usage.cached_tokens >= 1500
    assert workers(client)[0]["steps"] == steps


def test_a_prefix_that_a_busy_worker_holds_is_pulled_by_an_idle_one(client, is_cold_answer):
    prompt = random_tokens(900, seed=2)
    with ThreadPoolExecutor(12) as threads:
        with holding() as salt:
            before, params, answers = workers(client), replace(PARAMS, cache_salt=salt), []
            while not any(changes(client, before, "pulled_blocks")):
                steps = progress(client)
                answers.append(threads.submit(client.generate, prompt, params))
                wait_for(lambda steps=steps: progress(client) >= steps + HELD_AT)
                assert len(answers) < 12
        results = [answer.result() for answer in answers]
    assert sorted(changes(client, before, "pulled_blocks")) == [0, 0, 27 + 1]
    assert [result.usage.cached_tokens for result in results] == [0] + [864] * (len(results) - 1)
    assert all(is_cold_answer(result, prompt) for result in results[::-1][:2])
    [puller] = [rank for rank, pulled in enumerate(changes(client, before, "pulled_blocks")) if pulled]
    wait_for(lambda: workers(client)[puller]["pull_bytes_per_second"])
    assert workers(client)[0]["prefill_tokens_per_second"] > 0 == workers(client)[0]["pull_bytes_per_second"]


def test_a_drained_worker_hands_over_its_hottest_prefix(client, is_cold_answer):
    with pytest.raises(RequestError, match="from 2 to"):
        client.scale(1)
    wait_until_idle(client)
    before, prompt = workers(client), random_tokens(600, seed=3)
    for _ in range(20):
        client.generate(prompt, replace(PARAMS, max_tokens=1))
        wait_until_routable(client)
    [source] = [rank for rank, missed in enumerate(changes(client, before, "missed_blocks")) if missed]
    client.scale(2, drain=source)
    wait_until_ready(client)
    assert source not in workers(client)
    answer = client.generate(prompt, PARAMS)
    assert answer.usage.cached_tokens == 576 and is_cold_answer(answer, prompt)


def start_held_prefill(client, thread, prompt, salt):
    """Returns the future answer once the blocks of the prompt's first 1,024 tokens are on a decode worker."""
    before = total(client, "pulled_blocks")
    future = thread.submit(client.generate, prompt, replace(PARAMS, cache_salt=salt))
    wait_for(lambda: total(client, "pulled_blocks") == before + 32)
    assert (workers(client)[0]["running"], total(client, "running"), total(client, "waiting")) == (1, 1, 0)
    return future


def test_a_prefill_worker_that_dies_half_way_costs_a_miss_and_later_workers_are_reachable(client, is_cold_answer):
    client.scale(2)
    wait_until_ready(client)
    wait_until_idle(client)
    [old] = workers(client).keys() - {0}
    with ThreadPoolExecutor(1) as thread, holding(1025 - 1500) as salt:
        future = start_held_prefill(client, thread, prompt := random_tokens(1500, seed=6), salt)
        os.kill(workers(client)[0]["pid"], signal.SIGKILL)
        wait_for(lambda: workers(client)[old]["running"])
    assert is_cold_answer(future.result(), prompt)
    client.scale(3)
    wait_until_ready(client, 3)
    [added] = workers(client).keys() - {0, old}

    before = workers(client)
    with ThreadPoolExecutor(1) as thread, holding(1025 - 1500) as salt:  # from the replacement, before its first token
        future = start_held_prefill(client, thread, prompt := random_tokens(1500, seed=7), salt)
        assert workers(client)[added]["cache"]["pulled_blocks"] == 32
    assert is_cold_answer(future.result(), prompt) and before[0]["epoch"] == 1

    wait_until_idle(client)
    client.scale(2, drain=added)
    wait_until_ready(client)
    assert workers(client)[old]["cache"]["pulled_blocks"] >= before[old]["cache"]["pulled_blocks"] + 32


def test_a_decode_worker_that_dies_during_the_prefill_leaves_nothing_behind(client, is_cold_answer):
    before = workers(client)
    with ThreadPoolExecutor(1) as thread, holding(1025 - 1500) as salt:
        future = start_held_prefill(client, thread, prompt := random_tokens(1500, seed=8), salt)
        [rank] = [rank for rank, pulled in zip(before, changes(client, before, "pulled_blocks"), strict=True) if pulled]
        os.kill(before[rank]["pid"], signal.SIGKILL)
        wait_for(lambda: workers(client)[rank]["epoch"] > before[rank]["epoch"])
        wait_until_ready(client, len(before))
    assert is_cold_answer(future.result(), prompt)


def test_the_disk_outlives_a_full_restart(shared_ray, hybrid, tmp_path, is_cold_answer):
    prompt = random_tokens(700, seed=4)
    for cached in (0, 672):
        with Engine(hybrid, disk_cache_dir=tmp_path) as engine:
            wait_for(lambda cached=cached: total(engine, "indexed_store_blocks") >= cached // 32)
            answer = engine.generate(prompt, PARAMS)
            wait_for(lambda cached=cached: total(engine, "predicted_cached_tokens") == cached)
            assert (total(engine, "restore_bytes_per_second") > 0) == (cached > 0)
        assert answer.usage.cached_tokens == cached and is_cold_answer(answer, prompt)


def test_a_worker_is_replaced_although_its_disk_is_gone(shared_ray, hybrid, tmp_path, is_cold_answer):
    prompt, disk = random_tokens(100, seed=5), tmp_path / "disk"
    with Engine(hybrid, disk_cache_dir=disk) as engine:
        shutil.rmtree(disk)
        disk.touch()  # so that the folder cannot be made again
        os.kill(workers(engine)[0]["pid"], signal.SIGKILL)
        assert is_cold_answer(engine.generate(prompt, PARAMS), prompt)
        assert workers(engine)[0]["epoch"] == 1 and total(engine, "failed_loads") == 1
