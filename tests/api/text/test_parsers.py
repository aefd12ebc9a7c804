"""Reasoning and a model's own tool calls. Random weights write neither, so the workers are scripted."""

import json

import pytest

from shoal.api.results import Choice
from shoal.api.text.format_parser import FormatParser
from shoal.api.text.formats import NAMED_FORMATS
from shoal.api.text.scanner import Scanner
from tests.api.examples import TOOLS
from tests.api.scripted import chat_response
from tests.api.text.templates import model_tokenizer, respond

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Åre"}}\n</tool_call>'
CALLED = ("weather", '{"city": "Åre"}')


def test_reasoning_content_and_calls_are_separated(frontend):
    text = f"<think>\nHm < 2</think>\n\nLet me see.\n{CALL}\n{CALL}"
    assert chat_response(frontend, text, tools=TOOLS) == ("Hm < 2", "Let me see.", [CALLED] * 2, "tool_calls")
    assert chat_response(frontend, text, tools=TOOLS, parallel_tool_calls=False)[2:] == ([CALLED], "tool_calls")


def test_reasoning_that_the_template_began(frontend):
    assert chat_response(frontend, "Hm</think>Yes", chat_template_kwargs={"enable_thinking": True}) == (
        "Hm",
        "Yes",
        [],
        "stop",
    )
    assert chat_response(frontend, "Hm, and", reasoning_effort="low", max_tokens=3) == ("Hm,", "", [], "length")


@pytest.mark.parametrize("body", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_without_tools_a_call_is_only_text(frontend, body):
    assert chat_response(frontend, CALL, **body) == ("", CALL, [], "stop")


@pytest.mark.parametrize("inside", ["{oops", "[1]", '{"arguments": {}}', '{"name": "\\ud800"}'])
def test_a_malformed_call_is_kept_as_text(frontend, inside):
    text = f"So <tool_call>{inside}</tool_call> and more"
    assert chat_response(frontend, text, tools=TOOLS) == ("", text, [], "stop")


def test_a_call_cut_short_is_reported_as_length(frontend):
    assert chat_response(frontend, CALL, tools=TOOLS, max_tokens=30) == ("", CALL[:30], [], "length")
    assert chat_response(frontend, CALL * 2, tools=TOOLS, max_tokens=100)[2:] == ([CALLED], "length")


def test_a_message_to_continue_may_hold_a_malformed_call(frontend):
    messages = [{"role": "assistant", "content": "<|im_start|>assistant\n<tool_call>oops</tool_call> and"}]
    assert chat_response(frontend, " so", messages=messages, tools=TOOLS, continue_final_message=True)[1] == " so"


def tide(**properties):
    parameters = {"$defs": {"O": {"type": "object"}}, "properties": properties or {"port": {"type": "string"}}}
    return [{"type": "function", "function": {"name": "tide", "parameters": parameters}}]


def xml_call(**arguments):
    tagged = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=tide>\n{tagged}</function>\n</tool_call>"


@pytest.mark.parametrize("name", ["qwen3_coder", "qwen3_5_nothink"])
@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "    total += 1\n", "    total += 1\n"),
        ({"type": "string"}, "\n", "\n"),
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, "a\n</parameter>\n</tool_call> b", "a\n</parameter>\n</tool_call> b"),
        ({"$ref": "#/$defs/O"}, '{"a": 1}', {"a": 1}),
        ({"allOf": [{"$ref": "#/$defs/O"}]}, "{'a': [True, None]}", {"a": [True, None]}),
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"const": True}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "integer"}, "many", "many"),
        ({"type": "integer", "enum": None}, "3", 3),
        ({"$ref": "#/properties/port"}, "[1]", [1]),
    ],
)
def test_an_argument_keeps_its_whitespace_and_takes_its_schemas_type(name, schema, written, value):
    response = respond(name, xml_call(port=written), tools=tide(port=schema))
    assert response == ("", "", [("tide", json.dumps({"port": value}))], "tool_calls")


@pytest.mark.parametrize(
    "written",
    [
        '{"name": "tide", "arguments": {"port": "x </tool_call> y9"}}',
        '{"arguments":{"port":"x </tool_call> y9",},"name":"tide"}',
        json.dumps({"name": "tide", "arguments": json.dumps({"port": "x </tool_call> y9"})}),
    ],
)
def test_a_json_call_may_hold_its_closing_tag_and_be_laid_out_freely(written):
    response = respond("qwen3", f"Use `<tool_call>`.\n<tool_call>{written}</tool_call>", tools=tide())
    assert response == ("", "Use `<tool_call>`.", [("tide", '{"port": "x </tool_call> y9"}')], "tool_calls")


def test_json_without_a_tag_is_a_call_only_of_a_known_tool():
    call = '{"name": "tide", "parameters": {"port": "3"}}'
    assert respond("llama3_1", call, tools=tide(port={"type": "integer"}))[2] == [("tide", '{"port": 3}')]
    for text in (call.replace("tide", "Ada"), f"Like {call}", '{"a": 1} \n'):
        assert respond("llama3_1", text, tools=tide()) == ("", text, [], "stop")


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.tide <|constrain|>json<|message|>",
        "<|channel|>analysis to=functions.tide code<|message|>",
        " to=functions.tide<|channel|>commentary json<|message|>",
    ],
)
def test_channels_as_gpt_oss_writes_them(header):
    messages = [
        "<|channel|>analysis<|message|>Hm",
        "<|channel|>commentary<|message|>One moment.",
        header + "{}<|call|>",
    ]
    response = respond("gptoss", "<|end|><|start|>assistant".join(messages), tools=tide())
    assert response == ("Hm", "One moment.", [("tide", "{}")], "tool_calls")


