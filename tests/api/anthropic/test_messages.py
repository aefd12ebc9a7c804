"""/v1/messages with scripted workers. Every message and event is validated against the official client's types."""

import json

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.api.examples import HELLO
from tests.api.scripted_model import call, thought
from tests.api.scripted_server import BODIES, KEY, PORT_SCHEMA

PATH = "/v1/messages"
EVENT = TypeAdapter(RawMessageStreamEvent)
TIDE = {"name": "tide", "input_schema": PORT_SCHEMA}


def text(content):
    return {"type": "text", "text": content, "cache_control": {"type": "ephemeral"}}


def respond(scripted, **body):
    """The message. The official client must gather the same one from a stream."""
    whole = Message.model_validate(scripted.post(PATH, **body).json(), strict=True)
    types = [EVENT.validate_python(event, strict=True).type for event in scripted.events(PATH, **body)]
    assert (types[0], types[-2:]) == ("message_start", ["message_delta", "message_stop"])
    assert types.count("content_block_start") == types.count("content_block_stop") == len(whole.content)
    api = anthropic.Anthropic(base_url=scripted.url, api_key=KEY)
    with api, api.messages.stream(model="tiny", **BODIES[PATH] | body) as stream:
        streamed = stream.get_final_message()
    ids = {"id": True, "content": {"__all__": {"id"}}}
    assert streamed.model_dump(exclude=ids, exclude_none=True) == whole.model_dump(exclude=ids, exclude_none=True)
    return whole


def test_reasoning_text_and_calls_become_blocks(scripted):
    scripted.play(thought("Two ports."), "Asking.", call("tide", port="Brest"), "\n", call("tide", port="Åre"))
    message = respond(scripted, tools=[TIDE], thinking={"type": "adaptive"})
    thinking, said, *calls = message.content
    assert (thinking.thinking.strip(), said.text.strip(), message.stop_reason) == ("Two ports.", "Asking.", "tool_use")
    assert [(block.name, block.input["port"]) for block in calls] == [("tide", "Brest"), ("tide", "Åre")]
    assert thinking.signature and message.usage.input_tokens == len(scripted.requests[0].prompt)


def test_whitespace_around_calls_makes_no_text_block(scripted):
    scripted.play(" ", call("tide", port="Brest"), " \n", call("tide", port="Cork"), " ")
    assert [block.type for block in respond(scripted, tools=[TIDE]).content] == ["tool_use", "tool_use"]


@pytest.mark.parametrize(
    ("script", "body", "expected"),
    [
        ("One, two", {}, (["One, two"], "end_turn", None)),
        ("One, two", {"max_tokens": 3}, (["One"], "max_tokens", None)),
        ("One, two", {"stop_sequences": ["two", ","]}, (["One"], "stop_sequence", ",")),
        ("", {}, ([], "end_turn", None)),
    ],
)
def test_stop_reasons(scripted, script, body, expected):
    scripted.play(script)
    message = respond(scripted, **body)
    assert ([block.text for block in message.content], message.stop_reason, message.stop_sequence) == expected


def test_what_claude_code_sends_is_the_same_prompt_as_a_chat(scripted):
    calls = [{"type": "tool_use", "id": f"toolu_{port}", "name": "tide", "input": {"port": port}} for port in "ab"]
    results = [
        {"type": "tool_result", "tool_use_id": "toolu_a", "content": [text("Low.")]},
        {"type": "tool_result", "tool_use_id": "toolu_b", "content": "No such port.", "is_error": True},
    ]
    thinking = [{"type": "redacted_thinking", "data": "x"}, {"type": "thinking", "thinking": "Ask.", "signature": "x"}]
    body = {
        "system": [text("You code."), text("No network.")],
        "messages": [
            {"role": "user", "content": [text("Tide?")]},
            {"role": "system", "content": "Old news.", "clear_at": "next_user_message"},
            {"role": "assistant", "content": [*thinking, text("Asking."), *calls]},
            {"role": "user", "content": [text("Go on."), *results]},
            {"role": "system", "content": [text("Be brief.")], "clear_at": "next_user_message"},
        ],
        "tools": [TIDE | {"defer_loading": True, "cache_control": {"type": "ephemeral"}}],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "a"},
    }
    old_calls = [{"id": each["id"], "function": {"name": "tide", "arguments": each["input"]}} for each in calls]
    messages = [
        {"role": "system", "content": "You code.\nNo network."},
        {"role": "user", "content": "Tide?"},
        {"role": "assistant", "reasoning": "Ask.", "content": "Asking.", "tool_calls": old_calls},
        {"role": "tool", "tool_call_id": "toolu_a", "content": "Low."},
        {"role": "tool", "tool_call_id": "toolu_b", "content": "Error: No such port."},
        {"role": "user", "content": "Go on."},
        {"role": "system", "content": "Be brief."},
    ]
    tools = [{"type": "function", "function": {"name": "tide", "parameters": PORT_SCHEMA}}]
    expected = scripted.request_for("/v1/chat/completions", messages=messages, tools=tools).prompt
    assert scripted.request_for(PATH, **body).prompt == expected
    assert scripted.post(f"{PATH}/count_tokens?beta=true", **body).json() == {"input_tokens": len(expected)}


