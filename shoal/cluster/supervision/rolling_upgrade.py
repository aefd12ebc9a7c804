"""Rolling upgrades: replacing the workers, one at a time, with workers of another checkpoint or other settings.

    with spare resources:   start a new worker -> retire an old one -> give its rank to the new one
    without:                retire an old worker -> start a new one

A retired worker's requests move to other workers of its deployment. The last of those finishes them before it stops,
so no request sees two deployments. If a new worker does not start, the same steps put old workers back.
"""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

from shoal.cluster.supervision.deployment import Deployment
from shoal.cluster.supervision.worker_handle import WorkerState
from shoal.cluster.supervision.worker_pool import WorkerPool
from shoal.cluster.supervision.worker_slot import WorkerSlot
from shoal.config import EngineConfig
from shoal.errors import ConfigError, RequestError, ShoalError
from shoal.worker.loading.checkpoint import Checkpoint

_log = logging.getLogger("shoal")
_POLL_SECONDS = 0.05

# The settings that a roll cannot change, under the reason for that.
_FIXED_SETTINGS = {
    "use `shoal scale`": ("workers",),
    "load and unload adapters while serving": ("lora_modules",),
    "clients depend on it": ("served_model_name", "skip_tokenizer_init", "enable_lora", "enable_weight_updates"),
    "readers of KV events depend on it": ("tokens_per_block", "event_buffer_max_size"),
    "it is fixed at start": (
        *("ray_address", "placement_group", "placement_group_bundle_indices", "prefill_workers", "expert_parallel"),
        *("attention_dp_events_gather_period_ms", "kv_connector", "otlp_traces_endpoint"),
    ),
}
_BUNDLE_SETTINGS = ("device", "tensor_parallel_size", "gpus_per_worker", "cpu_threads")


@dataclass(frozen=True)
class RollRequest:
    """Front end to supervisor: the deployment to roll to."""

    base: str  # the id of the deployment to whose settings the changes were applied
    config: EngineConfig  # from `rolled_config`
    checkpoint: Checkpoint
    version: str | None = None  # the weight version. By default it changes only if the weights do
    drain_first: bool = False  # stop each old worker before its replacement starts, even if there is room for both


def flat_settings(config: EngineConfig) -> dict[str, Any]:
    """A config's settings, with those of the KV cache at the top level. The engine's `dtype` hides the cache's."""
    values = asdict(config)
    cache = values.pop("kv_cache_config")
    return {**cache, **values, "kv_cache_dtype": cache["dtype"]}


def rolled_checkpoint(current: Checkpoint, config: EngineConfig, changes: Mapping[str, Any]) -> Checkpoint:
    """The files for a `rolled_config`. A hub model or draft model keeps its commit unless the changes name it."""
    keeps_model = current.commit and changes.keys().isdisjoint(("model", "revision"))
    keeps_draft = current.draft and current.draft.commit and "speculative_model" not in changes
    checkpoint = current if keeps_model else Checkpoint.pin(config.model, config.revision)
    return replace(checkpoint, draft=current.draft if keeps_draft else None).with_draft(config)


def rolled_config(current: EngineConfig, changes: Mapping[str, Any]) -> EngineConfig:
    """The config with these settings changed, as a config file names them. Raises ConfigError if a roll cannot."""
    if current.expert_parallel:
        raise ConfigError("under expert_parallel the workers start and stop together, so they cannot roll")
    if changes.keys() & {"min_workers", "max_workers"} and "workers" not in changes:
        current = replace(current, workers=None)  # the new bounds must hold today's number, and not the first one
    kept = asdict(current) | ({"revision": None} if changes.get("model", current.model) != current.model else {})
    if isinstance(cache := changes.get("kv_cache_config"), Mapping):
        changes = {**changes, "kv_cache_config": {**asdict(current.kv_cache_config), **cache}}
    config = EngineConfig.from_dict({**kept, **changes})
    old, new = flat_settings(current), flat_settings(config)
    bundles = {"the placement group's bundles were chosen for it": _BUNDLE_SETTINGS} if config.placement_group else {}
    for reason, names in (_FIXED_SETTINGS | bundles).items():
        if name := next((name for name in names if old[name] != new[name]), None):
            raise ConfigError(f"a roll cannot change {name}: {reason}")
    return replace(config, served_model_name=current.model_names)


def require_not_rolling(pool: WorkerPool) -> None:
    if pool.is_rolling:
        raise RequestError("a roll is in progress: try again when it has ended")