def test_a_content_type_in_the_final_header_is_not_content():
    text = '<|channel|>final <|constrain|>json<|message|>{"a": 1}'
    assert respond("gptoss", text)[1] == '{"a": 1}'
    assert {respond("gptoss", text, max_tokens=limit)[1] for limit in range(1, 14)} == {""}


@pytest.mark.parametrize("name", ["kimi", "pythonic", "qwen3_coder", "gemma4", "gptoss"])
@pytest.mark.parametrize("function", ["high tide", "high tide (UTC)", "sea.tide:high"])
def test_names_and_keys_may_hold_spaces_and_punctuation(name, function):
    respond(name, "")  # skips the test if the template is not installed
    arguments = {"port name": "Brest", "files": {"a/b c.txt": [1, None]}}
    parameters = {"properties": {"port name": {"type": "string"}, "files": {"type": "object"}}}
    tools = [{"function": {"name": each, "parameters": parameters}} for each in {"high", "high tide", function}]
    text = model_tokenizer(name).chat_template.output_format.calls.write([(function, arguments)])
    assert respond(name, text, tools=tools)[2] == [(function, json.dumps(arguments))]


def test_no_part_of_a_channels_header_is_content():
    text = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes"
    for limit in range(12, 36):
        reasoning, content, _, _ = respond("gptoss", text, max_tokens=limit)
        assert reasoning == "Hm" and "Yes".startswith(content)
    assert content == "Yes"


def test_reasoning_is_parted_whatever_the_model_type():
    assert respond("deepseekv3", "Three and four.\n</think>\n\nIt is 7.")[:2] == ("Three and four.", "It is 7.")
    assert respond("mistral_medium_3_5", "[THINK]Hm[/THINK]Yes")[:2] == ("Hm", "Yes")
    assert respond("gemma4", "<|channel>thought\nHm\n<channel|>Yes")[:2] == ("Hm", "Yes")


@pytest.mark.parametrize("effort", [None, "none"])
def test_a_quoted_think_tag_is_content(effort):
    text = "Write the tag `<think>` before your notes, and </think> after."
    assert respond("qwen3", text, reasoning_effort=effort) == ("", text, [], "stop")


def test_a_message_to_continue_may_end_inside_its_reasoning(frontend):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<think>So"}]
    response = chat_response(frontend, "\nyes</think>No", messages=messages, continue_final_message=True)
    assert response[:2] == ("\nyes", "No")


def test_stop_strings_fire_only_in_content():
    text = "<think>\nThe user wants a sum.\n</think>\n\nIt is seven, the sum."
    assert respond("qwen3", text, stop=["sum", "\n\n"]) == ("The user wants a sum.", "It is seven, the ", [], "stop")
    assert respond("qwen3", text, stop="</think>") == ("The user wants a sum.\n", "", [], "stop")
    call = respond("qwen3_coder", f"So s{xml_call(port='a sum')}", tools=tide(), stop="sum")
    assert call == ("", "So s", [("tide", '{"port": "a sum"}')], "tool_calls")


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_tools_work_beside_a_response_format(frontend, choice):
    body = {"tools": TOOLS, "tool_choice": choice, "response_format": {"type": "json_object"}}
    assert chat_response(frontend, CALL, **body) == ("", "", [CALLED], "tool_calls")
    if choice == "auto":
        assert chat_response(frontend, '{"ok": true}', **body) == ("", '{"ok": true}', [], "stop")


def test_a_model_without_a_format_is_told_one_and_keeps_the_json_list_when_forced():
    assert respond("smollm2", CALL, tools=TOOLS) == ("", "", [CALLED], "tool_calls")
    listed = '[{"name": "time", "arguments": {}}, {"name": "weather", "arguments": {"ci'
    response = respond("smollm2", listed, tools=TOOLS, tool_choice="required", max_tokens=len(listed))
    assert response[2:] == ([("time", "{}")], "length")


@pytest.mark.parametrize(
    ("format_name", "opening", "repeated"),
    [
        ("hermes", "", "<tool_call>"),
        ("hermes", "a", " "),
        ("hermes", '<tool_call>{"a": "', "\\n"),
        ("hermes", "", '<tool_call>{"a": ['),
        ("qwen3_coder", "<tool_call><function=f><parameter=a>", "</parameter> "),
        ("pythonic", "[f(a=[", "1, "),
        ("harmony", "", "<|end|><|start|>assistant"),
    ],
)
def test_the_work_of_parsing_is_linear(monkeypatch, format_name, opening, repeated):
    """The work is counted as the characters that the scanner holds or reads, over all its calls."""
    work, feed, take = [], Scanner.feed, Scanner.take
    monkeypatch.setattr(Scanner, "feed", lambda self, text: (feed(self, text), work.append(len(self._text))))
    monkeypatch.setattr(Scanner, "take", lambda self, length: (work.append(length), take(self, length))[1])

    def count(repeats):
        work.clear()
        parser, choice = FormatParser(NAMED_FORMATS[format_name], {"f": {}}), Choice(0)
        for character in opening + repeated * repeats:
            parser.add(character, choice)
        parser.finish(choice)
        return sum(work)

    assert count(400) < 4.2 * count(100)
