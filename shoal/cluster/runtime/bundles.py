"""The bundles of a caller's placement group, which its workers take in turn and give back when they stop."""

import asyncio
from collections import Counter
from contextlib import ExitStack

import ray
from ray.util.placement_group import PlacementGroup, placement_group_table
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shoal.config import EngineConfig
from shoal.errors import ConfigError

_POLL_SECONDS = 0.1
_RESOLUTION = 10_000  # Ray counts a resource in parts of this size


class CallersPlacementGroup:
    """The placement group that `config` names. Its owner is the caller, so Shoal never removes it."""

    def __init__(self, config: EngineConfig) -> None:
        self.group = PlacementGroup(ray.PlacementGroupID.from_hex(config.placement_group))
        self.name = f"placement group {config.placement_group}"
        self.check_exists()
        self.bundles: dict[int, dict[str, float]] = placement_group_table(self.group)["bundles"]
        self.chosen = config.placement_group_bundle_indices or tuple(sorted(self.bundles))  # an index may repeat
        if (index := max(self.chosen)) not in self.bundles:
            raise ConfigError(f"{self.name} has {len(self.bundles)} bundle(s), so it has none at index {index}")

    @property
    def state(self) -> str:
        """Ray's word for it, such as PENDING or CREATED. It is a blocking call to the head node."""
        return str(placement_group_table(self.group).get("state", "REMOVED"))

    def check_exists(self) -> None:
        """Raise ConfigError if it is gone. Ray would let an actor wait for it for ever."""
        if self.state == "REMOVED":
            raise ConfigError(f"{self.name} is not in this Ray cluster, or has been removed")

    @property
    def has_gpus(self) -> bool:
        return any(self.bundles[index].get("GPU") for index in self.chosen)


class WorkerBundles:
    """Gives each worker a bundle for each of its shards, which needs `amount` of `resource`.

    A worker takes the first bundles that are free, and not those of its rank: scaling leaves gaps in the ranks.
    """

    def __init__(self, callers: CallersPlacementGroup, config: EngineConfig, resource: str, amount: float) -> None:
        self._callers = callers
        self._needs = f"{amount:g} {resource}"
        indices, tp_size = callers.chosen, config.tensor_parallel_size
        sizes = {index: callers.bundles[index].get(resource, 0) for index in indices}
        if not config.placement_group_bundle_indices:
            indices = tuple(index for index in indices if sizes[index] >= amount)
        for index, count in Counter(indices).items():
            if count * round(amount * _RESOLUTION) > round(sizes[index] * _RESOLUTION):
                raise ConfigError(
                    f"bundle {index} of {callers.name} has {sizes[index]:g} {resource}, but {count} process(es) "
                    f"would take {self._needs} each from it"
                )
        if config.placement_group_bundle_indices and len(indices) % tp_size:
            raise ConfigError(
                f"placement_group_bundle_indices needs {tp_size} for each worker, not {len(indices)} in all"
            )
        self._by_worker = [indices[at : at + tp_size] for at in range(0, len(indices) - tp_size + 1, tp_size)]
        self._free = set(range(len(self._by_worker)))
        self.max_workers = len(self._by_worker)

    @property
    def has_free(self) -> bool:
        return bool(self._free)

    async def wait_until_free(self) -> None:
        """Return when `take` can be called: a retiring worker may still hold the last bundles."""
        await asyncio.to_thread(self._callers.check_exists)
        while not self._free:
            await asyncio.sleep(_POLL_SECONDS)

    def check_fits(self, num_workers: int) -> None:
        if num_workers > self.max_workers:
            raise ConfigError(
                f"{self._callers.name} has bundles for {self.max_workers} worker(s), not {num_workers}: each shard "
                f"takes a bundle with at least {self._needs}. To put several in one bundle, repeat its index in "
                "placement_group_bundle_indices"
            )

    def keeps_gpus_apart(self, *, across_workers: bool) -> bool:
        """Whether the shards of a worker, or of all workers, are sure to be on different GPUs."""
        groups = [sum(self._by_worker, ())] if across_workers else self._by_worker
        is_whole = all(self._callers.bundles[index].get("GPU", 0) >= 1 for group in groups for index in group)
        return is_whole and all(len(set(group)) == len(group) for group in groups)

    def take(self, cleanup: ExitStack) -> list[PlacementGroupSchedulingStrategy]:
        """The scheduling strategy of each shard of a new worker. Closing `cleanup` frees its bundles."""
        self._free.remove(first := min(self._free))
        cleanup.callback(self._free.add, first)
        return [PlacementGroupSchedulingStrategy(self._callers.group, index) for index in self._by_worker[first]]

    def describe(self) -> str:
        """What a worker that has not been placed is waiting for."""
        if (state := self._callers.state) != "CREATED":
            return f"The state of {self._callers.name} is {state}"
        return f"Each process needs {self._needs} of its bundle in {self._callers.name}, which other actors may hold"