def test_the_billing_header_is_no_part_of_the_prompt(scripted):
    header = "x-anthropic-billing-header: cc_version=2.1.1.a1b; cch=5e7f1;"
    expected = scripted.prompt_for(PATH, system="You code.")
    for system in ([text(header), text("You code.")], f"{header}\nYou code."):
        assert scripted.prompt_for(PATH, system=system) == expected
    assert scripted.prompt_for(PATH, system=[text(header)]) == scripted.prompt_for(PATH)


def test_documents_and_search_results_are_text(scripted):
    document = {"type": "document", "title": "Tides", "source": {"type": "text", "data": "Low."}}
    result = {"type": "search_result", "title": "Ports", "source": "atlas", "content": [text("Brest.")]}
    prompt = scripted.prompt_for(PATH, messages=[{"role": "user", "content": [document, result]}])
    assert "Tides\nLow.\nPorts\natlas\nBrest." in prompt


def test_a_system_message_may_change_the_tools_and_the_effort(scripted):
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TIDE | {"name": "wind"}}}
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "tide"}}
    changes = [{"role": "system", "content": [added, removed]}, {"role": "system", "output_config": {"effort": "none"}}]
    prompt = scripted.prompt_for(PATH, messages=[*HELLO, *changes], tools=[TIDE], output_config={"effort": "high"})
    assert '"name": "wind"' in prompt and prompt.endswith("</think>\n\n")
    assert "The tool wind is now available.\nThe tool tide is no longer available." in prompt


def test_a_last_assistant_message_is_continued(scripted):
    def prompt(content):
        return scripted.prompt_for(PATH, messages=[*HELLO, {"role": "assistant", "content": content}])

    assert prompt("It is") == scripted.prompt_for(PATH) + "It is" == prompt("") + "It is"


def test_settings_reach_the_worker(scripted):
    output_config = {"format": {"type": "json_schema", "schema": PORT_SCHEMA}}
    params = scripted.request_for(PATH, output_config=output_config, temperature=0.5, top_k=4, cache_salt="A").params
    assert (params.temperature, params.top_k, params.cache_salt) == (0.5, 4, "A")
    assert json.loads(params.structured_outputs.json) == PORT_SCHEMA
    assert scripted.prompt_for(PATH, thinking={"type": "disabled"}).endswith("</think>\n\n")
    for choice, is_forced in (
        ({"type": "any"}, True),
        ({"type": "tool", "name": "tide"}, True),
        ({"type": "none"}, False),
    ):
        assert bool(scripted.request_for(PATH, tools=[TIDE], tool_choice=choice).grammar) == is_forced


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long_has_the_words_that_clients_compact_on(scripted, stream):
    messages = [{"role": "user", "content": "a" * 5000}]
    count = scripted.post(f"{PATH}/count_tokens", messages=messages).json()["input_tokens"]
    response = scripted.post(PATH, messages=messages, stream=stream)
    error = {"type": "invalid_request_error", "message": f"prompt is too long: {count} tokens > 4095 maximum"}
    assert (response.status_code, response.json()) == (400, {"type": "error", "error": error})


def test_a_beta_may_add_fields_but_not_misspell_them(scripted, caplog):
    def post(**body):
        return scripted.http.post(PATH, json=BODIES[PATH] | body, headers={"anthropic-beta": "next-month"})

    assert scripted.post(PATH, brand_new={}).status_code == 400
    assert post(brand_new={}).status_code == 200 and "'brand_new', which is ignored" in caplog.text
    assert "did you mean temperature?" in post(temprature=0).text
    assert "mcp_servers is not supported" in post(mcp_servers=[{"name": "a"}]).text


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages.0.content: Field required"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages.0.content.0: Input tag 'image'"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, "tool_use_id"),
        ({"messages": [{"role": "user", "content": [{"type": "thinking"}]}]}, "does not belong in a user message"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "valid Unicode"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0.type"),
        ({"tools": [TIDE], "tool_choice": {"type": "tool"}}, "tool_choice needs the name"),
        ({"stop_sequences": [""]}, "stop_sequences.0"),
        ({"stop_sequence": ["a"]}, "did you mean stop_sequences?"),
        ({"thread": {"type": "create"}}, "thread is not supported"),
    ],
)
def test_a_bad_body_gets_400_and_reaches_no_worker(scripted, body, message):
    response = scripted.post(PATH, stream=True, **body)
    assert (response.status_code, response.json()["type"], scripted.requests) == (400, "error", [])
    assert message in response.json()["error"]["message"]
