"""What the HTTP server does alike for every API, each in its own format: keys, errors, keep-alives and origins."""

import asyncio
import itertools
from types import SimpleNamespace

import httpx
import pytest

from shoal.api.server import http_responses
from shoal.errors import EngineError
from shoal.request import Output
from tests.api.examples import HELLO
from tests.api.scripted_server import BODIES, KEY, ORIGIN, named_events
from tests.models import EOS
from tests.processes import wait_for

AGENT_PATHS = ("/v1/responses", "/v1/messages")
ERRORS = {  # by status: OpenAI's type, the Responses API's code, and Anthropic's type
    401: ("authentication_error", "invalid_api_key", "authentication_error"),
    404: ("invalid_request_error", "model_not_found", "not_found_error"),
    413: ("invalid_request_error", None, "request_too_large"),
    429: ("rate_limit_error", "rate_limit_exceeded", "rate_limit_error"),
    503: ("server_error", "server_error", "overloaded_error"),
}


@pytest.fixture
def silent(scripted, monkeypatch):
    """The requests of workers that say nothing, as in a long prefill, until a request's `send` is called."""
    held = []

    def submit(request, receiver):
        loop = asyncio.get_running_loop()
        held.append(SimpleNamespace(open=True, send=lambda output: loop.call_soon_threadsafe(receiver, output)))
        return held[-1]

    monkeypatch.setattr(scripted.frontend.supervisor, "submit", submit)
    return held


def stream(scripted, path):
    return scripted.http.stream("POST", path, json=BODIES[path] | {"stream": True})


@pytest.mark.parametrize("path", [*BODIES, "/v1/messages/count_tokens"])
def test_each_api_has_its_own_errors(scripted, silent, monkeypatch, path):
    body = BODIES.get(path, {"messages": HELLO})
    responses = [
        scripted.http.post(path, json=body, headers={"x-api-key": "wrong"}),
        scripted.post(path, **body, model="other"),
        scripted.post(path, **body, user="a" * 70_000),
    ]
    with stream(scripted, "/v1/completions"):
        responses.append(scripted.post(path, **body))
    monkeypatch.setattr(scripted.admission, "draining", True)
    responses.append(scripted.post(path, **body))
    for response, (status, (kind, code, anthropic_kind)) in zip(responses, ERRORS.items(), strict=True):
        error = response.json()["error"]
        assert response.status_code == status and error["message"]
        if path.startswith("/v1/messages"):
            assert (response.json()["type"], error["type"]) == ("error", anthropic_kind)
        else:
            assert (error["type"], error["code"]) == (kind, code if path == "/v1/responses" else status)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"x-api-key": KEY}, 200),
        ({"authorization": f"Bearer {KEY}"}, 200),
        ({"authorization": f"Bearer {KEY}", "x-api-key": "left over"}, 200),
        ({"x-api-key": ""}, 401),
        ({}, 401),
    ],
)
def test_the_key_may_be_in_either_header(scripted, headers, status):
    assert httpx.post(f"{scripted.url}/v1/messages", json=BODIES["/v1/messages"], headers=headers).status_code == status


@pytest.mark.parametrize(("path", "keep_alive"), [("/v1/responses", "response.in_progress"), ("/v1/messages", "ping")])
def test_a_silent_stream_is_kept_alive(scripted, silent, monkeypatch, path, keep_alive):
    monkeypatch.setattr(http_responses, "_KEEP_ALIVE_SECONDS", 0.01)
    with stream(scripted, path) as response:
        events = named_events(response)
        early = list(itertools.islice(events, 5))
        assert [event["type"] for event in early[1:]] == [keep_alive] * 4
        silent[0].send(Output("", 0, [*b"Hi", EOS], cached_tokens=9, finish_reason="stop"))
        late = list(events)
    if path == "/v1/messages":
        assert [event["type"] for event in early + late].count("message_start") == 1
        usage, prompt_tokens = late[-2]["usage"], early[0]["message"]["usage"]["input_tokens"]
        assert (usage["cache_read_input_tokens"], usage["input_tokens"]) == (9, prompt_tokens - 9)
    else:
        assert [event["sequence_number"] for event in early + late] == list(range(len(early + late)))
        assert late[-1]["response"]["usage"]["input_tokens_details"]["cached_tokens"] == 9


@pytest.mark.parametrize("path", AGENT_PATHS)
def test_a_failure_ends_a_stream_with_the_apis_own_event(scripted, silent, path):
    with stream(scripted, path) as response:
        wait_for(lambda: silent)[0].send(EngineError("the engine has stopped"))
        *_, last = named_events(response)
    if path == "/v1/messages":
        assert last == {"type": "error", "error": {"type": "overloaded_error", "message": "the engine has stopped"}}
    else:
        assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "server_error")


@pytest.mark.parametrize("path", AGENT_PATHS)
def test_disconnecting_aborts(scripted, silent, path):
    with stream(scripted, path):
        [request] = wait_for(lambda: silent)
    wait_for(lambda: not request.open)


@pytest.mark.parametrize("asked", [32_000, 2**40])
@pytest.mark.parametrize(("path", "name"), [("/v1/responses", "max_output_tokens"), ("/v1/messages", "max_tokens")])
def test_an_oversized_max_tokens_is_clamped(scripted, path, name, asked):
    request = scripted.request_for(path, **{name: asked})
    assert len(request.prompt) + request.max_tokens == scripted.frontend.max_model_len


@pytest.mark.parametrize("body", [{"prompt": "a" * 5000}, {"prompt": "a", "max_tokens": 5000}])
def test_the_older_routes_keep_their_integer_code_for_a_long_prompt(scripted, body):
    error = scripted.post("/v1/completions", **body).json()["error"]
    assert error["code"] == 400 and "context_length_exceeded" in error["message"]
    assert error["message"].startswith("This model's maximum context length is 4096 tokens.")


def test_every_name_of_the_model_is_served(scripted):
    assert [model["id"] for model in scripted.http.get("/v1/models").json()["data"]] == ["tiny", "alias"]
    assert scripted.http.get("/v1/models/alias").json()["id"] == "alias"
    assert {scripted.post(path, model="alias").json()["model"] for path in BODIES} == {"alias"}


def test_only_allowed_origins_may_call_from_a_browser(scripted):
    def preflight(origin):
        asks = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key, content-type"}
        return httpx.options(f"{scripted.url}/v1/messages", headers=asks | {"origin": origin})

    assert (preflight(ORIGIN).status_code, preflight(ORIGIN).headers["access-control-allow-origin"]) == (200, ORIGIN)
    assert "access-control-allow-origin" not in preflight("https://other.example").headers
    refused = httpx.get(f"{scripted.url}/v1/models", headers={"origin": ORIGIN})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, ORIGIN)
