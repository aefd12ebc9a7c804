"""Structured output, on a real server."""

import json
import re
from typing import Literal

import pydantic
import pytest

from shoal import RequestError, SamplingParams
from tests.api.examples import SEEDED
from tests.models import EOS


class Fish(pydantic.BaseModel):
    kind: Literal["cod", "herring"]
    alive: bool


def test_the_output_follows_its_schema_and_spends_nothing_on_whitespace(api):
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
    ("constraint", "pattern"),
    [
        ({"regex": "[0-9]{3}-[a-zé]{4}"}, "[0-9]{3}-[a-zé]{4}"),
        ({"choice": ['a "b"', "🐟|x"]}, r'a "b"|🐟\|x'),
        ({"grammar": 'root ::= "x" [0-9]'}, "x[0-9]"),
        ({"json": {"type": "integer", "minimum": 10, "maximum": 19}}, "1[0-9]"),
    ],
)
def test_each_constraint_on_every_interface_alone_and_in_a_batch(api, client, constraint, pattern):
    params = SamplingParams(seed=3, structured_outputs=constraint, logprobs=0)
    alone = client.generate("Hello", params)
    assert re.fullmatch(pattern, alone.text)
    assert client.generate_many(["a", "Hello", "bb"], params)[1].logprobs == alone.logprobs
    [(name, value)] = constraint.items()
    for extra in ({"structured_outputs": constraint}, {f"guided_{name}": value}):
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
    "constraint",
    [{"regex": "("}, {"grammar": "start: nothing"}, {"json": {"type": "fish"}}, {"json": {"$ref": "#/x"}}],
)
def test_a_malformed_grammar_is_refused(client, constraint):
    with pytest.raises(RequestError, match="the grammar is not valid"):
        client.generate("a", SamplingParams(structured_outputs=constraint))
    assert client.generate("a", SamplingParams(structured_outputs={"choice": "ok"})).text == "ok"


def test_a_grammar_that_would_overflow_the_stack_is_refused(client):
    def chain(length):
        links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(length)} | {str(length): {"type": "null"}}
        return {"json": {"$ref": "#/$defs/0", "$defs": links}}

    rules = "start: A0\n" + "".join(f"A{i}: A{i + 1}\n" for i in range(9000)) + 'A9000: "a"'
    for constraint in (chain(6000), {"grammar": rules}):
        with pytest.raises(RequestError, match="chained too deeply"):
            client.generate("a", SamplingParams(structured_outputs=constraint))
    assert client.generate("a", SamplingParams(structured_outputs=chain(100))).text == "null"
