"""Sends a workload to a server: each conversation at its start time, within the concurrency limit."""

import asyncio
import contextlib
import resource
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from tqdm import tqdm

from shoal.bench.config import BenchConfig
from shoal.bench.endpoint import Reply, open_endpoint
from shoal.bench.workload import BenchRequest, Conversation, Workload, make_workload, warm_up_request
from shoal.cluster.simulation.trace import read_trace
from shoal.errors import EngineError


@dataclass(frozen=True, slots=True)
class Measurement:
    """One request that was sent, and its reply."""

    request: BenchRequest
    reply: Reply
    due: float | None  # when it should have been sent, if it had a start time


@dataclass(frozen=True)
class BenchResult:
    """All that a run measured."""

    model: str
    seed: int
    interrupted: bool
    too_long: int  # requests of the trace that were left out, as longer than max_model_len
    measurements: list[Measurement]  # in the order in which they ended


async def run_benchmark(config: BenchConfig, api_key: str | None) -> BenchResult:
    """Warm the server up, and send the workload. If cancelled after any request has ended, return what there is."""
    seed = secrets.randbits(32) if config.seed is None else config.seed
    trace = read_trace(config.trace) if config.trace else None
    _raise_open_file_limit()
    async with open_endpoint(config, api_key) as endpoint:
        model = await endpoint.find_model()
        workload = make_workload(config, trace, seed, model.max_model_len)

        async def send(request: BenchRequest) -> Reply:
            return await endpoint.complete(model.id, request.prompt(seed, config.vocab_size), request.output_len)

        for number in range(config.num_warmups):
            if error := (await send(warm_up_request(number))).error:
                raise EngineError(f"the warm-up request failed: {error}")

        measurements, interrupted = list[Measurement](), False
        try:
            await _send_workload(workload, send, measurements.append)
        except asyncio.CancelledError:  # which is how Ctrl-C arrives
            if not measurements:
                raise
            interrupted = True
    return BenchResult(model.id, seed, interrupted, workload.too_long, measurements)


async def _send_workload(
    workload: Workload, send: Callable[[BenchRequest], Awaitable[Reply]], record: Callable[[Measurement], None]
) -> None:
    concurrency = asyncio.Semaphore(workload.concurrency or len(workload.conversations))

    async def converse(conversation: Conversation, due: float | None) -> None:
        for request in conversation.requests:
            record(Measurement(request, await send(request), due))
            progress.update()
            due = None
        concurrency.release()

    with tqdm(total=workload.num_requests, unit=" requests", delay=2, leave=False, disable=None) as progress:
        began = time.perf_counter()
        async with asyncio.TaskGroup() as group:
            for conversation in workload.conversations:
                due = None if conversation.start is None else began + conversation.start
                while due is not None and (wait := due - time.perf_counter()) > 0:
                    await asyncio.sleep(wait)
                await concurrency.acquire()
                group.create_task(converse(conversation, due))


def _raise_open_file_limit() -> None:
    """Each request in flight takes a socket, and the usual soft limit is 1024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS reports a limit that it does not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
