"""One prompt in flight: its choices' tokens come in from the workers, and go out as text."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from functools import partial

from shoal.api.results import Choice, Usage
from shoal.api.text import Detokenizer, StopStrings, Vocabulary
from shoal.cluster.supervisor import Supervisor
from shoal.errors import EngineError
from shoal.request import Output, Request


class _Answer:
    def __init__(self, index: int, request: Request, vocabulary: Vocabulary) -> None:
        self.request = request
        self.tokens = 0
        self.cached_tokens = 0
        self._index = index
        self._detokenizer = Detokenizer(vocabulary.backend, request.prompt)
        self._stops = StopStrings(request.params.stop)

    def add(self, output: Output) -> Choice:
        """Token by token, so that the answer does not depend on how many came together."""
        self.cached_tokens = output.cached_tokens
        piece = Choice(self._index, prompt_logprobs=output.prompt_logprobs, finish_reason=output.finish_reason)
        for token in output.tokens:
            self.tokens += 1
            piece.token_ids.append(token)
            if token not in self.request.stop_ids:
                piece.text += self._say(self._detokenizer.add(token))
            if self._stops.stopped:
                break
        if piece.finish_reason and not self._stops.stopped:
            piece.text += self._say(self._detokenizer.flush()) + self._stops.flush()
        if self._stops.stopped:
            piece.finish_reason = "stop"
        piece.logprobs = output.logprobs[: len(piece.token_ids)]
        return piece

    def _say(self, text: str) -> str:
        return self._stops.add(text, may_stop=self.tokens > self.request.params.min_tokens)


class Generation:
    """Nothing is submitted until `pieces` is iterated, and closing that aborts whatever is left."""

    def __init__(self, supervisor: Supervisor, vocabulary: Vocabulary, requests: Sequence[Request]) -> None:
        self.prompt = requests[0].prompt
        self._supervisor = supervisor
        self._answers = [_Answer(index, request, vocabulary) for index, request in enumerate(requests)]
        self._open = set(range(len(requests)))
        self._pieces: asyncio.Queue[Choice | EngineError] = asyncio.Queue()

    async def pieces(self) -> AsyncGenerator[Choice]:
        try:
            for index in sorted(self._open):
                self._supervisor.submit(self._answers[index].request, partial(self._receive, index))
            while True:
                piece = await self._pieces.get()
                if isinstance(piece, EngineError):
                    raise piece
                yield piece
                if piece.usage:
                    return
        finally:
            self.abort()

    def abort(self) -> None:
        for index in sorted(self._open):
            answer = self._answers[index]
            self._receive(
                index, Output(answer.request.id, answer.tokens, [], answer.cached_tokens, finish_reason="abort")
            )

    def _receive(self, index: int, output: Output | EngineError) -> None:
        if isinstance(output, EngineError):
            self._pieces.put_nowait(output)
            return
        piece = self._answers[index].add(output)
        if piece.finish_reason:
            self._supervisor.abort(output.request_id)  # the worker does not know of stop strings
            self._open.remove(index)
        if not self._open:
            cached_tokens = min(answer.cached_tokens for answer in self._answers)
            piece.usage = Usage(len(self.prompt), sum(answer.tokens for answer in self._answers), cached_tokens)
        self._pieces.put_nowait(piece)
