"""Sending a workload: each conversation at its time, and no more at once than is allowed."""

import asyncio
import contextlib
import resource
import secrets
import time
from dataclasses import dataclass

from tqdm import tqdm

from shoal.bench.config import BenchConfig
from shoal.bench.endpoint import Endpoint, Reply
from shoal.bench.workload import Conversation, Job, make_workload, warm_up_job
from shoal.cluster.simulation.trace import read_trace
from shoal.errors import EngineError


@dataclass(frozen=True, slots=True)
class Record:
    job: Job
    reply: Reply
    due: float | None  # when it should have been sent, if it had a time


def _allow_many_connections() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS reports a limit that it does not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


class Run:
    """What it has measured stays readable after it is cancelled."""

    def __init__(self, config: BenchConfig, api_key: str | None) -> None:
        self.config = config
        self.seed = secrets.randbits(32) if config.seed is None else config.seed
        self.model = ""
        self.too_long = 0
        self.records: list[Record] = []  # in order of their ends
        self._trace = read_trace(config.trace) if config.trace else None
        self._endpoint = Endpoint(config, api_key)

    async def measure(self) -> None:
        _allow_many_connections()
        async with self._endpoint:
            model = await self._endpoint.model()
            workload = make_workload(self.config, self._trace, self.seed, model.max_model_len)
            self.model, self.too_long = model.id, workload.too_long
            for number in range(self.config.num_warmups):
                if error := (await self._send(warm_up_job(number))).error:
                    raise EngineError(f"the warm-up request failed: {error}")

            seats = asyncio.Semaphore(workload.concurrency or len(workload.conversations))
            with tqdm(total=workload.size, unit=" requests", delay=2, leave=False, disable=None) as self._progress:
                began = time.perf_counter()
                async with asyncio.TaskGroup() as group:
                    for conversation in workload.conversations:
                        due = None if conversation.start is None else began + conversation.start
                        while due is not None and (wait := due - time.perf_counter()) > 0:
                            await asyncio.sleep(wait)
                        await seats.acquire()
                        group.create_task(self._converse(conversation, due, seats))

    async def _converse(self, conversation: Conversation, due: float | None, seats: asyncio.Semaphore) -> None:
        for job in conversation.jobs:
            self.records.append(Record(job, await self._send(job), due))
            self._progress.update()
            due = None
        seats.release()

    async def _send(self, job: Job) -> Reply:
        return await self._endpoint.complete(self.model, job.prompt(self.seed, self.config.vocab_size), job.output_len)
