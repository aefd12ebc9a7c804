"""The supervisor's handle on one worker: its actors, its state, and the streams of commands and outputs."""

import asyncio
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NoReturn

from ray.exceptions import RayError

from shoal.cluster.commands import encode_commands
from shoal.cluster.messages import Command, Failure, Mailbox, NodeInfo, WorkerInfo
from shoal.cluster.output_stream import open_stream, read_stream
from shoal.cluster.supervision.deployment import Deployment
from shoal.request import Output, Request

_STATUS_TIMEOUT_SECONDS = 1.0


class WorkerState(StrEnum):
    """A worker's state, in the only order in which it can change. The values appear in the public status."""

    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"  # it is being retired, and takes requests only while no worker is ready
    DEAD = "dead"


@dataclass(eq=False)
class Shard:
    """One tensor-parallel process of a worker."""

    actor: Any  # the Ray handle of a `WorkerActor`
    node: NodeInfo | None = None  # None until Ray has placed it
    info: WorkerInfo | None = None  # None until its whole worker group has loaded the model


@dataclass(eq=False)
class WorkerHandle:
    """One worker, from its start to its end. Its replacement is a new handle, with the same rank and the next epoch."""

    rank: int
    epoch: int
    deployment: Deployment = field(kw_only=True)
    prefill_only: bool = False  # disaggregated prefill: its requests move on after their first token
    state: WorkerState = WorkerState.STARTING
    name: str = field(default_factory=lambda: f"shoal-{uuid.uuid4().hex}")  # its Ray name, by which peers find it
    shards: list[Shard] = field(default_factory=list)  # empty until its actors are created
    _commands: Mailbox[Command] = field(default_factory=Mailbox, init=False)
    _has_stream: asyncio.Event = field(default_factory=asyncio.Event, init=False)
    _last_status: dict[str, Any] = field(default_factory=dict, init=False)

    @property
    def actor(self) -> Any:
        """The actor of the leader shard, which runs the scheduler and takes all calls for the worker."""
        return self.shards[0].actor

    @property
    def info(self) -> WorkerInfo | None:
        """What the worker has loaded, or None if it has not loaded the model yet."""
        return self.shards[0].info if self.shards else None

    @property
    def is_placed(self) -> bool:
        """Whether Ray has found room for its shards, and they have answered."""
        return bool(self.shards and self.shards[0].node)

    def submit(self, request: Request) -> None:
        """Queue a request, for `send_commands` to send."""
        self._commands.put(request)

    def abort(self, request_id: str) -> None:
        """Queue the abort of a request, for `send_commands` to send."""
        self._commands.put(request_id)

    async def send_commands(self) -> NoReturn:
        """Send queued commands in batches. One call is in flight at a time, so an abort cannot overtake its request."""
        await self._has_stream.wait()
        while True:
            await self.actor.submit.remote(encode_commands(await self._commands.take()))

    async def receive_outputs(self, on_outputs: Callable[[list[Output]], None]) -> Failure:
        """Pass each batch of the worker's outputs to `on_outputs`. It ends only if the worker fails."""
        crash = self.actor.wait_for_crash.remote()
        with ExitStack() as cleanup:
            read = await open_stream(cleanup, self.actor)
            self._has_stream.set()
            await read_stream(read, on_outputs)
        with suppress(TimeoutError):  # unless the network is at fault, the call raises the cause
            await asyncio.wait_for(crash, self.deployment.config.worker_timeout)
        return Failure("the connection that carried its outputs was lost")

    async def status(self) -> dict[str, Any]:
        """The worker's status; its last one, marked stale, if it does not answer in time; {} before it has loaded."""
        if not self.info:
            return {}
        stale = True
        if self.state is not WorkerState.DEAD:
            with suppress(RayError, TimeoutError):
                self._last_status = await asyncio.wait_for(self.actor.status.remote(), _STATUS_TIMEOUT_SECONDS)
                stale = False
        shards = [entry for shard in self.shards if shard.info for entry in shard.info.status["members"]]
        return (self._last_status or self.info.status) | {"members": shards, "stale": stale}
