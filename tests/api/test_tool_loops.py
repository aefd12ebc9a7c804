"""The official clients each finish a two-turn tool loop on a real server, with the second turn from the cache."""

import json

import anthropic
import httpx
import openai
import pytest

from tests.api.scripted_model import call, save_scripted_model, thought
from tests.api.scripted_server import KEY, PORT_SCHEMA
from tests.processes import Server

pytestmark = pytest.mark.slow

QUESTION, RESULT, ANSWER = "When is high water at Brest?", "High water at 12:40", "At twenty to one."
SCRIPT = {QUESTION: [thought("The table has it."), call("tide", port="Brest")], RESULT: [ANSWER]}
TIDE = {"name": "tide", "description": "Look up a tide.", "parameters": PORT_SCHEMA}


@pytest.fixture(scope="module")
def agent_server(tmp_path_factory):
    model = save_scripted_model(tmp_path_factory.mktemp("agent"), SCRIPT)
    names = ("--served-model-name", "large", "--served-model-name", "small")
    with Server(model, *names, "--api-key", KEY, "--kv-max-tokens", 16384) as running:
        yield running


@pytest.fixture
def options(request):
    """A salt of the test's own, so that its first turn finds nothing in the cache."""
    return {"model": "small", "extra_body": {"cache_salt": request.node.name}}


@pytest.mark.parametrize("stream", [False, True])
def test_responses(agent_server, options, stream):
    def respond(items):
        arguments = options | {"input": items, "tools": [{"type": "function", **TIDE}], "instructions": "Be brief."}
        if not stream:
            return api.responses.create(**arguments)
        with api.responses.stream(**arguments) as events:
            return events.get_final_response()

    with openai.OpenAI(base_url=f"{agent_server.url}/v1", api_key=KEY) as api:
        first = respond(history := [{"role": "user", "content": QUESTION}])
        reasoning, asked = first.output
        assert (reasoning.type, asked.name, json.loads(asked.arguments)) == ("reasoning", "tide", {"port": "Brest"})
        result = {"type": "function_call_output", "call_id": asked.call_id, "output": RESULT}
        second = respond([*history, *first.output, result])
    assert (second.output_text, first.usage.input_tokens_details.cached_tokens) == (ANSWER, 0)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_messages(agent_server, options, stream):
    def respond(messages):
        system = [f"x-anthropic-billing-header: cch={len(messages)};", "Be brief."]
        arguments = options | {"messages": messages, "max_tokens": 16_000}
        arguments |= {"tools": [{"name": "tide", "input_schema": PORT_SCHEMA}]}
        arguments |= {"system": [{"type": "text", "text": text} for text in system]}
        if not stream:
            return api.messages.create(**arguments)
        with api.messages.stream(**arguments) as events:
            return events.get_final_message()

    with anthropic.Anthropic(base_url=agent_server.url, api_key=KEY) as api:
        first = respond(history := [{"role": "user", "content": QUESTION}])
        thinking, asked = first.content
        assert (thinking.type, asked.name, asked.input) == ("thinking", "tide", {"port": "Brest"})
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": asked.id, "content": RESULT}]}
        second = respond([*history, {"role": "assistant", "content": first.content}, result])
    assert (first.stop_reason, first.usage.cache_read_input_tokens) == ("tool_use", 0)
    assert (second.stop_reason, [block.text for block in second.content]) == ("end_turn", [ANSWER])
    assert second.usage.cache_read_input_tokens >= first.usage.input_tokens > second.usage.input_tokens


def test_chat_completions(agent_server, options):
    options["tools"] = [{"type": "function", "function": TIDE}]
    with openai.OpenAI(base_url=f"{agent_server.url}/v1", api_key=KEY) as api:
        first = api.chat.completions.create(messages=(history := [{"role": "user", "content": QUESTION}]), **options)
        message = first.choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": RESULT}
        second = api.chat.completions.create(messages=[*history, message, result], **options)
    assert second.choices[0].message.content == ANSWER
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


def test_the_metrics_count_every_api(agent_server):
    def finished():
        lines = http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith("vllm:request_success_total"))

    with httpx.Client(base_url=agent_server.url, headers={"x-api-key": KEY}) as http:
        before = finished()
        http.post("/v1/responses", json={"input": QUESTION})
        http.post("/v1/messages", json={"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 9})
        assert finished() == before + 2
