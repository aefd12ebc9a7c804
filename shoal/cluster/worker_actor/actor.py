"""The worker actor. One thread owns the engine and steps it; the actor's calls only leave it messages."""

import asyncio
import gc
import logging
import os
import queue
import sys
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import lru_cache, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

import psutil
import ray
from ray._private.utils import get_num_cpus

from shoal.cache import transfer as travel
from shoal.cluster.messages import (
    ACKNOWLEDGED_OUTPUTS,
    Command,
    Heartbeat,
    Mailbox,
    NodeInfo,
    Report,
    WorkerInfo,
    decode,
    encode,
    merged,
)
from shoal.cluster.supervision.crash_record import CrashRecord, WorkerCrashError
from shoal.cluster.worker_actor.peer import Peer, wait_for
from shoal.config import EngineConfig
from shoal.request import Output, Request
from shoal.worker.distributed.parallel_config import SINGLE_PROCESS, ParallelConfig
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.memory.plan import free_host_memory
from shoal.worker.step import BlockBytes

if TYPE_CHECKING:
    from shoal.worker.build import Worker
    from shoal.worker.distributed.groups import ProcessGroups

T = TypeVar("T")

_log = logging.getLogger(__name__)
_IDLE_WAIT = 1.0  # an idle worker still turns over, so that retention expires
_TRANSFER_WAIT = 0.0005
_POLL_SECONDS = 0.02
_QUIET_SECONDS = 0.5  # without a call from a peer, after which none is taken to be pulling
_BEQUEATHED_SHARE = 0.25  # of a pool: the heir's own blocks are worth keeping too
_KNOWN_PEERS = 1024
_CPU_STREAM_PERIOD_MS = 30  # a message takes Ray and the door about 3 ms, on the very cores that compute


