"""Response formats in cases that only scripted workers produce on demand."""

import asyncio
import json

import pytest

from shoal.api.routes import prepare_request
from tests.api.examples import HELLO
from tests.api.scripted_model import call, thought
from tests.api.scripted_server import PORT_SCHEMA


@pytest.mark.parametrize(
    ("url", "body"),
    [
        ("/v1/completions", {"prompt": "a", "logprobs": 0}),
        ("/v1/chat/completions", {"messages": HELLO, "logprobs": True}),
    ],
)
def test_a_logprob_of_minus_infinity_is_valid_json(frontend, url, body):
    async def ask():
        return await (await prepare_request(frontend, url, body)).full_response()

    frontend.supervisor.script = "a"
    assert "-9999.0" in json.dumps(asyncio.run(ask()), allow_nan=False)


def test_choices_appear_in_order_even_if_a_later_one_begins_first(frontend):
    async def ask():
        handler = await prepare_request(frontend, "/v1/chat/completions", {"messages": HELLO, "stream": True, "n": 3})
        return [chunk["choices"][0] async for chunk in handler.stream_chunks()]

    frontend.supervisor.script = "a"
    choices = asyncio.run(ask())
    assert [(choice["index"], choice["delta"]["content"]) for choice in choices[:3]] == [(0, ""), (1, ""), (2, "a")]
    assert [choice["index"] for choice in choices if "role" in choice["delta"]] == [0, 1, 2]


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_with_include_usage_every_earlier_chunk_has_a_null_usage(scripted, path):
    def chunks(**options):
        *events, _ = scripted.post(path, stream=True, stream_options=options).text.split("\n\n")
        assert events.pop() == "data: [DONE]"
        return [json.loads(event.removeprefix("data: ")) for event in events]

    *earlier, last = chunks(include_usage=True)
    assert [chunk["usage"] for chunk in earlier] == [None] * 3 and last["usage"]["completion_tokens"] == 3
    assert not any("usage" in chunk for chunk in chunks())


def test_the_older_functions_fields_work_as_tools_do(scripted):
    path, function = "/v1/chat/completions", {"name": "tide", "parameters": PORT_SCHEMA}
    scripted.play(call("tide", port="Brest"))
    [choice] = scripted.post(path, functions=[function], function_call="auto").json()["choices"]
    message = choice["message"]
    assert (choice["finish_reason"], message["function_call"]["name"]) == ("function_call", "tide")
    assert "tool_calls" not in message
    older = [*HELLO, message, {"role": "function", "name": "tide", "content": "Low."}]
    calls = [{"id": "1", "function": message["function_call"]}]
    newer = [*HELLO, {"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "Low."}]
    expected = scripted.prompt_for(path, messages=newer, tools=[{"type": "function", "function": function}])
    assert scripted.prompt_for(path, messages=older, functions=[function]) == expected
    assert scripted.request_for(path, functions=[function], function_call={"name": "tide"}).grammar


def test_reasoning_can_be_left_out(scripted):
    scripted.play(thought("Hm."), "Hi")
    [choice] = scripted.post("/v1/chat/completions", include_reasoning=False).json()["choices"]
    assert choice["message"] == {"role": "assistant", "content": "Hi"}
