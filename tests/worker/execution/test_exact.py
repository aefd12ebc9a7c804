"""Exact (batch-invariant) mode: a request's tokens and logprobs are bit-equal however it was run."""

import pytest

from tests.models import slow_except
from tests.worker.driver import Driver, random_tokens, request

PROMPT = random_tokens(290)
SAMPLED = {"temperature": 0.9, "top_k": 50, "top_p": 0.95, "seed": 7, "frequency_penalty": 0.3}


@pytest.fixture(scope="module", params=slow_except(["float32", "bfloat16", "float16"], "bfloat16"))
def driver(request, tiny):
    return lambda **settings: Driver(tiny, dtype=request.param, **settings)


def subject(**params):
    return request(PROMPT, 40, **SAMPLED | params)


def other_requests(count):
    return [request(random_tokens(5 + 23 * i, seed=i + 1), 10 + 3 * i, temperature=i % 2) for i in range(count)]


@pytest.fixture(scope="module")
def alone(driver):
    return driver().run(subject())[0]


def test_in_a_batch_of_16(driver, alone):
    others = other_requests(15)
    answers = driver(max_num_batched_tokens=4096).run(*others[:7], subject(), *others[7:])
    assert answers.pop(7) == alone
    solitary = driver()
    assert answers == [solitary.run(each)[0] for each in other_requests(15)]


@pytest.mark.parametrize("chunk", [1, 7, 64, 257])
def test_in_any_prefill_chunks(driver, chunk):
    whole, chunked = driver(), driver(max_num_batched_tokens=chunk)
    assert chunked.run(subject(prompt_logprobs=2)) == whole.run(subject(prompt_logprobs=2))
    assert chunked.worker.core.num_steps == whole.worker.core.num_steps + (len(PROMPT) - 1) // chunk


@pytest.mark.parametrize("settings", [{"threads": 1}, {"threads": 3}, {"tokens_per_block": 2}, {"enforce_eager": True}])
def test_with_other_worker_settings(driver, alone, settings):
    assert driver(**settings).run(subject()) == [alone]


@pytest.mark.parametrize("shared", [32, 101, 290])
def test_from_the_prefix_cache(driver, alone, shared):
    warm = driver()
    warm.ask([*PROMPT[:shared], 258, 258])
    [answer] = warm.run(subject())
    assert answer.cached_tokens == min(shared, len(PROMPT) - 1)
    assert answer == alone


def test_blocks_written_by_decoding_equal_those_written_by_prefill(driver, alone):
    warm = driver()
    warm.run(subject())
    next_turn = [*PROMPT, *alone.tokens, 1, 2, 3]
    answer = warm.ask(next_turn)
    assert answer.cached_tokens == len(PROMPT) + len(alone.tokens) - 1
    assert answer == driver().ask(next_turn)


def test_prompt_logprobs_at_cached_positions(driver):
    warm = driver()
    assert warm.run(subject(prompt_logprobs=2)) == warm.run(subject(prompt_logprobs=2))
    assert warm.stats["cached_num_blocks"] > 0


@pytest.mark.parametrize("reuse", [True, False])
def test_after_preemption(driver, alone, reuse):
    tight = driver(kv_max_tokens=416, enable_block_reuse=reuse)
    _, answer = tight.run(request(random_tokens(90, seed=1), 200), subject())
    assert tight.scheduler.queues.num_preemptions > 0
    assert answer == alone
    assert answer.cached_tokens == 0  # finding its own blocks again is no hit


def test_onboarded_from_the_host_tier(driver, alone):
    tiered = driver(kv_max_tokens=384, host_cache_size="8MiB")
    tiered.run(subject())
    tiered.ask(random_tokens(370, seed=1))
    assert tiered.stats["offloaded_blocks"] >= 10
    [answer] = tiered.run(subject())
    assert tiered.stats["onboarded_blocks"] >= 9
    assert answer.cached_tokens == len(PROMPT) - 1
    assert answer == alone


@pytest.mark.slow
def test_the_real_model_in_bfloat16(real):
    """A cold run by itself equals one that is batched, chunked, partly cached and preempted."""
    [expected] = Driver(real).run(request(PROMPT[:90], 24, **SAMPLED))
    busy = Driver(real, max_num_batched_tokens=37, kv_max_tokens=176, tokens_per_block=4)
    busy.ask(PROMPT[:41], 1)
    others = [request([seed], 12) for seed in range(15)]
    answer = busy.run(*others, request(PROMPT[:90], 24, **SAMPLED))[-1]
    assert answer.cached_tokens == 41
    assert busy.scheduler.queues.num_preemptions > 0
    assert answer == expected
