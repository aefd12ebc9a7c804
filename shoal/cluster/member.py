"""One life of one rank's worker, as the serving process sees it: its traffic, and noticing its end."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ray.exceptions import RayError

from shoal.cluster.crash_record import Death, WorkerCrashError, read_crash_record
from shoal.cluster.messages import Command, Mailbox, NodeInfo, Pulse, WorkerInfo, decode, encode
from shoal.config import EngineConfig
from shoal.request import Output

_PULSE_SECONDS = 1.0
_STATUS_SECONDS = 1.0
_INQUEST_SECONDS = 15.0


@dataclass(eq=False)
class Member:
    rank: int
    epoch: int
    state: str = "starting"
    actor: Any = None
    node: NodeInfo | None = None
    info: WorkerInfo | None = None
    commands: Mailbox[Command] = field(default_factory=Mailbox)
    cleanup: ExitStack = field(default_factory=ExitStack)  # kills the actor
    dismissed: asyncio.Event = field(default_factory=asyncio.Event)
    last_status: dict[str, Any] = field(default_factory=dict)

    async def serve(self, config: EngineConfig, deliver: Callable[[list[Output]], None]) -> Death | None:
        """Until it dies; or until it is dismissed, which gives None."""
        jobs = (self._send(), self._receive(deliver), self._watch(config), self._await_dismissal())
        tasks = list(map(asyncio.create_task, jobs))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            death: Death | None = next(task for task in tasks if task in done).result()
            return death
        except RayError as error:
            if isinstance(cause := getattr(error, "cause", None), WorkerCrashError):
                return Death(*cause.args)
            out_of_memory = "low on memory" in str(error)
            return Death("Ray killed it for want of memory" if out_of_memory else "its process or its node is gone")
        finally:
            for task in tasks:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # they all fail together, and one says enough

    async def _await_dismissal(self) -> None:
        await self.dismissed.wait()

    async def _send(self) -> NoReturn:
        """One call at a time, so that an abort cannot overtake its request."""
        while True:
            await self.actor.submit.remote(encode(await self.commands.take()))

    async def _receive(self, deliver: Callable[[list[Output]], None]) -> Death:
        async for message in self.actor.outputs.remote():
            deliver(decode(await message, list[Output]))
        return Death("its output ended")

    async def _watch(self, config: EngineConfig) -> Death:
        """Time is counted in beats of this loop, so that a pause of our own is not held against the worker."""
        last, asked = Pulse(-1, 0.0, None), self.actor.pulse.remote().future()
        since_turn = since_work = since_answer = 0.0
        while since_work < config.worker_timeout and since_turn < config.step_timeout:
            await asyncio.sleep(_PULSE_SECONDS)
            since_turn, since_work, since_answer = (x + _PULSE_SECONDS for x in (since_turn, since_work, since_answer))
            if asked.done():
                pulse: Pulse = asked.result()
                if pulse.turns != last.turns:
                    since_turn = 0
                if pulse.turns != last.turns or pulse.busy_seconds > last.busy_seconds:
                    since_work = 0
                last, asked, since_answer = pulse, self.actor.pulse.remote().future(), 0
        if since_answer > since_turn / 2:
            return Death(f"it did not answer for {since_answer:g} s: it froze, or its node was cut off")
        return Death(f"a step did not end within {since_turn:g} s", crashed=True, culprit=last.alone)

    async def inquest(self, death: Death) -> Death:
        """Whether a death that looked like a kill was a crash. It takes a process on that node, so it is slow."""
        if not death.crashed and self.node and self.info:
            with suppress(RayError, TimeoutError):
                reading = read_crash_record(self.node.id, self.info.crash_record)
                return await asyncio.wait_for(reading, _INQUEST_SECONDS) or death
        return death

    async def status(self) -> dict[str, Any]:
        """The last that it gave, if it gives none in time."""
        if self.info and self.state != "dead":
            with suppress(RayError, TimeoutError):
                self.last_status = await asyncio.wait_for(self.actor.status.remote(), _STATUS_SECONDS)
        return self.last_status
