"""The serving process's hold on the cluster. It creates every actor, so they all end when it does."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from ray.exceptions import RayError

from shoal.cache.events import Follower
from shoal.cluster.controller import Controller, describe_failure
from shoal.cluster.messages import Command, EventPage, Gathered, Mailbox, decode, encode
from shoal.cluster.placement import create_actor, load_workers, place_workers
from shoal.cluster.ray_session import ray_session, starts_private
from shoal.config import EngineConfig
from shoal.errors import EngineError, RequestError
from shoal.request import Output, Request
from shoal.worker.checkpoint import Checkpoint

_log = logging.getLogger("shoal")

Receiver = Callable[[Output | EngineError], None]


class Supervisor:
    """Starting blocks. After that, use it from the one event loop that awaits `run`."""

    def __init__(self, cleanup: ExitStack, config: EngineConfig, checkpoint: Checkpoint, vetted: Future[Any]) -> None:
        """The actors start at once, but no weights are fetched before `vetted` has a result."""
        private = starts_private(config.ray_address)
        cleanup.enter_context(ray_session(config.ray_address, actors=(config.workers or 1) + 1))
        self._controller = create_actor(cleanup, Controller, config, num_cpus=0)
        self._workers, nodes = place_workers(cleanup, config, checkpoint, private)
        vetted.result()
        if private and config.load_format != "dummy":
            checkpoint.weight_files()  # once, and here, where the user can watch the download
        infos = load_workers(config, self._workers, nodes)
        self._controller.attach.remote(self._workers, infos[0].namespace).future().result()
        self.max_model_len = min(info.max_model_len for info in infos)
        self.ranks = len(infos)
        self.failure: str | None = None  # why it can serve no more
        self._failed = asyncio.Event()
        self._has_events = bool(config.kv_cache_config.event_buffer_max_size)
        self._commands: Mailbox[Command] = Mailbox()
        self._receivers: dict[str, Receiver] = {}
        self._placed: dict[str, int] = {}
        self._dead: dict[int, str] = {}

    async def run(self) -> None:
        """Carry requests and outputs until cancelled, or until there is a `failure`."""
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(job) for job in (self._send(), *map(self._receive, range(self.ranks)))]
                await self._failed.wait()
                for task in tasks:
                    task.cancel()
        finally:
            self._fail_all("the engine has stopped")

    def submit(self, request: Request, receiver: Receiver) -> None:
        if self.failure:
            raise EngineError(self.failure)
        self._receivers[request.id] = receiver
        self._commands.put(request)

    def abort(self, request_id: str) -> None:
        if self._forget(request_id):
            self._commands.put(request_id)

    def _forget(self, request_id: str) -> Receiver | None:
        self._placed.pop(request_id, None)
        return self._receivers.pop(request_id, None)

    def _fail(self, request_id: str, reason: str) -> None:
        if receiver := self._forget(request_id):
            receiver(EngineError(reason))

    def _fail_all(self, reason: str) -> None:
        self.failure = self.failure or reason
        self._failed.set()
        for request_id in list(self._receivers):
            self._fail(request_id, reason)

    async def _call(self, method: Any, *arguments: object) -> Any:
        try:
            return await method.remote(*arguments)
        except RayError as error:
            self._fail_all(reason := f"the controller is lost: {describe_failure(error)}")
            raise EngineError(reason) from None

    async def _send(self) -> None:
        """One call at a time, so that an abort cannot overtake its request."""
        while True:
            try:
                placements = await self._call(self._controller.submit, encode(await self._commands.take()))
            except EngineError:
                return
            for request_id, rank in placements:
                if rank is None or rank in self._dead:
                    self._fail(request_id, "no worker is left" if rank is None else self._dead[rank])
                elif request_id in self._receivers:
                    self._placed[request_id] = rank

    async def _receive(self, rank: int) -> None:
        try:
            async for message in self._workers[rank].outputs.remote():
                for output in decode(await message, list[Output]):
                    find = self._forget if output.finish_reason else self._receivers.get
                    if receiver := find(output.request_id):
                        receiver(output)
        except RayError as error:
            reason = self._dead[rank] = f"worker {rank} is lost: {describe_failure(error)}"
            _log.error("%s", reason)
            for request_id in [key for key, placed in self._placed.items() if placed == rank]:
                self._fail(request_id, reason)
            if len(self._dead) == self.ranks:
                self._fail_all(reason)

    async def status(self) -> dict[str, Any]:
        return dict(await self._call(self._controller.status))

    async def events(self) -> AsyncGenerator[Gathered]:
        """Each rank's index as a snapshot, then its changes. Any gap is mended by another snapshot."""
        if not self._has_events:
            raise RequestError("KV events are off: set event_buffer_max_size above 0")
        followers: dict[tuple[int, int], Follower] = defaultdict(Follower)
        cursor = None
        while True:
            page = decode(await self._call(self._controller.read_events, cursor), EventPage)
            cursor = page.cursor
            behind = set(range(self.ranks) if page.skipped else ())
            for entry in page.entries:
                events = followers[entry.rank, entry.epoch].accept(entry.events)
                if events is None:
                    behind.add(entry.rank)
                elif events:
                    yield replace(entry, events=replace(entry.events, events=events))
            for rank in sorted(behind):
                if data := await self._call(self._controller.snapshot, rank):
                    entry = decode(data, Gathered)
                    if followers[entry.rank, entry.epoch].accept(entry.events):
                        yield entry
