"""The request handling that /v1/completions and /v1/chat/completions share."""

import asyncio
import time
import uuid
from abc import abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, ClassVar

from shoal.api.frontend import Frontend
from shoal.api.openai.bodies import GenerationBody
from shoal.api.openai.errors import error_body
from shoal.api.openai.logprobs import clamp_logprob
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
        self._header: dict[str, Any] = {"id": self.id, "created": int(time.time()), "model": model}

    @abstractmethod
    def _format_content(self, delta: Choice, is_first: bool) -> dict[str, Any]:
        """The fields of a choice that differ between the routes. `is_first` marks the choice's first delta."""

    def _opening_choices_before(self, index: int) -> list[dict[str, Any]]:
        """Choices to stream, each in a chunk of its own, before a delta of the choice `index`."""
        return []

    async def prepare(self) -> None:
        for prompt_index, prompt in enumerate(self._prompts):
            request_id = f"{self.id}-{prompt_index}" if len(self._prompts) > 1 else self.id
            stream = await self._frontend.prepare(prompt, self._params, request_id)
            self._streams.append(stream)
            self.prompt_token_ids.append(stream.prompt_token_ids)
            if prompt_index:
                await asyncio.sleep(0)  # or a long list of prompts would block the event loop

    async def full_response(self) -> dict[str, Any]:
        choices = [Choice(index) for index in range(self.num_choices)]
        async with aclosing(self._deltas()) as deltas:
            async for delta in deltas:
                choices[delta.index].extend(delta)
                self._header["weight_version"] = delta.weight_version
        if any(choice.logprobs or choice.prompt_logprobs for choice in choices):  # decoding each token is slow
            formatted = await asyncio.to_thread(list, map(self._format_choice, choices))
        else:
            formatted = list(map(self._format_choice, choices))
        return self._header | {"object": self._OBJECT_TYPES[0], "choices": formatted, "usage": self._usage()}

    async def stream_chunks(self) -> AsyncGenerator[Event]:
        header, options = self._header | {"object": self._OBJECT_TYPES[1]}, self._body.stream_options
        if options.include_usage:
            header["usage"] = None  # in every chunk but the last
        async with aclosing(self._deltas()) as deltas:
            async for delta in deltas:
                header["weight_version"] = self._header["weight_version"] = delta.weight_version
                usage = {"usage": self._usage()} if options.continuous_usage_stats else {}
                for choice in (*self._opening_choices_before(delta.index), self._format_choice(delta)):
                    yield header | {"choices": [choice], **usage}
        if options.include_usage:
            yield header | {"choices": [], "usage": self._usage()}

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

    def _usage(self) -> dict[str, Any]:
        usages = [stream.usage for stream in self._streams]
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

    def _format_choice(self, delta: Choice) -> dict[str, Any]:
        is_first = delta.index not in self._started
        self._started.add(delta.index)
        choice = {"index": delta.index, "finish_reason": delta.finish_reason, **self._format_content(delta, is_first)}
        choice |= version_changes(delta.weight_versions, self._header["weight_version"])
        if is_first and "prompt_logprobs" in (self._body.model_extra or {}):
            choice["prompt_logprobs"] = [
                each and self._format_prompt_logprob(each) for each in self._prompt_logprobs(delta)
            ]
        if self._body.return_token_ids or not self._has_text:
            choice["token_ids"] = delta.token_ids
            if is_first:
                choice["prompt_token_ids"] = self.prompt_token_ids[delta.index // self._params.n]
        return choice

    def _prompt_logprobs(self, delta: Choice) -> list[Logprob | None]:
        """An entry for each prompt token. The first has none, nor has any if the choice was aborted before it ran."""
        is_unscored = delta.finish_reason == "abort" and not delta.prompt_logprobs
        num_empty = len(self.prompt_token_ids[delta.index // self._params.n]) if is_unscored else 1
        return [None] * num_empty + [*delta.prompt_logprobs]

    def _token_text(self, token: int) -> str:
        as_id = self._body.return_tokens_as_token_ids or not self._has_text
        return f"token_id:{token}" if as_id else self._frontend.tokenizer.token_text(token)

    def _format_prompt_logprob(self, entry: Logprob) -> dict[str, Any]:
        """One position of `prompt_logprobs`, in vLLM's format: a map by token id."""
        pairs = ((entry.token_id, entry.logprob), *entry.top)
        return {
            str(token): {"logprob": clamp_logprob(x), "decoded_token": self._token_text(token)} for token, x in pairs
        }