@contextmanager
def rolling(pool: WorkerPool) -> Iterator[None]:
    """The context of a roll, in which other rolls, scaling and a trainer's calls are refused."""
    require_not_rolling(pool)
    pool.is_rolling = True
    try:
        yield
    finally:
        pool.is_rolling = False


class RollingUpgrade:
    """One roll of a pool to a `new` deployment. `finish_requests` is `RequestTracker.finish_pinned`."""

    def __init__(
        self, pool: WorkerPool, new: Deployment, finish_requests: Callable[[Deployment], int], *, drains_first: bool
    ) -> None:
        self._pool = pool
        self._old, self._new = pool.deployment, new
        self._target = new
        self._finish_requests = finish_requests
        self._drains_first = drains_first or not new.placement.has_spare_room()
        self._num_workers = pool.target_size

    def status(self) -> dict[str, Any]:
        """The entry `roll` of the public status."""
        state = "rolling" if self._target is self._new else "rolling back"
        done = sum(slot.is_ready for slot in self._slots_of(self._target))
        return {"state": state, "done": done, "total": self._num_workers}

    async def run(self) -> None:
        """Return when every worker is new. Raises RequestError, with the reason, if a new worker did not start."""
        try:
            await self._replace_all(self._old, self._new)
            for slot in [slot for slot in self._pool.slots if slot.deployment is not self._new]:
                await self._retire(slot)  # it was already draining when the roll began
            self._pool.deployment = self._new
        except ShoalError as error:
            outcome = await self._roll_back()
            _log.error("The roll has failed: %s", message := f"a new worker did not start: {error}. {outcome}")
            raise RequestError(message) from None
        _log.info("The roll has ended: weight version %r", self._new.weight_version)

    async def _roll_back(self) -> str:
        """Go back to the old deployment, and return a sentence on the outcome."""
        self._target, self._old.takes_requests = self._old, True
        slots = [slot for slot in self._pool.slots if not slot.retiring]
        is_prefill = sum(slot.worker.prefill_only for slot in slots) < self._old.config.prefill_workers
        try:
            if len(slots) < self._num_workers:  # one was drained for the worker that did not start
                await self._pool.start_worker(self._old, is_prefill)
            await self._replace_all(self._new, self._old)
        except ShoalError as error:
            return f"Nor did an old one start again: {error}. {self._keep_what_serves()}"
        return "The old workers go on"

    def _keep_what_serves(self) -> str:
        """When neither deployment can start a worker: make the one with more workers current, and keep trying."""
        self._old.takes_requests = self._new.takes_requests = True
        if len(self._slots_of(self._new)) > len(self._slots_of(self._old)):
            self._pool.deployment = self._new
        self._pool.scale(self._num_workers)
        return "The workers that are ready go on: roll again, to a model that starts"

    async def _replace_all(self, old: Deployment, new: Deployment) -> None:
        while slots := self._slots_to_replace(old, new):
            # A worker that is not ready may never be again, if its files have been overwritten.
            slot = min(slots, key=lambda slot: slot.is_ready)
            if self._drains_first or not slot.is_ready:
                await self._retire(slot)
                await self._pool.start_worker(new, slot.worker.prefill_only)
            else:
                successor = await self._pool.start_worker(new, slot.worker.prefill_only, replaces=slot)
                await self._retire(slot)
                self._pool.move_to_rank(successor, slot.worker.rank)  # outside routers listen on a port for each rank

    def _slots_to_replace(self, old: Deployment, new: Deployment) -> list[WorkerSlot]:
        """The slots of `old`. Going forward, also any of an earlier deployment that a failed roll has left."""
        if new is self._old:
            return self._slots_of(old)
        return [slot for slot in self._pool.slots if slot.deployment is not new and not slot.retiring]

    async def _retire(self, slot: WorkerSlot) -> None:
        deployment = slot.deployment
        slot.finishes_requests = True
        slot.start_retiring()
        if not any(other.is_ready for other in self._slots_of(deployment)):
            deployment.takes_requests = False
            while slot.group.state is WorkerState.DRAINING and self._finish_requests(deployment):
                await asyncio.sleep(_POLL_SECONDS)
        slot.group.stop_requested.set()
        await slot.removed.wait()

    def _slots_of(self, deployment: Deployment) -> list[WorkerSlot]:
        return [slot for slot in self._pool.slots if slot.deployment is deployment and not slot.retiring]
