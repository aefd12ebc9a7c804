"""The worker actor: the Ray calls of one worker process.

One thread, the engine thread, owns the engine core and steps it (`engine_loop.py`). The calls run on the actor's event
loop. They queue work for that thread, and read only what is safe to read from outside it.
"""

import asyncio
import gc
import logging
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

import ray

from shoal.cluster.commands import decode_commands
from shoal.cluster.messages import Heartbeat, NodeInfo, WorkerInfo, encode
from shoal.cluster.output_stream import OutputSender
from shoal.cluster.sockets import Endpoint
from shoal.cluster.supervision.crash_record import CrashRecord, WorkerCrashError
from shoal.cluster.worker_actor.engine_loop import EngineLoop
from shoal.cluster.worker_actor.output_batcher import OutputBatcher
from shoal.cluster.worker_actor.peer import Peer
from shoal.cluster.worker_actor.processor import thread_cpu_clock, usable_cores
from shoal.cluster.worker_actor.rendezvous import RendezvousTable, store_hosted_by
from shoal.cluster.worker_actor.report_server import ReportServer
from shoal.cluster.worker_actor.reporter import ControllerReporter
from shoal.cluster.worker_actor.training_calls import TrainingCalls
from shoal.cluster.worker_actor.transfer_calls import TransferCalls
from shoal.cluster.worker_actor.visible_gpus import AssignedGpu, assigned_gpu, set_visible_gpus
from shoal.config import EngineConfig
from shoal.worker.distributed.parallel_config import SINGLE_PROCESS, ParallelConfig
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.lora.peft_files import PeftAdapter
from shoal.worker.memory.host import free_host_memory

if TYPE_CHECKING:
    from shoal.cluster.worker_actor.gpu_progress import GpuTimeBound
    from shoal.worker.build import Worker
    from shoal.worker.distributed.groups import ProcessGroups

T = TypeVar("T")

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class _Loaded:
    """The parts of the actor that exist once `load` has built them."""

    worker: "Worker"
    loop: EngineLoop
    cpu_seconds: Callable[[], float]  # of the engine thread
    gpu_time_bound: "GpuTimeBound | None"  # None on a CPU


