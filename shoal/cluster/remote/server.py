"""The supervisor's server: it gives front ends in other processes one cluster, one set of limits and one of metrics."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from shoal.cluster.heap import trim_heap_periodically
from shoal.cluster.remote.connection import Connection
from shoal.cluster.remote.messages import SharedState, TrainingState
from shoal.cluster.remote.session import FrontendSession
from shoal.cluster.sockets import Endpoint, listen_on_free_port
from shoal.cluster.supervision.request_tracker import RequestTracker
from shoal.cluster.supervision.supervisor import Supervisor
from shoal.errors import ShoalError

_log = logging.getLogger("shoal")
_STATE_POLL_SECONDS = 0.1
_ANSWER_SECONDS = 2.0  # a front end that takes longer to answer is left out, so that a frozen one holds up no other


class SupervisorServer:
    """Listens on a free port of `host`. `on_state` is called with each new state that the front ends are sent."""

    def __init__(
        self,
        cleanup: ExitStack,
        supervisor: Supervisor,
        host: str,
        on_state: Callable[[SharedState], None] = lambda _: None,
    ) -> None:
        config = supervisor.state.config
        self.supervisor = supervisor
        self.tracker = RequestTracker(supervisor)
        self.training = supervisor.training_control(cleanup, self.tracker) if config.enable_weight_updates else None
        self.sessions: list[FrontendSession] = []
        self.metric_totals = Counter[Any]()  # of all front ends, including those that have gone
        self._on_state = on_state
        self._sent_state: SharedState | None = None
        self._listener = cleanup.enter_context(listen_on_free_port(host))
        self.endpoint = Endpoint(host, self._listener.getsockname()[1], config.worker_timeout)

    async def run(self) -> None:
        """Supervise the workers and serve the front ends, until cancelled."""
        async with asyncio.TaskGroup() as tasks:

            def on_connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
                tasks.create_task(self._serve(reader, writer))

            server = await asyncio.start_server(on_connect, sock=self._listener.dup())
            tasks.create_task(self.supervisor.run(self.tracker))
            tasks.create_task(self.tracker.run())
            tasks.create_task(trim_heap_periodically())
            try:
                while True:
                    self.publish_state()
                    await asyncio.sleep(_STATE_POLL_SECONDS)
            finally:
                server.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if (connection := await Connection.accept(reader, writer, self.endpoint)) is None:
            return
        self.sessions.append(session := FrontendSession(self, connection))
        try:
            await connection.run(session)
        finally:
            self.sessions.remove(session)
            if (num_aborted := session.abort_all()) and session.process:
                pid, node = session.process["pid"], session.process["node"]
                _log.warning("The front end with pid %d on %s has gone: %d request(s) aborted", pid, node, num_aborted)

    def publish_state(self) -> SharedState:
        """Send the state to every front end if it has changed, and return it."""
        training = None
        if control := self.training:
            training = TrainingState(control.is_paused, control.sleeping, control.why_not_serving, control.num_updates)
        if (state := SharedState(self.supervisor.state, training)) != self._sent_state:
            self._sent_state = state
            self._on_state(state)
            for session in self.sessions:
                session.connection.notify("on_state", state)
        return state

    async def synchronise(self) -> None:
        """Return when every front end has the current state, so that a caller sees its change at any of them."""
        self.publish_state()
        await self.ask_all("on_ping")

    async def ask_all(self, method: str, *arguments: object) -> list[Any]:
        """Call a method of every front end's `SupervisorClient`, and return the answers that come in time."""
        answers = []

        async def ask(session: FrontendSession) -> None:
            with suppress(ShoalError, TimeoutError):
                answers.append(await asyncio.wait_for(session.connection.call(method, *arguments), _ANSWER_SECONDS))

        await asyncio.gather(*map(ask, self.sessions))
        return answers
