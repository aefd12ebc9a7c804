"""The worker actor. One thread owns the engine and steps it; the actor's calls only leave it messages."""

import asyncio
import logging
import os
import queue
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

import psutil
import ray
from ray._private.utils import get_num_cpus

from shoal.cluster.messages import Command, Mailbox, NodeInfo, Report, WorkerInfo, decode, encode
from shoal.config import EngineConfig
from shoal.request import Output, Request
from shoal.worker.checkpoint import Checkpoint
from shoal.worker.memory import free_host_memory

if TYPE_CHECKING:
    from shoal.worker.worker import Worker

T = TypeVar("T")

_log = logging.getLogger(__name__)
_IDLE_WAIT = 1.0  # an idle worker still turns over, so that retention expires
_TRANSFER_WAIT = 0.0005


class WorkerActor:
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, device: str) -> None:
        # torch is slow to import, so only the actor's own process does, and it starts at once.
        threading.Thread(target=import_module, args=("shoal.worker.worker",), daemon=True).start()
        self._config = config
        self._checkpoint = checkpoint
        self._device = device
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._outputs: Mailbox[Output] = Mailbox()
        self._crash: Future[None] = Future()
        self._served = 0
        # These belong to the stepping thread.
        self._prefilled: list[tuple[str, int]] = []
        self._ended: list[str] = []
        self._awaited_report: Future[bytes] | None = None

    async def node(self) -> NodeInfo:
        node_id = ray.get_runtime_context().get_node_id()
        return NodeInfo(node_id, ray.util.get_node_ip_address(), _usable_cores(), free_host_memory())

    async def load(self, threads: int, host_memory: int) -> WorkerInfo:
        self._event_loop = asyncio.get_running_loop()
        self._crashed = asyncio.wrap_future(self._crash)
        built: Future[Worker] = Future()
        threading.Thread(target=self._run, args=(built, threads, host_memory), name="shoal-steps", daemon=True).start()
        worker = await self._answer(built)
        ops, plan = worker.ops, worker.plan
        return WorkerInfo(worker.weights, worker.namespace, ops.name, ops.exact, plan.max_model_len, str(plan))

    async def submit(self, data: bytes) -> None:
        self._inbox.put(partial(self._obey, decode(data, list[Command])))

    async def outputs(self) -> AsyncIterator[bytes]:
        """One message a step, or fewer when the reader is behind."""
        self._crashed.add_done_callback(lambda _: self._outputs.put())
        while outputs := await self._outputs.take():
            yield encode(outputs)
            if self._crashed.done():
                break
        await self._crashed

    async def report(self) -> bytes:
        """Returns when there is something to tell."""
        report: Future[bytes] = Future()
        self._inbox.put(lambda: setattr(self, "_awaited_report", report))
        return await self._answer(report)

    async def snapshot(self) -> bytes:
        snapshot: Future[bytes] = Future()
        self._inbox.put(lambda: snapshot.set_result(encode(self._worker.loop.scheduler.cache.snapshot())))
        return await self._answer(snapshot)

    async def status(self) -> dict[str, Any]:
        """Read from beside the stepping thread, so that a long step does not delay it."""
        worker = self._worker
        scheduler, plan = worker.loop.scheduler, worker.plan
        sizes = {
            "allocated_bytes": plan.device_slots * plan.page_bytes,
            "host_allocated_bytes": plan.host_slots * plan.page_bytes,
        }
        return {
            "pid": os.getpid(),
            "node": ray.util.get_node_ip_address(),
            "kernels": worker.ops.name,
            "exact": worker.ops.exact,
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "requests_served": self._served,
            "preemptions": scheduler.preemptions,
            "steps": worker.loop.steps,
            "members": [{"pid": os.getpid(), "weight_bytes": plan.weight_bytes}],
            "cache": scheduler.cache.stats() | sizes,
        }

    async def _answer(self, future: Future[T]) -> T:
        """Wait for the stepping thread, or raise what ended it."""
        answer = asyncio.wrap_future(future)
        await asyncio.wait((answer, self._crashed), return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            await self._crashed
        return answer.result()

    def _run(self, built: "Future[Worker]", threads: int, host_memory: int) -> None:
        from shoal.worker.worker import start_worker

        try:
            self._worker = start_worker(self._config, self._checkpoint, self._device, threads, host_memory)
            built.set_result(self._worker)
            while True:
                self._read_inbox()
                self._turn()
        except Exception as error:
            if built.done():
                _log.exception("the worker failed")
            self._crash.set_exception(error)

    def _read_inbox(self) -> None:
        loop = self._worker.loop
        try:
            if loop.stalled:
                self._inbox.get(timeout=_IDLE_WAIT if loop.idle else _TRANSFER_WAIT)()
            while True:
                self._inbox.get_nowait()()
        except queue.Empty:
            pass

    def _obey(self, commands: list[Command]) -> None:
        scheduler = self._worker.loop.scheduler
        for command in commands:
            if isinstance(command, Request):
                scheduler.add(command)
            elif scheduler.abort(command):
                self._ended.append(command)

    def _turn(self) -> None:
        loop = self._worker.loop
        if outputs := loop.turn():
            self._prefilled += [(output.request_id, output.cached_tokens) for output in outputs if not output.offset]
            finished = [output.request_id for output in outputs if output.finish_reason]
            self._ended += finished
            self._served += len(finished)
            self._event_loop.call_soon_threadsafe(self._outputs.put, *outputs)
        log = loop.scheduler.cache.log
        if self._awaited_report and (log or self._prefilled or self._ended):
            self._awaited_report.set_result(encode(Report(log.take(), self._prefilled, self._ended)))
            self._awaited_report, self._prefilled, self._ended = None, [], []


def _usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(allowed, psutil.cpu_count(logical=False) or allowed, int(get_num_cpus(True))))
