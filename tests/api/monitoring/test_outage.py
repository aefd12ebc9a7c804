"""What traces, gRPC health and the live page show while a server loses its only worker, and while it shuts down."""

import os
import re
import secrets
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from playwright.sync_api import expect

from shoal import Client
from shoal.api.proto import inference_pb2 as pb
from tests.api.monitoring.browser import needs_browser, running_browser
from tests.cluster.supervision.injected.sitecustomize import HELD_AT, HOLD_START
from tests.cluster.supervision.streams import holding, with_faults, workers
from tests.processes import Server, wait_for
from tests.tracing.collector import running_collector

pytestmark = pytest.mark.slow

PROMPT = "A private prompt"
TOKENS = HELD_AT + 10
HEALTH_NAMES = ("", "shoal.v1.Inference")
SERVING, NOT_SERVING = health_pb2.HealthCheckResponse.SERVING, health_pb2.HealthCheckResponse.NOT_SERVING


@pytest.fixture(scope="module")
def collector():
    with running_collector() as running:
        yield running


@pytest.fixture(scope="module")
def server(tiny, collector, tmp_path_factory):
    hold_start = tmp_path_factory.mktemp("outage") / "hold"
    env = with_faults() | {HOLD_START: str(hold_start), "OTEL_BSP_SCHEDULE_DELAY": "50"}
    env["OTEL_EXPORTER_OTLP_TRACES_TIMEOUT"] = "3600"
    flags = ["--served-model-name", "tiny", "--worker-timeout", 600, "--drain-timeout", 600]
    flags += ["--api-server-count", 1]  # so the request tracker is in another process than the front end
    with Server(tiny, *flags, "--otlp-traces-endpoint", collector.grpc_endpoint, env=env) as running:
        running.hold_start = hold_start
        yield running


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address) as opened:
        yield opened


def new_trace(flags="01"):
    """(The trace's id, the caller's span id, the header that names them)."""
    trace_id, span_id = secrets.token_hex(16), secrets.token_hex(8)
    return trace_id, span_id, {"traceparent": f"00-{trace_id}-{span_id}-{flags}"}


def complete(server, headers=None, **fields):
    body = {"prompt": PROMPT, "max_tokens": TOKENS, "ignore_eos": True} | fields
    return httpx.post(f"{server.url}/v1/completions", json=body, headers=headers, timeout=None)


@contextmanager
def held_request(server, headers=None):
    """Keep a request in mid-answer during the context, and yield its worker's status. Afterwards it must finish."""
    body = {"prompt": PROMPT, "max_tokens": TOKENS, "ignore_eos": True, "return_token_ids": True, "stream": True}
    tokens = []

    def read(salt):
        url, fields = f"{server.url}/v1/completions", body | {"cache_salt": salt}
        with httpx.stream("POST", url, json=fields, headers=headers, timeout=None) as response:
            for line in response.iter_lines():
                for ids in re.findall(r'"token_ids":\[([\d,]+)\]', line):
                    tokens.extend(ids.split(","))

    with ThreadPoolExecutor(1) as thread, holding() as salt:
        reading = thread.submit(read, salt)
        wait_for(lambda: len(tokens) == HELD_AT)
        with Client(server.address) as client:
            worker = workers(client)[0]
        yield worker
    reading.result()
    assert len(tokens) == TOKENS


@contextmanager
def outage(server, worker):
    """Kill a worker, and keep its replacement from starting during the context."""
    server.hold_start.touch()
    try:
        os.kill(worker["pid"], signal.SIGKILL)
        yield
    finally:
        server.hold_start.unlink()


def watch_health(channel):
    """A function that waits for each Watch's next status, and returns it if Check agrees."""
    stub, requests = (
        health_pb2_grpc.HealthStub(channel),
        [health_pb2.HealthCheckRequest(service=n) for n in HEALTH_NAMES],
    )
    watches = [stub.Watch(request, timeout=300) for request in requests]

    def next_status():
        [status] = {answer.status for answer in (*map(next, watches), *map(stub.Check, requests))}
        return status

    return next_status


def test_one_trace_shows_a_failover_and_health_follows(server, collector, channel):
    trace_id, caller_id, headers = new_trace()
    next_health = watch_health(channel)
    with held_request(server, headers | {"tracestate": "vendor=1", "x-request-id": "mine"}) as killed:
        assert next_health() == SERVING
        with outage(server, killed):
            assert next_health() == NOT_SERVING
        assert next_health() == SERVING

    [call] = collector.children(caller_id, 1)
    assert (call.name, call["http.response.status_code"]) == ("POST /v1/completions", 200)
    assert (call["shoal.request_id"], call.resource["service.name"]) == ("mine", "shoal")
    [request] = collector.children(call.id, 1)
    expected = {"request.id": "cmpl-mine", "response.model": "tiny", "response.finish_reasons": ["length"]}
    expected |= {"usage.prompt_tokens": len(PROMPT) + 1, "usage.completion_tokens": TOKENS}
    assert {key: request[f"gen_ai.{key}"] for key in expected} == expected
    assert 0 < request["gen_ai.latency.time_to_first_token"] < request["gen_ai.latency.e2e"]

    _, lost, waiting, resumed = attempts = collector.children(request.id, 4)
    assert [span.name for span in attempts] == ["route", "worker"] * 2
    keys = ("shoal.worker.epoch", "shoal.outcome", "shoal.resumed_tokens", "gen_ai.usage.completion_tokens")
    assert [lost[key] for key in keys] == [killed["epoch"], "worker_lost", 0, HELD_AT]
    assert [resumed[key] for key in keys] == [killed["epoch"] + 1, "length", HELD_AT, TOKENS - HELD_AT]
    assert lost.end <= waiting.start < waiting.end <= resumed.start
    assert [span.name for span in collector.children(lost.id, 3)] == ["queue", "prefill", "decode"]
    spans = [span for span in collector.spans if span.trace_id == trace_id]
    assert [span for span in spans if span.has_failed] == [lost]
    assert {span.state for span in spans} == {"vendor=1"}
    assert PROMPT.encode() not in collector.received_bytes


