"""The request metrics, which the front end measures. Their names and buckets are vLLM's."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.metrics_core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from shoal.api.monitoring.recent import FinishedRequest, RecentStats
from shoal.request import Output, Request

FINISH_REASONS = ("stop", "length", "abort", "error")

_TTFT_BUCKETS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_ITL_BUCKETS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_REQUEST_TIME_BUCKETS = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_LENGTH_BUCKETS = (*(digit * 10**power for power in range(6) for digit in (1, 2, 5)), 10**6)


class _TokenMetrics(Collector):
    """The two series that change with each delta. They are plain numbers: Prometheus's classes take three locks."""

    def __init__(self, model_name: str) -> None:
        self.num_generated = 0
        self.itl_counts = [0] * (len(_ITL_BUCKETS) + 1)
        self.itl_sum = 0.0
        self._model_name = model_name

    def collect(self) -> Iterator[Metric]:
        generated = CounterMetricFamily("vllm:generation_tokens", "Tokens delivered to clients.", labels=["model_name"])
        generated.add_metric([self._model_name], self.num_generated)
        yield generated
        doc = "From one delivery of tokens to the next."
        itl = HistogramMetricFamily("vllm:inter_token_latency_seconds", doc, labels=["model_name"])
        bounds = map(floatToGoString, (*_ITL_BUCKETS, "inf"))
        itl.add_metric([self._model_name], list(zip(bounds, accumulate(self.itl_counts), strict=True)), self.itl_sum)
        yield itl


