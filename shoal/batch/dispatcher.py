"""Submits a batch's rows to the engine, ordered so that they hit the prefix cache."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from shoal.batch.rows import Row
from shoal.errors import EngineError, RequestError, ShoalError

_MAX_WINDOW_CHARACTERS = 16 << 20  # long rows make a shorter window
_MAX_WINDOW_CHOICES = 1 << 16  # and so do rows with many choices, each of which takes memory once it is prepared
_PREPARE_CONCURRENCY = 32

_log = logging.getLogger("shoal")


@dataclass(frozen=True, slots=True)
class PreparedRequest:
    """A row's request, validated and tokenized but not yet submitted."""

    prompts: Sequence[list[int]]  # token ids; a completions request may have several prompts
    num_seqs: int  # its choices over all prompts, each of which counts towards max_num_seqs
    run: Callable[[], Awaitable[dict[str, Any]]]  # generates, and returns the response's body


class BatchEngine(Protocol):
    """The interface of the engine, as a batch job uses it."""

    weights: bytes  # the checkpoint's fingerprint

    @property
    def capacity(self) -> int:
        """The sequences that all workers together can run at once. Autoscaling changes it."""

    async def run(self) -> None:
        """Run the engine's background loop until cancelled. Requests make progress only while it runs."""

    async def prepare(self, url: str, body: dict[str, Any]) -> PreparedRequest:
        """Validate and tokenize the body of a request to this route. Raises RequestError for a bad one."""

    def error_response(self, error: ShoalError, url: str) -> tuple[int, dict[str, Any]]:
        """The HTTP status and body that the server would send for this error, on the route `url`."""


def _num_choices(body: dict[str, Any]) -> int:
    """About how many sequences a body asks for. It has not been validated yet."""
    n, prompts = body.get("n"), body.get("prompt") or body.get("input")
    has_several = isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list)
    return max(1, n if isinstance(n, int) else 1) * (len(prompts or ()) if has_several else 1)


class RowDispatcher:
    """Keeps the engine full of rows, and calls `on_result(row, status_code, body)` once for each.

    Rows are read a window at a time, and each window is sorted by prompt. The next window is prepared while this one
    runs, so memory holds only two windows and the rows in flight.
    """

    def __init__(
        self, engine: BatchEngine, window_size: int, on_result: Callable[[Row, int, dict[str, Any]], None]
    ) -> None:
        self._engine = engine
        self._window_size = window_size
        self._on_result = on_result
        self._seqs_in_flight = 0
        self._row_finished = asyncio.Event()

    async def run(self, rows: Iterator[Row]) -> None:
        """Return when every row has its result. An EngineError ends it early."""
        async with asyncio.TaskGroup() as group:
            window = await self._next_window(rows)
            while window is not None:
                next_window = group.create_task(self._next_window(rows))
                while window:
                    # Twice the capacity, so that a request is already queued whenever one finishes.
                    while self._seqs_in_flight >= 2 * self._engine.capacity:
                        self._row_finished.clear()
                        await self._row_finished.wait()
                    row, prepared = window.popleft()
                    self._seqs_in_flight += prepared.num_seqs
                    group.create_task(self._run_row(row, prepared))
                window = await next_window

    async def _next_window(self, rows: Iterator[Row]) -> deque[tuple[Row, PreparedRequest]] | None:
        """Read, prepare and sort the next window, or return None at the input's end. Bad rows get their errors here."""
        if not (taken := await asyncio.to_thread(self._read_window, rows)):
            return None
        window = []
        for start in range(0, len(taken), _PREPARE_CONCURRENCY):
            chunk = taken[start : start + _PREPARE_CONCURRENCY]
            prepared = await asyncio.gather(*map(self._prepare, chunk))
            window += [(row, each) for row, each in zip(chunk, prepared, strict=True) if each]
        # Sorting puts prompts with a common prefix side by side. Different salts share no blocks, so salt comes first.
        return deque(sorted(window, key=lambda entry: (entry[0].body.get("cache_salt") or "", entry[1].prompts)))

    def _read_window(self, rows: Iterator[Row]) -> list[Row]:
        taken, size, num_extra_choices = list[Row](), 0, 0
        while len(taken) < self._window_size and size < _MAX_WINDOW_CHARACTERS and (row := next(rows, None)):
            taken.append(row)
            size += row.size
            if (num_extra_choices := num_extra_choices + _num_choices(row.body) - 1) >= _MAX_WINDOW_CHOICES:
                break
        return taken

    async def _prepare(self, row: Row) -> PreparedRequest | None:
        try:
            if row.problem:
                raise RequestError(row.problem)
            return await self._engine.prepare(row.url, row.body)
        except Exception as error:
            self._fail_row(row, error)
            return None

    async def _run_row(self, row: Row, prepared: PreparedRequest) -> None:
        try:
            body = await prepared.run()
        except Exception as error:
            self._fail_row(row, error)
        else:
            self._on_result(row, 200, body)
        self._seqs_in_flight -= prepared.num_seqs
        self._row_finished.set()

    def _fail_row(self, row: Row, error: Exception) -> None:
        if isinstance(error, EngineError):
            raise error  # not the row's fault: it gets no result, so that a rerun tries it again
        if not isinstance(error, ShoalError):
            _log.error("Line %d hit a bug in Shoal", row.line, exc_info=error)
            error = ShoalError(f"internal error: {error!r}")
        self._on_result(row, *self._engine.error_response(error, row.url))
