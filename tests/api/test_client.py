"""`Client` against a real server: the Python interface, and the request path behind it."""

import asyncio
from dataclasses import replace

import pytest

from shoal import Client, EngineError, RequestError, SamplingParams
from tests.api.examples import ENDLESS, GREEDY, assert_aborted_by
from tests.models import BOS, END_OF_TURN, EOS
from tests.processes import total
from tests.worker.driver import Driver, random_tokens


def test_the_output_is_the_workers_own(client, tiny):
    prompt = random_tokens(70)
    expected = Driver(tiny).ask(prompt, 12, prompt_logprobs=1)
    answer = client.generate(prompt, SamplingParams(max_tokens=12, temperature=0, logprobs=3, prompt_logprobs=1))
    assert answer.token_ids == expected.tokens
    assert (answer.logprobs, answer.prompt_logprobs) == (expected.logprobs, expected.prompt_logprobs)
    assert answer.text == bytes(token for token in expected.tokens if token < BOS).decode(errors="replace")
    assert (answer.finish_reason, answer.usage.prompt_tokens, answer.usage.completion_tokens) == ("length", 70, 12)


def test_sync_and_async_streams_add_up_to_the_whole(client):
    async def stream():
        return [delta async for delta in client.astream("Hello", two)]

    whole, two = client.generate("Hello", GREEDY), replace(GREEDY, n=2)
    assert asyncio.run(client.agenerate("Hello", GREEDY)).token_ids == whole.token_ids
    for deltas in (list(client.stream("Hello", two)), asyncio.run(stream())):
        assert ["".join(delta.text for delta in deltas if delta.index == i) for i in range(2)] == [whole.text] * 2
        assert [delta.usage is not None for delta in deltas] == [False] * (len(deltas) - 1) + [True]


def test_bos_comes_once_from_text_and_from_chat(client):
    assert client.tokenize("hi") == [BOS, *b"hi"]
    assert client.tokenize([{"role": "user", "content": "hi"}]) == [BOS, *b"user: hi", END_OF_TURN, *b"assistant: "]


def test_seeded_choices_differ_and_repeat(client):
    def choices(seed):
        answer = client.generate("Hello", SamplingParams(n=4, seed=seed, max_tokens=12, ignore_eos=True))
        return [tuple(choice.token_ids) for choice in answer.choices]

    assert len(set(choices(1))) == 4
    assert choices(1) == choices(1) != choices(2)
    assert choices(None) != choices(None)


@pytest.mark.parametrize("token", [EOS, END_OF_TURN])
def test_each_end_of_text_id_stops(client, token):
    answer = client.generate("Hello", SamplingParams(max_tokens=5, logit_bias={token: 100}))
    assert (answer.token_ids, answer.text, answer.finish_reason) == ([token], "", "stop")


def test_a_stop_string_never_shows(client):
    letters = {"max_tokens": 40, "seed": 3, "logit_bias": dict.fromkeys(b"abcdefgh", 100)}
    text = client.generate("Hello", SamplingParams(**letters)).text
    early, late = text[10:14], text[30:34]
    deltas = list(client.stream("Hello", SamplingParams(**letters, stop=[late, early])))
    assert "".join(delta.text for delta in deltas) == text[: text.index(early)]
    assert deltas[-1].finish_reason == "stop"


def test_salts_partition_the_cache(client):
    prompt = random_tokens(65, seed=11)
    answers = [client.generate(prompt, SamplingParams(max_tokens=1, cache_salt=s)) for s in (None, "A", "A", "B", None)]
    unsalted, *later = (answer.usage.cached_tokens for answer in answers)
    assert unsalted < 4 and later == [0, 64, 0, 64]  # other tests' prompts may happen to start alike


def test_text_options(client):
    def ask(prompt="Hello", **params):
        return client.generate(prompt, SamplingParams(**{"max_tokens": 3, "temperature": 0} | params))

    assert ask(logit_bias={BOS: 100}).text == ""
    assert ask(logit_bias={BOS: 100}, skip_special_tokens=False).text == "<s>" * 3
    assert [ask(logit_bias={97: 100}, stop="aa", include_stop_str_in_output=x).text for x in (False, True)] == [
        "",
        "aa",
    ]
    assert ask(add_special_tokens=False).usage.prompt_tokens == 5
    assert ask(truncate_prompt_tokens=2).token_ids == ask(list(b"lo")).token_ids
    assert ask("a" * 2_000_000, truncate_prompt_tokens=-1).usage.prompt_tokens == 2045


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ([], {}, "the prompt is empty"),
        ([1] * 2048, {}, "has 2048 tokens.* may have 2048 together: shorten it to 2047"),
        ([1] * 2040, {"max_tokens": 9}, "set max_tokens to 8 or fewer"),
        ([1, 259], {}, "the prompt has token id 259, but this model's run from 0 to 258"),
        ([-1], {}, "token id -1"),
        ([1], {"logit_bias": {300: 1}}, "logit_bias has token id 300"),
        ([1], {"stop_token_ids": [300]}, "stop_token_ids has token id 300"),
        ([1], {"stop_token_ids": range(259), "min_tokens": 1}, "min_tokens cannot be met"),
    ],
)
def test_a_bad_request_is_refused_and_harms_no_other(client, prompt, params, message):
    expected = client.generate("Hello", GREEDY).token_ids
    stream = client.stream("Hello", GREEDY)
    first = next(stream)
    with pytest.raises(RequestError, match=message):
        client.generate(prompt, SamplingParams(**params))
    assert [token for delta in (first, *stream) for token in delta.token_ids] == expected


def test_requests_exactly_at_the_limit_run(client):
    assert len(client.generate([1] * 2040, SamplingParams(ignore_eos=True)).token_ids) == 8
    assert len(client.generate([1] * 2048, SamplingParams(max_tokens=0, prompt_logprobs=0)).prompt_logprobs) == 2047


def test_closing_a_stream_aborts_it(client):
    def read_a_little():
        stream = client.stream("Hello", SamplingParams(**ENDLESS))
        assert next(stream).finish_reason is None
        stream.close()

    assert_aborted_by(client, read_a_little)


def test_a_deadline_aborts(client, server):
    def run_out_of_time():
        steps = total(client, "steps")
        while total(client, "steps") == steps:  # on a busy machine, time may run out before it reaches a worker
            with Client(server.address, timeout=1) as hasty, pytest.raises(TimeoutError):
                hasty.generate("Hello", SamplingParams(**ENDLESS))

    assert_aborted_by(client, run_out_of_time)


def test_a_closed_client_says_so(server):
    client = Client(server.address)
    client.close()
    with pytest.raises(EngineError, match="this Client is closed"):
        client.status()


def test_a_server_refuses_a_trainers_calls_by_default(client, tiny):
    for call in (client.sleep, lambda: client.update_weights(tiny)):
        with pytest.raises(RequestError, match="start with --enable-weight-updates"):
            call()
