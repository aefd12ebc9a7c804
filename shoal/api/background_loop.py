"""An event loop on a thread of its own, which synchronous code and other event loops can both call into."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any, Generic, TypeVar

from shoal.errors import EngineError

T = TypeVar("T")


def _log_unless_cancelled(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Log the loop's unhandled errors, but no cancellation.

    `stop` cancels a `gather` together with its children, and nobody is then left to retrieve its CancelledError.
    """
    if not isinstance(context.get("exception"), asyncio.CancelledError):
        loop.default_exception_handler(context)


class _LockedGenerator(Generic[T]):
    """An async generator whose `close` waits for a cancelled `next` to unwind: a running one cannot be closed."""

    def __init__(self, source: AsyncGenerator[T]) -> None:
        self._source = source
        self._lock = asyncio.Lock()

    async def next(self) -> T | None:
        async with self._lock:
            return await anext(self._source, None)

    async def close(self) -> None:
        async with self._lock:
            await self._source.aclose()


class BackgroundLoop:
    """Runs coroutines for callers on any thread. After `refuse_new_work`, calls raise an EngineError naming `owner`."""

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._lock = threading.Lock()
        self._closed = False
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(_log_unless_cancelled)
        self._thread = threading.Thread(target=self._loop.run_forever, name="shoal-event-loop", daemon=True)
        self._thread.start()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Start the coroutine, without waiting for it."""
        with self._lock:
            if self._closed:
                coroutine.close()
                raise EngineError(f"this {self._owner} is closed")
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run the coroutine, blocking the calling thread until it ends."""
        future = self.submit(coroutine)
        try:
            return future.result()
        except CancelledError:
            raise EngineError(f"this {self._owner} was closed") from None
        finally:
            future.cancel()  # after Ctrl-C, the coroutine must not go on

    async def arun(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run the coroutine, awaiting it from another event loop."""
        try:
            return await asyncio.wrap_future(self.submit(coroutine))
        except asyncio.CancelledError:
            caller = asyncio.current_task()
            if caller and not caller.cancelling():  # so `stop` cancelled it
                raise EngineError(f"this {self._owner} was closed") from None
            raise

    def iterate(self, source: AsyncGenerator[T]) -> Generator[T]:
        """Iterate `source` from synchronous code. Closing the result closes `source`."""
        generator = _LockedGenerator(source)
        try:
            while (item := self.run(generator.next())) is not None:
                yield item
        finally:
            with suppress(EngineError):
                self.submit(generator.close())

    async def aiterate(self, source: AsyncGenerator[T]) -> AsyncGenerator[T]:
        """Iterate `source` from another event loop. Closing the result closes `source`."""
        generator = _LockedGenerator(source)
        try:
            while (item := await self.arun(generator.next())) is not None:
                yield item
        finally:
            with suppress(EngineError):
                self.submit(generator.close())

    def refuse_new_work(self) -> bool:
        """Begin to close. Only the first caller gets True, and it must call `stop`."""
        with self._lock:
            was_open, self._closed = not self._closed, True
        return was_open

    def stop(self, finalise: Callable[[], Awaitable[None]]) -> None:
        """Cancel every task, run `finalise` on the loop, and end the thread."""

        async def shut_down() -> None:
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._loop.shutdown_asyncgens()
            await finalise()

        asyncio.run_coroutine_threadsafe(shut_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
