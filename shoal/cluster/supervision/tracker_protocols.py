"""The interfaces around the request tracker: what a front end needs of it, and what it needs of the cluster."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from shoal.cluster.messages import RoutingRequest
from shoal.cluster.supervision.deployment import Deployment
from shoal.errors import ShoalError
from shoal.request import EvictionHint, LoraRef, Output, Request

if TYPE_CHECKING:
    from shoal.tracing.tracer import Tracer

Receiver = Callable[[Output | ShoalError], None]  # takes a request's outputs, or the error that ends it


class Tracker(Protocol):
    """What a front end needs of a `RequestTracker`, or of the `RemoteTracker` that stands in for one."""

    failure: str | None

    @property
    def weight_version(self) -> str: ...

    def submit(self, request: Request, receiver: Receiver) -> Any:
        """Returns the handle that the next three take."""

    def abort(self, tracked: Any) -> None: ...

    def pause(self, tracked: Any) -> None: ...

    def resume(self, tracked: Any) -> None: ...

    def stats(self) -> dict[str, int]: ...


class Worker(Protocol):
    """What the tracker needs of one worker. A restarted worker is a new object."""

    rank: int
    epoch: int
    name: str  # the name by which peers pull blocks from it
    prefill_only: bool
    deployment: Deployment

    def submit(self, request: Request) -> None: ...

    def abort(self, request_id: str) -> None: ...


class Cluster(Protocol):
    """What the tracker needs of the cluster. `Supervisor` implements it."""

    tracer: "Tracer | None"

    @property
    def has_encoder(self) -> bool:
        """Whether the model is an encoder-decoder."""

    @property
    def weight_version(self) -> str:
        """That of the current deployment."""

    def ready_workers(self) -> Sequence[Worker]:
        """The workers that take requests."""

    def acquire_lora(self, name: str) -> LoraRef:
        """The adapter that has this name now, which the workers keep until `release_lora`."""

    def release_lora(self, lora: LoraRef) -> None: ...

    async def route(
        self, requests: list[RoutingRequest], unsent: list[str]
    ) -> Sequence[tuple[Worker, Worker | None, EvictionHint | None] | None]:
        """For each request, (its worker, a worker to pull its prefix from, a hint), or None to route it again.

        `unsent` has the attempt ids from the previous call that were never submitted to a worker.
        """
