"""/v1/responses with scripted workers. Every response and event is validated against the official client's types."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.api.scripted_model import call, thought
from tests.api.scripted_server import KEY, PORT_SCHEMA

PATH = "/v1/responses"
EVENT = TypeAdapter(ResponseStreamEvent)
TIDE = {"type": "function", "name": "tide", "parameters": PORT_SCHEMA}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "x"'}}
HARBOUR = {"type": "namespace", "name": "mcp__harbour", "description": "Harbour tools.", "tools": [TIDE]}


def without_ids(output):
    return [{key: value for key, value in item.items() if key not in ("id", "call_id")} for item in output]


def respond(scripted, **body):
    """The response. A stream must end with the same one, and its events must add up to it."""
    whole, events = scripted.post(PATH, **body).json(), scripted.events(PATH, **body)
    Response.model_validate(whole, strict=True)
    for number, event in enumerate(events):
        assert EVENT.validate_python(event, strict=True).sequence_number == number
    assert [events[0]["type"], events[-1]["type"]] == ["response.created", f"response.{whole['status']}"]
    final = events[-1]["response"]
    assert (without_ids(final["output"]), final["usage"]) == (without_ids(whole["output"]), whole["usage"])
    for index, item in enumerate(final["output"]):
        added, *middle, done = (event for event in events if event.get("output_index") == index)
        assert (added["type"], added["item"]["status"]) == ("response.output_item.added", "in_progress")
        if item["type"] == "tool_search_call":  # it has no events for its content
            assert (middle, done["item"]) == ([], item)
            continue
        assert {added["item"]["id"], *(event["item_id"] for event in middle)} == {item["id"]}
        content = item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
        assert ("".join(event.get("delta", "") for event in middle), done["item"]) == (content, item)
    return whole


def test_reasoning_text_and_calls_become_items(scripted):
    scripted.play(thought("Two ports."), "Asking.", call("tide", port="Brest"), "\n", call("tide", port="Åre"))
    response = respond(scripted, tools=[TIDE], model="alias")
    reasoning, message, *calls = response["output"]
    assert [item["content"][0]["text"].strip() for item in (reasoning, message)] == ["Two ports.", "Asking."]
    assert [json.loads(item["arguments"])["port"] for item in calls] == ["Brest", "Åre"]
    assert len({item["call_id"] for item in calls}) == 2
    usage = response["usage"]
    assert (response["model"], usage["input_tokens"]) == ("alias", len(scripted.requests[0].prompt))
    assert len("Two ports.") <= usage["output_tokens_details"]["reasoning_tokens"] < usage["output_tokens"]


def test_namespace_and_custom_tools_are_flattened_restored_and_read_back(scripted):
    text = '*** Begin\n+  a "line"\n'
    scripted.play(call("mcp__harbour__tide", port="Brest"), "\n", call("patch", input=text))
    tools = [HARBOUR, PATCH, {"type": "web_search"}]
    function, custom = output = respond(scripted, tools=tools)["output"]
    assert (function["type"], function["namespace"], function["name"]) == ("function_call", "mcp__harbour", "tide")
    assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "patch", text)
    results = [{"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "ok"} for item in output]
    prompt = scripted.prompt_for(PATH, tools=tools, input=[{"role": "user", "content": "Hello"}, *output, *results])
    assert call("mcp__harbour__tide", port="Brest") + call("patch", input=text) in prompt
    assert "Harbour tools." in prompt and "lark grammar" in prompt and "web_search" not in prompt


def test_tools_that_the_clients_search_finds_can_be_called(scripted):
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    tools = [search, {"type": "namespace", "name": "functions", "description": "", "tools": [PATCH]}]
    scripted.play(call("tool_search", query="tides"))
    [asked] = respond(scripted, tools=tools)["output"]
    assert (asked["type"], asked["execution"], asked["arguments"]) == ("tool_search_call", "client", {"query": "tides"})
    found = {"type": "tool_search_output", "call_id": asked["call_id"], "tools": [HARBOUR]}
    items = [
        {"type": "agent_message", "content": [{"type": "input_text", "text": "Tide?"}]},
        asked,
        found,
        asked,
        found,
    ]
    scripted.play(call("mcp__harbour__tide", port="Brest"), call("patch", input="x"))
    output = respond(scripted, tools=tools, input=items)["output"]
    assert [(item["namespace"], item["name"]) for item in output] == [("mcp__harbour", "tide"), ("functions", "patch")]
    prompt = scripted.prompt_for(PATH, tools=tools, input=items)
    assert "user:\nTide?" in prompt and "Tools found: mcp__harbour__tide" in prompt


def test_what_codex_sends_is_the_same_prompt_as_a_chat(scripted):
    items = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "No network."}]},
        {"role": "user", "content": "Tide?"},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Ask."}]},
        {"type": "message", "role": "assistant", "content": []},
        {"type": "function_call", "call_id": "c1", "name": "tide", "arguments": '{"port": "Bre'},
        {"type": "function_call_output", "call_id": "c1", "output": [{"type": "input_text", "text": "Unreadable."}]},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "opaque"},
        {"type": "web_search_call", "status": "completed"},
        {"role": "developer", "content": "Be brief."},
    ]
    hints = {"include": ["reasoning.encrypted_content"], "client_metadata": {"a": "b"}, "prompt_cache_key": "k"}
    hints |= {"store": False, "reasoning": {"summary": "auto"}, "text": {"verbosity": "low"}}
    old_call = {"id": "c1", "function": {"name": "tide", "arguments": '{"port": "Bre'}}
    messages = [
        {"role": "system", "content": "You code."},
        {"role": "developer", "content": "No network."},
        {"role": "user", "content": "Tide?"},
        {"role": "assistant", "reasoning": "Ask.", "tool_calls": [old_call]},
        {"role": "tool", "tool_call_id": "c1", "content": "Unreadable."},
        {"role": "developer", "content": "Be brief."},
    ]
    tools = [{"type": "function", "function": {"name": "tide", "parameters": PORT_SCHEMA}}]
    expected = scripted.prompt_for("/v1/chat/completions", messages=messages, tools=tools)
    assert scripted.prompt_for(PATH, instructions="You code.", input=items, tools=[TIDE], **hints) == expected
    declared = {"type": "additional_tools", "role": "developer", "tools": [TIDE]}
    assert scripted.prompt_for(PATH, instructions="You code.", input=[declared, *items]) == expected
    assert scripted.post(PATH, tools=[], tool_choice="auto").status_code == 200


@pytest.mark.parametrize(
    ("choice", "forced"),
    [
        ("required", {"port", "input"}),
        ({"type": "custom", "name": "patch"}, {"input"}),
        ({"type": "function", "name": "tide", "namespace": "mcp__harbour"}, {"port"}),
        ({"type": "allowed_tools", "mode": "required", "tools": [HARBOUR]}, {"port"}),
        ("none", set()),
    ],
)
def test_the_tool_choice_shapes_the_grammar(scripted, choice, forced):
    grammar = scripted.request_for(PATH, tools=[HARBOUR, PATCH], tool_choice=choice).grammar or ""
    assert {argument for argument in ("port", "input") if argument in grammar} == forced


def test_settings_reach_the_worker(scripted):
    text = {"format": {"type": "json_schema", "name": "row", "schema": PORT_SCHEMA, "strict": True}}
    params = scripted.request_for(PATH, text=text, temperature=0.5, max_output_tokens=7, seed=3, cache_salt="A").params
    assert (params.temperature, params.max_tokens, params.seed, params.cache_salt) == (0.5, 7, 3, "A")
    assert (json.loads(params.structured_outputs.json), params.structured_outputs.strict) == (PORT_SCHEMA, True)
    assert scripted.prompt_for(PATH, reasoning={"effort": "none"}).endswith("</think>\n\n")


def test_an_answer_that_is_cut_off_is_incomplete(scripted):
    scripted.play("A long answer")
    response = respond(scripted, max_output_tokens=6)
    [message] = response["output"]
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert (message["status"], message["content"][0]["text"]) == ("incomplete", "A long")


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long_has_the_code_that_clients_compact_on(scripted, stream):
    api = openai.OpenAI(base_url=f"{scripted.url}/v1", api_key=KEY)
    with api, pytest.raises(openai.BadRequestError, match="exceeds the context window") as refusal:
        api.responses.create(model="tiny", input="a" * 5000, stream=stream)
    assert (refusal.value.code, scripted.requests) == ("context_length_exceeded", [])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"input": None}, "input: Field required"),
        ({"input": []}, "input must be text"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input.0.message.content.0.type"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"input": [{"type": "function_call", "name": "tide"}]}, "input.0.function_call.call_id"),
        ({"previous_response_id": "resp_1"}, "previous_response_id is not supported"),
        ({"background": True}, "background is not supported"),
        ({"include": ["message.output_text.logprobs"]}, "message.output_text.logprobs is not supported"),
        ({"n": 2}, "n is not supported"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"instrutions": "a"}, "did you mean instructions?"),
        ({"reasoning": {"efort": "low"}}, "did you mean effort?"),
        ({"tools": [HARBOUR, TIDE | {"name": "mcp__harbour__tide"}]}, "two different tools"),
        ({"tools": [{"type": "file_search"}]}, "file_search"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"tools": [TIDE], "tool_choice": {"type": "function", "name": "other"}}, "not among the tools"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format needs a schema"),
        ({"metadata": {"a": "\ud800"}}, "metadata must hold only text in valid Unicode"),
    ],
)
def test_a_bad_body_gets_400_and_reaches_no_worker(scripted, body, message):
    response = scripted.post(PATH, stream=True, **body)
    error = response.json()["error"]
    assert (response.status_code, error["type"], scripted.requests) == (400, "invalid_request_error", [])
    assert message in error["message"]
