"""An OTLP receiver on loopback, for gRPC and for HTTP, made from OpenTelemetry's own protocol definitions."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from tests.processes import wait_for


@dataclass
class Span:
    name: str
    trace_id: str
    id: str
    parent_id: str
    state: str
    start: int
    end: int
    has_failed: bool
    attributes: dict
    resource: dict

    def __getitem__(self, attribute):
        return self.attributes[attribute]


def _value(value):
    content = getattr(value, value.WhichOneof("value"))
    return list(map(_value, content.values)) if value.HasField("array_value") else content


def _to_dict(attributes):
    return {each.key: _value(each.value) for each in attributes}


class Collector(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.headers, self.received_bytes = [], {}, b""
        self.answering = threading.Event()  # while it is clear, exports hang
        self.answering.set()
        self.hanging = threading.Event()

    def Export(self, request, context):
        return self.receive(request, dict(context.invocation_metadata()))

    def receive(self, request, headers):
        if not self.answering.is_set():
            self.hanging.set()
            self.answering.wait()
        self.headers = headers
        self.received_bytes += request.SerializeToString()
        for group in request.resource_spans:
            for span in (span for scope in group.scope_spans for span in scope.spans):
                ids = (span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex(), span.trace_state)
                times = (span.start_time_unix_nano, span.end_time_unix_nano)
                has_failed = span.status.code == span.status.STATUS_CODE_ERROR
                details = map(_to_dict, (span.attributes, group.resource.attributes))
                self.spans.append(Span(span.name, *ids, *times, has_failed, *details))
        return otlp.ExportTraceServiceResponse()

    def children(self, parent_id, count):
        """Wait until a span has so many children, and return them in the order of their start."""
        found = wait_for(lambda: len(all := [s for s in self.spans if s.parent_id == parent_id]) >= count and all)
        assert len(found) == count, found
        return sorted(found, key=lambda span: (span.start, span.end))


@contextmanager
def running_collector():
    """Yields a `Collector`, with its `grpc_endpoint` and its `http_endpoint`."""
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = otlp.ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            collector.receive(request, {name.lower(): value for name, value in self.headers.items()})
            self.send_response(200 if self.path == "/v1/traces" else 404)
            self.end_headers()

    grpc_server = grpc.server(ThreadPoolExecutor(4))
    otlp_grpc.add_TraceServiceServicer_to_server(collector, grpc_server)
    collector.grpc_endpoint = f"http://127.0.0.1:{grpc_server.add_insecure_port('127.0.0.1:0')}"
    grpc_server.start()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http_server:
        collector.http_endpoint = f"http://127.0.0.1:{http_server.server_port}/v1/traces"
        threading.Thread(target=http_server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield collector
        finally:
            collector.answering.set()
            http_server.shutdown()
            grpc_server.stop(None).wait()
