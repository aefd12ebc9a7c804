"""The longest pause that the clients of a real server see during a fault, or during a flood of requests."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from pathlib import Path

import aiohttp

from shoal import Client, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = [{"role": "user", "content": "Why do fish swim in shoals?"}]


async def all_ready(client: Client) -> None:
    """Wait until every worker is ready and idle."""
    while any(worker["state"] != "ready" or worker["running"] for worker in (await client.astatus())["workers"]):
        await asyncio.sleep(0.5)


async def longest_gap(client: Client, disturb: Callable[[], Awaitable[object]]) -> float:
    """The longest gap in one stream, from `disturb` at its 16th token until 16 tokens after `disturb` returns."""
    await all_ready(client)
    longest, last, left, disturbing = 0.0, 0.0, 32, None
    async with aclosing(client.astream(PROMPT, SamplingParams(max_tokens=4000, ignore_eos=True))) as pieces:
        async for _ in pieces:
            longest, last = max(longest, time.monotonic() - last) if disturbing else 0, time.monotonic()
            left -= disturbing is None or disturbing.done()
            if left == 16 and disturbing is None:
                disturbing = asyncio.ensure_future(disturb())
            if not left and disturbing:
                disturbing.result()
                return longest
    raise AssertionError("the stream ended first")


async def faults(client: Client) -> None:
    """Print a stream's longest pause under each kind of disturbance."""

    async def signal_busy_worker(number: int) -> None:
        os.kill(next(worker["pid"] for worker in (await client.astatus())["workers"] if worker["running"]), number)

    async def kill_controller() -> None:
        os.kill((await client.astatus())["controller"]["pid"], signal.SIGKILL)
        began = time.monotonic()
        await client.agenerate("Hi", SamplingParams(max_tokens=1))
        print(f"controller killed: a new request waits {time.monotonic() - began:.2f} s")

    async def tokenize() -> None:
        text = "Fish swim in shoals for safety. " * 12_500
        assert min(map(len, await asyncio.gather(*(client.atokenize(text) for _ in range(8))))) >= 100_000

    disturbances: dict[str, Callable[[], Awaitable[object]]] = {
        "undisturbed": lambda: asyncio.sleep(2),
        "worker killed": lambda: signal_busy_worker(signal.SIGKILL),
        "worker frozen": lambda: signal_busy_worker(signal.SIGSTOP),
        "controller killed": kill_controller,
        "8 prompts of 100,000 tokens tokenised": tokenize,
    }
    for name, disturb in disturbances.items():
        print(f"{name}: a stream's longest pause is {await longest_gap(client, disturb):.2f} s", flush=True)


async def flood(url: str, streams: int = 2000) -> None:
    """Open many streams at once, and print their HTTP statuses and the slowest answer to /health meanwhile."""

    async def stream(http: aiohttp.ClientSession) -> int:
        usage = {"include_usage": True}
        body = {"prompt": "Hi", "max_tokens": 4, "ignore_eos": True, "stream": True, "stream_options": usage}
        async with http.post("/v1/completions", json=body) as response:
            assert ('"completion_tokens":4,' in await response.text()) == (response.status == 200)
            return response.status

    # The prober is a process of its own, so that it does not wait for this one's 2,000 tasks.
    prober = await asyncio.create_subprocess_exec(sys.executable, "-c", PROBER, url, stdin=-1, stdout=-1)
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
        await asyncio.sleep(1)
        outcomes = Counter(await asyncio.gather(*(stream(http) for _ in range(streams))))
    slowest = max(map(float, (await prober.communicate(b""))[0].split()))
    print(f"{streams:,} streams at once: {dict(outcomes)}; /health took at most {slowest:.2f} s")


PROBER = """
import select, sys, time, urllib.request
while not select.select([sys.stdin], [], [], 0.05)[0]:
    began = time.monotonic()
    urllib.request.urlopen(sys.argv[1] + "/health").close()
    print(time.monotonic() - began)
"""


async def measure(url: str, address: str) -> None:
    with Client(address) as client:
        await faults(client)
        await all_ready(client)
        before = [worker["epoch"] for worker in (await client.astatus())["workers"]]
        await flood(url)
        assert [worker["epoch"] for worker in (await client.astatus())["workers"]] == before


def main() -> None:
    command = [sys.executable, "-m", "shoal", "serve", MODEL, "--workers=2", "--port=0", "--grpc-port=0"]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as server:
        try:
            while not (found := re.search(r"HTTP on (\S+), gRPC on (\S+)\n", printed := Path(log.name).read_text())):
                assert server.poll() is None, printed
                time.sleep(0.2)
            asyncio.run(measure(*found.groups()))
        finally:
            with suppress(ProcessLookupError):
                server.send_signal(signal.SIGINT)


if __name__ == "__main__":
    main()
