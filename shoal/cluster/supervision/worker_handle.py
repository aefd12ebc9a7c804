"""One life of one rank, as the serving process sees it."""

import asyncio
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

import ray
from ray.exceptions import GetTimeoutError, RayError

from shoal.cluster.messages import ACKNOWLEDGED_OUTPUTS, Command, Mailbox, NodeInfo, WorkerInfo, decode, encode
from shoal.cluster.supervision.crash_record import Failure
from shoal.request import Output

_STATUS_SECONDS = 1.0


@dataclass(eq=False)
class Process:
    actor: Any
    node: NodeInfo | None = None
    info: WorkerInfo | None = None


@dataclass(eq=False)
class WorkerHandle:
    rank: int
    epoch: int
    prefills: bool = False  # and leaves the decoding to others
    state: str = "starting"
    name: str = field(default_factory=lambda: f"shoal-{uuid.uuid4().hex}")  # by which its peers find it
    processes: list[Process] = field(default_factory=list)  # one for each shard
    commands: Mailbox[Command] = field(default_factory=Mailbox)
    last_status: dict[str, Any] = field(default_factory=dict)

    @property
    def actor(self) -> Any:
        """The one that plans."""
        return self.processes[0].actor

    @property
    def info(self) -> WorkerInfo | None:
        return self.processes[0].info if self.processes else None

    async def send(self) -> NoReturn:
        """One call at a time, so that an abort cannot overtake its request."""
        while True:
            await self.actor.submit.remote(encode(await self.commands.take()))

    async def receive(self, deliver: Callable[[list[Output]], None]) -> Failure:
        taken = 0
        async for message in self.actor.outputs.remote():
            try:  # it is nearly always here already, and awaiting it would wake two more threads
                data = ray.get(message, timeout=0)
            except GetTimeoutError:
                data = await message
            deliver(outputs := decode(data, list[Output]))
            if (taken := taken + len(outputs)) >= ACKNOWLEDGED_OUTPUTS:
                self.actor.acknowledge.remote(taken)
                taken = 0
        return Failure("its output ended")

    async def status(self) -> dict[str, Any]:
        """The last that it gave, if it gives none in time."""
        if not self.info:
            return {}
        stale = True
        if self.state != "dead":
            with suppress(RayError, TimeoutError):
                self.last_status = await asyncio.wait_for(self.actor.status.remote(), _STATUS_SECONDS)
                stale = False
        members = [each for process in self.processes if process.info for each in process.info.status["members"]]
        return (self.last_status or self.info.status) | {"members": members, "stale": stale}
