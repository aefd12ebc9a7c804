"""A running prompt: its choices' requests go to the cluster, and their outputs come back as one stream of deltas."""

import asyncio
import logging
import uuid
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from shoal.api.monitoring.metrics import Metrics, RequestMetrics
from shoal.api.output_processor import OutputProcessor
from shoal.api.prompt_logprobs import SharedPromptLogprobs
from shoal.api.results import Choice, Usage
from shoal.cluster.supervision.tracker_protocols import Tracker
from shoal.errors import GenerationError, ShoalError
from shoal.request import Output

if TYPE_CHECKING:
    from shoal.tracing.spans import RequestSpan

_log = logging.getLogger("shoal")
_MAX_UNREAD_TOKENS = 256  # for each choice


class RequestStream:
    """The `n` choices of one prompt. Iterating `deltas` submits them, and closing that generator aborts them.

    It applies backpressure: when the reader falls too far behind, the requests pause until it has caught up.
    """

    def __init__(
        self, tracker: Tracker, metrics: Metrics, choices: Sequence[OutputProcessor], span: "RequestSpan | None" = None
    ) -> None:
        self.prompt_token_ids = choices[0].request.prompt
        self.weight_version = tracker.weight_version  # that of the latest token of any choice
        self.weight_versions: list[dict[int, str]] = [{} for _ in choices]  # by choice, as in `Choice`
        self._last_versions: list[str | None] = [None] * len(choices)
        self._tracker = tracker
        self._metrics = metrics
        self._span = span
        self.choices = choices
        self._unfinished: dict[int, tuple[object, RequestMetrics]] = {}  # by choice index
        self._queue: deque[Choice | ShoalError] = deque()
        self._filled: asyncio.Future[None] | None = None  # awaited by the reader of an empty queue
        self._unread_tokens = 0  # in the queue, where a delta may hold any number
        self._paused = False
        self._prompt_logprobs = (
            SharedPromptLogprobs() if choices[0].request.params.prompt_logprobs is not None else None
        )

    @property
    def usage(self) -> Usage:
        """The token counts so far."""
        return Usage(
            prompt_tokens=len(self.prompt_token_ids),
            completion_tokens=sum(choice.num_output_tokens for choice in self.choices),
            cached_tokens=min(choice.cached_tokens for choice in self.choices),
            moved_tokens=max(choice.moved_tokens for choice in self.choices),
        )

    async def deltas(self) -> AsyncGenerator[Choice]:
        """Submit the requests, and yield all choices' deltas as they come. The last delta has the usage."""
        try:
            parent_id = uuid.uuid4().hex if len(self.choices) > 1 else None
            for index, choice in enumerate(self.choices):
                choice.request.parent_id = choice.request.parent_id or parent_id
                tracked = self._tracker.submit(choice.request, partial(self._on_output, index))
                self._unfinished[index] = tracked, RequestMetrics(self._metrics, choice.request)
            loop = asyncio.get_running_loop()
            while True:
                if self._paused and not self._queue:
                    self._paused = False
                    for tracked, _ in self._unfinished.values():
                        self._tracker.resume(tracked)
                if not self._queue:
                    self._filled = loop.create_future()
                    await self._filled
                delta = self._queue.popleft()
                if isinstance(delta, ShoalError):
                    raise delta
                self._unread_tokens -= len(delta.token_ids)
                yield delta
                if delta.usage:
                    return
        finally:
            self.abort()
            if self._span:
                self._span.end()

    def abort(self) -> None:
        """End every unfinished choice, with the finish reason "abort"."""
        for index in list(self._unfinished):
            choice = self.choices[index]
            last = Output(choice.request.id, choice.num_output_tokens, [], choice.cached_tokens, finish_reason="abort")
            self._on_output(index, last)

    def _on_output(self, index: int, output: Output | ShoalError) -> None:
        tracked, request_metrics = self._unfinished[index]
        if isinstance(output, ShoalError):
            return self._fail(index, output)
        try:
            delta = self.choices[index].process(output)
        except Exception as error:  # it must not reach the caller, which delivers every request's outputs
            _log.exception("Request %r failed", self.choices[index].request.id)
            return self._fail(index, GenerationError(f"its tokens could not be read: {type(error).__name__}"))
        if (version := output.weight_version) == self.weight_version == self._last_versions[index]:
            delta.weight_version = version
        else:
            self._name_weights(delta, version or self.weight_version)
        request_metrics.record_output(output, len(delta.token_ids))
        if self._span:
            self._span.record_output(output, len(delta.token_ids), delta.finish_reason)
        if delta.finish_reason:
            self._tracker.abort(tracked)  # the worker does not know of stop strings
            del self._unfinished[index]
            request_metrics.record_finish("stop" if delta.finish_reason == "tool_calls" else delta.finish_reason)
        if not self._unfinished:
            delta.usage = self.usage
        for ready in self._prompt_logprobs.add(delta) if self._prompt_logprobs else (delta,):
            self._put(ready)

    def _put(self, delta: Choice) -> None:
        self._enqueue(delta)
        # This delta is counted afterwards, since the reader has had no chance to read it.
        if self._unread_tokens > _MAX_UNREAD_TOKENS * len(self.choices):
            self._paused = True
            for each, _ in self._unfinished.values():
                self._tracker.pause(each)
        self._unread_tokens += len(delta.token_ids)

    def _enqueue(self, item: Choice | ShoalError) -> None:
        """As `asyncio.Queue.put_nowait`, but cheaper, since there is one reader and no bound."""
        self._queue.append(item)
        if self._filled and not self._filled.done():
            self._filled.set_result(None)

    def _name_weights(self, delta: Choice, version: str) -> None:
        """Give a delta its weight version. One without tokens, such as an abort, has that of the tokens before it."""
        previous = self._last_versions[delta.index]
        if previous and not delta.token_ids:
            delta.weight_version = previous
            return
        delta.weight_version = self.weight_version = version
        if version != previous:
            delta.weight_versions = {self.choices[delta.index].num_output_tokens - len(delta.token_ids): version}
            self.weight_versions[delta.index] |= delta.weight_versions
            self._last_versions[delta.index] = version

    def _fail(self, index: int, error: ShoalError) -> None:
        tracked, request_metrics = self._unfinished.pop(index)
        self._tracker.abort(tracked)
        request_metrics.record_finish("error")
        if self._span:
            self._span.record_error(error)
        self._enqueue(error)
