"""The request handling that /v1/completions and /v1/chat/completions share."""

import asyncio
import time
import uuid
from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Any, ClassVar

from shoal.api.frontend import Frontend
from shoal.api.openai.bodies import GenerationBody
from shoal.api.openai.errors import error_body
from shoal.api.openai.logprobs import clamp_logprob
from shoal.api.openai.response_size import ResponseSize
from shoal.api.openai.usage import UsageCounter
from shoal.api.protocol.handler import Event, StreamHandler, resolve_model, version_changes
from shoal.api.request_stream import RequestStream
from shoal.api.results import Choice, Prompt
from shoal.errors import RequestError, ShoalError
from shoal.request import Logprob, SamplingParams

_MAX_CHOICES = 2048


class ChoicesHandler(StreamHandler):
    """Handles one request that may hold several prompts with `n` choices each, numbered prompt by prompt.

    Its stream has no keep-alives: there is no event for them, and load generators read every line as a chunk.
    """

    _ID_PREFIX: ClassVar[str]
    _OBJECT_TYPES: ClassVar[tuple[str, str]]  # the `object` field of a full response, and of a chunk

    def __init__(
        self, frontend: Frontend, body: GenerationBody, prompts: Sequence[Prompt], params: SamplingParams
    ) -> None:
        model = resolve_model(frontend, body.model)
        self.num_choices = len(prompts) * params.n
        if self.num_choices > _MAX_CHOICES:
            raise RequestError(f"prompts times n may be at most {_MAX_CHOICES}: split the request")
        self.is_streaming = bool(body.stream)
        self.prompt_token_ids = []
        self._streams: list[RequestStream] = []
        self.id = f"{self._ID_PREFIX}-{body.request_id or uuid.uuid4().hex}"
        self._frontend = frontend
        self._body = body
        self._prompts = prompts
        self._has_text = params.detokenize and frontend.tokenizer.backend is not None
        self._params = frontend.with_model(params, body.model)
        self._started: set[int] = set()  # the choices whose first delta has been formatted
        self._size = ResponseSize(self.num_choices, self.is_streaming)
        self._echoes_prompt = bool(body.return_token_ids) or not self._has_text  # in each choice
        self._formatted_prompt_logprobs: dict[int, list[Any]] = {}  # by prompt, for all of its choices
        self._header: dict[str, Any] = {"id": self.id, "created": int(time.time()), "model": model}

    @abstractmethod
    def _format_content(self, delta: Choice, is_first: bool) -> dict[str, Any]:
        """The fields of a choice that differ between the routes. `is_first` marks the choice's first delta."""

    def _opening_choices_before(self, index: int) -> list[dict[str, Any]]:
        """Choices to stream, each in a chunk of its own, before the first delta of the choice `index`."""
        return []

    async def prepare(self) -> None:
        params, parent_id = self._params, uuid.uuid4().hex if len(self._prompts) > 1 else None
        for prompt_index, prompt in enumerate(self._prompts):
            request_id = f"{self.id}-{prompt_index}" if len(self._prompts) > 1 else self.id
            stream = await self._frontend.prepare(prompt, params, request_id)
            self._count_prompt(len(stream.prompt_token_ids))
            first = (self._streams[0] if self._streams else stream).choices[0].request
            params = first.params  # with the checkpoint's defaults, so that later prompts need no copy of their own
            for choice in stream.choices:
                choice.request.parent_id, choice.request.stop_ids = parent_id, first.stop_ids
            self._streams.append(stream)
            self.prompt_token_ids.append(stream.prompt_token_ids)
            if prompt_index:
                await asyncio.sleep(0)  # or a long list of prompts would block the event loop

    def _count_prompt(self, length: int) -> None:
        """Count what the response says of a prompt. A stream holds that once, and a full response for each choice."""
        top, copies = self._params.prompt_logprobs, 1 if self.is_streaming else self._params.n
        num_logprobs = 0 if top is None else length * (1 + top)
        self._size.add(num_logprobs, num_logprobs * (copies - 1), length * copies * self._echoes_prompt)

    async def full_response(self) -> dict[str, Any]:
        choices, usage = [Choice(index) for index in range(self.num_choices)], UsageCounter(self._streams)
        async with aclosing(self._deltas()) as deltas:
            async for delta in deltas:
                self._size.add(len(delta.logprobs) * (self._params.logprobs or 0))
                usage.add(delta)
                choices[delta.index].extend(delta)
                self._header["weight_version"] = delta.weight_version
        if any(choice.logprobs or choice.prompt_logprobs for choice in choices):  # decoding each token is slow
            formatted = await asyncio.to_thread(list, map(self._format_choice, choices))
        else:
            formatted = list(map(self._format_choice, choices))
        return self._header | {"object": self._OBJECT_TYPES[0], "choices": formatted, "usage": usage.as_json()}

    async def stream_chunks(self) -> AsyncGenerator[Event]:
        header, options = self._header | {"object": self._OBJECT_TYPES[1]}, self._body.stream_options
        if options.include_usage:
            header["usage"] = None  # in every chunk but the last
        usage = UsageCounter(self._streams)
        async with aclosing(self._deltas()) as deltas:
            async for delta in deltas:
                header["weight_version"] = self._header["weight_version"] = delta.weight_version
                usage.add(delta)
                if options.continuous_usage_stats:
                    header["usage"] = usage.as_json()
                if delta.index not in self._started:
                    for choice in self._opening_choices_before(delta.index):
                        yield {**header, "choices": [choice]}
                is_slow = bool(delta.prompt_logprobs)
                choice = await asyncio.to_thread(self._format_choice, delta) if is_slow else self._format_choice(delta)
                yield {**header, "choices": [choice]}
        if options.include_usage:
            yield header | {"choices": [], "usage": usage.as_json()}

    def error_events(self, error: ShoalError) -> list[Event]:
        return [error_body(error)]

    def _deltas(self) -> AsyncGenerator[Choice]:
        return self._streams[0].deltas() if len(self._streams) == 1 else self._merged_deltas()

    async def _merged_deltas(self) -> AsyncGenerator[Choice]:
        """All prompts' deltas as they come, with their choices renumbered across the prompts."""
        merged: asyncio.Queue[Choice | Exception] = asyncio.Queue(len(self._streams))

        async def forward(first_index: int, stream: RequestStream) -> None:
            try:
                async with aclosing(stream.deltas()) as deltas:
                    async for delta in deltas:
                        delta.index += first_index
                        await merged.put(delta)
            except Exception as error:
                await merged.put(error)

        tasks = [asyncio.create_task(forward(i * self._params.n, each)) for i, each in enumerate(self._streams)]
        try:
            unfinished = len(tasks)
            while unfinished:
                if isinstance(delta := await merged.get(), Exception):
                    raise delta
                unfinished -= delta.usage is not None
                yield delta
        finally:
            for task in tasks:
                task.cancel()

    def _format_choice(self, delta: Choice) -> dict[str, Any]:
        is_first = delta.index not in self._started
        self._started.add(delta.index)
        choice = {"index": delta.index, "finish_reason": delta.finish_reason, **self._format_content(delta, is_first)}
        if delta.weight_versions:
            choice |= version_changes(delta.weight_versions, self._header["weight_version"])
        if is_first and "prompt_logprobs" in (self._body.model_extra or {}):
            choice["prompt_logprobs"] = self._format_prompt(
                delta, self._format_prompt_logprob, self._formatted_prompt_logprobs
            )
        if self._body.return_token_ids or not self._has_text:
            choice["token_ids"] = delta.token_ids
            if is_first:
                choice["prompt_token_ids"] = self.prompt_token_ids[delta.index // self._params.n]
        return choice

    def _prompt_logprobs(self, delta: Choice) -> list[Logprob | None]:
        """An entry for each prompt token. The first has none, nor has any if the prompt was aborted before it ran."""
        num_empty = 1 if delta.prompt_logprobs else len(self.prompt_token_ids[delta.index // self._params.n])
        return [None] * num_empty + [*delta.prompt_logprobs]

    def _format_prompt(
        self, delta: Choice, format_entry: Callable[[Logprob], Any], done: dict[int, list[Any]]
    ) -> list[Any]:
        """A choice's prompt logprobs in some format. `done` keeps them by prompt, since its choices have the same."""
        if (prompt_index := delta.index // self._params.n) not in done:
            done[prompt_index] = [entry and format_entry(entry) for entry in self._prompt_logprobs(delta)]
        return done[prompt_index]

    def _token_text(self, token: int) -> str:
        as_id = self._body.return_tokens_as_token_ids or not self._has_text
        return f"token_id:{token}" if as_id else self._frontend.tokenizer.token_text(token)

    def _format_prompt_logprob(self, entry: Logprob) -> dict[str, Any]:
        """One position of `prompt_logprobs`, in vLLM's format: a map by token id."""
        pairs = ((entry.token_id, entry.logprob), *entry.top)
        return {
            str(token): {"logprob": clamp_logprob(x), "decoded_token": self._token_text(token)} for token, x in pairs
        }
