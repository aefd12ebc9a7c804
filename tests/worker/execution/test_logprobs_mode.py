"""Processed logprobs: against transformers' logits processors, and bit-equal however the request was run."""

import math
from dataclasses import replace

import pytest
import torch
import transformers

from tests.worker.driver import Driver, random_tokens, request
from tests.worker.execution.simulated_gpu import SimulatedGpu, SimulatedOps

PROMPT = random_tokens(20)
PROCESSED = {"logprobs_mode": "processed_logprobs"}
EVERYTHING = {"temperature": 0.7, "top_k": 30, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.3, "seed": 3}
PROCESSORS = {  # in the order in which they apply
    "logit_bias": lambda bias: transformers.SequenceBiasLogitsProcessor({(k,): x for k, x in bias.items()}),
    "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


@pytest.fixture(scope="module")
def drivers(tiny):
    return {
        "raw": Driver(tiny),
        "auto": Driver(tiny, **PROCESSED),
        "reference": Driver(tiny, kernels="reference", **PROCESSED),
    }


@pytest.fixture(scope="module")
def model(tiny):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny).requires_grad_(False)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0.6},
        {"temperature": 1.0, "top_k": 3},
        {"temperature": 1.5, "top_p": 0.3},
        {"temperature": 2.0, "min_p": 0.4},
        {"logit_bias": {5: 3.0}, "repetition_penalty": 1.5},  # greedy
        EVERYTHING,
    ],
    ids=str,
)
def test_they_are_those_of_transformers_processors(drivers, model, kernels, params):
    answer = drivers[kernels].ask(PROMPT, 6, logprobs=20, **params)
    tokens = torch.tensor([PROMPT + answer.tokens])
    logits = model(tokens).logits
    assert len(answer.logprobs) == 6
    for position, entry in enumerate(answer.logprobs, len(PROMPT)):
        scores = logits[:, position - 1]
        for name in filter(params.__contains__, PROCESSORS):
            scores = PROCESSORS[name](params[name])(tokens[:, :position], scores)
        expected = scores[0].log_softmax(-1)
        top = {token: x for x, token in zip(*(each.tolist() for each in expected.topk(20)), strict=True)}
        assert entry.logprob == pytest.approx(expected[entry.token_id].item(), abs=1e-3)
        assert dict(entry.top) == pytest.approx({token: x for token, x in top.items() if x > -math.inf}, abs=1e-3)


def test_the_mode_changes_neither_tokens_nor_prompt_logprobs(drivers):
    raw, processed = (drivers[name].ask(PROMPT, prompt_logprobs=2, **EVERYTHING) for name in ("raw", "auto"))
    assert raw.logprobs != processed.logprobs
    assert raw == replace(processed, logprobs=raw.logprobs)


def test_without_processing_they_are_the_raw_ones(drivers):
    raw, processed = (drivers[name].ask(PROMPT, temperature=1).logprobs for name in ("raw", "auto"))
    assert [each.logprob for each in processed] == pytest.approx([each.logprob for each in raw], abs=1e-5)


@pytest.mark.parametrize("params", [{"temperature": 1, "top_k": 1}, {"temperature": 2e-5}], ids=str)
def test_the_only_possible_token_has_a_logprob_of_zero(drivers, params):
    assert {entry.logprob for entry in drivers["auto"].ask(PROMPT, **params).logprobs} == {0}


def test_a_stop_token_is_impossible_before_min_tokens(drivers):
    answer = drivers["auto"].ask(PROMPT, stop_ids=[5], logit_bias={5: 100}, min_tokens=2)
    assert [5 in dict(entry.top) for entry in answer.logprobs] == [False, False, True]


def mixed_requests():
    """Some ask for no logprobs, so the rows of the logprobs are not the rows of the logits."""
    kinds = [{"logprobs": None}, EVERYTHING, {"temperature": 1.3, "top_p": 0.5, "logprobs": 0}, {"logprobs": 20}]
    return [request(random_tokens(9 + 5 * i, seed=i), 6 + i, **kinds[i % 4]) for i in range(7)]


def test_they_are_bit_equal_in_a_batch_and_in_a_gpus_graphs(drivers, tiny):
    alone = [drivers["auto"].run(each)[0] for each in mixed_requests()]
    assert drivers["auto"].run(*mixed_requests()) == alone
    with SimulatedGpu() as gpu:
        limits = {"max_num_seqs": 8, "max_num_batched_tokens": 48, "max_model_len": 128}
        assert Driver(tiny, ops=SimulatedOps(gpu), **limits, **PROCESSED).run(*mixed_requests()) == alone
    assert gpu.num_replays


def test_they_are_bit_equal_when_another_worker_continues(drivers, tiny):
    whole = drivers["auto"].ask(PROMPT, 12, **EVERYTHING)
    [rest] = Driver(tiny, **PROCESSED).run(replace(request(PROMPT, 12, **EVERYTHING), generated=whole.tokens[:5]))
    assert rest.logprobs == whole.logprobs[5:]


@pytest.mark.sets_speculation
def test_they_are_bit_equal_with_draft_tokens(drivers, tiny):
    params = EVERYTHING | {"logit_bias": {5: 24, 6: 22}, "frequency_penalty": 0.05, "min_p": 0.001, "top_p": 0.999}
    speculating = Driver(tiny, speculative_tokens=4, **PROCESSED)
    answer = speculating.ask([5] * 20, 40, **params)
    assert speculating.core.num_steps < 35
    assert answer == drivers["auto"].ask([5] * 20, 40, **params)
    assert any(entry.logprob < -0.01 for entry in answer.logprobs)
