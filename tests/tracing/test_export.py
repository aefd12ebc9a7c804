"""The tracer's settings and its way to the collector, without a cluster."""

import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from shoal import ConfigError, SamplingParams
from shoal.config import EngineConfig
from shoal.request import Request
from shoal.tracing import export, start_tracer
from tests.tracing.collector import running_collector

PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"


@pytest.fixture
def collector(monkeypatch):
    monkeypatch.setattr(export, "_FLUSH_SECONDS", 120)  # or a busy machine could lose spans
    with running_collector() as running:
        yield running


def start(cleanup, endpoint):
    return start_tracer(cleanup, EngineConfig(model="m", otlp_traces_endpoint=endpoint))


def trace_request(tracer):
    request = Request("r", [1, 2, 3], SamplingParams(temperature=1, top_p=1), 5, [], 0)
    if span := tracer.start_request("r", [request]):
        span.end()
    return request


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_spans_are_sent_at_the_end_as_the_variables_say(collector, monkeypatch, protocol):
    monkeypatch.setenv(PROTOCOL, protocol)
    monkeypatch.setenv("OTEL_SERVICE_NAME", "mine")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_HEADERS", "tenant=fish")
    with ExitStack() as cleanup:
        trace_request(start(cleanup, collector.grpc_endpoint if protocol == "grpc" else collector.http_endpoint))
    [span] = collector.spans
    assert (span.name, span.parent_id, span["gen_ai.usage.prompt_tokens"]) == ("llm_request", "", 3)
    assert (span.resource["service.name"], collector.headers["tenant"]) == ("mine", "fish")


@pytest.mark.parametrize("variable", [("OTEL_TRACES_SAMPLER", "always_off"), ("OTEL_SDK_DISABLED", "true")])
def test_a_request_that_is_not_sampled_carries_no_context(collector, monkeypatch, variable):
    monkeypatch.setenv(*variable)
    with ExitStack() as cleanup:
        assert trace_request(start(cleanup, collector.grpc_endpoint)).trace_headers is None
    assert not collector.spans


def test_a_program_keeps_its_provider_and_its_span_is_the_parent(collector):
    before = trace.get_tracer_provider()
    with TracerProvider().get_tracer("program").start_as_current_span("own") as own:
        with ExitStack() as cleanup:
            trace_request(start(cleanup, collector.grpc_endpoint))
        assert trace.get_current_span() is own and trace.get_tracer_provider() is before
    [span] = collector.spans
    assert span.parent_id == f"{own.get_span_context().span_id:016x}"


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_dead_collector_does_not_hold_up_the_end(monkeypatch, caplog, protocol):
    monkeypatch.setenv(PROTOCOL, protocol)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_TIMEOUT", "3600")
    monkeypatch.setattr(export, "_FLUSH_SECONDS", 0.2)
    with socket.socket() as closed, ExitStack() as cleanup:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}" + "/v1/traces" * (protocol != "grpc")
        trace_request(start(cleanup, endpoint))
    assert "The last spans are dropped" in caplog.text


@pytest.mark.parametrize(
    ("endpoint", "variables", "message"),
    [
        ("http://", {}, "must name a collector"),
        ("http://127.0.0.1:port", {}, "otlp_traces_endpoint .* 'port'"),
        ("http://127.0.0.1:1/v1/traces", {}, f"set {PROTOCOL}=http/protobuf"),
        ("127.0.0.1:1", {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}, "is a whole URL"),
        ("http://127.0.0.1:1", {PROTOCOL: "http/json"}, "must be grpc or http/protobuf"),
        ("http://127.0.0.1:1", {"OTEL_BSP_MAX_QUEUE_SIZE": "-1"}, "max_queue_size"),
    ],
)
def test_a_bad_setting_is_refused(monkeypatch, endpoint, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with ExitStack() as cleanup, pytest.raises(ConfigError, match=message):
        start(cleanup, endpoint)


def test_opentelemetry_is_needed_only_when_tracing_is_on():
    program = """
import sys
sys.modules["opentelemetry"] = None
from shoal.config import EngineConfig
from shoal.tracing import start_tracer
assert start_tracer(None, EngineConfig(model="m")) is None
start_tracer(None, EngineConfig(model="m", otlp_traces_endpoint="http://127.0.0.1:1"))
"""
    last_line = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr.splitlines()[-1]
    assert last_line.startswith("shoal.errors.ConfigError: otlp_traces_endpoint needs OpenTelemetry")
    assert "otel extra" in last_line
