"""The Python interface that `Engine` and `Client` share."""

import asyncio
import atexit
import os
import re
from abc import abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, aclosing
from dataclasses import asdict
from typing import Any, Self, TypeVar

import numpy as np

from shoal.api.background_loop import BackgroundLoop
from shoal.api.results import Choice, Completion, EmbeddingInput, Embeddings, Prompt, Usage, collect, version_runs
from shoal.api.training.methods import TrainingMethods
from shoal.config import KvCacheConfig
from shoal.errors import RequestError
from shoal.request import LoadLoraRequest, PoolingParams, SamplingParams

T = TypeVar("T")

_DEFAULTS = SamplingParams()
_POOLING_DEFAULTS = PoolingParams()
_INPUTS_PER_EMBEDDING_REQUEST = 128


def _params_for_each(num_prompts: int, params: SamplingParams | Iterable[SamplingParams]) -> list[SamplingParams]:
    is_list = isinstance(params, Iterable) and not isinstance(params, Mapping | str)
    each = list(params) if is_list else [params] * num_prompts  # type: ignore[arg-type]
    if len(each) != num_prompts:
        raise RequestError(f"there are {num_prompts} prompts but {len(each)} params: give one for all, or one for each")
    if wrong := [type(given).__name__ for given in each if not isinstance(given, SamplingParams)]:
        raise RequestError(f"params must be a SamplingParams, not a {wrong[0]}")
    return each  # type: ignore[return-value]


