"""The request tracker's state for one request."""

from array import array
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shoal.cluster.messages import RoutingRequest
from shoal.cluster.supervision.deployment import Deployment
from shoal.cluster.supervision.tracker_protocols import Receiver, Worker
from shoal.request import Request

if TYPE_CHECKING:
    from shoal.tracing.spans import AttemptSpans

# A quarantine lasts for this many tokens past those delivered: the worker may have been some steps ahead.
QUARANTINE_TOKENS = 8


@dataclass(eq=False)
class Pin:
    """The deployment that runs all the requests with one `parent_id`."""

    deployment: Deployment | None = None  # None until the first of them is routed
    has_output: bool = False


@dataclass(eq=False)
class TrackedRequest:
    """One request's state in the tracker. To the tracker's callers it is only a handle."""

    request: Request  # its `generated` grows as outputs arrive
    receiver: Receiver
    pin: Pin
    attempt_id: str | None = None  # None while it is paused or held, or waits for a crash diagnosis
    worker: Worker | None = None  # None until the attempt is routed
    kv_source: Worker | None = None  # a live worker that it has just left, and that still has its blocks
    spans: "AttemptSpans | None" = None  # of its current attempt, if it is traced
    paused: bool = False
    is_held: bool = False  # it would have an attempt, but for `hold_all`
    num_crashes: int = 0  # crashes of its workers since its last output
    hang_repeats_until: int = 0  # a GPU that hangs before it has generated so many tokens repeats an earlier hang

    @property
    def is_quarantined(self) -> bool:
        return len(self.request.generated) < self.request.quarantined_until

    def routing_request(self, attempt_id: str, *, has_encoder: bool) -> RoutingRequest:
        """That of the current attempt, or of the next. An encoder-decoder is routed by the encoder's input alone."""
        request, deployment = self.request, self.pin.deployment
        assert deployment
        ids = request.prompt if has_encoder else request.prompt + request.generated
        tokens = array("I", ids).tobytes()  # the same bytes as with "i", in a third of the time
        salt = request.params.cache_salt
        has_kv_source = bool(self.kv_source) or attempt_id != self.attempt_id
        return RoutingRequest(attempt_id, tokens, salt, has_kv_source, request.lora, deployment.number)


@dataclass(frozen=True)
class Interrupted:
    """A request as it was when its worker failed, kept until the failure has been diagnosed."""

    tracked: TrackedRequest
    attempt_id: str | None  # the attempt that ran on the failed worker
    quarantine_until: int  # where its quarantine ends, if the failure was a crash
    awaits_diagnosis: bool  # it was already quarantined, so it is not resubmitted before the diagnosis


def note_hang(interrupted: Interrupted) -> bool:
    """Note that a GPU hung or a worker froze with a request. Returns whether one did at about the same token before."""
    tracked, until = interrupted.tracked, interrupted.quarantine_until
    is_repeat = until - QUARANTINE_TOKENS < tracked.hang_repeats_until
    tracked.hang_repeats_until = until
    return is_repeat
