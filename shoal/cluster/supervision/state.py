"""The cluster's state: all that a front end may know of the cluster without asking the supervisor."""

from dataclasses import dataclass

from shoal.cluster.messages import WorkerInfo
from shoal.request import LoraRef


@dataclass(frozen=True)
class ClusterState:
    """A snapshot of what the supervisor owns. Read `Supervisor.state` again for a newer one."""

    model: WorkerInfo  # the model as clients see it
    num_workers: int  # including those that are starting, draining or about to be replaced
    capacity: int  # how many requests the workers can run at once
    has_ready_worker: bool
    loras: tuple[LoraRef, ...]  # the adapters that a request may name
