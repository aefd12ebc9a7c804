"""The Python interface that `Engine` and `Client` share."""

import asyncio
import atexit
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Generator, Iterable, Sequence
from contextlib import ExitStack, aclosing
from typing import Any, Self

from shoal.api.background_loop import BackgroundLoop
from shoal.api.results import Choice, Completion, Prompt, collect
from shoal.errors import RequestError
from shoal.request import SamplingParams

_DEFAULTS = SamplingParams()


class EngineClient(ABC):
    """The methods of `Engine` and `Client`. Any thread and any event loop may call them.

    A subclass implements the private abstract methods, which all run on one background event loop.
    """

    _MAX_CONCURRENT_CHOICES = 2**20  # in one call of generate_many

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

    def generate_many(self, prompts: Iterable[Prompt], params: SamplingParams = _DEFAULTS) -> list[Completion]:
        """Generate for all prompts concurrently, and return the results in the prompts' order.

        If one prompt is refused or fails, the others are aborted, and its error is raised as by `generate`.
        """
        return self._loop.run(self._complete_many(list(prompts), params))

    def stream(self, prompt: Prompt, params: SamplingParams = _DEFAULTS) -> Generator[Choice]:
        """Generate for one prompt, as `generate` does, and yield deltas as the tokens come.

        Each delta holds what is new for the choice that its `index` names. The last delta has the `usage`. The
        request starts with the iteration, and closing the generator aborts it.
        """
        return self._loop.iterate(self._stream(prompt, params))

    def astream(self, prompt: Prompt, params: SamplingParams = _DEFAULTS) -> AsyncGenerator[Choice]:
        """The async form of `stream`."""
        return self._loop.aiterate(self._stream(prompt, params))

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
    def _events(self) -> AsyncGenerator[dict[str, Any]]: ...

    @abstractmethod
    async def _tokenize(self, prompt: Prompt) -> list[int]: ...

    @abstractmethod
    async def _detokenize(self, tokens: Sequence[int]) -> str: ...

    @abstractmethod
    async def _scale(self, workers: int, drain: int | None) -> None: ...

    @abstractmethod
    async def _status(self) -> dict[str, Any]: ...

    async def _disconnect(self) -> None:  # noqa: B027
        """Release whatever must be released on the event loop. It runs last, as this object closes."""

    async def _complete(self, prompt: Prompt, params: SamplingParams) -> Completion:
        async with aclosing(self._stream(prompt, params)) as deltas:
            return await collect(deltas)

    async def _complete_many(self, prompts: list[Prompt], params: SamplingParams) -> list[Completion]:
        concurrency = asyncio.Semaphore(self._MAX_CONCURRENT_CHOICES // getattr(params, "n", 1))

        async def complete(index: int) -> Completion:
            try:
                async with concurrency:
                    return await self._complete(prompts[index], params)
            except RequestError as error:
                raise RequestError(f"prompt {index}: {error}") from None

        tasks = [asyncio.create_task(complete(index)) for index in range(len(prompts))]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
