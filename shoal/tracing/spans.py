"""The spans of a request and of its attempts. The attributes under `gen_ai` have vLLM's names, and are in seconds."""

import time
from collections.abc import Sequence

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, StatusCode

from shoal.request import Output, Request

_NS = 10**9  # in a second


def _mark_failed(span: Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)


class CallSpan:
    """The span of an HTTP or gRPC call."""

    def __init__(self, span: Span) -> None:
        self._span = span

    def record_http(self, method: str, route: str | None, status: int | None) -> None:
        """`route` is None if none matched, and `status` if the client left before the response began."""
        if route:
            self._span.update_name(f"{method} {route}")
            self._span.set_attribute("http.route", route)
        if status:
            self._span.set_attribute("http.response.status_code", status)
            if status >= 500:
                _mark_failed(self._span, str(status))

    def record_grpc(self, code: str) -> None:
        """`code` is the name of the call's status code."""
        self._span.set_attribute("rpc.response.status_code", code)
        if code in ("UNKNOWN", "INTERNAL", "UNAVAILABLE"):  # the others blame the caller
            _mark_failed(self._span, code)


class _Progress:
    """When outputs came, in nanoseconds since 1970, and how many tokens they had."""

    def __init__(self) -> None:
        self.start = self.scheduled = self.last_output = time.time_ns()
        self.first_output: int | None = None
        self.num_tokens = self.cached_tokens = 0

    def record(self, output: Output, num_tokens: int) -> None:
        self.last_output = now = time.time_ns()
        self.num_tokens += num_tokens
        if self.first_output is None:
            self.first_output, self.cached_tokens = now, output.cached_tokens
            self.scheduled = min(self.start + round(output.queue_seconds * _NS), now)  # the worker has another clock


class RequestSpan:
    """The span `llm_request`, of all the choices of a prompt or all the inputs of an embedding."""

    def __init__(self, span: Span, request_id: str, model: str, requests: Sequence[Request]) -> None:
        self._span = span
        self._progress = _Progress()
        self._finish_reasons: list[str] = []
        first = requests[0]
        prompts = requests if first.pooled else [first]
        span.set_attributes(
            {
                "gen_ai.request.id": request_id,
                "gen_ai.response.model": model,
                "gen_ai.usage.num_sequences": len(requests),
                "gen_ai.usage.prompt_tokens": sum(len(request.prompt) for request in prompts),
            }
        )
        if not first.pooled:
            span.set_attributes(
                {
                    "gen_ai.request.n": first.params.n,
                    "gen_ai.request.max_tokens": first.max_tokens,
                    "gen_ai.request.temperature": float(first.params.temperature),
                    "gen_ai.request.top_p": float(first.params.top_p),
                }
            )

    def record_output(self, output: Output, num_tokens: int, finish_reason: str | None) -> None:
        """Record an output of any choice, of whose tokens `num_tokens` were delivered."""
        if finish_reason:
            self._finish_reasons.append(finish_reason)
        if output.finish_reason != "abort":  # an abort does not come from a worker
            self._progress.record(output, num_tokens)

    def record_error(self, error: Exception) -> None:
        _mark_failed(self._span, type(error).__name__)

    def end(self) -> None:
        progress, now = self._progress, time.time_ns()
        latencies = {"e2e": now - progress.start}
        if progress.first_output is not None:
            latencies["time_in_queue"] = progress.scheduled - progress.start
            latencies["time_to_first_token"] = progress.first_output - progress.start
            latencies["time_in_model_prefill"] = progress.first_output - progress.scheduled
            latencies["time_in_model_decode"] = progress.last_output - progress.first_output
            latencies["time_in_model_inference"] = progress.last_output - progress.scheduled
        self._span.set_attributes({f"gen_ai.latency.{name}": ns / _NS for name, ns in latencies.items()})
        self._span.set_attribute("gen_ai.usage.completion_tokens", progress.num_tokens)
        self._span.set_attribute("gen_ai.response.finish_reasons", self._finish_reasons)
        self._span.end(now)


class AttemptSpans:
    """The spans of one attempt: `route` until it is submitted to a worker, and then `worker`, with its phases."""

    def __init__(self, tracer: trace.Tracer, parent: Context, request: Request) -> None:
        self._tracer = tracer
        self._parent = parent
        self._attributes: dict[str, str | int] = {
            "gen_ai.request.id": request.id,
            "shoal.resumed_tokens": len(request.generated),
        }
        self._span = tracer.start_span("route", parent, attributes=self._attributes)
        self._progress: _Progress | None = None  # None until it has a worker
        self._outcome = "withdrawn"

    def record_dispatch(self, rank: int, epoch: int, kv_source_rank: int | None) -> None:
        """Record that the attempt goes to this worker, which may pull its prefix from another."""
        self._attributes |= {"shoal.worker.rank": rank, "shoal.worker.epoch": epoch}
        if kv_source_rank is not None:
            self._attributes["shoal.kv_source.rank"] = kv_source_rank
        self._span.set_attributes(self._attributes)
        self._span.end()
        self._span = self._tracer.start_span("worker", self._parent, attributes=self._attributes)
        self._progress = _Progress()

    def record_output(self, output: Output) -> None:
        self._outcome = output.finish_reason or self._outcome
        if output.error:
            _mark_failed(self._span, self._outcome)
        elif self._progress:
            self._progress.record(output, len(output.tokens))

    def record_lost_worker(self) -> None:
        self._outcome = "worker_lost"
        _mark_failed(self._span, self._outcome)

    def end(self) -> None:
        span, progress = self._span, self._progress
        span.set_attribute("shoal.outcome", self._outcome)
        if progress and progress.first_output is not None:
            span.set_attribute("gen_ai.usage.completion_tokens", progress.num_tokens)
            span.set_attribute("shoal.cached_tokens", progress.cached_tokens)
            parent = trace.set_span_in_context(span, self._parent)
            for name, start, end in (
                ("queue", progress.start, progress.scheduled),
                ("prefill", progress.scheduled, progress.first_output),
                ("decode", progress.first_output, progress.last_output),
            ):
                if end > start:
                    self._tracer.start_span(name, parent, start_time=start).end(end)
        span.end()
