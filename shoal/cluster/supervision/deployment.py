"""Deployments: a cluster has one, and two during a rolling upgrade."""

import uuid
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from shoal.cluster.messages import WorkerInfo
from shoal.config import EngineConfig, KvCacheConfig
from shoal.training import FIRST_WEIGHT_VERSION
from shoal.worker.loading.checkpoint import Checkpoint

if TYPE_CHECKING:
    from shoal.cluster.runtime.placement import Placement

_VERSION_DIGITS = 12


def with_events_for_routing(config: EngineConfig) -> EngineConfig:
    """The config for the actors. An event_buffer_max_size of 0 is for outside readers, and not for the router."""
    cache = config.kv_cache_config
    if cache.event_buffer_max_size or config.routing != "cache-aware":
        return config
    return replace(config, kv_cache_config=replace(cache, event_buffer_max_size=KvCacheConfig.event_buffer_max_size))


@dataclass(eq=False)
class Deployment:
    """One checkpoint with one set of settings. Its workers give the same answers, so a request may move among them."""

    number: int  # counts a cluster's rolling upgrades
    config: EngineConfig
    checkpoint: Checkpoint
    placement: "Placement"
    # A trainer changes these two, but only while no request is on a worker.
    weight_version: str = FIRST_WEIGHT_VERSION
    namespace: bytes = b""  # the root of its block hashes
    takes_requests: bool = True  # False while its last worker finishes the requests that it has
    has_given_version: bool = False  # the caller of a roll chose its `weight_version`
    id: str = field(default_factory=lambda: uuid.uuid4().hex)  # unlike `number`, it is new after a supervisor's restart
    file_versions: object = None  # of its checkpoint, just before the first workers loaded it
    _model: WorkerInfo | None = field(default=None, init=False)

    @property
    def has_loaded(self) -> bool:
        return self._model is not None

    @property
    def model(self) -> WorkerInfo:
        """The model as its first workers loaded it. Every later worker must load the same."""
        assert self._model
        return self._model

    @model.setter
    def model(self, model: WorkerInfo) -> None:
        self._model, self.namespace = model, model.namespace

    def follow_weights(self, weights: bytes, version: str) -> None:
        """Keep the `version` of earlier `weights` if these are the same, and otherwise name these after their files."""
        if not self.has_given_version:
            own_name = self.checkpoint.commit or self.model.weights.hex()[:_VERSION_DIGITS]
            self.weight_version = version if self.model.weights == weights else own_name