def _plain_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Settings as JSON can hold them."""

    def plain(value: Any) -> Any:
        return (
            asdict(value)
            if isinstance(value, KvCacheConfig)
            else os.fspath(value)
            if isinstance(value, os.PathLike)
            else value
        )

    return {name: plain(value) for name, value in settings.items()}


def _load_request(name: str, path: str | os.PathLike[str], load_inplace: bool) -> LoadLoraRequest:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    return LoadLoraRequest(lora_name=name, lora_path=text, load_inplace=load_inplace)


async def _map_concurrently(run: Callable[[int], Awaitable[T]], count: int, concurrency: int) -> list[T]:
    """The results of `run` for the indices below `count`, in order. The first error cancels the other calls."""
    semaphore = asyncio.Semaphore(concurrency)

    async def run_in_turn(index: int) -> T:
        async with semaphore:
            return await run(index)

    tasks = [asyncio.create_task(run_in_turn(index)) for index in range(count)]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class EngineClient(TrainingMethods):
    """The methods of `Engine` and `Client`. Any thread and any event loop may call them.

    A subclass implements the private abstract methods, which all run on one background event loop.
    """

    _MAX_CONCURRENT_CHOICES = 2**20  # in one call of generate_many or embed

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._loop = BackgroundLoop(type(self).__name__)
        atexit.register(self.close)

    def generate(self, prompt: Prompt, params: SamplingParams = _DEFAULTS) -> Completion:
        """Generate for one prompt, and return the full result.

        Args:
            prompt: Text to continue, a list of token ids, a list of chat messages, or a `Chat`. Only messages and
                a `Chat` go through the model's chat template.
            params: How to sample, and when to stop.

        Raises:
            RequestError: The request is invalid: for example, the prompt is too long.
            GenerationError: The request failed while it ran.
            OverloadedError: The server's queue is full (`Client` only).
            EngineError: The engine is closed, has stopped, or cannot be reached.
        """
        return self._loop.run(self._complete(prompt, params))

    async def agenerate(self, prompt: Prompt, params: SamplingParams = _DEFAULTS) -> Completion:
        """The async form of `generate`. Cancelling it aborts the request."""
        return await self._loop.arun(self._complete(prompt, params))

    def generate_many(
        self, prompts: Iterable[Prompt], params: SamplingParams | Iterable[SamplingParams] = _DEFAULTS
    ) -> list[Completion]:
        """Generate for all prompts concurrently, and return the results in the prompts' order.

        `params` is one `SamplingParams` for all prompts, or a list with one for each. If one prompt is refused or
        fails, the others are aborted, and its error is raised as by `generate`.
        """
        prompts = list(prompts)
        return self._loop.run(self._complete_many(prompts, _params_for_each(len(prompts), params)))

    def stream(self, prompt: Prompt, params: SamplingParams = _DEFAULTS) -> Generator[Choice]:
        """Generate for one prompt, as `generate` does, and yield deltas as the tokens come.

        Each delta holds what is new for the choice that its `index` names. The last delta has the `usage`. The
        request starts with the iteration, and closing the generator aborts it.
        """
        return self._loop.iterate(self._stream(prompt, params))

    def astream(self, prompt: Prompt, params: SamplingParams = _DEFAULTS) -> AsyncGenerator[Choice]:
        """The async form of `stream`."""
        return self._loop.aiterate(self._stream(prompt, params))

    def embed(self, inputs: str | Iterable[EmbeddingInput], params: PoolingParams = _POOLING_DEFAULTS) -> Embeddings:
        """Embed a text, or any number of texts or lists of token ids. The result has one row for each.

        If one input is refused or fails, the others are aborted, and its error is raised as by `generate`.
        """
        return self._loop.run(self._embed_many(inputs, params))

    async def aembed(
        self, inputs: str | Iterable[EmbeddingInput], params: PoolingParams = _POOLING_DEFAULTS
    ) -> Embeddings:
        """The async form of `embed`. Cancelling it aborts the request."""
        return await self._loop.arun(self._embed_many(inputs, params))

    def events(self) -> Generator[dict[str, Any]]:
        """Yield every worker's KV cache events, without end. A worker's events start with a snapshot of its cache."""
        return self._loop.iterate(self._events())

    def aevents(self) -> AsyncGenerator[dict[str, Any]]:
        """The async form of `events`."""
        return self._loop.aiterate(self._events())

    def tokenize(self, prompt: Prompt) -> list[int]:
        """Return the token ids that `generate` would give the model, with special tokens and the chat template."""
        return self._loop.run(self._tokenize(prompt))

    async def atokenize(self, prompt: Prompt) -> list[int]:
        """The async form of `tokenize`."""
        return await self._loop.arun(self._tokenize(prompt))

    def detokenize(self, tokens: Sequence[int]) -> str:
        """Return the text of these token ids, with their special tokens."""
        return self._loop.run(self._detokenize(tokens))

    async def adetokenize(self, tokens: Sequence[int]) -> str:
        """The async form of `detokenize`."""
        return await self._loop.arun(self._detokenize(tokens))

    def scale(self, workers: int, *, drain: int | None = None) -> None:
        """Add or drain workers while serving. It returns at once: `status` shows the progress.

        Args:
            workers: How many workers to have.
            drain: The rank of a worker that must be among those that leave.
        """
        self._loop.run(self._scale(workers, drain))

    async def ascale(self, workers: int, *, drain: int | None = None) -> None:
        """The async form of `scale`."""
        await self._loop.arun(self._scale(workers, drain))

    def roll(self, *, version: str | None = None, drain_first: bool = False, **settings: Any) -> None:
        """Replace the workers one at a time, with no failed request, and return when that has ended.

            client.roll(revision="v2")
            client.roll(model="/models/tuned", max_num_seqs=128)

        Args:
            version: What answers will give as their `weight_version`. By default it changes only if the weights do.
            drain_first: Stop each old worker before its replacement starts, even if there is room for both.
            **settings: The settings that change, `model` among them. With none, the model's folder is read again.

        Raises:
            RequestError: A roll cannot make this change, or a new worker did not start. The old workers go on.
        """
        self._loop.run(self._roll(_plain_settings(settings), version, drain_first))

    async def aroll(self, *, version: str | None = None, drain_first: bool = False, **settings: Any) -> None:
        """The async form of `roll`. The roll goes on if it is cancelled."""
        await self._loop.arun(self._roll(_plain_settings(settings), version, drain_first))

    def load_lora_adapter(self, name: str, path: str | os.PathLike[str], *, load_inplace: bool = False) -> None:
        """Load a PEFT adapter on every worker, for the requests that set `model=name` in their parameters.

        Args:
            name: The name by which requests choose it.
            path: A folder on the server's machine, or a Hugging Face hub id. It is not read after this returns.
            load_inplace: Replace the adapter that has this name, if any. Requests in flight keep the old one.

        Raises:
            RequestError: LoRA is off, the name is taken, or the adapter cannot be read or does not fit the model.
        """
        self._loop.run(self._load_lora_adapter(_load_request(name, path, load_inplace)))

    async def aload_lora_adapter(self, name: str, path: str | os.PathLike[str], *, load_inplace: bool = False) -> None:
        """The async form of `load_lora_adapter`."""
        await self._loop.arun(self._load_lora_adapter(_load_request(name, path, load_inplace)))

    def unload_lora_adapter(self, name: str) -> None:
        """Refuse further requests for an adapter. Its memory is freed when those in flight have finished."""
        self._loop.run(self._unload_lora_adapter(name))

    async def aunload_lora_adapter(self, name: str) -> None:
        """The async form of `unload_lora_adapter`."""
        await self._loop.arun(self._unload_lora_adapter(name))

    def status(self) -> dict[str, Any]:
        """Return the state of the controller, the workers and their KV caches, as `shoal status --json` prints it."""
        return self._loop.run(self._status())

    async def astatus(self) -> dict[str, Any]:
        """The async form of `status`."""
        return await self._loop.arun(self._status())

    def close(self) -> None:
        """Stop an `Engine`'s workers, or disconnect a `Client`. Calls that are still waiting raise EngineError."""
        if self._loop.refuse_new_work():
            atexit.unregister(self.close)
            with self._cleanup:
                self._loop.stop(self._disconnect)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _stream(self, prompt: Prompt, params: SamplingParams) -> AsyncGenerator[Choice]: ...

    @abstractmethod
    async def _embed(self, inputs: Sequence[EmbeddingInput], params: PoolingParams) -> Embeddings: ...

    @abstractmethod
    def _events(self) -> AsyncGenerator[dict[str, Any]]: ...

    @abstractmethod
    async def _tokenize(self, prompt: Prompt) -> list[int]: ...

    @abstractmethod
    async def _detokenize(self, tokens: Sequence[int]) -> str: ...

    @abstractmethod
    async def _scale(self, workers: int, drain: int | None) -> None: ...

    @abstractmethod
    async def _roll(self, changes: dict[str, Any], version: str | None, drain_first: bool) -> None: ...

    @abstractmethod
    async def _load_lora_adapter(self, request: LoadLoraRequest) -> None: ...

    @abstractmethod
    async def _unload_lora_adapter(self, name: str) -> None: ...

    @abstractmethod
    async def _status(self) -> dict[str, Any]: ...

    async def _disconnect(self) -> None:
        """Release whatever must be released on the event loop. It runs last, as this object closes."""

    async def _complete(self, prompt: Prompt, params: SamplingParams) -> Completion:
        async with aclosing(self._stream(prompt, params)) as deltas:
            return await collect(deltas)

    async def _complete_many(self, prompts: list[Prompt], params: list[SamplingParams]) -> list[Completion]:
        async def complete(index: int) -> Completion:
            try:
                return await self._complete(prompts[index], params[index])
            except RequestError as error:
                error.args = (f"prompt {index}: {error}",)
                raise

        max_choices = max((each.n for each in params), default=1)
        return await _map_concurrently(complete, len(prompts), self._MAX_CONCURRENT_CHOICES // max_choices)

    async def _embed_many(self, given: str | Iterable[EmbeddingInput], params: PoolingParams) -> Embeddings:
        """Embed the inputs in several requests, so that the workers compute some while others are tokenised."""
        if not isinstance(params, PoolingParams):
            raise RequestError(f"params must be a PoolingParams, not a {type(params).__name__}")
        inputs, size = [given] if isinstance(given, str) else list(given), _INPUTS_PER_EMBEDDING_REQUEST

        async def embed(part: int) -> Embeddings:
            try:
                return await self._embed(inputs[part * size : (part + 1) * size], params)
            except RequestError as error:  # it numbers the input within its own request
                error.args = (re.sub(r"(?<=^input )\d+", lambda found: str(part * size + int(found[0])), str(error)),)
                raise

        parts = await _map_concurrently(embed, -(-len(inputs) // size) or 1, self._MAX_CONCURRENT_CHOICES // size)
        num_tokens = sum(part.usage.prompt_tokens for part in parts)
        num_cached = sum(part.usage.cached_tokens for part in parts)
        runs = (
            (i * size + start, each) for i, part in enumerate(parts) for start, each in part.weight_versions.items()
        )
        vectors = np.concatenate([part.vectors for part in parts])
        return Embeddings(vectors, Usage(num_tokens, 0, num_cached), version_runs(runs))
