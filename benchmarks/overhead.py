"""What Python costs when the model costs nothing: a step of 256 streams, their HTTP events, and a burst."""

import gc
import json
import os
import random
import select
import signal
import socket
import statistics
import subprocess
import sys
import time
from typing import Any, NamedTuple

import psutil
import torch

from shoal.api.server.serve import serve
from shoal.cluster.messages import WorkerInfo
from shoal.cluster.runtime import placement
from shoal.cluster.worker_actor.actor import WorkerActor
from shoal.config import EngineConfig, ServerConfig
from shoal.request import Request, SamplingParams
from shoal.worker.build import build_worker
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.step import ReadReceiver, Step, StepResult

STREAMS, TOKENS, ROUNDS = 256, 1000, 3
STEP_SECONDS = 0.006  # of the server's worker, so that it offers 42,667 tokens a second
BURST_PROMPT_TOKENS = 4096
READ_SECONDS = 0.02
CONFIG = EngineConfig.from_dict(
    {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "load_format": "dummy", "kv_cache_dtype": "nvfp4"}
    | {"max_num_seqs": STREAMS, "max_num_batched_tokens": 8192, "kv_max_tokens": STREAMS * 2048}
    | {"stream_period_ms": 0}
)


class InstantRunner:
    on_read: ReadReceiver

    def launch(self, step: Step) -> "InstantRunner":
        self._result = StepResult(
            {c.req_index: [1000 + (c.end * 7919 + c.req_index) % 29_000] for c in step.scheduled if c.samples}
        )
        return self

    def sample(self, grammar_bitmasks: dict[int, bytes]) -> "InstantRunner":
        return self

    def result(self) -> StepResult:
        return self._result

    def finished_transfers(self) -> list[Any]:
        return []

    def run_on_shards(self, call: object) -> list[Any]:
        return []


class PacedRunner(InstantRunner):
    """Its decode steps end at fixed intervals, and leave the host's cores free meanwhile, as a GPU's do."""

    _step_ends_at = 0.0

    def launch(self, step: Step) -> InstantRunner:
        if any(chunk.end - chunk.start == 1 for chunk in step.scheduled):
            self._step_ends_at = max(self._step_ends_at + STEP_SECONDS, time.monotonic() - STEP_SECONDS)
            time.sleep(max(0.0, self._step_ends_at - time.monotonic()))
        return super().launch(step)


class InstantActor(WorkerActor):
    async def load(self, *arguments: Any, **options: Any) -> WorkerInfo:
        info = await super().load(*arguments, **options)
        self._loaded.worker.core._runner = PacedRunner()
        return info


def steps() -> None:
    scheduler = build_worker(CONFIG, Checkpoint.pin(CONFIG.model, None), torch.device("cpu")).core.scheduler
    gc.freeze()  # as a worker does
    rng, runner, times = random.Random(0), InstantRunner(), []
    for number in range(STREAMS):
        prompt = rng.choices(range(1000, 30_000), k=rng.randint(100, 1000))
        scheduler.add(Request(str(number), prompt, SamplingParams(), TOKENS, [2], number))
    while scheduler.queues.waiting or scheduler.queues.running:
        began = time.perf_counter()
        step = scheduler.schedule()
        planning = time.perf_counter() - began
        assert step
        result, began = runner.launch(step).result(), time.perf_counter()
        if len(scheduler.update(step, result)) == STREAMS:
            times.append(1000 * (planning + time.perf_counter() - began))
        scheduler.cache.log.take()
    median, slow = statistics.median(times), statistics.quantiles(times, n=100)[-1]
    print(f"schedule and update {STREAMS} streams: median {median:.2f} ms, p99 {slow:.2f} ms")


def http_request(prompt: list[int], max_tokens: int) -> bytes:
    body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
    data = json.dumps(body | {"stream_options": {"include_usage": True}}).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(data)}"
    return f"{head}\r\nContent-Type: application/json\r\n\r\n".encode() + data


class Round(NamedTuple):
    """The result of `STREAMS` requests that were sent at once."""

    seconds: float
    cpu_seconds: float  # the front end's
    num_events: float  # with tokens
    event_rate: float  # while all the streams ran


def run_round(server: psutil.Process, port: int, prompt_tokens: int, max_tokens: int) -> Round:
    """The client shares the cores, so it uses bare sockets, and reads them only now and then."""
    requests = [http_request(random.choices(range(1000, 30_000), k=prompt_tokens), max_tokens) for _ in range(STREAMS)]
    began, used = time.perf_counter(), sum(server.cpu_times()[:2])
    answers = {socket.create_connection(("127.0.0.1", port)): bytearray() for _ in requests}
    for connection, request in zip(answers, requests, strict=True):
        connection.sendall(request)
    unfinished, started, num_events, samples = set(answers), set(), 0, []
    while unfinished:
        time.sleep(READ_SECONDS)
        now = time.perf_counter()
        for connection in select.select(unfinished, (), (), 0)[0]:
            answers[connection] += (data := connection.recv(1 << 20))
            if count := data.count(b'"text":'):
                num_events += count
                started.add(connection)
            elif not data:
                unfinished.remove(connection)
                connection.close()
        if len(started) == len(unfinished) == STREAMS:
            samples.append((now, num_events))
    assert all(b'"completion_tokens":%d,' % max_tokens in answer for answer in answers.values())
    rate = statistics.linear_regression(*zip(*samples, strict=True)).slope if len(samples) > 1 else 0.0
    return Round(time.perf_counter() - began, sum(server.cpu_times()[:2]) - used, num_events, rate)


def median_round(server: psutil.Process, port: int, prompt_tokens: int, max_tokens: int) -> Round:
    rounds = [run_round(server, port, prompt_tokens, max_tokens) for _ in range(ROUNDS)]
    return Round(*map(statistics.median, zip(*rounds, strict=True)))


def http_streams(server: psutil.Process, port: int) -> None:
    streams = median_round(server, port, 32, TOKENS)
    print(
        f"{STREAMS} HTTP streams: {streams.event_rate:,.0f} events/s, {STREAMS * TOKENS / streams.num_events:.2f} "
        f"tokens an event, {1e6 * streams.cpu_seconds / streams.num_events:.1f} us of the front end's CPU time an event"
    )
    burst = median_round(server, port, BURST_PROMPT_TOKENS, 1)
    print(
        f"{STREAMS} prompts of {BURST_PROMPT_TOKENS:,} token ids at once: all answered in {burst.seconds:.2f} s, "
        f"{1000 * burst.cpu_seconds / STREAMS:.2f} ms of the front end's CPU time each"
    )


def main() -> None:
    steps()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([sys.executable, __file__, str(port)], stderr=subprocess.PIPE) as server:
        try:
            assert server.stderr and any(b"Serving" in line for line in server.stderr)
            http_streams(psutil.Process(server.pid), port)
        finally:
            os.kill(server.pid, signal.SIGINT)


if __name__ == "__main__":
    if sys.argv[1:]:
        import logging

        logging.basicConfig(level=logging.INFO)
        placement.WorkerActor = InstantActor  # type: ignore[attr-defined]
        serve(CONFIG, ServerConfig(port=int(sys.argv[1]), grpc_port=0))
    else:
        main()
