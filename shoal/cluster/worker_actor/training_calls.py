"""The calls by which the supervisor updates a worker's weights, and puts it to sleep.

    stage_weights -> pause -> commit_weights -> resume -> discard_staged_weights
                     pause -> sleep ... wake_up -> resume

Staging is a call to every shard. The others go to the leader, which passes them on in step order.
"""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoal.cluster.messages import WorkerInfo
from shoal.cluster.worker_actor.actor_base import ActorBase
from shoal.errors import ShoalError
from shoal.worker.core import EngineCore
from shoal.worker.loading.config_match import require_same_config
from shoal.worker.loading.tensor_bytes import Bucket

if TYPE_CHECKING:
    from shoal.worker.execution.setup import UpdatedWeights
    from shoal.worker.loading.weights import WeightSource

_POLL_SECONDS = 0.001


def _weight_source(buckets: Sequence[Bucket]) -> "WeightSource":
    from shoal.worker.loading.weights import NamedWeights

    return NamedWeights({tensor.spec.name: tensor.view for bucket in buckets for tensor in bucket})


class TrainingCalls(ActorBase):
    """A base class of `WorkerActor`. An update is given as references to its buckets in Ray's object store."""

    def __init__(self) -> None:
        super().__init__()
        self._to_load: tuple[list[Bucket], WorkerInfo, dict[str, Any]] | None = None
        self._has_slept = False  # since its graphs were captured

    async def load_from_update(self, buckets: Sequence[Any], model: WorkerInfo, served_config: dict[str, Any]) -> None:
        """Have `load` read this update, and not the weight files from which the first workers loaded `model`."""
        self._to_load = await asyncio.gather(*buckets), model, served_config

    def _take_updated_weights(self, folder: Callable[[], Path]) -> "UpdatedWeights | None":
        """What `load_from_update` was given. It is forgotten, since a reference would pin it in the object store."""
        from shoal.worker.execution.setup import UpdatedWeights

        if self._to_load is None:
            return None
        (buckets, model, served_config), self._to_load = self._to_load, None
        require_same_config(served_config, folder())
        return UpdatedWeights(_weight_source(buckets), model.weights, model.checkpoint_dtypes)

    async def stage_weights(self, buckets: Sequence[Any]) -> set[str]:
        """Stage an update while the steps go on. Returns the names in it that mean nothing to this shard."""
        source, worker = _weight_source(await asyncio.gather(*buckets)), self._worker
        worker.runner.memory.staged, unknown = await asyncio.to_thread(worker.stager.stage, source)
        return unknown

    async def discard_staged_weights(self) -> None:
        self._worker.runner.memory.staged = None

    async def pause(self) -> None:
        """Drop all requests, and any that arrive before `resume`. Returns when the last step has ended."""
        self._loop.call_soon(self._loop.pause)
        await self._when_quiescent(lambda _: None)

    async def resume(self) -> None:
        if self._has_slept:
            await self._when_quiescent(EngineCore.capture_graphs)
            self._has_slept = False
        self._loop.call_soon(self._loop.resume)

    async def commit_weights(self, namespace: bytes) -> None:
        await self._when_quiescent(lambda core: core.commit_weights(namespace))

    async def set_namespace(self, namespace: bytes) -> None:
        await self._when_quiescent(lambda core: core.set_namespace(namespace))

    async def reset_prefix_cache(self) -> None:
        await self._when_quiescent(EngineCore.reset_prefix_cache)

    async def sleep(self, level: int) -> None:
        self._has_slept = True
        await self._when_quiescent(lambda core: core.sleep(level))

    async def wake_up(self, tags: Sequence[str]) -> None:
        await self._when_quiescent(lambda core: core.wake_up(tags))

    async def _when_quiescent(self, call: Callable[[EngineCore], None]) -> None:
        """Run a function on the engine thread, once no step or copy is in flight. Its ShoalError is raised here."""
        core = self._loop.core

        def attempt() -> bool | ShoalError:
            if not core.is_quiescent:
                return False
            try:
                call(core)
            except ShoalError as error:
                return error
            return True

        while not (outcome := await self._between_steps(attempt)):
            await asyncio.sleep(_POLL_SECONDS)
        if isinstance(outcome, ShoalError):
            raise outcome
