"""Bodies drawn from the server's own OpenAPI schema, and then damaged, beside a healthy stream."""

import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis_jsonschema import from_schema

from shoal import SamplingParams
from tests.api.examples import HELLO, TOOLS

ODD = st.sampled_from([float("nan"), float("inf"), -1, 0, 1, 2, 1e-4, 2**63, -(2**70), "", "\ud800", "\0", True])
JUNK = st.recursive(
    ODD | st.none() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["type", "function", "name", "role", "content", "json", "1", "\ud800"]), inner
        )
    ),
    max_leaves=5,
)
CALL = {"id": "1", "type": "function", "function": {"name": "time", "arguments": "{}"}}
VALID = {
    "/v1/completions": {"prompt": ["a", "b"], "max_tokens": 2, "response_format": {"type": "json_object"}},
    "/v1/chat/completions": {
        "messages": [*HELLO, {"role": "assistant", "content": [{"type": "text", "text": "a"}], "tool_calls": [CALL]}],
        "tools": TOOLS,
        "tool_choice": "required",
        "max_tokens": 2,
    },
    "/v1/responses": {
        "input": [*HELLO, {"type": "function_call", "call_id": "1", **CALL["function"]}],
        "tools": [{"type": "namespace", "name": "a", "tools": [{"type": "custom", "name": "b"}]}],
        "max_output_tokens": 2,
    },
    "/v1/messages": {
        "messages": [*HELLO, {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "time"}]}],
        "tools": [{"name": "time", "input_schema": {"type": "object"}}],
        "max_tokens": 2,
    },
    "/tokenize": {"messages": HELLO},
    "/detokenize": {"tokens": [1, 2]},
}


def damage(data, value):
    """Put junk at one place within the value."""
    if not isinstance(value, dict | list) or not value or not data.draw(st.integers(0, 4)):
        return data.draw(JUNK)
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy = value.copy()
    copy[key] = damage(data, value[key])
    return copy


@pytest.mark.slow
def test_no_body_gives_500_or_disturbs_a_stream(server, client):
    document = httpx.get(f"{server.url}/openapi.json").json()
    fields = {}
    for path in VALID:
        name = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
        properties = document["components"]["schemas"][name.rpartition("/")[2]]["properties"]
        fields[path] = {k: from_schema(v | {"components": document["components"]}) for k, v in properties.items()}
    statuses, done = Counter(), threading.Event()

    @settings(
        max_examples=800,
        deadline=None,
        derandomize=True,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def fuzz(data):
        path = data.draw(st.sampled_from([*VALID, *list(VALID)[:4]]))
        body = VALID[path].copy()
        for name in data.draw(st.lists(st.sampled_from(list(fields[path])), max_size=3)):
            body[name] = data.draw(fields[path][name] | ODD | JUNK)
        for name in {"max_tokens", "max_output_tokens"} & VALID[path].keys():
            if body[name] is None or (path in ("/v1/responses", "/v1/messages") and type(body[name]) is int):
                body[name] = 2  # only to keep it quick
        if not data.draw(st.integers(0, 2)):
            body = damage(data, body)
        response = http.post(path, content=json.dumps(body), headers={"content-type": "application/json"})
        assert response.status_code in (200, 400, 404), response.text
        assert "server_error" not in response.text
        assert response.status_code == 200 or response.json()["error"]["message"]
        statuses[path, response.status_code] += 1

    params = SamplingParams(max_tokens=300, seed=1, ignore_eos=True, logprobs=0)
    expected = client.generate("Hello", params).logprobs

    def stream_meanwhile():
        answers = []
        while not done.is_set():
            answers.append([score for delta in client.stream("Hello", params) for score in delta.logprobs])
        return answers

    with httpx.Client(base_url=server.url, timeout=60) as http, ThreadPoolExecutor(1) as thread:
        streams = thread.submit(stream_meanwhile)
        try:
            fuzz()
        finally:
            done.set()
    assert streams.result() == [expected] * max(1, len(streams.result()))
    assert all(statuses[path, status] > 2 for path in VALID for status in (200, 400)), statuses
    assert "Traceback" not in server.log
