"""What completions and chat share: one call's prompts in flight, and its response whole or in chunks."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, ClassVar

from shoal.api.frontend import Frontend
from shoal.api.generation import Generation
from shoal.api.openai.bodies import Body, GenerationBody
from shoal.api.openai.errors import UnknownModelError
from shoal.api.results import Choice, Prompt
from shoal.errors import RequestError
from shoal.request import Logprob, SamplingParams

_MAX_CHOICES = 2048
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def check_model(frontend: Frontend, body: Body) -> None:
    if body.model not in (None, "", frontend.model_name):
        raise UnknownModelError(f"the model here is {frontend.model_name!r}, not {body.model!r:.200}")


class Call(ABC):
    """Checked as it is made. `prepare` tokenises, and nothing is submitted before `whole` or `chunks`."""

    _ID_PREFIX: ClassVar[str]
    _OBJECTS: ClassVar[tuple[str, str]]  # whole, and in a stream

    def __init__(
        self, frontend: Frontend, body: GenerationBody, prompts: Sequence[Prompt], params: SamplingParams
    ) -> None:
        check_model(frontend, body)
        self.choices = len(prompts) * params.n
        if self.choices > _MAX_CHOICES:
            raise RequestError(f"prompts times n may be at most {_MAX_CHOICES}: split the request")
        self.streams = bool(body.stream)
        self.generations: list[Generation] = []
        self.id = f"{self._ID_PREFIX}-{body.request_id or uuid.uuid4().hex}"
        self._frontend = frontend
        self._options = body
        self._prompts = prompts
        self._params = params
        self._begun: set[int] = set()
        self._header = {"id": self.id, "created": int(time.time()), "model": frontend.model_name}

    @abstractmethod
    def _format(self, piece: Choice, is_first: bool) -> dict[str, Any]: ...

    def _introduce_those_before(self, index: int) -> list[dict[str, Any]]:
        return []

    async def prepare(self) -> None:
        for number, prompt in enumerate(self._prompts):
            name = f"{self.id}-{number}" if len(self._prompts) > 1 else self.id
            self.generations.append(await self._frontend.prepare(prompt, self._params, name))
            if number:
                await asyncio.sleep(0)  # or a long list would hold up every stream

    async def whole(self) -> dict[str, Any]:
        choices = [Choice(index) for index in range(self.choices)]
        async with aclosing(self._pieces()) as pieces:
            async for piece in pieces:
                choices[piece.index].extend(piece)
        if any(choice.logprobs or choice.prompt_logprobs for choice in choices):  # spelling them all takes a while
            formatted = await asyncio.to_thread(list, map(self._choice, choices))
        else:
            formatted = list(map(self._choice, choices))
        return self._header | {"object": self._OBJECTS[0], "choices": formatted, "usage": self._usage()}

    async def chunks(self) -> AsyncGenerator[dict[str, Any]]:
        header, options = self._header | {"object": self._OBJECTS[1]}, self._options.stream_options
        async with aclosing(self._pieces()) as pieces:
            async for piece in pieces:
                usage = {"usage": self._usage()} if options and options.continuous_usage_stats else {}
                for choice in (*self._introduce_those_before(piece.index), self._choice(piece)):
                    yield header | {"choices": [choice], **usage}
        if options and options.include_usage:
            yield header | {"choices": [], "usage": self._usage()}

    def _pieces(self) -> AsyncGenerator[Choice]:
        return self.generations[0].pieces() if len(self.generations) == 1 else self._merged_pieces()

    async def _merged_pieces(self) -> AsyncGenerator[Choice]:
        """All prompts' pieces as they come, with their choices numbered through."""
        merged: asyncio.Queue[Choice | Exception] = asyncio.Queue(len(self.generations))

        async def forward(first: int, generation: Generation) -> None:
            try:
                async with aclosing(generation.pieces()) as pieces:
                    async for piece in pieces:
                        piece.index += first
                        await merged.put(piece)
            except Exception as error:
                await merged.put(error)

        tasks = [asyncio.create_task(forward(i * self._params.n, each)) for i, each in enumerate(self.generations)]
        try:
            left = len(tasks)
            while left:
                if isinstance(piece := await merged.get(), Exception):
                    raise piece
                left -= piece.usage is not None
                yield piece
        finally:
            for task in tasks:
                task.cancel()

    def _usage(self) -> dict[str, Any]:
        usages = [generation.usage for generation in self.generations]
        prompt, completion = sum(u.prompt_tokens for u in usages), sum(u.completion_tokens for u in usages)
        details = {"cached_tokens": sum(usage.cached_tokens for usage in usages)}
        if moved := sum(usage.moved_tokens for usage in usages):
            details["moved_tokens"] = moved
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": details,
        }

    def _choice(self, piece: Choice) -> dict[str, Any]:
        is_first = piece.index not in self._begun
        self._begun.add(piece.index)
        choice = {"index": piece.index, **self._format(piece, is_first), "finish_reason": piece.finish_reason}
        if is_first and (self._options.model_extra or {}).get("prompt_logprobs") is not None:
            choice["prompt_logprobs"] = [None, *map(self._by_token_id, piece.prompt_logprobs)]
        if self._options.return_token_ids:
            choice["token_ids"] = piece.token_ids
            if is_first:
                choice["prompt_token_ids"] = self.generations[piece.index // self._params.n].prompt
        return choice

    def _spell(self, token: int) -> str:
        as_id = self._options.return_tokens_as_token_ids
        return f"token_id:{token}" if as_id else self._frontend.vocabulary.spell(token)

    def _by_token_id(self, score: Logprob) -> dict[str, Any]:
        entries = ((score.token_id, score.logprob), *score.top)
        return {str(token): {"logprob": finite(x), "decoded_token": self._spell(token)} for token, x in entries}
