"""Sampling parameters and logprobs, against their definitions on transformers' logits."""

import math
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.worker.driver import Driver, random_tokens, request

PROMPT = random_tokens(20)


@pytest.fixture(scope="module")
def driver(tiny):
    return Driver(tiny)


@pytest.fixture(scope="module")
def logits(tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny).requires_grad_(False)
    return lambda tokens: model(torch.tensor([tokens])).logits[0, -1]


def first_tokens(driver, draws, **params):
    requests = [request(PROMPT, 1, seed=seed, logprobs=None, **params) for seed in range(draws)]
    return Counter(answer.tokens[0] for answer in driver.run(*requests))


@pytest.mark.parametrize("temperature", [0.5, pytest.param(1.0, marks=pytest.mark.slow)])
def test_tokens_come_as_often_as_their_probability(driver, logits, temperature):
    draws, probabilities = 4000, (logits(PROMPT) / temperature).softmax(-1)
    counts = first_tokens(driver, draws, temperature=temperature)
    for token in probabilities.topk(8).indices.tolist():
        mean = draws * probabilities[token].item()
        assert abs(counts[token] - mean) < 4 * math.sqrt(mean)


def test_filters_keep_just_the_likeliest(driver, logits):
    ranked, order = logits(PROMPT).softmax(-1).sort(descending=True)
    cases = [
        ({"top_k": 3}, 3),
        ({"top_p": ranked[:4].sum().item() - 1e-3}, 4),
        ({"min_p": (ranked[4] + ranked[5]).item() / 2 / ranked[0].item()}, 5),
        ({"top_k": 3, "top_p": (ranked[:2].sum() / ranked[:3].sum()).item() - 1e-3}, 2),
    ]
    for params, kept in cases:
        assert set(first_tokens(driver, 300, temperature=1, **params)) == set(order[:kept].tolist())


def test_a_seed_fixes_the_answer(driver):
    first, again, other = (driver.ask(PROMPT, 16, temperature=1, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("params", [{"temperature": 1e-4}, {"temperature": 1e-40}, {"temperature": 1, "top_k": 1}])
def test_extremes_are_greedy(driver, params):
    assert driver.ask(PROMPT, **params) == driver.ask(PROMPT)


def test_a_huge_top_k_keeps_all(driver):
    assert driver.ask(PROMPT, temperature=1, top_k=2**62) == driver.ask(PROMPT, temperature=1)


@pytest.mark.parametrize(
    "params", [{"repetition_penalty": 1.7}, {"frequency_penalty": -0.8}, {"presence_penalty": 2.0}], ids=str
)
def test_penalties_follow_their_definitions(driver, logits, params):
    made = []
    for _ in range(40):
        scores = logits(PROMPT + made).clone()
        for token in set(PROMPT + made):
            penalty = params.get("repetition_penalty", 1)
            scores[token] = scores[token] / penalty if scores[token] > 0 else scores[token] * penalty
        for token, count in Counter(made).items():
            scores[token] -= count * params.get("frequency_penalty", 0) + params.get("presence_penalty", 0)
        made.append(scores.argmax().item())
    assert driver.ask(PROMPT, 40, **params).tokens == made != driver.ask(PROMPT, 40).tokens


def test_bias_moves_the_choice_but_not_the_logprobs(driver, logits):
    answer = driver.ask(PROMPT, 1, logit_bias={5: 100}, temperature=0.3)
    assert answer.tokens == [5]
    assert answer.logprobs[0].logprob == pytest.approx(logits(PROMPT).log_softmax(-1)[5].item(), abs=1e-3)
    assert answer.logprobs[0].top == driver.ask(PROMPT, 1).logprobs[0].top


def test_a_stop_id_ends_the_answer_but_not_before_min_tokens(driver):
    params = {"stop_ids": [4, 5], "logit_bias": {5: 100}}
    assert driver.ask(PROMPT, **params).tokens == [5]
    answer = driver.ask(PROMPT, min_tokens=3, **params)
    assert (answer.tokens.index(5), len(answer.tokens), answer.finish_reason) == (3, 4, "stop")


def test_no_tokens_but_the_prompts_logprobs(driver):
    answer = driver.ask(PROMPT, 0, prompt_logprobs=1)
    assert (answer.tokens, answer.finish_reason) == ([], "length")
    assert answer.prompt_logprobs == driver.ask(PROMPT, 1, prompt_logprobs=1).prompt_logprobs
    assert len(answer.prompt_logprobs) == len(PROMPT) - 1


@pytest.mark.sets_speculation
def test_prompt_logprobs_make_only_a_few_rows_of_logits_at_once(tiny):
    driver = Driver(tiny, max_num_seqs=4)
    ops, rows = driver.worker.ops, []
    logsumexp = ops.logsumexp
    ops.logsumexp = lambda logits, out: (rows.append(len(logits)), logsumexp(logits, out))
    assert len(driver.ask(random_tokens(1000), prompt_logprobs=1).prompt_logprobs) == 999
    assert max(rows) == 4
