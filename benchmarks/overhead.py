"""What Python costs when the model costs nothing: a step of 256 streams, and their tokens through the HTTP server."""

import asyncio
import gc
import json
import os
import random
import signal
import socket
import statistics
import subprocess
import sys
import time
from typing import Any

import torch

from shoal.api.server.serve import serve
from shoal.cluster.messages import WorkerInfo
from shoal.cluster.runtime import placement
from shoal.cluster.worker_actor.actor import WorkerActor
from shoal.config import EngineConfig, ServerConfig
from shoal.request import Request, SamplingParams
from shoal.worker.build import build_worker
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.step import Step, StepResult

STREAMS, TOKENS, ROUNDS = 256, 1000, 3
CONFIG = EngineConfig.from_dict(
    {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "load_format": "dummy", "kv_cache_dtype": "nvfp4"}
    | {"max_num_seqs": STREAMS, "max_num_batched_tokens": 8192, "kv_max_tokens": STREAMS * 2048}
)


class InstantRunner:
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

    finished_reads = finished_transfers

    def run_on_shards(self, call: object) -> list[Any]:
        return []


class InstantActor(WorkerActor):
    async def load(self, *arguments: Any, **options: Any) -> WorkerInfo:
        info = await super().load(*arguments, **options)
        self._loaded.worker.core._runner = InstantRunner()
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


async def stream(port: int, number: int) -> int:
    """On a bare socket, since the client shares the cores. Returns how many events it got."""
    body = {"prompt": [1000 + number] * 32, "max_tokens": TOKENS, "ignore_eos": True, "stream": True}
    data = json.dumps(body | {"stream_options": {"include_usage": True}}).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(data)}"
    writer.write(f"{head}\r\nContent-Type: application/json\r\n\r\n".encode() + data)
    answer = await reader.read()
    writer.close()
    assert b'"completion_tokens":%d,' % TOKENS in answer, answer[-500:]
    return answer.count(b"data: {")


async def http_streams(port: int) -> None:
    rates = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        events = sum(await asyncio.gather(*(stream(port, number) for number in range(STREAMS))))
        rates.append(STREAMS * TOKENS / (time.perf_counter() - began))
    print(f"{STREAMS} HTTP streams: {statistics.median(rates):,.0f} tokens/s, {STREAMS * TOKENS / events:.1f} an event")


def main() -> None:
    steps()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([sys.executable, __file__, str(port)], stderr=subprocess.PIPE) as server:
        try:
            assert server.stderr and any(b"Serving" in line for line in server.stderr)
            asyncio.run(http_streams(port))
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
