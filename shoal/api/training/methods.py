"""The methods of `Engine` and `Client` with which a trainer updates the weights, pauses, and frees memory."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from shoal.api.background_loop import BackgroundLoop
from shoal.training import PauseParams, SleepParams, UpdateParams, WakeUpParams
from shoal.worker.loading.tensor_bytes import Bucket, NamedTensors, copy_in_buckets

Weights = str | os.PathLike[str] | NamedTensors


class WeightUpload(Protocol):
    """Named tensors on their way to the engine. It is used on the background event loop."""

    async def add(self, bucket: Bucket) -> None: ...

    async def finish(self, params: UpdateParams) -> str:
        """Apply the update, and return its version."""

    async def aclose(self) -> None:
        """Give up on the update, unless it has finished."""


class TrainingBackend(Protocol):
    """What `TrainingMethods` calls: the cluster itself, or a server through gRPC."""

    async def start_upload(self) -> WeightUpload: ...

    async def update_from_folder(self, folder: str, params: UpdateParams) -> str: ...

    async def pause(self, params: PauseParams) -> None: ...

    async def resume(self) -> None: ...

    async def sleep(self, params: SleepParams) -> None: ...

    async def wake_up(self, params: WakeUpParams) -> None: ...

    async def reset_prefix_cache(self) -> None: ...


class TrainingMethods(ABC):
    """A base class of `Engine` and `Client`. A server must have --enable-weight-updates, and needs its admin key."""

    _loop: BackgroundLoop

    @property
    @abstractmethod
    def _training(self) -> TrainingBackend: ...

    def update_weights(self, weights: Weights, *, version: str | int | None = None, mode: str = "wait") -> str:
        """Replace the weights on every worker, and return their version. No block of older weights is hit afterwards.

        Args:
            weights: A checkpoint's folder on the server's machine, or all of the model's tensors under the checkpoint's
                names: a mapping such as `model.state_dict()`, or (name, tensor) pairs. They may be on any device, and
                in any float type. They are copied, so the caller may change or delete them once this returns.
            version: What answers will give as their `weight_version`. The default is the number of updates so far.
            mode: What becomes of the requests in flight. "wait" lets them finish first, "abort" ends them with their
                tokens so far, and "keep" lets them go on under the new weights.

        Raises:
            RequestError: The weights do not fit the model. Every worker still has the old ones.
        """
        params, run = UpdateParams.from_dict({"version": version, "mode": mode}), self._loop.run
        if isinstance(weights, str | os.PathLike):
            return run(self._training.update_from_folder(os.fspath(weights), params))
        upload = run(self._training.start_upload())
        try:
            for bucket in copy_in_buckets(weights):  # on this thread, since a generator may call collectives
                run(upload.add(bucket))
            return run(upload.finish(params))
        finally:
            run(upload.aclose())

    async def aupdate_weights(self, weights: Weights, *, version: str | int | None = None, mode: str = "wait") -> str:
        """The async form of `update_weights`. It reads the tensors on another thread."""
        return await asyncio.to_thread(self.update_weights, weights, version=version, mode=mode)

    def pause(self, mode: str = "abort") -> None:
        """Stop generating. New requests wait until `resume`. `mode` is as for `update_weights`."""
        self._loop.run(self._training.pause(PauseParams(mode=mode)))

    async def apause(self, mode: str = "abort") -> None:
        """The async form of `pause`."""
        await self._loop.arun(self._training.pause(PauseParams(mode=mode)))

    def resume(self) -> None:
        """End a `pause`."""
        self._loop.run(self._training.resume())

    async def aresume(self) -> None:
        """The async form of `resume`."""
        await self._loop.arun(self._training.resume())

    def sleep(self, level: int = 1, mode: str = "wait") -> None:
        """Give the memory of the KV cache and the weights back to the device. New requests raise EngineError.

        Args:
            level: 1 keeps the weights on the host. 2 drops them, so `update_weights` must come before any request.
            mode: What becomes of the requests in flight, as for `update_weights`.
        """
        self._loop.run(self._training.sleep(SleepParams(level=level, mode=mode)))

    async def asleep(self, level: int = 1, mode: str = "wait") -> None:
        """The async form of `sleep`."""
        await self._loop.arun(self._training.sleep(SleepParams(level=level, mode=mode)))

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """End a `sleep`, for the parts that `tags` names: "weights", "kv_cache", or by default both."""
        self._loop.run(self._training.wake_up(WakeUpParams.from_dict({"tags": tags or ()})))

    async def awake_up(self, tags: Sequence[str] | None = None) -> None:
        """The async form of `wake_up`."""
        await self._loop.arun(self._training.wake_up(WakeUpParams.from_dict({"tags": tags or ()})))

    def reset_prefix_cache(self) -> None:
        """Empty every worker's device and host tiers. Requests in flight recompute their KV, and go on."""
        self._loop.run(self._training.reset_prefix_cache())

    async def areset_prefix_cache(self) -> None:
        """The async form of `reset_prefix_cache`."""
        await self._loop.arun(self._training.reset_prefix_cache())
