"""The messages between the supervisor and front ends in other processes."""

from dataclasses import dataclass

from shoal.cluster.supervision.state import ClusterState


@dataclass(frozen=True)
class TrainingState:
    """A snapshot of the attributes of `TrainingControl`."""

    is_paused: bool
    sleeping: tuple[str, ...]
    why_not_serving: str | None
    num_updates: int


@dataclass(frozen=True)
class SharedState:
    """Supervisor to front end, whenever it changes."""

    cluster: ClusterState
    training: TrainingState | None  # None unless weight updates are enabled


@dataclass(frozen=True)
class Hello:
    """Front end to supervisor, on connecting: what it still holds from an earlier connection."""

    reservations: dict[int, int]  # numbers of choices, by reservation id
    names: set[str]  # the request ids by which its requests can be aborted
