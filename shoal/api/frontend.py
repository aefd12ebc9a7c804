"""The request path that every door shares: tokenise, check against the model, submit."""

import asyncio
import secrets
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing
from itertools import count
from pathlib import Path
from typing import Any

from shoal.api.generation import Generation
from shoal.api.kv_events import event_to_dict
from shoal.api.results import Prompt
from shoal.api.text import Vocabulary
from shoal.cache.keys import digest
from shoal.cluster.supervisor import Supervisor
from shoal.config import EngineConfig
from shoal.errors import RequestError
from shoal.request import Request, SamplingParams
from shoal.worker.checkpoint import Checkpoint

_INLINE_CHARACTERS = 2048  # longer text is tokenised on a thread, so that streams go on meanwhile


def _read_model(folder: Path, max_model_len: int | None) -> Vocabulary:
    from shoal.worker.models.spec import ModelSpec

    spec = ModelSpec.read(folder)
    spec.context_length(max_model_len)
    return Vocabulary(folder, spec.vocabulary, spec.config.eos_token_id)


class Frontend:
    """Starting blocks. After that, use it from the one event loop that awaits `supervisor.run()`."""

    def __init__(self, cleanup: ExitStack, config: EngineConfig) -> None:
        checkpoint = Checkpoint.pin(config.model, config.revision)
        self.model_name = config.served_model_name or config.model
        with ThreadPoolExecutor(1) as thread:  # its imports take about as long as Ray's start
            vocabulary = thread.submit(_read_model, checkpoint.folder(), config.max_model_len)
            self.supervisor = Supervisor(cleanup, config, checkpoint, vetted=vocabulary)
        self.vocabulary = vocabulary.result()
        self._revision = checkpoint.commit
        self._ids = count()

    async def tokenize(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str) and len(prompt) <= _INLINE_CHARACTERS:
            return self.vocabulary.encode(prompt)
        return await asyncio.to_thread(self.vocabulary.encode, prompt)

    async def prepare(self, prompt: Prompt, params: SamplingParams) -> Generation:
        """Whatever is wrong with a request is raised here, before anything is sent or streamed."""
        if not isinstance(params, SamplingParams):
            raise RequestError(f"params must be a SamplingParams, not a {type(params).__name__}")
        tokens = await self.tokenize(prompt)
        max_tokens = self._answer_length(len(tokens), params)
        vocabulary = self.vocabulary
        vocabulary.check_ids("the prompt", tokens)
        vocabulary.check_ids("logit_bias", list(params.logit_bias or ()))
        vocabulary.check_ids("stop_token_ids", params.stop_token_ids)
        stop_ids = sorted({*params.stop_token_ids, *(() if params.ignore_eos else vocabulary.eos_ids)})
        if params.min_tokens and len(stop_ids) == vocabulary.size:
            raise RequestError("min_tokens cannot be met, since every token is among stop_token_ids")
        if params.stop and vocabulary.backend is None:
            raise RequestError("this model has no tokenizer files, so it has no text to stop at: use stop_token_ids")
        seed = str(secrets.randbits(63) if params.seed is None else params.seed).encode()
        seeds = [int.from_bytes(digest(seed, choice.to_bytes(4))[:8]) for choice in range(params.n)]
        requests = [Request(str(next(self._ids)), tokens, params, max_tokens, stop_ids, seed) for seed in seeds]
        return Generation(self.supervisor, vocabulary, requests)

    def _answer_length(self, prompt_length: int, params: SamplingParams) -> int:
        limit = self.supervisor.max_model_len
        room = limit - prompt_length
        wanted = max(params.min_tokens, 1) if params.max_tokens is None else params.max_tokens
        if not prompt_length:
            raise RequestError("the prompt is empty: it needs at least one token")
        if room < min(wanted, 1):
            raise RequestError(
                f"the prompt has {prompt_length} tokens, but a prompt and its answer may have {limit} together: "
                f"shorten it to {limit - min(max(wanted, 0), limit // 2)} or fewer"
            )
        if wanted > room:
            name = "min_tokens" if params.max_tokens is None else "max_tokens"
            raise RequestError(
                f"the prompt's {prompt_length} tokens and {name} of {wanted} exceed the limit of {limit}: "
                f"set {name} to {room} or fewer"
            )
        return room if params.max_tokens is None else params.max_tokens

    async def status(self) -> dict[str, Any]:
        model = {"model": self.model_name, "revision": self._revision, "max_model_len": self.supervisor.max_model_len}
        return model | await self.supervisor.status()

    async def events(self) -> AsyncGenerator[dict[str, Any]]:
        async with aclosing(self.supervisor.events()) as entries:
            async for entry in entries:
                for event in entry.events.events:
                    yield event_to_dict(entry, event)
