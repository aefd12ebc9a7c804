"""The remote tracker: a front end's stand-in for the `RequestTracker` in the supervisor's process."""

import asyncio
from dataclasses import dataclass
from itertools import count

from shoal.cluster.messages import merge_outputs
from shoal.cluster.remote.connection import Connection
from shoal.cluster.supervision.state import ClusterState
from shoal.cluster.supervision.tracker_protocols import Receiver
from shoal.errors import EngineError, ShoalError
from shoal.request import Output, Request

_Weights = tuple[bytes, bytes | None]  # the root of the block hashes, and the adapter's key


@dataclass(eq=False)
class RemoteRequest:
    """One request's state in the remote tracker. To the tracker's callers it is only a handle."""

    id: str  # on the connection
    request: Request  # its `generated` grows as outputs arrive
    receiver: Receiver
    weights: _Weights | None  # the only ones that it can have run on; None if there are several
    paused: bool = False


def _weights(state: ClusterState, request: Request) -> _Weights | None:
    adapter = next((lora.key for lora in state.loras if lora.name == request.params.model), None)
    return None if state.is_rolling else (state.namespace, adapter)


class RemoteTracker:
    """Sends requests to the supervisor, and passes on their outputs.

    It keeps each request's tokens too. So after a lost connection, or a restart of the supervisor, it submits the
    requests again, if the cluster still has the weights on which they began.
    """

    def __init__(self, state: ClusterState) -> None:
        self.failure: str | None = None  # once set, the reason why no request is accepted
        self._state = state
        self._connection: Connection | None = None
        self._ids = count()
        self._open: dict[str, RemoteRequest] = {}
        self._unsent: list[tuple[str, str, Request | None]] = []  # see `FrontendSession.command`
        self._undelivered: list[Output] = []

    @property
    def weight_version(self) -> str:
        return self._state.weight_version

    def submit(self, request: Request, receiver: Receiver) -> RemoteRequest:
        if self.failure:
            raise EngineError(self.failure)
        tracked = RemoteRequest(str(next(self._ids)), request, receiver, _weights(self._state, request))
        self._open[tracked.id] = tracked
        self._command("submit", tracked)
        return tracked

    def abort(self, tracked: RemoteRequest) -> None:
        if self._open.pop(tracked.id, None):
            self._command("abort", tracked)

    def pause(self, tracked: RemoteRequest) -> None:
        if not tracked.paused:
            tracked.paused = True
            self._command("pause", tracked)

    def resume(self, tracked: RemoteRequest) -> None:
        if tracked.paused:
            tracked.paused = False
            self._command("resume", tracked)

    def stats(self) -> dict[str, int]:
        """No entries for the public status: the supervisor's count the requests of all front ends."""
        return {}

    def stop(self) -> None:
        """Fail the open requests, and refuse any more."""
        self.failure = "the engine has stopped"
        self.fail_all(self.failure)

    def fail_all(self, reason: str) -> None:
        for request_id in list(self._open):
            self.on_error(request_id, EngineError(reason))

    def _command(self, method: str, tracked: RemoteRequest) -> None:
        if self._connection:
            if not self._unsent:
                asyncio.get_running_loop().call_soon(self._send_commands)
            self._unsent.append((method, tracked.id, tracked.request if method == "submit" else None))

    def _send_commands(self) -> None:
        if self._connection and self._unsent:
            self._connection.notify("command", self._unsent)
        self._unsent = []

    # Notifications from the client

    def on_state(self, state: ClusterState) -> None:
        if state.is_rolling and not self._state.is_rolling:
            for tracked in self._open.values():
                tracked.weights = None
        self._state = state

    def on_connected(self, connection: Connection, *, has_weights: bool) -> None:
        """Submit the open requests. `has_weights` is False if the cluster has lost a trainer's update."""
        self._connection = connection
        for tracked in list(self._open.values()):
            if has_weights and tracked.weights and tracked.weights == _weights(self._state, tracked.request):
                self._command("submit", tracked)
                if tracked.paused:
                    self._command("pause", tracked)
            else:
                reason = "the cluster's supervisor was lost, and its weights may have changed: send the request again"
                self.on_error(tracked.id, EngineError(reason))

    def on_disconnected(self) -> None:
        self._connection, self._unsent = None, []
        self._deliver()

    def on_outputs(self, outputs: list[Output]) -> None:
        """Take outputs. All that have arrived are delivered together, so a front end that is behind can merge them."""
        if not self._undelivered:
            asyncio.get_running_loop().call_soon(self._deliver)
        self._undelivered += outputs

    def on_error(self, request_id: str, error: ShoalError) -> None:
        self._deliver()
        if tracked := self._open.pop(request_id, None):
            tracked.receiver(error)

    def _deliver(self) -> None:
        outputs, self._undelivered = self._undelivered, []
        for output in merge_outputs(outputs):
            if tracked := self._open.get(output.request_id):
                tracked.request.generated += output.tokens
                if output.finish_reason:
                    del self._open[tracked.id]
                tracked.receiver(output)
