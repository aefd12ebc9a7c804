"""/v1/completions on a real server, through the official client where it can make the request."""

import httpx
import pytest

from shoal import SamplingParams
from tests.worker.driver import random_tokens

GREEDY = {"model": "tiny", "max_tokens": 12, "temperature": 0, "extra_body": {"ignore_eos": True}}


def test_the_output_is_the_same_over_http_and_grpc(api, client):
    expected = client.generate("Hello", SamplingParams(max_tokens=12, temperature=0, ignore_eos=True, logprobs=2))
    for prompt in ("Hello", client.tokenize("Hello")):
        answer = api.completions.create(prompt=prompt, logprobs=2, **GREEDY)
        [choice] = answer.choices
        assert (choice.text, choice.finish_reason) == (expected.text, "length")
        assert choice.logprobs.token_logprobs == [entry.logprob for entry in expected.logprobs]
        assert all(len(top) == 2 for top in choice.logprobs.top_logprobs)
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (6, 12, 18)


def test_a_stream_ends_with_its_usage(api):
    prompt = random_tokens(100, seed=21)
    whole = api.completions.create(prompt=prompt, **GREEDY)
    *chunks, last = api.completions.create(prompt=prompt, stream=True, stream_options={"include_usage": True}, **GREEDY)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
    assert chunks[-1].choices[0].finish_reason == "length"
    assert last.choices == []
    assert [each.usage.prompt_tokens_details.cached_tokens for each in (whole, last)] == [0, 99]


def test_several_prompts_times_n(api):
    answer = api.completions.create(prompt=["one", "two"], n=2, **GREEDY)
    singles = [api.completions.create(prompt=prompt, **GREEDY).choices[0].text for prompt in ("one", "two")]
    assert [(choice.index, choice.text) for choice in answer.choices] == list(
        enumerate(sorted(singles * 2, key=singles.index))
    )
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (8, 48)


def test_echo_with_no_tokens_scores_the_prompt(api, client):
    prompt = list(b"Hello")
    [choice] = api.completions.create(model="tiny", prompt=[prompt], max_tokens=0, echo=True, logprobs=1).choices
    expected = client.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=1)).prompt_logprobs
    assert (choice.text, choice.logprobs.tokens, choice.logprobs.text_offset) == ("Hello", [*"Hello"], [0, 1, 2, 3, 4])
    assert choice.logprobs.token_logprobs == [None, *(entry.logprob for entry in expected)]


def test_a_salt_holds_across_http_and_grpc(api, client):
    prompt = random_tokens(70, seed=22)
    client.generate(prompt, SamplingParams(max_tokens=1, cache_salt="A"))
    answers = [api.completions.create(model="tiny", prompt=prompt, extra_body={"cache_salt": s}) for s in "BA"]
    assert [answer.usage.prompt_tokens_details.cached_tokens for answer in answers] == [0, 69]


def test_nulls_are_unset_fields_and_ids_come_on_request(server, client):
    nulls = dict.fromkeys(
        ["stop", "seed", "top_p", "logit_bias", "logprobs", "n", "stream", "best_of", "suffix", "max_tokens"]
    )
    body = {"prompt": "a", "ignore_eos": True, "return_token_ids": True} | nulls
    [choice] = httpx.post(f"{server.url}/v1/completions", json=body).json()["choices"]
    assert (len(choice["token_ids"]), choice["prompt_token_ids"]) == (16, client.tokenize("a"))


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ('{"prompt": "a", "temperature": NaN}', 400, "temperature must be a number from 0 to 100"),
        ('{"prompt": "a", "top_p": 2}', 400, "top_p must be a number from 0 to 1"),
        ('{"prompt": "a", "max_tokens": true}', 400, "max_tokens must be an integer"),
        ('{"prompt": "a", "temprature": 1}', 400, "did you mean temperature?"),
        ('{"prompt": "a", "max_tokens": 5000, "stream": true}', 400, "set max_tokens to 2046 or fewer"),
        ('{"prompt": "a", "logit_bias": {"x": 1}}', 400, "logit_bias must be a map"),
        ('{"prompt": "\\ud800"}', 400, "prompt"),
        ('{"prompt": []}', 400, "the prompt is empty"),
        ('{"prompt": [1.5]}', 400, "prompt must be text, a list of token ids"),
        ("{}", 400, "prompt must be text"),
        ('{"prompt": ', 400, "not valid JSON"),
        ("[]", 400, "must be a JSON object"),
        ('{"prompt": "a", "model": "other"}', 404, "the model here is 'tiny'"),
    ],
)
def test_a_bad_body_gets_openais_error(server, body, status, message):
    response = httpx.post(f"{server.url}/v1/completions", content=body, headers={"content-type": "application/json"})
    assert response.status_code == status
    assert message in response.json()["error"]["message"]
