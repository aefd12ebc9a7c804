"""Weight updates, pausing and sleep on a running server. A fresh worker's bits are the oracle."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest
import torch

from shoal import AccessError, Client, EngineError, RequestError
from shoal.api.results import Choice
from tests.cluster.supervision.injected.sitecustomize import HELD_AT
from tests.cluster.supervision.streams import holding, wait_until_ready, workers
from tests.cluster.training.checkpoints import GREEDY, PROMPT
from tests.processes import total, wait_for, wait_until_routable
from tests.worker.comparison import edit_config
from tests.worker.driver import random_tokens

NORM = "model.norm.weight"


def ask_both_workers(client):
    """The answer to PROMPT, which each worker must give alike."""
    served = [worker["requests_served"] for worker in workers(client).values()]
    answers = client.generate_many([PROMPT] * 6, [replace(GREEDY, cache_salt=str(salt)) for salt in range(6)])
    wait_for(lambda: all(w["requests_served"] > n for w, n in zip(workers(client).values(), served, strict=True)))
    assert all(answer.choices == answers[0].choices for answer in answers)
    return answers[0].logprobs


@contextmanager
def stream_in_flight(client):
    """Yields a choice that is held at HELD_AT tokens, and a thread pool. When the context ends, it is complete."""
    whole = Choice(0)

    def read(salt):
        for delta in client.stream(PROMPT, replace(GREEDY, cache_salt=salt)):
            whole.extend(delta)

    with ThreadPoolExecutor(3) as threads:
        with holding() as salt:
            reading = threads.submit(read, salt)
            wait_for(lambda: len(whole.token_ids) == HELD_AT)
            yield whole, threads
        reading.result()


def test_an_update_reaches_every_worker_and_its_folder_may_then_go(client, weights, tmp_path):
    old, new = weights
    assert client.generate(PROMPT, GREEDY).weight_version == "old"
    assert client.update_weights(shutil.copytree(new.folder, tmp_path / "new"), version=7) == "7"
    shutil.rmtree(tmp_path / "new")
    assert ask_both_workers(client) == new.answer() != old.answer()
    assert client.generate(PROMPT, GREEDY).weight_versions == {0: "7"}
    assert client.embed([PROMPT]).weight_version == client.status()["weight_version"] == "7"
    first, second = (int(client.update_weights(old.tensors)) for _ in range(2))
    assert second == first + 1 and ask_both_workers(client) == old.answer()


def test_no_tier_has_a_hit_for_other_weights_and_the_router_follows(client, weights):
    old, new = weights
    prompts, params = [random_tokens(200, seed) for seed in range(1, 11)], replace(GREEDY, max_tokens=1)

    def cached_tokens():
        return [client.generate(prompt, params).usage.cached_tokens for prompt in prompts]

    saved, offloaded = total(client, "saved_blocks"), total(client, "offloaded_blocks")
    assert not any(cached_tokens())
    wait_for(lambda: total(client, "saved_blocks") >= saved + 60)
    assert total(client, "offloaded_blocks") > offloaded and min(cached_tokens()) >= 192
    client.update_weights(new.folder)
    assert not total(client, "cached_num_blocks") + total(client, "host_used_num_blocks")
    wait_for(lambda: not client.status()["controller"]["indexed_blocks"])
    assert not any(cached_tokens())
    wait_until_routable(client)
    predicted = total(client, "predicted_cached_tokens")
    client.generate(prompts[-1], params)
    wait_for(lambda: total(client, "predicted_cached_tokens") >= predicted + 192)
    restored = total(client, "restored_blocks")
    client.update_weights(old.tensors)  # the same content, so its blocks on disk are valid again
    assert min(cached_tokens()) >= 192 and total(client, "restored_blocks") >= restored + 60


def test_a_request_that_goes_on_recomputes_its_kv_and_says_where(client, weights):
    old, new = weights
    with stream_in_flight(client) as (whole, _):
        client.update_weights(new.folder, version="new", mode="keep")
    assert whole.logprobs == old.answer(max_tokens=HELD_AT) + new.answer(PROMPT + whole.token_ids[:HELD_AT], 10)
    assert (whole.weight_versions, whole.weight_version) == ({0: "old", HELD_AT: "new"}, "new")


def test_an_aborted_request_keeps_its_tokens_and_their_version(client, weights):
    with stream_in_flight(client) as (whole, _):
        client.update_weights(weights[1].folder, mode="abort")
    assert (whole.finish_reason, whole.weight_version) == ("abort", "old")
    assert whole.logprobs == weights[0].answer(max_tokens=HELD_AT)


def test_a_request_finishes_first_even_through_a_kill_and_later_ones_wait(client, weights):
    old, new = weights
    with stream_in_flight(client) as (whole, threads):
        pausing = threads.submit(client.pause, "wait")
        wait_for(lambda: client.status()["paused"])
        later = threads.submit(client.generate, PROMPT, GREEDY)
        wait_for(lambda: client.status()["open_requests"] == 2)
        failovers = client.status()["failovers"]
        os.kill(next(w["pid"] for w in workers(client).values() if w["running"]), signal.SIGKILL)
        wait_for(lambda: client.status()["failovers"] > failovers)
        assert not pausing.done()
        calls = (client.reset_prefix_cache, partial(client.update_weights, new.folder, version="new"), client.resume)
        threads.submit(lambda: [call() for call in calls])
    assert (whole.logprobs, whole.weight_versions) == (old.answer(), {0: "old"})
    assert (later.result().logprobs, later.result().weight_version) == (new.answer(), "new")
    wait_until_ready(client)
    assert ask_both_workers(client) == new.answer()


def test_a_reset_empties_the_cache_and_changes_no_answer(client, weights):
    with stream_in_flight(client) as (whole, _):
        client.pause("keep")
        wait_for(lambda: total(client, "cached_num_blocks") and not total(client, "running"))
        client.reset_prefix_cache()
        assert not total(client, "cached_num_blocks")
        client.resume()
    assert whole.logprobs == weights[0].answer()


def test_a_failed_update_changes_nothing(client, weights, tmp_path):
    old, new = weights
    other, damaged, missing = (shutil.copytree(new.folder, tmp_path / name) for name in "abc")
    edit_config(other, rms_norm_eps=0.1)
    os.truncate(damaged / "model.safetensors", 5000)
    os.remove(missing / "model.safetensors")

    def dying_trainer():
        yield from new.tensors.items()
        raise RequestError("it died")

    for bad, message in [
        (new.tensors | {NORM: torch.ones(3)}, rf"{NORM} has shape \(3,\)"),
        (new.tensors | {NORM: torch.ones(96, dtype=torch.int32)}, f"{NORM} is of type torch.int32"),
        (new.tensors | {"model.nrom.weight": torch.ones(96)}, "the model has no tensor model.nrom.weight"),
        ([*new.tensors.items(), (NORM, torch.ones(96))], f"has {NORM} twice"),
        ([("a", torch.ones(1))] * 2 + [(name, torch.ones(1 << 24)) for name in "bc"], "has a twice"),  # in mid-stream
        ({NORM: torch.ones(96)}, "the update lacks model.embed_tokens.weight"),
        ({}, "no tensors"),
        (dying_trainer(), "it died"),
        (tmp_path / "nowhere", "is not a folder"),
        (other, "rms_norm_eps is 0.1"),
        (damaged, "is damaged"),
        (missing, "has no model.safetensors"),
    ]:
        with pytest.raises(RequestError, match=message):
            client.update_weights(bad, version="bad", mode="abort")
    with pytest.raises(RequestError, match="mode must be"):
        client.update_weights(new.folder, mode="kept")
    assert client.status()["weight_version"] == "old" and ask_both_workers(client) == old.answer()


def test_a_sleeping_server_is_healthy_but_not_ready(client, http, weights):
    def refusal():
        assert (http.get("/health").status_code, http.get("/ready").status_code) == (200, 503)
        with pytest.raises(EngineError) as raised:
            client.generate(PROMPT, GREEDY)
        return str(raised.value)

    with stream_in_flight(client) as (whole, _):
        client.sleep(mode="keep")
        assert "wake up its weights and kv_cache" in refusal()
        client.wake_up(["weights"])
        assert client.status()["sleeping"] == ["kv_cache"] and "wake up its kv_cache" in refusal()
        client.wake_up()
    assert whole.logprobs == weights[0].answer() and http.get("/ready").status_code == 200
    client.sleep(2)
    client.wake_up()
    assert "update the weights" in refusal()
    client.update_weights(weights[1].folder)
    assert ask_both_workers(client) == weights[1].answer()


@pytest.mark.slow
def test_a_worker_that_dies_asleep_waits_to_be_replaced_and_a_new_one_has_the_weights(client, weights):
    client.sleep(2)
    epoch = workers(client)[0]["epoch"]
    os.kill(workers(client)[0]["pid"], signal.SIGKILL)
    wait_for(lambda: workers(client)[0]["epoch"] > epoch)
    client.wake_up(["weights"])
    wait_until_ready(client)
    client.update_weights(weights[1].tensors)
    client.wake_up(["kv_cache"])
    assert ask_both_workers(client) == weights[1].answer()

    moved = (weights[0].folder / "model.safetensors").rename(weights[0].folder / "moved")
    try:
        client.scale(2, drain=1)
        wait_for(lambda: 1 not in workers(client))
        wait_until_ready(client)
        assert ask_both_workers(client) == weights[1].answer()
    finally:
        moved.rename(weights[0].folder / "model.safetensors")


def test_the_rpcs_need_the_admin_key(server, client, weights):
    with Client(server.address, api_key="user") as user:
        for call in (user.pause, user.resume, user.sleep, user.wake_up, user.reset_prefix_cache):
            with pytest.raises(AccessError, match="admin key"):
                call()
        for given in (weights[1].folder, weights[1].tensors) * 50:  # the refusal must not lose a race with a write
            with pytest.raises(AccessError, match="admin key"):
                user.update_weights(given)
