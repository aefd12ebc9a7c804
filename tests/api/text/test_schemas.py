"""Schemas as pydantic and zod write them: what is enforced, what is left out, and what a strict request refuses."""

import enum
import json
import random
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from shoal import Chat, RequestError, StructuredOutputs
from shoal.api.text.grammar import json_call_grammar, structured_output_grammar
from tests.api.examples import TOOLS
from tests.api.text.templates import model_tokenizer, respond
from tests.api.text.test_formats import QUESTION, allows, written

BYTES = LLTokenizer("byte")


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cod(pydantic.BaseModel):
    kind: Literal["cod"]


class Eel(pydantic.BaseModel):
    kind: Literal["eel"]
    young: list["Eel"]


def row(annotation):
    return pydantic.create_model("Row", x=(annotation, ...)).model_json_schema()


def holding(schema, **more):
    return {"type": "object", "properties": {"x": schema}, "required": ["x"], "additionalProperties": False} | more


def takes(grammar, value):
    matcher, data = LLMatcher(BYTES, grammar, log_level=0), [*json.dumps(value).encode()]
    assert not matcher.is_error(), matcher.get_error()
    return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()


def sample(grammar, seed):
    """A random text of the grammar, which leans to closing what is open. It fails at a dead end."""
    matcher, data, choose = LLMatcher(BYTES, grammar, log_level=0), b"", random.Random(seed).choices
    while not matcher.is_accepting():
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:128]) if bias]
        assert allowed and not matcher.is_error(), data
        [byte] = choose(allowed, [30 if byte in b'",]}' else 1 for byte in allowed])
        matcher.consume_token(byte)
        data += bytes([byte])
    return data


UNENFORCED = [
    (row(set[Colour]), ["red"], "uniqueItems"),
    (row(Path), "/a", "format 'path'"),
    (row(pydantic.UUID4), "a", "format 'uuid4'"),
    (row(pydantic.SecretStr), "a", "format 'password'"),
    (row(bytes), "a", "format 'binary'"),
    (holding({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?\d*$"}), "1", "pattern"),
    (holding({"type": "object", "propertyNames": {"maxLength": 3}}), {"a": 1}, "propertyNames"),
    (holding({"type": "string", "not": {"const": "a"}}), "b", "not"),
    (holding({"oneOf": [{"type": "string"}, {"type": "string", "maxLength": 0}]}), "b", "oneOf"),
    (holding({"type": "object", "properties": {"a": {}, "b": {}}, "minProperties": 1}), {"a": 1}, "minProperties"),
    (holding({"type": "object", "patternProperties": {"a": {}, "b": {}}}), {"a": 1}, "patternProperties"),
]


@pytest.mark.parametrize(("schema", "value", "keyword"), UNENFORCED)
def test_a_keyword_that_cannot_be_enforced_is_left_out_or_if_strict_refused_by_name(schema, value, keyword):
    def as_tool(strict):
        tool = {"function": {"name": "f", "parameters": schema, "strict": strict}}
        return json_call_grammar(Chat([QUESTION], [tool], tool))

    for make in (as_tool, lambda strict: structured_output_grammar(StructuredOutputs(json=schema, strict=strict))):
        assert takes(make(False), {"x": value}) and not takes(make(False), {"x": 1})
        with pytest.raises(RequestError, match=f"is strict, but its .*{keyword}.* cannot be enforced"):
            make(True)


@pytest.mark.parametrize(
    "schema",
    [
        row(dict[Colour, bool]),
        row(Annotated[Cod | Eel, pydantic.Field(discriminator="kind")]),
        holding({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}}),
        holding({"type": "array", "items": {"enum": ["red", "blue"]}, "uniqueItems": True, "maxItems": 1}),
        holding({"type": "integer"}, patternProperties={"^x$": {"minimum": 0, "maximum": 9}}),
        holding({"type": "null"}, patternProperties={"^[xy]$": {"type": "null"}}),
        holding({"type": "null"}, patternProperties={"^(x|z)$": {}}, required=["x", "z"]),
        {"type": "object", "properties": {"not": {"const": 1}, "format": {"const": {"if": 1}}}, "required": ["not"]},
    ],
)
def test_these_are_enforced_in_full_and_have_no_dead_end(schema):
    grammar = structured_output_grammar(StructuredOutputs(json=schema, strict=True))
    for seed in range(6):
        jsonschema.validate(json.loads(sample(grammar, seed)), schema)


def test_a_decimal_is_accepted():
    assert takes(structured_output_grammar(StructuredOutputs(json=row(Decimal))), {"x": "1.5"})


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4", "deepseekv4_1_flash", "pythonic"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (holding({"enum": ["a", "a-b", 1]}), "a-b", "b"),
        (holding({"type": "string", "pattern": "^[a-z/]+$", "maxLength": 3}), "a/b", "abcd"),
        (holding({"type": "string", "pattern": "[0-9]"}), "a1b", "ab"),
        (holding({"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2}), [True], [True] * 3),
        (row(dict[Colour, bool]), {"red": True}, {"green": True}),
        (row(Eel), {"kind": "eel", "young": [{"kind": "eel", "young": []}]}, {"kind": "eel", "young": [1]}),
        (holding({}), {"a": [1.5, None]}, None),
    ],
)
def test_a_schema_holds_in_arguments_that_are_not_json(name, schema, good, bad):
    respond(name, "")  # skips the test if the template is not installed
    tokenizer = model_tokenizer(name)
    chat = Chat([QUESTION], [{"function": {"name": "f", "parameters": schema, "strict": True}}], "required")
    assert allows(tokenizer, chat, [], written(tokenizer, [("f", {"x": good})]))
    assert bad is None or not allows(tokenizer, chat, [], written(tokenizer, [("f", {"x": bad})]))


@pytest.mark.parametrize("name", ["nemo", "pythonic"])
@pytest.mark.parametrize("schema", [{"$ref": "#/nowhere"}, {"type": "fish"}, {"required": 1, "type": "object"}])
def test_a_malformed_schema_is_blamed_on_its_tool(name, schema):
    tools = [*TOOLS, {"function": {"name": "broken", "parameters": holding(schema)}}]
    with pytest.raises(RequestError, match="the parameters of the tool 'broken'"):
        respond(name, "", tools=tools, tool_choice="required")
    assert respond(name, "Hi", tools=tools)[1] == "Hi"  # on auto, it is only shown to the model


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_allowed_tools_can_be_called(mode):
    tokenizer = model_tokenizer("kimi")
    chat = Chat([QUESTION], TOOLS, {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": TOOLS[1:]}})
    outputs = (written(tokenizer, [("time", {})]), written(tokenizer, [("weather", {"city": "Oslo"})]), [*b"Hi"])
    assert [allows(tokenizer, chat, [], tokens) for tokens in outputs] == [True, False, mode == "auto"]


def test_an_argument_takes_only_the_definitions_that_it_refers_to():
    """With all of them in each argument's rule, this grammar would exceed the limit on its size."""
    definitions = {f"D{i}": {"const": i, "description": "d" * 400} for i in range(30)}
    parameters = {"$defs": definitions, "properties": {key: {"$ref": f"#/$defs/{key}"} for key in definitions}}
    tokenizer = model_tokenizer("pythonic")
    chat = Chat([QUESTION], [{"function": {"name": "f", "parameters": parameters}}], "required")
    outputs = (written(tokenizer, [("f", {"D7": value})]) for value in (7, 8))
    assert [allows(tokenizer, chat, [], tokens) for tokens in outputs] == [True, False]
