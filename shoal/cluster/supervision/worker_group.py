"""Worker groups: processes that wait for each other in collectives, and so must start and stop together.

A group is the shards of one worker or, under expert parallelism, the shards of all workers. Often it is one process.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from ray.exceptions import RayError

from shoal.cluster.messages import Failure, Heartbeat
from shoal.cluster.supervision.crash_record import WorkerCrashError, read_crash_record
from shoal.cluster.supervision.worker_handle import Shard, WorkerHandle, WorkerState
from shoal.config import EngineConfig
from shoal.request import Output

_HEARTBEAT_SECONDS = 1.0
_DIAGNOSIS_TIMEOUT_SECONDS = 15.0


@dataclass(eq=False)
class WorkerGroup:
    """The workers that fail together, and so the unit that the worker pool starts, watches and replaces."""

    workers: list[WorkerHandle]
    cleanup: ExitStack = field(default_factory=ExitStack)  # closing it kills the actors
    stop_requested: asyncio.Event = field(default_factory=asyncio.Event)  # set it to make `serve` return None

    @property
    def shards(self) -> list[Shard]:
        """The shards of all its workers, in order of rank."""
        return [shard for worker in self.workers for shard in worker.shards]

    @property
    def state(self) -> WorkerState:
        """The state that all of its workers share."""
        return self.workers[0].state

    @state.setter
    def state(self, state: WorkerState) -> None:
        for worker in self.workers:
            worker.state = state

    async def serve(self, config: EngineConfig, on_outputs: Callable[[list[Output]], None]) -> Failure | None:
        """Carry commands and outputs until the group fails, and return why; or return None when a stop is requested."""
        jobs = [
            *(job for worker in self.workers for job in (worker.send_commands(), worker.receive_outputs(on_outputs))),
            # A leader's crash ends its stream of outputs. A follower has none, so a call waits for its crash.
            *(shard.actor.wait_for_crash.remote() for worker in self.workers for shard in worker.shards[1:]),
            watch_heartbeats(self.shards, config),
            self._wait_for_stop_request(),
        ]
        tasks = list(map(asyncio.ensure_future, jobs))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            failure: Failure | None = next(task for task in tasks if task in done).result()
            return failure
        except RayError as error:
            if isinstance(cause := getattr(error, "cause", None), WorkerCrashError):
                return Failure(*cause.args)
            if "low on memory" in str(error):
                return Failure("Ray killed it because its node was low on memory")
            return Failure("its process or its node is gone")
        finally:
            for task in tasks:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # the tasks fail together; reading each error keeps asyncio from logging it

    async def _wait_for_stop_request(self) -> None:
        await self.stop_requested.wait()

    async def diagnose(self, failure: Failure) -> Failure:
        """Find out whether what looked like a kill was a crash. Returns that crash, or else `failure` itself.

        It starts a process on each shard's node to read the crash record, so it can take seconds.
        """
        crashes = [] if failure.crashed else await asyncio.gather(*map(_recorded_crash, self.shards))
        return next(filter(None, crashes), failure)


async def _recorded_crash(shard: Shard) -> Failure | None:
    """The crash in a shard's crash record. None if it shows none, or cannot be read."""
    if shard.node and shard.info:
        with suppress(RayError, TimeoutError):
            reading = read_crash_record(shard.node.id, shard.info.crash_record_path)
            return await asyncio.wait_for(reading, _DIAGNOSIS_TIMEOUT_SECONDS)
    return None


async def watch_heartbeats(shards: Sequence[Shard], config: EngineConfig) -> Failure:
    """Poll the heartbeats of a group's shards, and return only when the group has frozen or hung.

    That is when no step has ended for `step_timeout`, or for `worker_timeout` while no shard used CPU time either.
    Any shard's CPU time counts for all, since the others may be waiting for it in a collective. Time is counted in
    iterations of this loop, so a pause of this process does not count against the group.

    A GPU computes without CPU time. So steps that are large enough to take a slow GPU longer than `worker_timeout`
    get that long instead, for as long as every shard answers.
    """
    latest = [Heartbeat(-1, 0.0, None)] * len(shards)
    at_last_step = latest  # the heartbeats from when every leader was last seen to have advanced
    calls = [shard.actor.heartbeat.remote().future() for shard in shards]
    since_step = since_work = since_answer = 0.0
    idle_limit, earlier_gpu_seconds = config.worker_timeout, 0.0
    while since_answer < config.worker_timeout and since_work < idle_limit and since_step < config.step_timeout:
        await asyncio.sleep(_HEARTBEAT_SECONDS)
        since_step, since_work, since_answer = (x + _HEARTBEAT_SECONDS for x in (since_step, since_work, since_answer))
        if not all(call.done() for call in calls):
            continue
        current: list[Heartbeat] = [call.result() for call in calls]
        if all(
            new.iterations is None or new.iterations != old.iterations
            for new, old in zip(current, at_last_step, strict=True)
        ):
            at_last_step, since_step, since_work = current, 0, 0
            earlier_gpu_seconds = _max_gpu_seconds(latest)  # an aborted request is left out, though its step runs on
        if any(new.cpu_seconds > old.cpu_seconds for new, old in zip(current, latest, strict=True)):
            since_work = 0
        idle_limit = max(config.worker_timeout, _max_gpu_seconds(current), earlier_gpu_seconds)
        latest, since_answer = current, 0
        calls = [shard.actor.heartbeat.remote().future() for shard in shards]
    if since_answer > since_step / 2 or since_answer >= config.worker_timeout:
        return Failure(f"it did not answer for {since_answer:g} s: it froze, or its node was cut off", froze=True)
    isolated_id = next((heartbeat.isolated_id for heartbeat in latest if heartbeat.isolated_id), None)
    reason = f"a step did not end within {since_step:g} s"
    if gpu_hung := latest[0].max_gpu_seconds is not None and since_work >= config.worker_timeout:
        reason += ": its GPU, or a link between its GPUs, seems to have hung"
    return Failure(reason, crashed=True, isolated_id=isolated_id, gpu_hung=gpu_hung)


def _max_gpu_seconds(heartbeats: Sequence[Heartbeat]) -> float:
    """The workers' bounds add up, since under expert parallelism one GPU may compute for all of their tokens."""
    return sum(heartbeat.max_gpu_seconds or 0 for heartbeat in heartbeats)
