"""OpenAI's completions format: the request body, and the response whole or in chunks."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import astuple, replace
from typing import Any

from pydantic import BaseModel, ConfigDict, StrictInt

from shoal.api.frontend import Frontend
from shoal.api.generation import Generation
from shoal.api.results import Choice, Prompt, Usage
from shoal.api.text import Vocabulary
from shoal.errors import RequestError
from shoal.request import Logprob, SamplingParams

_MAX_CHOICES = 2048
_DEFAULT_MAX_TOKENS = 16
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class CompletionBody(BaseModel):
    """Any other field is one of SamplingParams'. A null is an unset field."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    return_token_ids: bool | None = None
    user: str | None = None

    def prompts(self) -> Sequence[Prompt]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return self.prompt if several else [self.prompt]  # type: ignore[return-value, list-item]

    def params(self) -> SamplingParams:
        extra = self.model_extra or {}
        values = {key: value for key, value in extra.items() if value is not None}
        if values.pop("best_of", values.get("n", 1)) != values.get("n", 1):
            raise RequestError("best_of is not supported: ask for n choices with logprobs, and pick one")
        if "max_tokens" not in extra:
            values["max_tokens"] = _DEFAULT_MAX_TOKENS
        params = SamplingParams.from_dict(values)
        if self.echo and params.prompt_logprobs is None:
            params = replace(params, prompt_logprobs=params.logprobs)
        if len(self.prompts()) * params.n > _MAX_CHOICES:
            raise RequestError(f"prompts times n may be at most {_MAX_CHOICES}: split the request")
        return params


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def _usage(usages: Sequence[Usage]) -> dict[str, Any]:
    prompt, completion, cached = map(sum, zip(*map(astuple, usages), strict=True))
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


class CompletionCall:
    def __init__(
        self, frontend: Frontend, body: CompletionBody, params: SamplingParams, generations: list[Generation]
    ) -> None:
        self._vocabulary: Vocabulary = frontend.vocabulary
        self._body = body
        self._params = params
        self._generations = generations
        self._usages: list[Usage] = []
        self._offsets: dict[int, int] = {}  # for each choice that has begun, the characters of its tokens so far
        self._header = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": frontend.model_name,
        }

    @classmethod
    async def prepare(cls, frontend: Frontend, body: CompletionBody) -> "CompletionCall":
        params = body.params()
        return cls(frontend, body, params, [await frontend.prepare(prompt, params) for prompt in body.prompts()])

    async def whole(self) -> dict[str, Any]:
        choices = [Choice(index) for index in range(len(self._generations) * self._params.n)]
        async with aclosing(self._pieces()) as pieces:
            async for piece in pieces:
                choices[piece.index].extend(piece)
        return self._header | {"choices": list(map(self._format, choices)), "usage": _usage(self._usages)}

    async def chunks(self) -> AsyncGenerator[dict[str, Any]]:
        async with aclosing(self._pieces()) as pieces:
            async for piece in pieces:
                yield self._header | {"choices": [self._format(piece)]}
        if self._body.stream_options and self._body.stream_options.include_usage:
            yield self._header | {"choices": [], "usage": _usage(self._usages)}

    async def _pieces(self) -> AsyncGenerator[Choice]:
        """All prompts' pieces as they come, with their choices numbered through."""
        merged: asyncio.Queue[Choice | Exception] = asyncio.Queue()

        async def forward(first: int, generation: Generation) -> None:
            try:
                async for piece in generation.pieces():
                    piece.index += first
                    merged.put_nowait(piece)
            except Exception as error:
                merged.put_nowait(error)

        tasks = [asyncio.create_task(forward(i * self._params.n, each)) for i, each in enumerate(self._generations)]
        try:
            while len(self._usages) < len(tasks):
                if isinstance(piece := await merged.get(), Exception):
                    raise piece
                if piece.usage:
                    self._usages.append(piece.usage)
                yield piece
        finally:
            for task in tasks:
                task.cancel()

    def _format(self, piece: Choice) -> dict[str, Any]:
        number = piece.index // self._params.n
        prompt, is_first = self._generations[number].prompt, piece.index not in self._offsets
        self._offsets.setdefault(piece.index, 0)
        choice: dict[str, Any] = {"index": piece.index, "text": piece.text, "finish_reason": piece.finish_reason}
        tokens, scores = piece.token_ids, list[Logprob | None](piece.logprobs)
        if is_first and self._body.echo:
            given = self._body.prompts()[number]
            choice["text"] = (given if isinstance(given, str) else self._vocabulary.decode(prompt)) + piece.text
            tokens, scores = prompt + tokens, [None, *piece.prompt_logprobs, *scores]
        choice["logprobs"] = None if self._params.logprobs is None else self._logprobs(piece.index, tokens, scores)
        if is_first and (self._body.model_extra or {}).get("prompt_logprobs") is not None:
            choice["prompt_logprobs"] = [None, *map(self._by_token_id, piece.prompt_logprobs)]
        if self._body.return_token_ids:
            choice["token_ids"] = piece.token_ids
            if is_first:
                choice["prompt_token_ids"] = prompt
        return choice

    def _logprobs(self, index: int, tokens: list[int], scores: list[Logprob | None]) -> dict[str, Any]:
        spell = self._vocabulary.spell
        names, offsets = list(map(spell, tokens)), []
        for name in names:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(name)
        return {
            "tokens": names,
            "token_logprobs": [score and _finite(score.logprob) for score in scores],
            "top_logprobs": [
                score
                and {spell(token): _finite(value) for token, value in (*score.top, (score.token_id, score.logprob))}
                for score in scores
            ],
            "text_offset": offsets,
        }

    def _by_token_id(self, score: Logprob) -> dict[str, Any]:
        entries = ((score.token_id, score.logprob), *score.top)
        spell = self._vocabulary.spell
        return {str(token): {"logprob": _finite(value), "decoded_token": spell(token)} for token, value in entries}
