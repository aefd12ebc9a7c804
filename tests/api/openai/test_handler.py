"""Response formats in cases that only scripted workers produce on demand."""

import asyncio
import json

import pytest

from shoal.api.openai import prepare_request
from tests.api.examples import HELLO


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
