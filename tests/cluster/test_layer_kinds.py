"""Routing, events and failover on real workers, for hybrid and encoder-decoder models, and with `cache_reuse`."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import islice

import httpx
import pytest

from shoal import Client, Engine, RequestError, SamplingParams
from tests.cluster.supervision.injected.sitecustomize import HELD_AT
from tests.cluster.supervision.streams import holding, with_faults, workers
from tests.models import REAL_T5, WINDOW, save_model
from tests.processes import Server, progress, wait_for, wait_until_idle
from tests.worker.driver import random_tokens

pytestmark = pytest.mark.slow

PARAMS = SamplingParams(max_tokens=HELD_AT + 30, seed=3, ignore_eos=True, logprobs=1)


@pytest.mark.parametrize(
    ("family", "groups"), [("gemma3_text", {2048, WINDOW}), ("qwen3_next", {2048, 0}), ("t5", {1024, -1})]
)
def test_a_prompt_finds_its_worker_again_and_outlives_it(tmp_path, family, groups):
    save_model(tmp_path, family)
    prompts = [random_tokens(200, seed=seed) for seed in range(3)]
    with (
        Server(tmp_path, "--workers", 2, "--kv-max-tokens", 4096, env=with_faults()) as server,
        Client(server.address) as client,
    ):
        cold = [client.generate(prompt, PARAMS) for prompt in prompts]
        assert all(worker["requests_served"] for worker in workers(client).values())
        wait_until_idle(client)
        for prompt, expected in zip(prompts, cold, strict=True):  # round-robin would pick the other worker
            again = client.generate(prompt, PARAMS)
            assert again.usage.cached_tokens >= 160 and again.choices == expected.choices
        with closing(client.events()) as events:
            assert {event["window_size"] for event in islice(events, 2)} == groups

        with ThreadPoolExecutor(1) as thread:
            with holding() as salt:
                steps = progress(client)
                answer = thread.submit(client.generate, prompts[0], replace(PARAMS, cache_salt=salt))
                wait_for(lambda: progress(client) >= steps + HELD_AT)
                os.kill(next(w["pid"] for w in workers(client).values() if w["running"]), signal.SIGKILL)
                wait_for(lambda: client.status()["failovers"] == 1)
            assert answer.result().choices == cold[0].choices


def test_a_request_follows_its_longest_run_and_is_told_what_was_moved(tiny):
    chats = [random_tokens(400, seed=seed) for seed in range(3)]
    with Server(tiny, "--workers", 2, "--cache-reuse", 32) as server, Client(server.address) as client:

        def usage(prompt):
            body = {"prompt": prompt, "max_tokens": 1}
            return httpx.post(f"{server.url}/v1/completions", json=body).json()["usage"]["prompt_tokens_details"]

        assert [usage(chat) for chat in chats] == [{"cached_tokens": 0}] * 3
        wait_for(lambda: client.status()["controller"]["indexed_blocks"] == 3 * 13)
        for chat in chats:
            assert usage(chat[:9] + chat[100:]) == {"cached_tokens": 9, "moved_tokens": 299}
        assert client.generate(chats[0][:9] + chats[0][200:], PARAMS).usage.moved_tokens == 199
        assert not any(worker["exact"] for worker in workers(client).values())


def test_the_real_t5(shared_ray):
    with Engine(REAL_T5) as engine:
        greedy = SamplingParams(temperature=0, max_tokens=20)
        question = "translate English to German: The house is wonderful."
        first, second = (engine.generate(question, greedy) for _ in range(2))
        assert (first.text, first.finish_reason) == ("Das Haus ist schön.", "stop")  # as transformers answers
        assert (first.usage.cached_tokens, second.usage.cached_tokens) == (0, first.usage.prompt_tokens)
        with pytest.raises(RequestError, match="prompt"):
            engine.generate("Hello", replace(greedy, prompt_logprobs=0))
