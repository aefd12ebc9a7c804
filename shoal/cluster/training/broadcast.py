"""Receiving a weight update that a trainer broadcasts, in the order of vLLM's calls: init, start, update..., finish.

One actor receives for the whole cluster, and the workers take the update from the host copy. So the trainer's process
group does not change when workers come and go, and a trainer that dies in a collective takes no worker with it.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shoal.cluster.runtime.placement import create_actor
from shoal.cluster.supervision.worker_pool import WorkerPool
from shoal.cluster.training.host_weights import HostWeights
from shoal.cluster.worker_actor.visible_gpus import AssignedGpu, set_visible_gpus
from shoal.config import EngineConfig
from shoal.errors import EngineError, RequestError
from shoal.worker.loading.tensor_bytes import Bucket, TensorBytes, TensorSpec, in_buckets


class BroadcastReceiver:
    """The actor that is a member of the trainer's process group. With NCCL it shares a worker's GPU."""

    def __init__(self, gpu: AssignedGpu | None) -> None:
        self._backend = "nccl" if gpu else "gloo"
        if gpu:
            set_visible_gpus(gpu)

    async def join(self, address: str, port: int, rank: int, size: int, timeout: float) -> None:
        from shoal.worker.distributed.weight_broadcast import BroadcastGroup, device_for, join_store

        store = join_store(address, port, timeout)
        self._group = BroadcastGroup(store, rank, size, device_for(self._backend), timeout)

    async def receive(self, specs: Sequence[TensorSpec]) -> Bucket:
        import torch

        tensors = [torch.empty(spec.nbytes, dtype=torch.uint8, device=self._group.device) for spec in specs]
        self._group.broadcast(tensors)
        return [TensorBytes(spec, data.cpu().numpy()) for spec, data in zip(specs, tensors, strict=True)]


class BroadcastSession:
    """The state between a trainer's calls. After a failed transfer, the trainer must begin again with `join`."""

    def __init__(
        self, cleanup: ExitStack, config: EngineConfig, pool: WorkerPool, new_update: Callable[[], HostWeights]
    ) -> None:
        self._cleanup = cleanup.enter_context(ExitStack())  # closing it kills the receiver
        self._timeout = config.step_timeout
        self._pool = pool
        self._new_update = new_update
        self._receiver: Any = None
        self._update: HostWeights | None = None
        self._is_receiving = False

    async def join(self, address: str, port: int, rank: int, size: int, backend: str | None) -> None:
        """Join a trainer's process group, and leave any earlier one. By default, GPU workers use NCCL."""
        self._leave()
        gpu = None if backend == "gloo" else await self._worker_gpu()
        if backend == "nccl" and not gpu:
            raise RequestError("the backend nccl needs workers on GPUs: use gloo")
        node = NodeAffinitySchedulingStrategy(gpu.node_id if gpu else ray.get_runtime_context().get_node_id(), False)
        receiver = create_actor(self._cleanup, BroadcastReceiver, gpu, num_cpus=0, scheduling_strategy=node)
        self._receiver = receiver
        joining = receiver.join.remote(address, port, rank, size, self._timeout)
        await self._result(receiver, asyncio.wait_for(joining, self._timeout))  # torch alone would try again

    async def _worker_gpu(self) -> AssignedGpu | None:
        try:
            gpu: AssignedGpu | None = await self._pool.ready_workers()[0].actor.gpu.remote()
        except (IndexError, RayError):
            raise EngineError("no worker is ready: try again later") from None
        return gpu

    async def start(self) -> None:
        """Begin an update, and drop any that was not finished."""
        if self._receiver is None:
            raise RequestError("there is no process group: call /init_weight_transfer_engine first")
        self._require_idle()
        self._update = self._new_update()

    async def receive(self, specs: Sequence[TensorSpec]) -> None:
        """Receive these tensors, one broadcast for each."""
        update, receiver = self._take_update(), self._receiver
        self._is_receiving = True
        try:
            update.announce(specs)
            for bucket in in_buckets(specs, attrgetter("nbytes")):
                await asyncio.to_thread(update.store, await self._result(receiver, receiver.receive.remote(bucket)))
        except BaseException:
            update.discard()
            self._leave_if_current(receiver)  # which also ends the trainer's wait in its broadcast
            raise
        finally:
            self._is_receiving = False
        if receiver is self._receiver:
            self._update = update

    def finish(self) -> HostWeights:
        """Return all that has been received since `start`."""
        return self._take_update()

    def _take_update(self) -> HostWeights:
        self._require_idle()
        update, self._update = self._update, None
        if update is None:
            raise RequestError("no update has been started, or it has failed: call /start_weight_update first")
        return update

    def _require_idle(self) -> None:
        if self._is_receiving:
            raise RequestError("a broadcast is still being received")

    async def _result(self, receiver: Any, call: Any) -> Any:
        try:
            return await call
        except (RayError, TimeoutError) as error:
            self._leave_if_current(receiver)
            cause = str(getattr(error, "cause", error)).strip().partition("\n")[0] or "it did not answer"
            raise RequestError(f"the trainer was lost, so the weights are unchanged: {cause:.500}") from None

    def _leave_if_current(self, receiver: Any) -> None:
        if receiver is self._receiver:
            self._leave()

    def _leave(self) -> None:
        self._cleanup.close()
        self._receiver = self._update = None