def test_grpc_calls_choices_and_embeddings_are_traced(server, collector, channel):
    path = "/shoal.v1.Inference/Generate"
    generate = channel.unary_stream(path, pb.GenerateRequest.SerializeToString, pb.GenerateResponse.FromString)

    def call_with(**params):
        _, caller_id, headers = new_trace()
        request = pb.GenerateRequest(text=PROMPT, params=pb.SamplingParams(ignore_eos=True, **params))
        return generate(request, metadata=list(headers.items())), lambda: collector.children(caller_id, 1)[0]

    stream, span_of_call = call_with(n=2, max_tokens=3)
    list(stream)
    call = span_of_call()
    assert (call.name, call["rpc.response.status_code"]) == (path[1:], "OK")
    assert call["shoal.request_id"] == dict(stream.trailing_metadata())["x-request-id"]
    [request] = collector.children(call.id, 1)
    assert (request["gen_ai.request.n"], request["gen_ai.usage.completion_tokens"]) == (2, 6)
    attempts = {(span.name, span["gen_ai.request.id"][-2:]) for span in collector.children(request.id, 4)}
    assert attempts == {(name, choice) for name in ("route", "worker") for choice in ("/0", "/1")}

    _, span_of_call = call_with(max_tokens=10**6)
    assert (span_of_call()["rpc.response.status_code"], span_of_call().has_failed) == ("INVALID_ARGUMENT", False)

    with holding() as salt:
        stream, span_of_call = call_with(max_tokens=TOKENS, cache_salt=salt)
        next(stream)
        stream.cancel()
        assert span_of_call()["rpc.response.status_code"] == "CANCELLED"
        [request] = collector.children(span_of_call().id, 1)
        assert request["gen_ai.response.finish_reasons"] == ["abort"]
        assert collector.children(request.id, 2)[1]["shoal.outcome"] == "withdrawn"

    _, caller_id, headers = new_trace()
    assert httpx.post(f"{server.url}/v1/embeddings", json={"input": [PROMPT, "b"]}, headers=headers).is_success
    [request] = collector.children(collector.children(caller_id, 1)[0].id, 1)
    assert (request["gen_ai.usage.num_sequences"], request["gen_ai.usage.prompt_tokens"]) == (2, len(PROMPT) + 3)
    assert [span.name for span in collector.children(request.id, 4)].count("worker") == 2


def test_the_callers_sampling_flag_holds_and_a_bad_header_starts_a_trace(server, collector):
    unsampled_id, _, headers = new_trace(flags="00")
    assert complete(server, headers).is_success
    assert complete(server, {"traceparent": "nonsense", "x-request-id": "refused"}, model=PROMPT).status_code == 404
    assert complete(server, {"x-request-id": "root"}).is_success

    def call_named(name):
        return wait_for(lambda: [span for span in collector.spans if span.attributes.get("shoal.request_id") == name])

    [refused], [root] = call_named("refused"), call_named("root")
    assert (refused["http.response.status_code"], refused.has_failed, refused.parent_id) == (404, False, "")
    collector.children(collector.children(root.id, 1)[0].id, 2)  # so any spans of the earlier calls have come
    assert unsampled_id not in {span.trace_id for span in collector.spans}
    assert PROMPT.encode() not in collector.received_bytes


@needs_browser
def test_the_page_shows_a_frozen_worker_and_an_outage(server):
    with running_browser() as browser:
        page = browser.new_page()
        page.goto(server.url)
        badge, failure = page.locator(".worker .badge"), page.locator('.worker [data-text="failure"]')
        with held_request(server) as worker:
            expect(badge).to_have_text("ready")
            os.kill(worker["pid"], signal.SIGSTOP)
            expect(badge).to_have_text("not answering")
            expect(page.locator("header")).to_contain_text("0 of 1 worker ready · 1 open request")
            expect(page.locator("#problem")).to_have_text("No worker answers. 1 request is waiting.")
            before = time.time()
            with outage(server, worker):
                expect(page.locator("#problem")).to_have_text("Not ready: no worker is ready. 1 request is waiting.")
                expect(failure).to_have_class("alert")
                expect(failure).to_have_text(re.compile(r"^Last failed at \d+:\d\d:\d\d.*: its process or its node"))
                assert before <= httpx.get(f"{server.url}/status").json()["workers"][0]["last_failure_time"]
            expect(page.locator("#link")).to_have_text("live")
            expect(failure).to_have_class("note")
            expect(page.locator(".worker")).to_contain_text(f"{worker['restarts'] + 1} restart")


def test_a_hung_collector_delays_neither_requests_nor_shutdown(server, collector, channel):
    """It ends the server, so it comes last."""
    collector.answering.clear()
    assert complete(server).is_success
    assert collector.hanging.wait(120)
    next_health = watch_health(channel)
    assert next_health() == SERVING
    with held_request(server):
        server.process.send_signal(signal.SIGTERM)
        assert next_health() == NOT_SERVING
        assert httpx.get(f"{server.url}/live/state").json()["why_not_ready"] == "this server is shutting down"
    assert server.process.wait(120) == 0
    assert "The last spans are dropped" in server.log and "Traceback" not in server.log