class WorkerActor:
    def __init__(
        self, config: EngineConfig, checkpoint: Checkpoint, device: str, parallel: ParallelConfig = SINGLE_PROCESS
    ) -> None:
        # torch is slow to import, so only the actor's own process does, and it starts at once.
        gc.disable()  # until the model is loaded: collections would slow that down, and free little
        threading.Thread(target=import_module, args=("shoal.worker.build",), daemon=True).start()
        self._config = config
        self._checkpoint = checkpoint
        self._device = device
        self._parallel = parallel
        self._board: defaultdict[str, asyncio.Future[bytes]] = defaultdict(asyncio.Future)
        self._last_asked = 0.0
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._outputs: Mailbox[Output] = Mailbox()
        self._unacknowledged = 0
        self._acknowledged = asyncio.Event()
        self._crash: Future[None] = Future()
        self._record = CrashRecord()
        # These belong to the stepping thread.
        self._served = self._turns = 0
        self._unanswered: set[str] = set()
        period = config.stream_period_ms
        self._stream_period = (_CPU_STREAM_PERIOD_MS * (device == "cpu") if period is None else period) / 1000
        self._held: list[Output] = []
        self._held_until = 0.0
        self._controller_epoch = -1
        self._news_since: float | None = None
        self._prefilled: list[tuple[str, int]] = []
        self._ended: list[str] = []
        self._awaited_report: Future[bytes] | None = None

    async def node(self) -> NodeInfo:
        node_id = ray.get_runtime_context().get_node_id()
        return NodeInfo(node_id, ray.util.get_node_ip_address(), _usable_cores(), free_host_memory())

    async def validate(self) -> None:
        from shoal.worker.build import validate

        validate(self._config, self._checkpoint, self._parallel)

    async def load(self, threads: int, host_memory: int, team: Sequence[Any] = (), secret: bytes = b"") -> WorkerInfo:
        """`team` is all the actors with which it shares the model, itself included, rank by rank."""
        self._team, self._secret = team, secret
        self._event_loop = asyncio.get_running_loop()
        self._crashed = asyncio.wrap_future(self._crash)
        built: Future[Worker] = Future()
        threading.Thread(target=self._run, args=(built, threads, host_memory), daemon=True).start()
        worker = await self._answer(built)
        ops, plan = worker.ops, worker.plan
        keys = (worker.weights, worker.namespace, [group.spec for group in plan.groups])
        model = (*keys, ops.name, ops.exact, plan.max_model_len, worker.max_num_seqs)
        tokens = (worker.spec.vocabulary, worker.spec.eos_ids)
        return WorkerInfo(*model, *tokens, str(plan), self._record.path, await self.status())

    async def post(self, key: str, value: bytes) -> None:
        """A team's first actor keeps the notes by which they find each other."""
        if self._board[key].done():
            del self._board[key]
        self._board[key].set_result(value)

    async def read(self, key: str, waits: bool) -> bytes | None:
        return await self._board[key] if waits or self._board[key].done() else None

    async def wake(self, vote: int) -> None:
        if lockstep := self._worker.lockstep:  # no request reaches a team before all of it has loaded
            self._inbox.put(partial(lockstep.call, vote))

    async def crash(self) -> None:
        """Raises what ended it."""
        await asyncio.shield(self._crashed)

    async def heartbeat(self) -> Heartbeat:
        return Heartbeat(None if self._parallel.tp_rank else self._turns, self._busy_seconds(), self._record.alone)

    async def submit(self, data: bytes) -> None:
        self._inbox.put(partial(self._obey, decode(data, list[Command])))

    async def outputs(self) -> AsyncIterator[bytes]:
        """At most one message a step, and fewer when the reader is behind."""
        self._crashed.add_done_callback(lambda _: self._outputs.put())
        while outputs := merged(await self._outputs.take()):
            self._unacknowledged += len(outputs)
            yield encode(outputs)
            while self._unacknowledged >= 2 * ACKNOWLEDGED_OUTPUTS:
                self._acknowledged.clear()
                await self._acknowledged.wait()
            if self._crashed.done():
                break
        await self._crashed

    async def acknowledge(self, outputs: int) -> None:
        self._unacknowledged -= outputs
        self._acknowledged.set()

    async def attach(self, controller_epoch: int) -> tuple[bytes, list[str]]:
        """A new controller takes over the reports. It gets a snapshot, and the ids of the requests here."""

        def hand_over() -> tuple[bytes, list[str]]:
            if controller_epoch >= self._controller_epoch:
                self._controller_epoch, self._awaited_report = controller_epoch, None
            scheduler = self._worker.core.scheduler
            return encode(scheduler.cache.snapshot()), scheduler.request_ids()

        return await self._between_steps(hand_over)

    async def report(self, controller_epoch: int) -> bytes:
        """Returns when there is something to tell."""
        report: Future[bytes] = Future()

        def wait() -> None:
            if controller_epoch == self._controller_epoch:
                self._awaited_report = report

        self._inbox.put(wait)
        return await self._answer(report)

    async def snapshot(self) -> bytes:
        return await self._between_steps(lambda: encode(self._worker.core.scheduler.cache.snapshot()))

    async def holds(self, names: Sequence[travel.BlockRef], hardware_fingerprint: bytes) -> list[bool]:
        """Nothing, for a peer whose hardware would have computed other bits."""
        self._last_asked, worker = time.monotonic(), self._worker
        return (
            worker.core.scheduler.kv_transfer.holds(names)
            if hardware_fingerprint == worker.hardware_fingerprint
            else [False] * len(names)
        )

    async def export(self, names: Sequence[travel.BlockRef], hardware_fingerprint: bytes) -> BlockBytes:
        if hardware_fingerprint != self._worker.hardware_fingerprint:
            raise ValueError("these blocks were computed on other hardware")
        blocks: Future[BlockBytes] = Future()
        self._last_asked = time.monotonic()
        self._inbox.put(partial(self._worker.core.scheduler.kv_transfer.export, names, blocks))
        return await self._answer(blocks)

    async def export_hot_blocks(self) -> travel.Wanted:
        """It drops its requests, and names its hottest blocks."""

        def give_up() -> travel.Wanted:
            scheduler = self._worker.core.scheduler
            self._obey([*scheduler.request_ids()])
            return travel.hottest(scheduler.cache.groups, _BEQUEATHED_SHARE)

        self._last_asked = time.monotonic()
        return await self._between_steps(give_up)

    async def import_blocks(self, peer: str, wanted: travel.Wanted) -> None:
        kv_transfer = self._worker.core.scheduler.kv_transfer
        await self._between_steps(partial(kv_transfer.import_blocks, peer, wanted))
        while peer in kv_transfer.fetches:
            await asyncio.sleep(_POLL_SECONDS)

    async def settle(self) -> None:
        """Returns when its blocks are stored, and no peer is pulling any."""
        kv_transfer = self._worker.core.scheduler.kv_transfer
        while time.monotonic() < self._last_asked + _QUIET_SECONDS or await self._between_steps(
            lambda: kv_transfer.busy
        ):
            await asyncio.sleep(_POLL_SECONDS)

    async def _between_steps(self, action: Callable[[], T]) -> T:
        result: Future[T] = Future()
        self._inbox.put(lambda: result.set_result(action()))
        return await self._answer(result)

    async def status(self) -> dict[str, Any]:
        """Read from beside the stepping thread, so that a long step does not delay it."""
        worker = self._worker
        scheduler, plan = worker.core.scheduler, worker.plan
        shards = self._parallel.tp_size
        sizes = {"allocated_bytes": shards * plan.device_bytes, "host_allocated_bytes": shards * plan.host_bytes}
        return {
            "pid": os.getpid(),
            "node": ray.util.get_node_ip_address(),
            "kernels": worker.ops.name,
            "exact": worker.ops.exact,
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "requests_served": self._served,
            "preemptions": scheduler.preemptions,
            "drafted_tokens": scheduler.drafted_tokens,
            "accepted_tokens": scheduler.accepted_tokens,
            "steps": worker.core.steps,
            "members": [{"pid": os.getpid(), "weight_bytes": plan.weight_bytes}],
            "cache": scheduler.cache.stats() | scheduler.kv_transfer.stats() | sizes,
        }

    async def _answer(self, future: Future[T]) -> T:
        """Wait for the stepping thread, or raise what ended it."""
        answer = asyncio.wrap_future(future)
        await asyncio.wait((answer, self._crashed), return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            await self._crashed
        return answer.result()

    def _run(self, built: "Future[Worker]", threads: int, host_memory: int) -> None:
        from shoal.worker.build import start_worker
        from shoal.worker.distributed.groups import ProcessLostError
        from shoal.worker.distributed.leader import follow

        try:
            self._busy_seconds = _own_processor_clock()
            groups = self._meet()
            worker = start_worker(self._config, self._checkpoint, self._device, threads, host_memory, groups)
            worker.core.on_isolated = self._record.note_isolated
            worker.core.scheduler.kv_transfer.find_peer = lru_cache(_KNOWN_PEERS)(
                partial(Peer, worker.hardware_fingerprint)
            )
            self._worker = worker
            gc.freeze()
            gc.enable()
            built.set_result(worker)
            if self._parallel.tp_rank:
                follow(worker.runner, groups.tp, self._record.note_isolated)
            while True:
                self._read_inbox()
                self._turn()
        except ProcessLostError as error:  # which may also be a fault in how the network is set up
            self._crash.set_exception(WorkerCrashError(f"one of its processes is gone, or out of reach: {error}"))
        except BaseException as error:  # a panic in a library written in Rust is no Exception
            if built.done():
                _log.exception("the worker failed")
                error = WorkerCrashError(f"it crashed ({type(error).__name__}: {error})", True, self._record.alone)
            self._crash.set_exception(error)

    def _meet(self) -> "ProcessGroups":
        from shoal.worker.distributed.groups import NO_GROUPS, ProcessGroups, RendezvousStore, init_groups
        from shoal.worker.execution.setup import open_device

        if (parallel := self._parallel) == SINGLE_PROCESS:
            return NO_GROUPS
        first, others = self._team[0], list(self._team[:: parallel.tp_size])
        del others[parallel.ep_rank]
        # Kept, since torch holds only the half of it that is not Python's.
        self._notes = RendezvousStore(
            lambda *note: wait_for(first.post.remote(*note)), lambda *key: wait_for(first.read.remote(*key))
        )
        groups = init_groups(
            parallel, self._notes, ray.util.get_node_ip_address(), open_device(self._device), self._secret
        )
        return ProcessGroups(parallel, *groups, lambda vote: [other.wake.remote(vote) for other in others])

    def _read_inbox(self) -> None:
        loop = self._worker.core
        try:
            if loop.stalled:
                self._inbox.get(timeout=_IDLE_WAIT if loop.idle else _TRANSFER_WAIT)()
            while True:
                self._inbox.get_nowait()()
        except queue.Empty:
            pass

    def _obey(self, commands: list[Command]) -> None:
        scheduler = self._worker.core.scheduler
        for command in commands:
            if isinstance(command, Request):
                scheduler.add(command)
                self._unanswered.add(command.id)
            elif scheduler.abort(command):
                self._unanswered.discard(command)
                self._ended.append(command)

    def _turn(self) -> None:
        loop = self._worker.core
        self._turns += 1
        firsts, finished = [], []
        if outputs := loop.step():
            if self._unanswered:
                firsts = [(out.request_id, out.cached_tokens) for out in outputs if out.request_id in self._unanswered]
                self._unanswered.difference_update(request_id for request_id, _ in firsts)
                self._prefilled += firsts
            finished = [output.request_id for output in outputs if output.finish_reason]
            self._ended += finished
            self._served += len(finished)
            self._held += outputs
        if self._held and (firsts or finished or loop.stalled or time.monotonic() >= self._held_until):
            self._event_loop.call_soon_threadsafe(self._outputs.put, *self._held)
            self._held, self._held_until = [], time.monotonic() + self._stream_period
        log = loop.scheduler.cache.log
        if log or self._prefilled or self._ended:
            self._news_since = self._news_since or time.monotonic()
            if self._awaited_report:
                age = time.monotonic() - self._news_since
                report = Report(log.take(), self._prefilled, self._ended, age, self._pull_cost())
                self._awaited_report.set_result(encode(report))
                self._awaited_report, self._news_since, self._prefilled, self._ended = None, None, [], []

    def _pull_cost(self) -> float | None:
        computing, speed = self._worker.core.seconds_per_token, self._config.peer_bytes_per_second
        return self._worker.token_bytes / speed / computing if computing and speed else None


def _own_processor_clock() -> Callable[[], float]:
    """For other threads to read. It counts in hundredths of a second, so that a wait that polls is not work."""
    if sys.platform != "linux":  # on Linux this reads a file for each thread, and waits for the GIL after each
        thread = threading.get_native_id()
        return lambda: sum(t.user_time + t.system_time for t in psutil.Process().threads() if t.id == thread)
    clock = time.pthread_getcpuclockid(threading.get_ident())

    def read() -> float:
        with suppress(OSError):  # the thread has ended
            return round(time.clock_gettime(clock), 2)
        return 0.0

    return read


def _usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(allowed, psutil.cpu_count(logical=False) or allowed, int(get_num_cpus(True))))
