"""Chat, structured output and forced tool calls, on a real server with the official client."""

import json
import re
from typing import Literal

import httpx
import openai
import pydantic
import pytest

from shoal import Chat, RequestError, SamplingParams
from tests.models import BOS, END_OF_TURN, EOS

HELLO = [{"role": "user", "content": "Hello"}]
SEEDED = {"model": "tiny", "messages": HELLO, "seed": 3}
CITY = {"$defs": {"city": {"enum": ["Oslo", "Åre"]}}, "properties": {"city": {"$ref": "#/$defs/city"}}}
WEATHER = {"name": "weather", "parameters": CITY | {"required": ["city"], "additionalProperties": False}}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, {"name": "time"})]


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


def test_tokenize_and_detokenize_agree_on_both_doors(server, client):
    def post(path, **body):
        return httpx.post(server.url + path, json=body).json()

    assert post("/tokenize", prompt="é") == {
        "count": 3,
        "tokens": [BOS, 195, 169],
        "token_strs": None,
        "max_model_len": 2048,
    }
    assert post("/tokenize", prompt="a", add_special_tokens=False, return_token_strs=True)["token_strs"] == ["a"]
    assert post("/tokenize", messages=HELLO)["tokens"] == client.tokenize(HELLO)
    without = client.tokenize(Chat(HELLO, add_generation_prompt=False))
    assert post("/tokenize", messages=HELLO, add_generation_prompt=False)["tokens"] == without
    assert client.tokenize(Chat(HELLO, continue_final_message=True)) == without[:-1] == [BOS, *b"user: Hello"]
    assert post("/detokenize", tokens=[BOS, 195, 169])["prompt"] == client.detokenize([BOS, 195, 169]) == "<s>é"
    assert "token id 259" in post("/detokenize", tokens=[259])["error"]["message"]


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


class Fish(pydantic.BaseModel):
    kind: Literal["cod", "herring"]
    alive: bool


def test_an_answer_follows_its_schema_and_spends_nothing_on_whitespace(api):
    answer = api.chat.completions.parse(response_format=Fish, n=4, logit_bias={"32": 100, "10": 100}, **SEEDED)
    for choice in answer.choices:
        assert choice.finish_reason == "stop"
        assert choice.message.content == json.dumps(choice.message.parsed.model_dump())


def test_any_json_object(api):
    ends_soon = {str(ord(character)): 6 for character in '"}'}
    options = {"response_format": {"type": "json_object"}, "logit_bias": ends_soon, "max_tokens": 1000, "n": 4}
    for choice in api.chat.completions.create(**options, **SEEDED).choices:
        assert isinstance(json.loads(choice.message.content), dict)


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": "[0-9]{3}-[a-zé]{4}"}, "[0-9]{3}-[a-zé]{4}"),
        ({"choice": ['a "b"', "🐟|x"]}, r'a "b"|🐟\|x'),
        ({"grammar": 'root ::= "x" [0-9]'}, "x[0-9]"),
        ({"json": {"type": "integer", "minimum": 10, "maximum": 19}}, "1[0-9]"),
    ],
)
def test_each_form_on_every_door_alone_and_in_a_batch(api, client, form, pattern):
    params = SamplingParams(seed=3, structured_outputs=form, logprobs=0)
    alone = client.generate("Hello", params)
    assert re.fullmatch(pattern, alone.text)
    assert client.generate_many(["a", "Hello", "bb"], params)[1].logprobs == alone.logprobs
    [(name, value)] = form.items()
    for extra in ({"structured_outputs": form}, {f"guided_{name}": value}):
        assert (
            api.completions.create(model="tiny", prompt="Hello", seed=3, extra_body=extra).choices[0].text == alone.text
        )


@pytest.mark.parametrize("more", [{}, {"ignore_eos": True}, {"stop_token_ids": [97]}])
def test_a_finished_grammar_wins_over_min_tokens(client, more):
    answer = client.generate("a", SamplingParams(min_tokens=20, structured_outputs={"choice": ["ba"]}, **more))
    assert (answer.token_ids, answer.finish_reason) == ([98, 97], "stop")


def test_min_tokens_holds_while_the_grammar_can_go_on(client):
    params = SamplingParams(min_tokens=5, logit_bias={EOS: 100}, structured_outputs={"regex": "a+"})
    assert client.generate("a", params).token_ids == [97] * 5 + [EOS]


@pytest.mark.parametrize(
    "form",
    [{"regex": "("}, {"grammar": "start: nothing"}, {"json": {"type": "fish"}}, {"json": {"$ref": "#/x"}}],
)
def test_a_malformed_grammar_is_refused(client, form):
    with pytest.raises(RequestError, match="the grammar is not valid"):
        client.generate("a", SamplingParams(structured_outputs=form))
    assert client.generate("a", SamplingParams(structured_outputs={"choice": "ok"})).text == "ok"


def test_a_grammar_that_would_overflow_the_stack_is_refused(client):
    def chain(length):
        links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(length)} | {str(length): {"type": "null"}}
        return {"json": {"$ref": "#/$defs/0", "$defs": links}}

    rules = "start: A0\n" + "".join(f"A{i}: A{i + 1}\n" for i in range(9000)) + 'A9000: "a"'
    for form in (chain(6000), {"grammar": rules}):
        with pytest.raises(RequestError, match="chained too deeply"):
            client.generate("a", SamplingParams(structured_outputs=form))
    assert client.generate("a", SamplingParams(structured_outputs=chain(100))).text == "null"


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
    with api.chat.completions.stream(parallel_tool_calls=False, **options) as stream:
        calls = [choice.message.tool_calls for choice in stream.get_final_completion().choices]
    assert {call.function.name for [call] in calls} == {"weather", "time"}
    several = client.generate(Chat(messages, TOOLS, "required"), SamplingParams(seed=1, n=8))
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
        ({"tools": TOOLS}, "set tool_choice to required"),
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
