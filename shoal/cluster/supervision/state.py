"""The cluster's state: all that a front end may know of the cluster without asking the supervisor."""

from dataclasses import dataclass

from shoal.cluster.messages import WorkerInfo
from shoal.config import EngineConfig
from shoal.request import LoraRef
from shoal.worker.loading.checkpoint import Checkpoint


@dataclass(frozen=True)
class ClusterState:
    """A snapshot of what the supervisor owns. Read `Supervisor.state` again for a newer one.

    The first six fields describe the current deployment, which during a rolling upgrade is still the old one.
    """

    deployment: str  # its id
    config: EngineConfig
    checkpoint: Checkpoint
    model: WorkerInfo  # the model as clients see it
    namespace: bytes
    weight_version: str
    is_rolling: bool  # there may be workers of another deployment
    target_workers: int  # the number of workers, without those that are leaving
    num_workers: int  # including those that are starting, draining or about to be replaced
    capacity: int  # how many requests the workers can run at once
    has_ready_worker: bool
    loras: tuple[LoraRef, ...]  # the adapters that a request may name
