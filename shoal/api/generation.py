"""One prompt in flight: its choices' tokens come in from the workers, and go out as text."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Sequence
from functools import partial

from shoal.api.monitoring.metrics import Metrics, Watch
from shoal.api.results import Choice, Usage
from shoal.api.text.detokenizer import Detokenizer, StopStrings
from shoal.api.text.replies import Reply
from shoal.cluster.supervision.supervisor import Supervisor, TrackedRequest
from shoal.errors import GenerationError, ShoalError
from shoal.request import Output, Request

_log = logging.getLogger("shoal")
_UNREAD_TOKENS = 256  # for each choice. Past that, a slow reader's request pauses until it has caught up


class Answer:
    """One choice. All of its state is here at the door, so a change of worker does not touch it."""

    def __init__(self, index: int, request: Request, detokenizer: Detokenizer, reply: Reply) -> None:
        self.request = request
        self.tokens = 0
        self.cached_tokens = self.moved_tokens = 0
        self._index = index
        self._detokenizer = detokenizer
        self._stops = StopStrings(request.params.stop, keep=request.params.include_stop_str_in_output)
        self._reply = reply
        self._called = False

    def add(self, output: Output) -> Choice:
        """Token by token, so that the answer does not depend on how many came together."""
        if not self.tokens:  # what a later attempt finds of the request's own pages is no hit
            self.cached_tokens, self.moved_tokens = output.cached_tokens, output.moved_tokens
        piece = Choice(self._index, prompt_logprobs=output.prompt_logprobs, finish_reason=output.finish_reason)
        reply, stops = self._reply, self._stops
        for token in output.tokens:
            self.tokens += 1
            piece.token_ids.append(token)
            if token not in self.request.stop_ids:
                reply.add(self._say(self._detokenizer.add(token)), piece)
            if stops.stopped or reply.complete:
                break
        if piece.finish_reason and not (stops.stopped or reply.complete):
            reply.add(self._say(self._detokenizer.flush()) + stops.flush(), piece)
        if stops.stopped or reply.complete:
            piece.finish_reason = "stop"
        if piece.finish_reason:
            reply.finish(piece)
        self._called = self._called or bool(piece.tool_calls)
        if self._called and piece.finish_reason == "stop":
            piece.finish_reason = "tool_calls"
        piece.logprobs = output.logprobs[: len(piece.token_ids)]
        return piece

    def _say(self, text: str) -> str:
        return self._stops.add(text, may_stop=self.tokens > self.request.params.min_tokens)


class Generation:
    """Nothing is submitted until `pieces` is iterated, and closing that aborts whatever is left."""

    def __init__(self, supervisor: Supervisor, metrics: Metrics, answers: Sequence[Answer]) -> None:
        self.prompt = answers[0].request.prompt
        self._supervisor = supervisor
        self._metrics = metrics
        self._answers = answers
        self._open: dict[int, tuple[TrackedRequest, Watch]] = {}
        self._pieces: asyncio.Queue[Choice | ShoalError] = asyncio.Queue()
        self._unread_tokens = 0  # a piece may have any number
        self._paused = False

    @property
    def usage(self) -> Usage:
        """So far."""
        cached_tokens = min(answer.cached_tokens for answer in self._answers)
        moved_tokens = max(answer.moved_tokens for answer in self._answers)
        return Usage(len(self.prompt), sum(answer.tokens for answer in self._answers), cached_tokens, moved_tokens)

    async def pieces(self) -> AsyncGenerator[Choice]:
        try:
            for index, answer in enumerate(self._answers):
                flight = self._supervisor.submit(answer.request, partial(self._receive, index))
                self._open[index] = flight, self._metrics.watch(answer.request)
            while True:
                if self._paused and self._pieces.empty():
                    self._paused = False
                    for flight, _ in self._open.values():
                        self._supervisor.resume(flight)
                piece = await self._pieces.get()
                if isinstance(piece, ShoalError):
                    raise piece
                self._unread_tokens -= len(piece.token_ids)
                yield piece
                if piece.usage:
                    return
        finally:
            self.abort()

    def abort(self) -> None:
        for index in list(self._open):
            answer = self._answers[index]
            ending = Output(answer.request.id, answer.tokens, [], answer.cached_tokens, finish_reason="abort")
            self._receive(index, ending)

    def _receive(self, index: int, output: Output | ShoalError) -> None:
        flight, watch = self._open[index]
        if isinstance(output, ShoalError):
            return self._fail(index, output)
        try:
            piece = self._answers[index].add(output)
        except Exception as error:  # this runs in the loop that serves every request
            _log.exception("Request %r failed", self._answers[index].request.id)
            return self._fail(index, GenerationError(f"its tokens could not be read: {type(error).__name__}"))
        watch.add(output, len(piece.token_ids))
        if piece.finish_reason:
            self._supervisor.abort(flight)  # the worker does not know of stop strings
            del self._open[index]
            watch.finish("stop" if piece.finish_reason == "tool_calls" else piece.finish_reason)
        if not self._open:
            piece.usage = self.usage
        self._pieces.put_nowait(piece)
        if self._unread_tokens > _UNREAD_TOKENS * len(self._answers):  # without this piece, which nobody could read yet
            self._paused = True
            for each, _ in self._open.values():
                self._supervisor.pause(each)
        self._unread_tokens += len(piece.token_ids)

    def _fail(self, index: int, error: ShoalError) -> None:
        flight, watch = self._open.pop(index)
        self._supervisor.abort(flight)
        watch.finish("error")
        self._pieces.put_nowait(error)
