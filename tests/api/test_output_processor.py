"""Seeds, stops and limits, with scripted workers."""

import asyncio

import pytest

from shoal import SamplingParams
from shoal.api.results import collect
from shoal.errors import ContextLengthError
from tests.models import BOS


def prepare(frontend, prompt="a", clamp=False, **params):
    return asyncio.run(frontend.prepare(prompt, SamplingParams(**params), clamp_max_tokens=clamp)).choices[0]


def complete(frontend, script, **params):
    async def run():
        return await collect((await frontend.prepare("a", SamplingParams(**params))).deltas())

    frontend.supervisor.script = script
    return asyncio.run(run())


def test_a_seed_of_minus_one_is_no_seed(frontend):
    assert [len({prepare(frontend, seed=seed).request.seed for _ in range(3)}) for seed in (-1, -2)] == [3, 1]


@pytest.mark.parametrize(("include", "text"), [(True, "ab"), (False, "a")])
def test_a_stop_token_is_included_as_a_stop_string_is(frontend, include, text):
    options = {"include_stop_str_in_output": include, "max_tokens": 2}
    assert complete(frontend, "abc", stop_token_ids=[ord("b")], **options).text == text
    assert complete(frontend, "abc", stop=["b"], **options).text == text
    assert complete(frontend, "a", include_stop_str_in_output=include).text == "a"  # EOS is a special token


@pytest.mark.parametrize(
    ("options", "text", "num_tokens"),
    [
        ({"stop": ["<s>"]}, "a", 2),
        ({"stop": ["<s>"], "include_stop_str_in_output": True}, "a<s>", 2),
        ({"stop": ["<s>c"]}, "ab", 5),
        ({"stop": ["<s>c"], "skip_special_tokens": False}, "a<s>b", 5),
        ({"stop": ["<s>d"]}, "abc", 6),
        ({"stop": ["s>"]}, "abc", 6),
    ],
)
def test_a_stop_string_may_hold_a_special_token(frontend, options, text, num_tokens):
    completion = complete(frontend, [ord("a"), BOS, ord("b"), BOS, ord("c")], **options)
    assert (completion.text, len(completion.token_ids)) == (text, num_tokens)


def test_a_long_prompt_has_openais_words_and_max_tokens_can_be_clamped(frontend):
    with pytest.raises(ContextLengthError, match=r"set max_tokens to 96 .*maximum context length") as raised:
        prepare(frontend, [1] * 4000, max_tokens=100)
    assert (raised.value.prompt_tokens, raised.value.max_tokens, raised.value.limit) == (4000, 100, 4096)
    assert prepare(frontend, [1] * 4000, clamp=True, max_tokens=100).request.max_tokens == 96
    for prompt in ([1] * 4096, "a" * 2_000_000):
        with pytest.raises(ContextLengthError, match="context_length_exceeded"):
            prepare(frontend, prompt, clamp=True, max_tokens=100)
