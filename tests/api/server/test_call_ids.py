"""X-Request-Id, over HTTP and gRPC."""

import re

import grpc
import httpx
import pytest

from shoal.api.proto import inference_pb2 as pb
from tests.api.scripted_server import BODIES

ID = "<b>%s {0}\"'&"
NEW_ID = re.compile("[0-9a-f]{32}")
TOO_LONG = "x" * 129


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_the_header_names_the_request_and_comes_back(scripted, path, stream):
    response = scripted.http.post(path, json=BODIES[path] | {"stream": stream}, headers={"X-Request-Id": ID})
    assert response.status_code == 200
    assert response.headers.get_list("x-request-id") == response.headers.get_list("request-id") == [ID]
    assert re.fullmatch(f"[a-z]+[-_]{re.escape(ID.replace(' ', '_'))}", scripted.requests[-1].id)


def test_a_body_keeps_its_own_id_and_a_call_without_one_gets_its_answers(scripted):
    body = BODIES["/v1/completions"]
    both = scripted.http.post("/v1/completions", json=body | {"request_id": "own"}, headers={"X-Request-Id": ID})
    assert (both.json()["id"], both.headers["x-request-id"]) == ("cmpl-own", ID)
    neither = scripted.http.post("/v1/completions", json=body)
    assert neither.headers.get_list("x-request-id") == [neither.json()["id"]]


@pytest.mark.parametrize(
    ("method", "path", "options", "status"),
    [
        ("GET", "/", {}, 200),
        ("POST", "/tokenize", {"json": {"prompt": "a"}}, 200),
        ("POST", "/v1/messages", {"json": []}, 400),
        ("GET", "/v1/models", {"headers": {"x-api-key": "wrong"}}, 401),
        ("GET", "/nowhere", {}, 404),
        ("GET", "/tokenize", {}, 405),
        ("POST", "/v1/completions", {"content": " " * 70_000}, 413),
        ("POST", "/detokenize", {"json": {"tokens": [1]}}, 500),
    ],
)
def test_every_response_has_an_id(scripted, monkeypatch, method, path, options, status):
    def call(**headers):
        headers |= options.get("headers", {}) | {"connection": "close"}  # as the server does after a 500
        response = scripted.http.request(method, path, **options | {"headers": headers})
        assert response.status_code == status
        return response.headers["x-request-id"]

    monkeypatch.setattr(scripted.frontend, "detokenize", None)  # so that calling it is a fault of the server
    assert call(**{"x-request-id": ID}) == ID
    assert NEW_ID.fullmatch(first := call()) and first != call(**{"x-request-id": ""})


@pytest.mark.parametrize("invalid", [TOO_LONG, "café".encode(), "a\tb"])
def test_a_call_with_an_invalid_id_is_served_under_a_new_one(scripted, invalid):
    response = scripted.http.post("/v1/completions", json=BODIES["/v1/completions"], headers={"x-request-id": invalid})
    assert NEW_ID.fullmatch(returned := response.headers["x-request-id"])
    assert response.json()["id"] == f"cmpl-{returned}"


def test_grpc_returns_the_id_and_two_calls_may_share_one(server, client):
    def start(text="Hello", max_tokens=50, metadata=(("x-request-id", ID),)):
        request = pb.GenerateRequest(text=text, params=pb.SamplingParams(max_tokens=max_tokens, ignore_eos=True))
        return generate(request, metadata=metadata)

    def outcome(call):
        try:
            list(call)
        except grpc.RpcError as error:
            assert error is call
        return call.code(), dict(call.trailing_metadata())["x-request-id"]

    with grpc.insecure_channel(server.address) as channel:
        generate = channel.unary_stream(
            "/shoal.v1.Inference/Generate", pb.GenerateRequest.SerializeToString, pb.GenerateResponse.FromString
        )
        assert list(map(outcome, [start(), start()])) == [(grpc.StatusCode.OK, ID)] * 2
        finished = httpx.get(f"{server.url}/live/state").json()["recent"]["finished"]
        assert [request["id"] for request in finished[:2]] == [ID] * 2
        assert outcome(start(max_tokens=10**6)) == (grpc.StatusCode.INVALID_ARGUMENT, ID)
        assert NEW_ID.fullmatch(outcome(start(metadata=()))[1])
        code, returned = outcome(start(metadata=[("x-request-id", TOO_LONG)]))
        assert code == grpc.StatusCode.OK and NEW_ID.fullmatch(returned)
