"""/v1/chat/completions on a real server, through the official client."""

import json

import openai
import pytest

from shoal import Chat, SamplingParams
from tests.api.examples import HELLO, SEEDED, TOOLS
from tests.models import BOS, END_OF_TURN


def test_chat_is_the_same_whole_streamed_and_over_grpc(api, client):
    expected = client.generate(HELLO, SamplingParams(max_tokens=40, seed=3, n=2, ignore_eos=True, logprobs=2))
    options = SEEDED | {"n": 2, "max_completion_tokens": 40, "extra_body": {"ignore_eos": True}}
    whole = api.chat.completions.create(logprobs=True, top_logprobs=2, **options)
    assert (whole.object, whole.usage.completion_tokens) == ("chat.completion", 80)
    *chunks, last = api.chat.completions.create(stream=True, stream_options={"include_usage": True}, **options)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice, wanted in zip(whole.choices, expected.choices, strict=True):
        deltas = [chunk.choices[0].delta for chunk in chunks if chunk.choices[0].index == choice.index]
        assert choice.message.content == "".join(delta.content for delta in deltas) == wanted.text
        assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
        scores = choice.logprobs.content
        assert [(s.logprob, len(s.top_logprobs)) for s in scores] == [(s.logprob, 2) for s in wanted.logprobs]
        assert all(s.bytes == [token] for s, token in zip(scores, wanted.token_ids, strict=True) if token < BOS)


def test_what_load_generators_send(api):
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]}]
    usage = {"include_usage": True, "continuous_usage_stats": True}
    extra = {"ignore_eos": True, "return_token_ids": True, "request_id": "mine"}
    first, *others, last = api.chat.completions.create(
        model="tiny", messages=messages, max_tokens=5, stop=None, stream=True, stream_options=usage, extra_body=extra
    )
    assert first.choices[0].prompt_token_ids == [BOS, *b"user: Hel\nlo", END_OF_TURN, *b"assistant: "]
    assert first.choices[0].token_ids  # no chunk comes before the first token
    assert sum(len(chunk.choices[0].token_ids) for chunk in (first, *others)) == 5
    assert (first.id, first.usage.prompt_tokens, last.usage.completion_tokens) == ("chatcmpl-mine", 25, 5)


def test_forced_tool_calls_and_a_second_turn_with_null_content(api, client):
    named = {"type": "function", "function": {"name": "weather"}}
    [choice] = api.chat.completions.create(tools=TOOLS, tool_choice=named, **SEEDED).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Åre")
    [same] = client.generate(Chat(HELLO, TOOLS, named), SamplingParams(seed=3)).tool_calls
    assert same.arguments == call.function.arguments

    messages = [*HELLO, choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "cold"}]
    options = {"model": "tiny", "messages": messages, "tools": TOOLS, "tool_choice": "required", "seed": 1, "n": 8}
    # So hot that the choice of tool does not depend on which letters the random weights prefer after this prompt.
    with api.chat.completions.stream(parallel_tool_calls=False, temperature=50, **options) as stream:
        calls = [choice.message.tool_calls for choice in stream.get_final_completion().choices]
    assert {call.function.name for [call] in calls} == {"weather", "time"}
    several = client.generate(Chat(messages, TOOLS, "required"), SamplingParams(seed=1, n=8, temperature=50))
    assert max(len(choice.tool_calls) for choice in several.choices) > 1


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_call_that_is_cut_short_ends_with_length(api, choice):
    answer = api.chat.completions.create(tools=TOOLS, tool_choice=choice, max_tokens=4, **SEEDED)
    assert answer.choices[0].finish_reason == "length"
    [stopped] = api.chat.completions.create(tools=TOOLS, tool_choice=choice, stop='": ', **SEEDED).choices
    assert (stopped.finish_reason, stopped.message.tool_calls, stopped.message.content[-1].isalpha()) == (
        "stop",
        None,
        True,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"messages": []}, "at least one message"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "reads only text"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "not among the tools"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"response_format": {"type": "json_schema"}}, "needs json_schema.schema"),
        ({"extra_body": {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}}, "may not set chat_template"),
        ({"extra_body": {"guided_json": json.loads('{"a":' * 70 + "1" + "}" * 70)}}, "nested at most 64 deep"),
        ({"extra_body": {"guided_json": {"description": "a" * 300_000}}}, "at most 262144 characters"),
        ({"stop": ["a"] * 65}, "at most 64"),
        ({"n": 129}, "from 1 to 128"),
    ],
)
def test_a_bad_chat_gets_400(api, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        api.chat.completions.create(**SEEDED | options)
