"""The HTTP server's own work: its small routes, and clients that disconnect or stop reading."""

import asyncio
import json
import socket
from itertools import count
from unittest.mock import AsyncMock

import httpx
import pytest

from shoal import Chat
from shoal.api.routes import HANDLERS
from shoal.api.server.admission import Admission
from shoal.api.server.http_body import parse_json
from shoal.api.server.http_middleware import PacingMiddleware
from shoal.api.server.http_responses import send_response
from shoal.config import ServerConfig
from tests.api.examples import ENDLESS, HELLO, assert_aborted_by
from tests.models import BOS
from tests.processes import total, wait_for


def test_tokenize_and_detokenize_agree_over_http_and_grpc(server, client):
    def post(path, **body):
        return httpx.post(server.url + path, json=body).json()

    assert post("/tokenize", prompt="é") == {
        "count": 3,
        "tokens": [BOS, 195, 169],
        "token_strs": None,
        "max_model_len": 2048,
    }
    assert post("/tokenize", prompt="a", add_special_tokens=False, return_token_strs=True)["token_strs"] == ["a"]
    assert post("/tokenize", messages=HELLO)["tokens"] == client.tokenize(HELLO)
    without = client.tokenize(Chat(HELLO, add_generation_prompt=False))
    assert post("/tokenize", messages=HELLO, add_generation_prompt=False)["tokens"] == without
    assert client.tokenize(Chat(HELLO, continue_final_message=True)) == without[:-1] == [BOS, *b"user: Hello"]
    assert post("/detokenize", tokens=[BOS, 195, 169])["prompt"] == client.detokenize([BOS, 195, 169]) == "<s>é"
    assert "token id 259" in post("/detokenize", tokens=[259])["error"]["message"]


def test_models_health_and_status(api, server, client):
    assert [(model.id, model.max_model_len) for model in api.models.list()] == [("tiny", 2048)]
    assert httpx.get(f"{server.url}/health").status_code == 200
    status = httpx.get(f"{server.url}/status").json()
    [worker], [over_grpc] = status["workers"], client.status()["workers"]
    assert (worker["rank"], worker["state"], worker["kernels"], worker["exact"]) == (0, "ready", "cpu", True)
    assert (worker.keys(), worker["cache"]) == (over_grpc.keys(), over_grpc["cache"])
    assert {worker["pid"], status["controller"]["pid"]} < {process.pid for process in server.descendants()}


@pytest.mark.parametrize("stream", [True, False])
def test_disconnecting_aborts(server, client, stream):
    def disconnect():
        body = json.dumps({"prompt": "Hello", "stream": stream} | ENDLESS)
        head = (
            f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        )
        with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
            connection.sendall(f"{head}\r\n\r\n{body}".encode())
            wait_for(lambda: total(client, "running"))

    assert_aborted_by(client, disconnect)


def test_a_client_that_never_reads_loses_its_request(frontend):
    admission, sent = Admission(frontend, ServerConfig(reader_timeout=0.1)), []

    async def send(message):
        sent.append(admission.idle.is_set())
        if len(sent) > 1:
            await asyncio.Future()

    frontend.supervisor.script = "abc"
    asyncio.run(send_response(admission, HANDLERS["/v1/completions"](frontend, {"prompt": "a", "stream": True}), send))
    assert sent == [False, False] and admission.idle.is_set()


def test_the_status_has_the_same_keys_over_http_as_over_grpc(server, client):
    def keys(value):
        if isinstance(value, list):
            return list(map(keys, value))
        return {str(key): keys(each) for key, each in value.items()} if isinstance(value, dict) else None

    assert keys(httpx.get(f"{server.url}/status").json()) == keys(client.status())


def test_a_burst_is_let_in_slowly_only_while_connections_wait_to_be_accepted():
    async def iterations_for_a_burst(listener):
        pacing = PacingMiddleware(AsyncMock(), listener)
        burst = asyncio.gather(*(pacing({"type": "http", "path": "/v1/completions"}, None, None) for _ in range(160)))
        for iterations in count():
            if burst.done():
                return iterations
            await asyncio.sleep(0)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert 10 <= asyncio.run(iterations_for_a_burst(listener)) <= 40
        with socket.create_connection(listener.getsockname()):
            assert asyncio.run(iterations_for_a_burst(listener)) >= 4 * 160


@pytest.mark.parametrize("text", ['{"a": [1, -0, 1.5e3, 123456789012345678901234567890]}', '["\\ud800"]', "[1e999]"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_is_read_as_the_standard_library_reads_it(text, encoding):
    assert parse_json(bytearray(text, encoding)) == json.loads(text)
