"""What the door measures of each request. Names and buckets are vLLM's, so that its dashboards work unchanged."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram

from shoal.api.monitoring.recent import Finished, Recent
from shoal.request import Output, Request

FINISH_REASONS = ("stop", "length", "abort", "error")

_FIRST_TOKEN_SECONDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_TOKEN_SECONDS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_REQUEST_SECONDS = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_TOKENS = (*(digit * 10**power for power in range(6) for digit in (1, 2, 5)), 10**6)


class Metrics:
    """One engine's counts. Use it from the frontend's event loop."""

    def __init__(self, model_name: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._model_name = model_name
        self.clock = clock
        self.registry = CollectorRegistry()
        self.recent = Recent()
        counter, histogram = self._counter, self._histogram

        self.prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens of the requests that were prefilled.")
        self.cached_tokens = counter("vllm:prompt_tokens_cached", "Prompt tokens that came from the cache.")
        self.generated_tokens = counter("vllm:generation_tokens", "Tokens delivered to clients.")
        self.cache_queries = counter("vllm:prefix_cache_queries", "Prompt tokens looked for in the cache.")
        self.cache_hits = counter("vllm:prefix_cache_hits", "Prompt tokens found there, in any tier.")
        self._refused = counter("shoal:requests_refused", "Requests turned away because the server was full.")
        finished = Counter(
            "vllm:request_success",
            "Requests that have ended, for any reason.",
            ("model_name", "finished_reason"),
            registry=self.registry,
        )
        self.finished = {reason: finished.labels(model_name, reason) for reason in FINISH_REASONS}

        self.first_token = histogram(
            "time_to_first_token_seconds", "From submission to the first token.", _FIRST_TOKEN_SECONDS
        )
        self.inter_token = histogram(
            "inter_token_latency_seconds", "From one delivery of tokens to the next.", _TOKEN_SECONDS
        )
        self.per_token = histogram(
            "request_time_per_output_token_seconds",
            "A request's mean time for a token after the first.",
            _TOKEN_SECONDS,
        )
        self.end_to_end = histogram("e2e_request_latency_seconds", "From submission to the end.", _REQUEST_SECONDS)
        self.queue = histogram("request_queue_time_seconds", "The wait in a worker's queue.", _REQUEST_SECONDS)
        self.prefill = histogram(
            "request_prefill_time_seconds", "The time to the first output, less the wait.", _REQUEST_SECONDS
        )
        self.decode = histogram("request_decode_time_seconds", "From the first output to the last.", _REQUEST_SECONDS)
        self.inference = histogram("request_inference_time_seconds", "Prefill and decode together.", _REQUEST_SECONDS)
        self.prompt_length = histogram("request_prompt_tokens", "Tokens in a prompt.", _TOKENS)
        self.computed_length = histogram(
            "request_prefill_kv_computed_tokens", "Tokens of a prompt that were not cached.", _TOKENS
        )
        self.answer_length = histogram("request_generation_tokens", "Tokens in an answer.", _TOKENS)
        self.longest_answer = histogram(
            "request_max_num_generation_tokens", "The same, since each choice counts as a request.", _TOKENS
        )
        self.max_tokens = histogram("request_params_max_tokens", "The most tokens that a request may make.", _TOKENS)
        self.choices = histogram("request_params_n", "The n of the call that a choice belongs to.", (1, 2, 5, 10, 20))

    def _counter(self, name: str, doc: str) -> Counter:
        return Counter(name, doc, ("model_name",), registry=self.registry).labels(self._model_name)

    def _histogram(self, name: str, doc: str, buckets: Sequence[float]) -> Histogram:
        family = Histogram(f"vllm:{name}", doc, ("model_name",), registry=self.registry, buckets=buckets)
        return family.labels(self._model_name)

    def watch(self, request: Request) -> "Watch":
        """Call it as one choice is submitted."""
        return Watch(self, request)

    def refuse(self) -> None:
        self._refused.inc()

    def summary(self) -> dict[str, Any]:
        return self.recent.summary(self.clock())


class Watch:
    """One choice, from its submission to its end."""

    __slots__ = ("_cached", "_first", "_last", "_metrics", "_queued", "_request", "_submitted", "_tokens")

    def __init__(self, metrics: Metrics, request: Request) -> None:
        self._metrics = metrics
        self._request = request
        self._submitted = self._last = metrics.clock()
        self._first: float | None = None  # when its first output came
        self._queued = 0.0
        self._tokens = self._cached = 0

    def add(self, output: Output, tokens: int) -> None:
        """`tokens` is how many of the output's were delivered."""
        metrics = self._metrics
        now = metrics.clock()
        if self._first is None and output.finish_reason != "abort":  # which is the door's word, not a worker's
            self._prefilled(output, now)
        if not tokens:
            return
        second = metrics.recent.at(now)
        if self._tokens:
            metrics.inter_token.observe(now - self._last)
            second.inter_token.add(now - self._last)
        else:
            metrics.first_token.observe(now - self._submitted)
            second.first_token.add(now - self._submitted)
        metrics.generated_tokens.inc(tokens)
        second.generated_tokens += tokens
        self._tokens += tokens
        self._last = now

    def _prefilled(self, output: Output, now: float) -> None:
        metrics, length = self._metrics, len(self._request.prompt)
        self._first = self._last = now
        self._cached = output.cached_tokens
        self._queued = min(output.queue_seconds, now - self._submitted)  # it was read off another clock
        metrics.prompt_tokens.inc(length)
        metrics.cache_queries.inc(length)
        metrics.cached_tokens.inc(self._cached)
        metrics.cache_hits.inc(self._cached)
        second = metrics.recent.at(now)
        second.prompt_tokens += length
        second.cached_tokens += self._cached

    def finish(self, reason: str) -> None:
        """Call it once, with one of FINISH_REASONS."""
        metrics, request = self._metrics, self._request
        total, length = metrics.clock() - self._submitted, len(request.prompt)
        metrics.finished[reason].inc()
        metrics.end_to_end.observe(total)
        metrics.prompt_length.observe(length)
        metrics.answer_length.observe(self._tokens)
        metrics.longest_answer.observe(self._tokens)
        metrics.max_tokens.observe(request.max_tokens)
        metrics.choices.observe(request.params.n)
        first_token_ms = None
        if self._first is not None:
            prefill, decode = self._first - self._submitted - self._queued, self._last - self._first
            metrics.queue.observe(self._queued)
            metrics.prefill.observe(prefill)
            metrics.decode.observe(decode)
            metrics.inference.observe(prefill + decode)
            metrics.computed_length.observe(length - self._cached)
            if self._tokens:
                first_token_ms = 1000 * (self._first - self._submitted)
            if self._tokens > 1:
                metrics.per_token.observe(decode / (self._tokens - 1))
        finished = Finished(request.id, reason, length, self._cached, self._tokens, first_token_ms, 1000 * total)
        metrics.recent.finished.append(finished)