class WorkerActor(TrainingCalls, TransferCalls):
    """One process of a worker. The supervisor calls `node_info`, `validate` and `load`, and only then anything else."""

    def __init__(
        self, config: EngineConfig, checkpoint: Checkpoint, device: str, parallel: ParallelConfig = SINGLE_PROCESS
    ) -> None:
        super().__init__()
        gc.disable()  # until the model is loaded: collections would slow that down, and free little
        self._gpu = assigned_gpu() if device == "cuda" else None
        if self._gpu:
            set_visible_gpus(self._gpu)
        # torch is slow to import, so only the actor's own process imports it, starting at once. An import may call
        # the GPU's driver, though, so a process that must see other GPUs waits until it knows which.
        if not self._gpu or parallel == SINGLE_PROCESS:
            threading.Thread(target=import_module, args=("shoal.worker.build",), daemon=True).start()
        self._config = config
        self._checkpoint = checkpoint
        self._device = device
        self._parallel = parallel
        self._loading: Future[_Loaded] = Future()
        self._crash: Future[None] = Future()  # gets the exception that ends the engine thread
        self._crash_record = CrashRecord()
        self._rendezvous = RendezvousTable()
        self._report_server = ReportServer(self.report, config.worker_timeout)

    @property
    def _loaded(self) -> _Loaded:
        return self._loading.result(timeout=0)

    @property
    def _worker(self) -> "Worker":
        return self._loaded.worker

    @property
    def _loop(self) -> EngineLoop:
        return self._loaded.loop

    # Starting.

    async def node_info(self) -> NodeInfo:
        node_id = ray.get_runtime_context().get_node_id()
        return NodeInfo(node_id, ray.util.get_node_ip_address(), usable_cores(), free_host_memory())

    async def gpu(self) -> AssignedGpu | None:
        return self._gpu

    async def _show_gpus_of(self, group: Sequence[Any]) -> None:
        if self._gpu:
            set_visible_gpus(self._gpu, await asyncio.gather(*(actor.gpu.remote() for actor in group)))

    async def validate(self, group: Sequence[Any]) -> None:
        """Raise a ConfigError for whatever can be refused before weights are downloaded. `group` is as for `load`."""
        await self._show_gpus_of(group)
        from shoal.worker.build import validate

        validate(self._config, self._checkpoint, self._parallel)

    async def load(
        self,
        threads: int,
        host_memory: int,
        group: Sequence[Any] = (),
        secret: bytes = b"",
        min_model_len: int = 1,
        requires_store: bool = True,
    ) -> WorkerInfo:
        """Load the model and start the engine thread.

        `group` is every actor that holds a part of this model, this one included, worker by worker. `secret` signs
        the messages between them. `min_model_len` is the longest request that the server already accepts.
        `requires_store` is as in `WorkerHooks`.
        """
        await self._show_gpus_of(group)
        arguments = (threads, host_memory, group, secret, min_model_len, requires_store, self._outputs)
        threading.Thread(target=self._run_engine_thread, args=arguments, daemon=True).start()
        worker = (await self._result_or_crash(self._loading)).worker
        ops, plan = worker.ops, worker.plan
        promised_model_len, margin_warning = plan.max_model_len, None
        if self._gpu:
            from shoal.cluster.worker_actor.margin import length_with_margin

            promised_model_len, margin_warning = length_with_margin(self._config, worker.spec, self._parallel, plan)
        return WorkerInfo(
            weights=worker.weights_fingerprint,
            namespace=worker.namespace,
            cache_specs=[each.spec for each in plan.groups],
            kernels=ops.name,
            exact=ops.exact,
            max_model_len=plan.max_model_len,
            promised_model_len=promised_model_len,
            margin_warning=margin_warning,
            max_num_seqs=worker.max_num_seqs,
            vocab_size=worker.spec.vocab_size,
            eos_ids=worker.spec.eos_token_ids,
            plan=str(plan),
            crash_record_path=self._crash_record.path,
            status=await self.status(),
            is_encoder_only=worker.spec.is_encoder_only,
            has_logits=worker.runner.model.has_logits,
            hidden_size=worker.runner.model.hidden_states.shape[1],
            checkpoint_dtypes=dict(worker.stager.first_dtypes),
        )

    async def rendezvous_swap(self, key: str, expected: bytes | None, value: bytes | None) -> bytes | None:
        return self._rendezvous.swap(key, expected, value)

    async def rendezvous_get(self, key: str, wait: bool) -> bytes | None:
        return await self._rendezvous.get(key, wait)

    # Calls from the front end.

    async def submit(self, data: bytes) -> None:
        """Queue an encoded list of commands: requests to add, and ids to abort."""
        loop = self._loaded.loop
        loop.call_soon(partial(loop.apply, decode_commands(data)))

    async def listen_for_supervisor(self) -> Endpoint:
        """Return where the supervisor must connect for the stream of outputs, before it submits a request."""
        return await self._outputs.listener.listen(ray.util.get_node_ip_address(), self._config.worker_timeout)

    async def start_relay(self) -> None:
        self._outputs.start_relay()

    async def relay_outputs(self) -> bytes:
        return await self._outputs.relay()

    async def wait_for_crash(self) -> None:
        """Wait until the engine thread ends, and raise the exception that ended it."""
        await asyncio.shield(self._crashed)

    async def heartbeat(self) -> Heartbeat:
        loop, bound = self._loaded.loop, self._loaded.gpu_time_bound
        iterations = None if self._parallel.tp_rank else loop.num_iterations
        max_gpu_seconds = bound.seconds(loop.core.scheduler.queues.running.copy()) if bound else None
        return Heartbeat(iterations, self._loaded.cpu_seconds(), self._crash_record.isolated_id, max_gpu_seconds)

    async def status(self) -> dict[str, Any]:
        """Return this worker's entry of the public status, without waiting for the current step to end."""
        worker, tp_size = self._loaded.worker, self._parallel.tp_size
        stats, plan = worker.core.stats(), worker.plan
        pool_sizes = {"allocated_bytes": tp_size * plan.device_bytes, "host_allocated_bytes": tp_size * plan.host_bytes}
        return {
            "pid": os.getpid(),
            "node": ray.util.get_node_ip_address(),
            "kernels": worker.ops.name,
            "exact": worker.ops.exact,
            "model_impl": worker.model_impl,
            "max_num_seqs": worker.max_num_seqs,
            "requests_served": self._loaded.loop.num_requests_served,
            "members": [{"pid": os.getpid(), "weight_bytes": plan.weight_bytes}],
            **stats,
            "cache": stats["cache"] | pool_sizes,
        }

    async def add_lora(self, adapter: PeftAdapter) -> None:
        """Keep this shard's part of an adapter on the host, while steps go on."""
        loras = self._loaded.worker.runner.loras
        assert loras
        await asyncio.to_thread(loras.add, adapter)

    async def remove_lora(self, key: bytes) -> None:
        """Drop an adapter from every shard. The aborts of its last requests may still be on their way."""
        while not await self._between_steps(partial(self._loaded.loop.core.remove_lora, key)):
            await asyncio.sleep(_POLL_SECONDS)

    # Calls from the controller.

    async def attach(self, controller_epoch: int) -> tuple[bytes, list[str]]:
        """Report to a new controller from now on. Return a snapshot of the KV cache, and the open requests' ids."""
        loop = self._loaded.loop
        self._report_server.forget_connection()

        def attach() -> tuple[bytes, list[str]]:
            loop.reporter.attach(controller_epoch)
            return encode(loop.core.kv_event_snapshot()), loop.core.request_ids()

        return await self._between_steps(attach)

    async def listen_for_controller(self) -> Endpoint:
        """Return where the controller can connect, to call `report` at less cost."""
        return await self._report_server.listen(ray.util.get_node_ip_address())

    async def report(self, controller_epoch: int) -> bytes:
        """Wait for KV events or for a request's progress, and return them to the controller as an encoded `Report`."""
        loop, answer = self._loaded.loop, Future[bytes]()
        loop.call_soon(partial(loop.reporter.poll, controller_epoch, answer))
        return await self._result_or_crash(answer)

    async def snapshot(self, is_for_reader: bool = True) -> bytes:
        """Return the KV cache's whole contents, as an encoded batch of events."""
        return await self._between_steps(partial(self._loaded.loop.reporter.snapshot, is_for_reader))

    # Calls from other workers.

    async def wake(self, vote_number: int) -> None:
        """Join an expert-parallel vote. None is called before the whole worker group has loaded."""
        loop = self._loaded.loop
        loop.call_soon(partial(loop.core.wake, vote_number))

    # The engine thread.

    async def _between_steps(self, call: Callable[[], T]) -> T:
        """Run a function on the engine thread, and return its result."""
        result: Future[T] = Future()
        self._loaded.loop.call_soon(lambda: result.set_result(call()))
        return await self._result_or_crash(result)

    async def _result_or_crash(self, future: Future[T]) -> T:
        """Wait for a result from the engine thread, or raise the exception that ended that thread."""
        result = asyncio.wrap_future(future)
        await asyncio.wait((result, self._crashed), return_when=asyncio.FIRST_COMPLETED)
        if not result.done():
            await self._crashed
        return result.result()

    @cached_property
    def _crashed(self) -> asyncio.Future[None]:
        """`_crash` as a future of the actor's event loop, which is not yet running in the constructor."""
        return asyncio.wrap_future(self._crash)

    @cached_property
    def _outputs(self) -> OutputSender:
        return OutputSender()  # which needs the event loop too

    def _run_engine_thread(
        self,
        threads: int,
        host_memory: int,
        group: Sequence[Any],
        secret: bytes,
        min_model_len: int,
        requires_store: bool,
        outputs: OutputSender,
    ) -> None:
        from shoal.worker.build import WorkerHooks, start_worker
        from shoal.worker.distributed.groups import ProcessLostError
        from shoal.worker.distributed.leader import follow

        config, note_isolated = self._config, self._crash_record.note_isolated
        try:
            groups = self._init_process_groups(group, secret)
            hooks = WorkerHooks(connect_peer=Peer, on_isolated=note_isolated, requires_store=requires_store)
            hooks = replace(hooks, updated_weights=self._take_updated_weights(self._checkpoint.folder))
            worker = start_worker(
                config, self._checkpoint, self._device, threads, host_memory, groups, hooks, min_model_len
            )
            del hooks  # this frame never ends, and would pin the updated weights in the object store
            reporter = ControllerReporter(worker, config, ray.get_runtime_context().get_node_id())
            loop = EngineLoop(worker.core, OutputBatcher(config, self._device, outputs.send), reporter)
            gc.freeze()
            gc.enable()
            self._loading.set_result(self._with_clocks(worker, loop))
            if self._parallel.tp_rank:
                follow(worker.runner, groups.tp, note_isolated)
            loop.run()
        except ProcessLostError as error:  # which may also be a fault in how the network is set up
            self._crash.set_exception(WorkerCrashError(f"one of its processes is gone, or out of reach: {error}"))
        except BaseException as error:  # a panic in a library written in Rust is no Exception
            if self._loading.done():
                _log.exception("the worker failed")
                reason = f"it crashed ({type(error).__name__}: {error})"
                error = WorkerCrashError(reason, True, self._crash_record.isolated_id)
            self._crash.set_exception(error)
        outputs.close()

    def _with_clocks(self, worker: "Worker", loop: EngineLoop) -> _Loaded:
        """Add what a heartbeat reads about the calling thread, which is the engine thread."""
        from shoal.cluster.worker_actor.gpu_progress import GpuTimeBound, HostWorkClock

        thread, tp_size = threading.current_thread(), self._parallel.tp_size
        if not self._gpu:
            return _Loaded(worker, loop, thread_cpu_clock(thread), None)
        bound = GpuTimeBound(worker.plan.weight_bytes, worker.spec.config.cache_specs(tp_size), tp_size)
        if worker.ops.name == "reference":  # these ops loop in Python, so their CPU time is a sign of progress
            return _Loaded(worker, loop, thread_cpu_clock(thread), bound)
        return _Loaded(worker, loop, HostWorkClock(thread, thread_cpu_clock(thread)), bound)

    def _init_process_groups(self, group: Sequence[Any], secret: bytes) -> "ProcessGroups":
        from shoal.worker.distributed.groups import NO_GROUPS, ProcessGroups, init_groups
        from shoal.worker.execution.setup import open_device

        if (parallel := self._parallel) == SINGLE_PROCESS:
            return NO_GROUPS
        host, other_leaders = group[0], list(group[:: parallel.tp_size])
        del other_leaders[parallel.ep_rank]
        self._rendezvous_store = store_hosted_by(host)  # keep a reference: torch holds only its C++ object
        address, device = ray.util.get_node_ip_address(), open_device(self._device)
        tp, ep = init_groups(parallel, self._rendezvous_store, address, device, secret)
        return ProcessGroups(parallel, tp, ep, lambda vote: [leader.wake.remote(vote) for leader in other_leaders])