class Metrics:
    """One engine's Prometheus counters and histograms. Use it only from the front end's event loop."""

    def __init__(self, model_name: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._model_name = model_name
        self.clock = clock
        self.registry = CollectorRegistry()
        self.recent = RecentStats()
        counter, histogram = self._counter, self._histogram

        self.prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens of the requests that were prefilled.")
        self.cached_tokens = counter("vllm:prompt_tokens_cached", "Prompt tokens that came from the cache.")
        self.tokens = _TokenMetrics(model_name)
        self.registry.register(self.tokens)
        self.cache_queries = counter("vllm:prefix_cache_queries", "Prompt tokens looked for in the cache.")
        self.cache_hits = counter("vllm:prefix_cache_hits", "Prompt tokens found in the cache, in any tier.")
        self._refused = counter("shoal:requests_refused", "Requests refused because the server was full.")
        finished = Counter(
            "vllm:request_success",
            "Requests that have ended, for any reason.",
            ("model_name", "finished_reason"),
            registry=self.registry,
        )
        self.finished = {reason: finished.labels(model_name, reason) for reason in FINISH_REASONS}

        self.ttft = histogram("time_to_first_token_seconds", "From submission to the first token.", _TTFT_BUCKETS)
        self.tpot = histogram(
            "request_time_per_output_token_seconds",
            "A request's mean time for a token after the first.",
            _ITL_BUCKETS,
        )
        self.end_to_end = histogram("e2e_request_latency_seconds", "From submission to the end.", _REQUEST_TIME_BUCKETS)
        self.queue = histogram("request_queue_time_seconds", "The wait in a worker's queue.", _REQUEST_TIME_BUCKETS)
        self.prefill = histogram(
            "request_prefill_time_seconds", "The time to the first output, less the queue time.", _REQUEST_TIME_BUCKETS
        )
        self.decode = histogram(
            "request_decode_time_seconds", "From the first output to the last.", _REQUEST_TIME_BUCKETS
        )
        self.inference = histogram(
            "request_inference_time_seconds", "Prefill and decode together.", _REQUEST_TIME_BUCKETS
        )
        self.prompt_length = histogram("request_prompt_tokens", "Tokens in a prompt.", _LENGTH_BUCKETS)
        self.computed_length = histogram(
            "request_prefill_kv_computed_tokens", "Tokens of a prompt that were not cached.", _LENGTH_BUCKETS
        )
        self.output_length = histogram("request_generation_tokens", "Tokens that a request generated.", _LENGTH_BUCKETS)
        self.max_output_length = histogram(
            "request_max_num_generation_tokens",
            "Tokens that a request generated. A choice is a request.",
            _LENGTH_BUCKETS,
        )
        self.max_tokens = histogram(
            "request_params_max_tokens", "The most tokens that a request may generate.", _LENGTH_BUCKETS
        )
        self.choices = histogram("request_params_n", "The n of the request that made a choice.", (1, 2, 5, 10, 20))

    def _counter(self, name: str, doc: str) -> Counter:
        return Counter(name, doc, ("model_name",), registry=self.registry).labels(self._model_name)

    def _histogram(self, name: str, doc: str, buckets: Sequence[float]) -> Histogram:
        family = Histogram(f"vllm:{name}", doc, ("model_name",), registry=self.registry, buckets=buckets)
        return family.labels(self._model_name)

    def record_refusal(self) -> None:
        self._refused.inc()

    def summary(self) -> dict[str, Any]:
        """The recent statistics that the live page shows."""
        return self.recent.summary(self.clock())


class RequestMetrics:
    """Times one request, which is one choice, and records it in `metrics`. Construct it as the request is submitted."""

    __slots__ = (
        "_arrival_time",
        "_cached_tokens",
        "_first_output_time",
        "_last_output_time",
        "_metrics",
        "_num_output_tokens",
        "_queue_seconds",
        "_request",
    )

    def __init__(self, metrics: Metrics, request: Request) -> None:
        self._metrics = metrics
        self._request = request
        self._arrival_time = self._last_output_time = metrics.clock()
        self._first_output_time: float | None = None
        self._queue_seconds = 0.0
        self._num_output_tokens = self._cached_tokens = 0

    def record_output(self, output: Output, num_tokens: int) -> None:
        """Record a worker's output, of whose tokens `num_tokens` were delivered: a stop string may cut it short."""
        metrics = self._metrics
        now = metrics.clock()
        if self._first_output_time is None and output.finish_reason != "abort":  # an abort is made by the front end
            self._record_prefill(output, now)
        if not num_tokens:
            return
        second, tokens = metrics.recent.at(now), metrics.tokens
        if self._num_output_tokens:
            gap = now - self._last_output_time
            tokens.itl_counts[bisect_left(_ITL_BUCKETS, gap)] += 1
            tokens.itl_sum += gap
            second.itl.add(gap)
        else:
            metrics.ttft.observe(now - self._arrival_time)
            second.ttft.add(now - self._arrival_time)
        tokens.num_generated += num_tokens
        second.generated_tokens += num_tokens
        self._num_output_tokens += num_tokens
        self._last_output_time = now

    def _record_prefill(self, output: Output, now: float) -> None:
        metrics, length = self._metrics, len(self._request.prompt)
        self._first_output_time = self._last_output_time = now
        self._cached_tokens = output.cached_tokens
        self._queue_seconds = min(output.queue_seconds, now - self._arrival_time)  # the worker has another clock
        metrics.prompt_tokens.inc(length)
        metrics.cache_queries.inc(length)
        metrics.cached_tokens.inc(self._cached_tokens)
        metrics.cache_hits.inc(self._cached_tokens)
        second = metrics.recent.at(now)
        second.prompt_tokens += length
        second.cached_tokens += self._cached_tokens

    def record_finish(self, reason: str) -> None:
        """Record the request's end, once. `reason` is one of FINISH_REASONS."""
        metrics, request = self._metrics, self._request
        total, length = metrics.clock() - self._arrival_time, len(request.prompt)
        metrics.finished[reason].inc()
        metrics.end_to_end.observe(total)
        metrics.prompt_length.observe(length)
        metrics.output_length.observe(self._num_output_tokens)
        metrics.max_output_length.observe(self._num_output_tokens)
        metrics.max_tokens.observe(request.max_tokens)
        metrics.choices.observe(request.params.n)
        first_token_ms = None
        if self._first_output_time is not None:
            prefill = self._first_output_time - self._arrival_time - self._queue_seconds
            decode = self._last_output_time - self._first_output_time
            metrics.queue.observe(self._queue_seconds)
            metrics.prefill.observe(prefill)
            metrics.decode.observe(decode)
            metrics.inference.observe(prefill + decode)
            metrics.computed_length.observe(length - self._cached_tokens)
            if self._num_output_tokens:
                first_token_ms = 1000 * (self._first_output_time - self._arrival_time)
            if self._num_output_tokens > 1:
                metrics.tpot.observe(decode / (self._num_output_tokens - 1))
        finished = FinishedRequest(
            request.id, reason, length, self._cached_tokens, self._num_output_tokens, first_token_ms, 1000 * total
        )
        metrics.recent.finished.append(finished)
