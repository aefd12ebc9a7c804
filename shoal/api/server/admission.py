"""Admission control: one bound on open requests, for the HTTP and gRPC servers of all front ends together."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from typing import NoReturn

from shoal.api.frontend import Frontend
from shoal.config import ServerConfig
from shoal.errors import EngineError, OverloadedError


class Admission:
    """Counts open requests, and refuses those beyond what the workers can run plus `max_queued_requests`."""

    def __init__(self, frontend: Frontend, config: ServerConfig) -> None:
        self.reader_timeout = config.reader_timeout  # ends a request whose client has stopped reading
        self.draining = False
        self.idle = asyncio.Event()  # set while no request is open
        self.idle.set()
        self._frontend = frontend
        self._max_queued = config.max_queued_requests
        self._num_open = 0

    @property
    def why_not_ready(self) -> str | None:
        """Why the server cannot take requests, as /ready reports it; or None if it can."""
        if self.draining:
            return "this server is shutting down"
        has_worker = self._frontend.supervisor.state.has_ready_worker
        return self._frontend.why_not_serving or (None if has_worker else "no worker is ready")

    def start_draining(self) -> None:
        """Refuse all new requests, as the server shuts down."""
        self.draining = True

    @property
    def _limit(self) -> int:
        return self._frontend.supervisor.state.capacity + self._max_queued

    def _refuse(self, num_open: int) -> NoReturn:
        self._frontend.metrics.record_refusal()
        raise OverloadedError(f"{num_open} requests are open, and the limit is {self._limit}: try again later")

    @contextmanager
    def admit(self, num_choices: int) -> Iterator[None]:
        """Count work as open on this front end. It is enough for work that reaches no worker, such as parsing."""
        if self.draining:
            raise EngineError("this server is shutting down")
        if self._num_open and self._num_open + num_choices > self._limit:  # an idle server admits a request of any size
            self._refuse(self._num_open)
        self._num_open += num_choices
        self.idle.clear()
        try:
            yield
        finally:
            self._num_open -= num_choices
            if not self._num_open:
                self.idle.set()

    @asynccontextmanager
    async def admit_request(self, num_choices: int) -> AsyncIterator[None]:
        """Count a request as open on all front ends, from tokenisation until its response is sent.

        Each choice counts as one. But a request that would fill the queue alone leaves room for others to run.
        """
        num_choices = min(num_choices, max(self._max_queued, self._frontend.supervisor.state.capacity))
        shared = self._frontend.shared
        with self.admit(num_choices):
            async with shared.reserve(num_choices, self._limit) if shared else nullcontext() as num_open:
                if num_open is not None:
                    self._refuse(num_open)
                yield
