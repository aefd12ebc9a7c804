"""The Python interface that `Engine` and `Client` share.

Their work happens on an event loop of their own, so any thread and any other loop may call them.
"""

import asyncio
import atexit
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Coroutine, Generator, Iterable, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, aclosing, suppress
from typing import Any, Generic, Self, TypeVar

from shoal.api.results import Choice, Completion, Prompt, collect
from shoal.errors import EngineError, RequestError
from shoal.request import SamplingParams

T = TypeVar("T")
_DEFAULTS = SamplingParams()


class _Puller(Generic[T]):
    """Steps a generator on its own loop. Closing waits for a step that is being cancelled."""

    def __init__(self, source: AsyncGenerator[T]) -> None:
        self._source = source
        self._busy = asyncio.Lock()

    async def next(self) -> T | None:
        async with self._busy:
            return await anext(self._source, None)

    async def close(self) -> None:
        async with self._busy:
            await self._source.aclose()


class EngineClient(ABC):
    """Each method that starts with `a` is the async form of the one without."""

    _MOST_AT_ONCE = 2**20  # of generate_many's choices

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._closing = threading.Lock()
        self._closed = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="shoal-door", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    @abstractmethod
    def _pieces(self, prompt: Prompt, params: SamplingParams) -> AsyncGenerator[Choice]: ...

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
        pass

    def generate(self, prompt: Prompt, params: SamplingParams = _DEFAULTS) -> Completion:
        """`prompt` is text to continue, token ids, chat messages, or a `Chat`."""
        return self._wait(self._complete(prompt, params))

    async def agenerate(self, prompt: Prompt, params: SamplingParams = _DEFAULTS) -> Completion:
        return await self._await(self._complete(prompt, params))

    def generate_many(self, prompts: Iterable[Prompt], params: SamplingParams = _DEFAULTS) -> list[Completion]:
        """Run the prompts together. If one is refused, the rest are aborted."""
        return self._wait(self._complete_many(list(prompts), params))

    def stream(self, prompt: Prompt, params: SamplingParams = _DEFAULTS) -> Generator[Choice]:
        """The answer piece by piece. Closing the generator aborts the request."""
        return self._iterate(self._pieces(prompt, params))

    def astream(self, prompt: Prompt, params: SamplingParams = _DEFAULTS) -> AsyncGenerator[Choice]:
        return self._aiterate(self._pieces(prompt, params))

    def events(self) -> Generator[dict[str, Any]]:
        """Every rank's KV events, without end. Each rank's start with a snapshot."""
        return self._iterate(self._events())

    def aevents(self) -> AsyncGenerator[dict[str, Any]]:
        return self._aiterate(self._events())

    def tokenize(self, prompt: Prompt) -> list[int]:
        return self._wait(self._tokenize(prompt))

    async def atokenize(self, prompt: Prompt) -> list[int]:
        return await self._await(self._tokenize(prompt))

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self._wait(self._detokenize(tokens))

    async def adetokenize(self, tokens: Sequence[int]) -> str:
        return await self._await(self._detokenize(tokens))

    def scale(self, workers: int, *, drain: int | None = None) -> None:
        """Have so many workers, of which rank `drain` is not one. It returns at once; the status shows the rest."""
        self._wait(self._scale(workers, drain))

    async def ascale(self, workers: int, *, drain: int | None = None) -> None:
        await self._await(self._scale(workers, drain))

    def status(self) -> dict[str, Any]:
        return self._wait(self._status())

    async def astatus(self) -> dict[str, Any]:
        return await self._await(self._status())

    def close(self) -> None:
        """Calls that are still waiting raise EngineError."""
        with self._closing:
            if self._closed:
                return
            self._closed = True
        atexit.unregister(self.close)
        with self._cleanup:
            asyncio.run_coroutine_threadsafe(self._wind_down(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _wind_down(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._loop.shutdown_asyncgens()
        await self._disconnect()

    async def _complete(self, prompt: Prompt, params: SamplingParams) -> Completion:
        async with aclosing(self._pieces(prompt, params)) as pieces:
            return await collect(pieces)

    async def _complete_many(self, prompts: list[Prompt], params: SamplingParams) -> list[Completion]:
        turns = asyncio.Semaphore(self._MOST_AT_ONCE // getattr(params, "n", 1))

        async def complete(index: int) -> Completion:
            try:
                async with turns:
                    return await self._complete(prompts[index], params)
            except RequestError as error:
                raise RequestError(f"prompt {index}: {error}") from None

        tasks = [asyncio.create_task(complete(index)) for index in range(len(prompts))]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def _start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._closing:
            if self._closed:
                work.close()
                raise EngineError(f"this {type(self).__name__} is closed")
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        future = self._start(work)
        try:
            return future.result()
        except CancelledError:
            raise EngineError(f"this {type(self).__name__} was closed") from None
        finally:
            future.cancel()  # after Ctrl-C, the work must not go on

    async def _await(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return await asyncio.wrap_future(self._start(work))
        except asyncio.CancelledError:
            caller = asyncio.current_task()
            if caller and not caller.cancelling():
                raise EngineError(f"this {type(self).__name__} was closed") from None
            raise

    def _iterate(self, source: AsyncGenerator[T]) -> Generator[T]:
        puller = _Puller(source)
        try:
            while (item := self._wait(puller.next())) is not None:
                yield item
        finally:
            with suppress(EngineError):
                self._start(puller.close())

    async def _aiterate(self, source: AsyncGenerator[T]) -> AsyncGenerator[T]:
        puller = _Puller(source)
        try:
            while (item := await self._await(puller.next())) is not None:
                yield item
        finally:
            with suppress(EngineError):
                self._start(puller.close())
