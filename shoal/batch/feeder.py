"""Feeding rows to the engine: a window at a time, sorted so that rows which share a prefix run together."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from shoal.batch.rows import Row
from shoal.errors import EngineError, RequestError, ShoalError

_WINDOW_CHARACTERS = 16 << 20  # long rows make a shorter window
_PREPARED_TOGETHER = 32

_log = logging.getLogger("shoal")


@dataclass(frozen=True, slots=True)
class Prepared:
    prompts: Sequence[list[int]]
    choices: int  # each takes a seat
    answer: Callable[[], Awaitable[dict[str, Any]]]


class Model(Protocol):
    """What a job needs of an engine."""

    weights: bytes
    capacity: int

    async def run(self) -> None:
        """Carry requests until cancelled."""

    async def prepare(self, url: str, body: dict[str, Any]) -> Prepared: ...

    def error_response(self, error: ShoalError) -> tuple[int, dict[str, Any]]: ...


class Feeder:
    """Calls `finish(row, status_code, body)` once for each row. It holds two windows and the rows in flight."""

    def __init__(self, model: Model, window: int, finish: Callable[[Row, int, dict[str, Any]], None]) -> None:
        self._model = model
        self._window = window
        self._finish = finish
        self._in_flight = 0
        self._room = asyncio.Event()

    async def run(self, rows: Iterator[Row]) -> None:
        async with asyncio.TaskGroup() as group:
            window = await self._next_window(rows)
            while window is not None:
                following = group.create_task(self._next_window(rows))
                while window:
                    while self._in_flight >= 2 * self._model.capacity:  # so that a free seat is filled at once
                        self._room.clear()
                        await self._room.wait()
                    row, prepared = window.popleft()
                    self._in_flight += prepared.choices
                    group.create_task(self._answer(row, prepared))
                window = await following

    async def _next_window(self, rows: Iterator[Row]) -> deque[tuple[Row, Prepared]] | None:
        if not (taken := await asyncio.to_thread(self._take, rows)):
            return None
        window = []
        for start in range(0, len(taken), _PREPARED_TOGETHER):
            some = taken[start : start + _PREPARED_TOGETHER]
            prepared = await asyncio.gather(*map(self._prepare, some))
            window += [(row, each) for row, each in zip(some, prepared, strict=True) if each]
        # Sorted, the prompts are the leaves of their prefix tree from left to right. Salts never share a prefix.
        return deque(sorted(window, key=lambda entry: (entry[0].body.get("cache_salt") or "", entry[1].prompts)))

    def _take(self, rows: Iterator[Row]) -> list[Row]:
        taken, size = list[Row](), 0
        while len(taken) < self._window and size < _WINDOW_CHARACTERS and (row := next(rows, None)):
            taken.append(row)
            size += row.size
        return taken

    async def _prepare(self, row: Row) -> Prepared | None:
        try:
            if row.problem:
                raise RequestError(row.problem)
            return await self._model.prepare(row.url, row.body)
        except Exception as error:
            self._fail(row, error)
            return None

    async def _answer(self, row: Row, prepared: Prepared) -> None:
        try:
            body = await prepared.answer()
        except Exception as error:
            self._fail(row, error)
        else:
            self._finish(row, 200, body)
        self._in_flight -= prepared.choices
        self._room.set()

    def _fail(self, row: Row, error: Exception) -> None:
        if isinstance(error, EngineError):
            raise error  # not the row's fault, so it stays to be done
        if not isinstance(error, ShoalError):
            _log.error("Line %d met a bug in Shoal", row.line, exc_info=error)
            error = ShoalError(f"internal error: {error!r}")
        self._finish(row, *self._model.error_response(error))
