"""Processes that wait for each other in collectives, and so live and die together.

A team is one rank's shards or, where ranks divide the experts, all of them. Often it is a single process.
"""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from ray.exceptions import RayError

from shoal.cluster.messages import Heartbeat
from shoal.cluster.supervision.crash_record import Failure, WorkerCrashError, read_crash_record
from shoal.cluster.supervision.worker_handle import Process, WorkerHandle
from shoal.config import EngineConfig
from shoal.request import Output

_PULSE_SECONDS = 1.0
_INQUEST_SECONDS = 15.0


@dataclass(eq=False)
class WorkerGroup:
    members: list[WorkerHandle]
    cleanup: ExitStack = field(default_factory=ExitStack)  # kills the actors
    dismissed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def processes(self) -> list[Process]:
        return [process for member in self.members for process in member.processes]

    @property
    def state(self) -> str:
        return self.members[0].state

    @state.setter
    def state(self, state: str) -> None:
        for member in self.members:
            member.state = state

    async def serve(self, config: EngineConfig, deliver: Callable[[list[Output]], None]) -> Failure | None:
        """Until it dies; or until it is dismissed, which gives None."""
        jobs = [
            *(job for member in self.members for job in (member.send(), member.receive(deliver))),
            *(process.actor.crash.remote() for member in self.members for process in member.processes[1:]),
            self._watch(config),
            self._await_dismissal(),
        ]
        tasks = list(map(asyncio.ensure_future, jobs))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            death: Failure | None = next(task for task in tasks if task in done).result()
            return death
        except RayError as error:
            if isinstance(cause := getattr(error, "cause", None), WorkerCrashError):
                return Failure(*cause.args)
            out_of_memory = "low on memory" in str(error)
            return Failure("Ray killed it for want of memory" if out_of_memory else "its process or its node is gone")
        finally:
            for task in tasks:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # they all fail together, and one says enough

    async def _await_dismissal(self) -> None:
        await self.dismissed.wait()

    async def _watch(self, config: EngineConfig) -> Failure:
        """Time is counted in beats of this loop, so that a pause of our own is not held against the team.

        One process may wait for another's long step, so the work of any counts for all.
        """
        processes = self.processes
        last, asked = (
            [Heartbeat(-1, 0.0, None)] * len(processes),
            [p.actor.heartbeat.remote().future() for p in processes],
        )
        turned = last  # as they were when every one that plans had last turned over
        since_turn = since_work = since_answer = 0.0
        while since_work < config.worker_timeout and since_turn < config.step_timeout:
            await asyncio.sleep(_PULSE_SECONDS)
            since_turn, since_work, since_answer = (x + _PULSE_SECONDS for x in (since_turn, since_work, since_answer))
            if all(answer.done() for answer in asked):
                pulses: list[Heartbeat] = [answer.result() for answer in asked]
                if all(now.turns is None or now.turns != then.turns for now, then in zip(pulses, turned, strict=True)):
                    turned, since_turn, since_work = pulses, 0, 0
                if any(now.busy_seconds > then.busy_seconds for now, then in zip(pulses, last, strict=True)):
                    since_work = 0
                last, asked, since_answer = pulses, [p.actor.heartbeat.remote().future() for p in processes], 0
        if since_answer > since_turn / 2:
            return Failure(f"it did not answer for {since_answer:g} s: it froze, or its node was cut off")
        culprit = next((heartbeat.alone for heartbeat in last if heartbeat.alone), None)
        return Failure(f"a step did not end within {since_turn:g} s", crashed=True, culprit=culprit)

    async def inquest(self, death: Failure) -> Failure:
        """Whether a death that looked like a kill was a crash. It takes a process on each node, so it is slow."""
        found = [] if death.crashed else await asyncio.gather(*map(_crash_of, self.processes))
        return next(filter(None, found), death)


async def _crash_of(process: Process) -> Failure | None:
    if process.node and process.info:
        with suppress(RayError, TimeoutError):
            return await asyncio.wait_for(
                read_crash_record(process.node.id, process.info.crash_record), _INQUEST_SECONDS
            )
    return None
