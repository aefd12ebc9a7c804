"""The tracer, which starts the spans of calls, requests and attempts."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import SpanKind, TracerProvider
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from shoal.request import Request
from shoal.tracing.spans import AttemptSpans, CallSpan, RequestSpan

_PROPAGATOR = TraceContextTextMapPropagator()


class Tracer:
    """Starts spans for one engine. A request that is not sampled gets none, and then costs nothing further."""

    def __init__(self, provider: TracerProvider, model_name: str) -> None:
        self._tracer = provider.get_tracer("shoal")
        self._model_name = model_name

    @contextmanager
    def serve_call(self, name: str, headers: Mapping[str, str], attributes: Mapping[str, str]) -> Iterator[CallSpan]:
        """The span of an HTTP or gRPC call, which continues the trace in its `headers`, and is current meanwhile."""
        span = self._tracer.start_span(name, _PROPAGATOR.extract(headers, Context()), SpanKind.SERVER, attributes)
        with trace.use_span(span, end_on_exit=True, record_exception=False, set_status_on_exception=False):
            yield CallSpan(span)

    def start_request(self, request_id: str, requests: Sequence[Request]) -> RequestSpan | None:
        """Start the span of a prompt's choices, or of an embedding's inputs, and give each of them its context.

        Its parent is the current span: that of the call or, under `Engine`, the program's own.
        """
        span = self._tracer.start_span("llm_request")
        if not span.is_recording():
            return None
        headers: dict[str, str] = {}
        _PROPAGATOR.inject(headers, trace.set_span_in_context(span))
        for request in requests:
            request.trace_headers = headers
        return RequestSpan(span, request_id, requests[0].params.model or self._model_name, requests)

    def start_attempt(self, request: Request) -> AttemptSpans:
        """Start the spans of a traced request's next attempt, as it begins to wait for the router."""
        return AttemptSpans(self._tracer, _PROPAGATOR.extract(request.trace_headers or {}, Context()), request)
