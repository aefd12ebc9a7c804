"""A bound on the memory that all requests' bodies take together, from their first byte."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shoal._fields import format_size
from shoal.api.protocol.errors import HttpError
from shoal.config import ServerConfig
from shoal.errors import OverloadedError

_MIN_LIMIT = 256 << 20
_FREE_BYTES = 1 << 20  # of a complete body, which the limit on open requests bounds
_RESERVED_FOR_UPLOADS = 1 / 32  # of the limit, since even a small body may arrive in pieces


@dataclass(eq=False)
class Upload:
    """One request's body, as the budget counts it."""

    size: int = 0
    is_dropped: bool = False
    waiting: asyncio.Timeout | None = None  # while it waits for more bytes


class BodyBudget:
    """Counts the bytes of unfinished uploads, and of the large bodies of open requests.

    When they exceed the limit, the oldest unfinished upload is dropped, and complete bodies may not take quite all of
    it. So neither stalled uploads nor large bodies can keep a small request out.
    """

    def __init__(self, config: ServerConfig) -> None:
        self.limit = max(_MIN_LIMIT, 4 * config.max_body_size)
        self.size = 0
        self._reader_timeout = config.reader_timeout
        self._unfinished: dict[Upload, None] = {}  # from the oldest

    @contextmanager
    def open(self) -> Iterator[Upload]:
        """Count a body until its request ends."""
        upload = Upload()
        try:
            yield upload
        finally:
            self._resize(upload, 0)
            self._unfinished.pop(upload, None)

    def add(self, upload: Upload, num_bytes: int, *, is_last: bool) -> None:
        """Count bytes that have arrived. Raises OverloadedError if there is no room for them."""
        if is_last:
            self._resize(upload, max(0, upload.size + num_bytes - _FREE_BYTES))
        else:
            self._resize(upload, upload.size + num_bytes)
        self._unfinished[upload] = None
        while upload.size and self.size > self.limit:
            self._drop(next(iter(self._unfinished)))
        if upload.is_dropped:
            raise self._error()
        if is_last:
            if upload.size and self._complete_size() + upload.size > self.limit * (1 - _RESERVED_FOR_UPLOADS):
                self._drop(upload)
                raise self._error()
            del self._unfinished[upload]

    def _complete_size(self) -> int:
        return self.size - sum(upload.size for upload in self._unfinished)

    @asynccontextmanager
    async def waiting(self, upload: Upload) -> AsyncIterator[None]:
        """Surround a wait for bytes, which is interrupted if the upload is dropped, or its client stays silent."""
        if upload.is_dropped:
            raise self._error()
        try:
            async with asyncio.timeout(self._reader_timeout) as upload.waiting:
                yield
        except TimeoutError:
            if not upload.is_dropped:
                raise HttpError("the rest of the body did not come within reader_timeout", 408) from None
        finally:
            upload.waiting = None
        if upload.is_dropped:
            raise self._error()

    def _resize(self, upload: Upload, size: int) -> None:
        self.size += size - upload.size
        upload.size = size

    def _drop(self, upload: Upload) -> None:
        del self._unfinished[upload]
        self._resize(upload, 0)
        upload.is_dropped = True
        if upload.waiting and not upload.waiting.expired():
            upload.waiting.reschedule(0)

    def _error(self) -> OverloadedError:
        return OverloadedError(
            f"the bodies of open requests fill this server's {format_size(self.limit)}: try again later"
        )


class BodyBudgetMiddleware:
    """Counts each HTTP body in a `BodyBudget`. A refusal is raised where the route reads the body."""

    def __init__(self, app: ASGIApp, budget: BodyBudget) -> None:
        self._app = app
        self._budget = budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        budget, has_more = self._budget, scope["type"] == "http"

        async def receive_and_count() -> Message:
            nonlocal has_more
            if not has_more:
                return await receive()
            async with budget.waiting(upload):
                message = await receive()
            has_more = message.get("more_body", False)
            budget.add(upload, len(message.get("body", b"")), is_last=not has_more)
            return message

        with budget.open() as upload:
            await self._app(scope, receive_and_count, send)
