"""A server's bound on its open requests, shared by both doors. Beyond it, a request is refused at once."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from shoal.api.frontend import Frontend
from shoal.config import ServerConfig
from shoal.errors import EngineError, OverloadedError


class Admission:
    def __init__(self, frontend: Frontend, config: ServerConfig) -> None:
        self.reader_timeout = config.reader_timeout  # or a client that never reads would keep its place for ever
        self.draining = False
        self.idle = asyncio.Event()
        self.idle.set()
        self._frontend = frontend
        self._max_queued = config.max_queued_requests
        self._open = 0

    @property
    def ready(self) -> bool:
        return not self.draining and bool(self._frontend.supervisor.fleet.ready_workers())

    @contextmanager
    def admit(self, choices: int) -> Iterator[None]:
        """For the whole of a call, from before it is tokenised until its last piece has been sent."""
        if self.draining:
            raise EngineError("this server is shutting down")
        limit = self._frontend.supervisor.capacity + self._max_queued
        if self._open and self._open + choices > limit:  # a call larger than the limit can still run alone
            self._frontend.metrics.refuse()
            raise OverloadedError(f"{self._open} requests are open, and the limit is {limit}: try again later")
        self._open += choices
        self.idle.clear()
        try:
            yield
        finally:
            self._open -= choices
            if not self._open:
                self.idle.set()
