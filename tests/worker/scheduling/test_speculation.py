"""Drafts change how many steps an answer takes, and nothing else."""

from array import array
from dataclasses import replace

import pytest

from shoal import ConfigError, Engine, SamplingParams
from shoal.worker.scheduling.ngram import NgramProposer
from tests.models import FAMILIES, save_model
from tests.worker.distributed.sharded import Sharded
from tests.worker.driver import Driver, random_tokens, request

pytestmark = pytest.mark.sets_speculation

# Two tokens are all that it can choose from, so its text repeats by chance: some drafts hold, and some do not.
TWO = {"temperature": 8.0, "logit_bias": {7: 100, 8: 100}, "frequency_penalty": 0.2, "repetition_penalty": 1.01}
PROMPT = [7 + token % 2 for token in random_tokens(230)]  # its answer crosses an attention segment's edge


def subjects():
    return [request(PROMPT[: 230 - 70 * seed], 80, seed=seed, **TWO) for seed in range(3)]


def accepted_some_and_rejected_some(scheduler):
    return 0 < scheduler.num_accepted_tokens < scheduler.num_draft_tokens


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_and_logprobs_are_bit_equal_and_so_are_the_blocks_left_behind(tmp_path, family):
    save_model(tmp_path, family)
    plain, drafting = (Driver(tmp_path, dtype="bfloat16", speculative_tokens=most) for most in (0, 4))
    expected = plain.run(*subjects())
    assert drafting.run(*subjects()) == expected and accepted_some_and_rejected_some(drafting.scheduler)
    turn = PROMPT + expected[0].tokens * (family != "t5")
    again = drafting.ask(turn)
    assert again == plain.ask(turn) and again.cached_tokens >= len(turn) - 6


@pytest.mark.parametrize(
    ("steps_in_flight", "settings"),
    [
        (2, {}),
        (1, {"enforce_eager": True, "max_num_seqs": 1}),
        (1, {"kv_max_tokens": 352, "host_cache_size": "8MiB", "max_num_batched_tokens": 37}),
        (1, {"kv_cache_dtype": "nvfp4", "max_attention_window": [24, 2048], "sink_token_length": 3}),
    ],
    ids=["two in flight", "one at a time", "preempted", "windows"],
)
def test_however_the_worker_is_set_up(tiny, steps_in_flight, settings):
    drafting = Driver(tiny, speculative_tokens=6, **settings)
    drafting.worker.core._max_steps_in_flight = steps_in_flight
    assert drafting.run(*subjects()) == Driver(tiny, **settings).run(*subjects())
    assert accepted_some_and_rejected_some(drafting.scheduler)
    assert bool(drafting.scheduler.queues.num_preemptions) == ("kv_max_tokens" in settings)


def test_across_shards_and_ranks(tmp_path):
    save_model(tmp_path, "qwen3_next")
    plain, drafting = (Sharded(tmp_path, 2, 2, speculative_tokens=most) for most in (0, 4))
    assert drafting.run(subjects()[:1], subjects()[1:]) == plain.run(subjects())
    assert all(accepted_some_and_rejected_some(worker.core.scheduler) for worker in drafting.workers)


def test_an_answer_ends_inside_a_draft_and_a_grammar_is_never_drafted(tiny):
    plain, drafting = Driver(tiny), Driver(tiny, speculative_tokens=8)
    repeats = request([7] * 40, 30, logit_bias={7: 100})
    assert drafting.run(repeats) == plain.run(repeats)
    assert (drafting.worker.core.num_steps, plain.worker.core.num_steps) == (5, 30)  # 1 + 9 + 9 + 9 + 2
    stops = replace(repeats, stop_ids=[7], params=replace(repeats.params, min_tokens=11))
    assert drafting.run(stops) == plain.run(stops)
    drafted, guided = drafting.scheduler.num_draft_tokens, replace(request(b"a" * 40, 30), grammar="start: /a{20}/")
    assert drafting.run(guided) == plain.run(guided) and drafting.scheduler.num_draft_tokens == drafted


@pytest.mark.slow
def test_through_the_engine_a_stop_string_cuts_at_the_same_token(shared_ray, tiny):
    params = SamplingParams(max_tokens=60, logit_bias={ord("a"): 100}, stop="a" * 13, logprobs=0)
    with Engine(tiny, speculative_tokens=8) as engine:
        answer, [worker] = engine.generate("a" * 30, params), engine.status()["workers"]
    assert (len(answer.token_ids), len(answer.logprobs), answer.usage.completion_tokens) == (13, 13, 13)
    assert worker["accepted_tokens"] >= 8


def test_a_longer_repeat_wins_and_earns_a_longer_draft():
    text = [*range(30), 99, 7, 8, 9, 50, 51, 52, 53, 54, 98]
    assert NgramProposer(9, None).propose(array("i", [*text, 7, 8, 9])) == (50, 51, 52, 53)
    assert NgramProposer(9, None).propose(array("i", [*text, *range(4, 10)])) == tuple(range(10, 19))
    assert NgramProposer(9, array("i", text)).propose(array("i", [7, 8, 9])) == (50, 51, 52, 53)


def test_bytes_that_match_across_tokens_are_no_repeat():
    assert NgramProposer(4, None).propose(array("i", [1 << 8, 2 << 8, 3 << 8, 0, 5, 1, 2, 3])) == ()


def test_it_backs_off_after_a_miss_and_returns_after_a_hit():
    proposer, tokens = NgramProposer(4, None), array("i", [1, 2, 3, 4, 1, 2, 3])
    proposer.record_acceptance(4, 0)
    assert proposer.propose(tokens) == ()
    proposer.record_acceptance(4, 4)
    assert proposer.propose(tokens) == (4, 1, 2, 3)


def test_a_draft_longer_than_a_step_is_refused(tiny):
    with pytest.raises(ConfigError, match="speculative_tokens must be below max_num_batched_tokens"):
        Driver(tiny, speculative_tokens=8, max_num_batched_tokens=8)
