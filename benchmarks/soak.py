"""A soak test of a server with two workers and two front ends. It checks every token, and exits at the first fault.

Clients stream mixed requests and cancel some, beside the heavy requests of `heavy_requests.py`. Meanwhile workers, the
controller and front ends are killed, workers are added and drained, and the server rolls to another model and back.
"""

import argparse
import asyncio
import json
import os
import random
import signal
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from typing import Any, TypeVar

import httpx
import psutil
from heavy_requests import HEAVY_REQUESTS
from tiny_server import TinyServer, serving, write_model

from shoal import Client

T = TypeVar("T")

MEMORY_GROWTH = 0.05  # allowed, from the second quarter of the run to the last
STALL_SECONDS = 300
# The pools are small, so that blocks are preempted and offloaded. The queue has room for the heavy requests' choices.
FLAGS = "--kv-max-tokens 4352 --max-model-len 4096 --host-cache-size 1MiB --max-queued-requests 8192"
ROUND = "kill_worker,kill_front_end,roll,kill_controller,kill_worker,scale,kill_front_end"  # methods of `Soak`
VERSIONS = ("default", "other")

Body = dict[str, Any]


def draw_cases(rng: random.Random, count: int) -> list[Body]:
    """Random prompts on a dozen shared prefixes, with a variety of sampling parameters."""
    prefixes = [rng.choices(range(1000, 30_000), k=rng.randint(0, 300)) for _ in range(12)]
    variety: list[Body] = [
        {"temperature": 0},
        {"top_k": 40, "top_p": 0.9},
        {"n": 3},
        {"frequency_penalty": 0.5, "repetition_penalty": 1.3},
        {"stop": ["ing", "e t"]},
        {"min_tokens": 4, "logit_bias": {2: 100}},
        {"structured_outputs": {"regex": "[a-z]{10,60}"}},
        {"priority": -1, "cache_salt": "other"},
    ]
    common = {"logprobs": 0, "stream": True, "stream_options": {"include_usage": True}}
    return [
        {"prompt": rng.choice(prefixes) + rng.choices(range(1000, 30_000), k=rng.randint(1, 60))}
        | {"seed": seed, "max_tokens": rng.randint(4, 32), **rng.choice(variety), **common}
        for seed in range(count)
    ]


@dataclass
class Answer:
    """What a stream has delivered so far. The first three are by choice."""

    texts: dict[int, str] = field(default_factory=lambda: defaultdict(str))
    tokens: dict[int, list[tuple[str, float]]] = field(default_factory=lambda: defaultdict(list))  # with logprobs
    finish_reasons: dict[int, str | None] = field(default_factory=dict)
    usage: tuple[int, int] | None = None  # prompt and completion tokens; it comes last
    versions: set[str] = field(default_factory=set, compare=False)
    port: int = field(default=0, compare=False)  # the client's end of the connection

    async def read(self, http: httpx.AsyncClient, body: Body, cancel_after: int = 10**9) -> "Answer":
        """Stream a completion to its end, or until its first choice has `cancel_after` tokens."""

        async def note_port(event: str, info: dict[str, Any]) -> None:
            if event == "connection.connect_tcp.complete":
                self.port = info["return_value"].get_extra_info("client_addr")[1]

        async with http.stream("POST", "/v1/completions", json=body, extensions={"trace": note_port}) as response:
            assert response.status_code == 200, await response.aread()
            async for line in response.aiter_lines():
                if line.startswith("data: {"):
                    self._add(json.loads(line.removeprefix("data: ")))
                if len(self.tokens[0]) >= cancel_after:
                    return self
        assert self.usage, "a stream ended early"
        return self

    def _add(self, chunk: Body) -> None:
        assert "error" not in chunk, chunk
        self.versions.add(chunk["weight_version"])
        for choice in chunk["choices"]:
            self.texts[choice["index"]] += choice["text"]
            self.finish_reasons[choice["index"]] = choice["finish_reason"]
            if logprobs := choice["logprobs"]:
                self.tokens[choice["index"]] += zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)
        if usage := chunk["usage"]:
            self.usage = usage["prompt_tokens"], usage["completion_tokens"]


def connect(url: str) -> httpx.AsyncClient:
    """Each request gets a connection of its own, so that all front ends get some."""
    limits = httpx.Limits(max_keepalive_connections=0)
    return httpx.AsyncClient(base_url=url, timeout=STALL_SECONDS, limits=limits, trust_env=False)


async def undisturbed_answers(url: str, cases: list[Body]) -> list[Answer]:
    async with connect(url) as http:
        return [await Answer().read(http, case) for case in cases]


class Soak:
    """One run. `expected` has each case's undisturbed answer under each weight version."""

    def __init__(
        self, server: TinyServer, models: list[Path], cases: list[Body], expected: dict[str, list[Answer]], seed: int
    ) -> None:
        self.server, self.models, self.cases, self.expected = server, models, cases, expected
        self.rng = random.Random(seed)
        self.http = connect(server.url)
        self.counts = Counter[str]()
        self.is_ending = False
        self.cut: list[tuple[float, set[int]]] = []  # for each killed front end: when, and its clients' ports
        self.memory: dict[str, list[int]] = defaultdict(list)
        self.spared_pid = 0  # one front end is never killed, so that its memory can be followed

    # Requests

    async def ask(self) -> None:
        number, cancel_after = self.rng.randrange(len(self.cases)), self.rng.choice([1, 3, *[10**9] * 10])
        answer, began = Answer(), time.monotonic()
        self.counts["requests"] += 1
        try:
            await answer.read(self.http, self.cases[number], cancel_after)
            self.counts["whole" if answer.usage else "cancelled"] += 1
        except httpx.TransportError:
            assert any(when > began and answer.port in ports for when, ports in self.cut), "its front end is alive"
            self.counts["cut off"] += 1
        assert len(answer.versions) <= 1, "a stream changed weights"
        for version in answer.versions:
            expected = self.expected[version][number]
            assert answer == expected or not answer.usage, (answer, expected)
            assert all(tokens == expected.tokens[index][: len(tokens)] for index, tokens in answer.tokens.items())
            self.counts[version] += 1
            self.counts["tokens"] += sum(map(len, answer.tokens.values()))

    async def client(self) -> None:
        while not self.is_ending:
            await self.ask()

    async def heavy_client(self, pause: float) -> None:
        for heavy in cycle(HEAVY_REQUESTS):
            num_cut = len(self.cut)
            try:
                outcome = await heavy.send(self.server.url)
                assert outcome in heavy.clean, (heavy.name, outcome)
                self.counts["heavy"] += 1
            except (OSError, httpx.TransportError):
                assert len(self.cut) > num_cut, heavy.name
                self.counts["heavy cut off"] += 1
            if self.is_ending:
                return
            await asyncio.sleep(pause)

    # Disturbances. Each returns when the server has recovered.

    async def status_where(self, condition: Callable[[Body], T]) -> T:
        async with asyncio.timeout(STALL_SECONDS):
            while not (result := condition((await self.http.get("/status")).json())):
                await asyncio.sleep(0.2)
        return result

    async def until_ready(self, workers: int = 2) -> None:
        await self.status_where(lambda status: [w["state"] for w in status["workers"]] == ["ready"] * workers)

    async def kill_worker(self) -> None:
        victim = self.rng.choice(await self.status_where(lambda status: [w for w in status["workers"] if w["running"]]))
        os.kill(victim["pid"], signal.SIGKILL)
        await self.status_where(lambda status: victim["pid"] not in [w["pid"] for w in status["workers"]])
        await self.until_ready()

    async def kill_controller(self) -> None:
        victim: Body = await self.status_where(
            lambda status: {} if status["controller"]["stale"] else status["controller"]
        )
        os.kill(victim["pid"], signal.SIGKILL)
        await self.status_where(lambda status: status["controller"]["pid"] != victim["pid"])

    async def kill_front_end(self) -> None:
        [pid] = await self.status_where(
            lambda status: {each["pid"] for each in status["front_ends"]} - {self.spared_pid}
        )
        (victim := psutil.Process(pid)).suspend()  # so that it accepts no connection after these are listed
        while victim.status() != psutil.STATUS_STOPPED:
            time.sleep(0.001)
        self.cut.append((time.monotonic(), {each.raddr.port for each in victim.net_connections() if each.raddr}))
        victim.kill()
        await self.status_where(lambda status: len({each["pid"] for each in status["front_ends"]} - {pid}) == 2)

    async def scale(self) -> None:
        for workers in (3, 2):
            with Client(self.server.address) as client:
                await client.ascale(workers)
            await self.until_ready(workers)

    async def roll(self) -> None:
        index = (self.counts["roll"] + 1) % 2
        with Client(self.server.address) as client:
            await client.aroll(model=self.models[index], version=VERSIONS[index])

    async def disturb(self, requests: int, schedule: list[str]) -> None:
        """Spread the disturbances over so many requests. The clients go on until both are done."""
        for number, disturbance in enumerate(schedule, 1):
            while self.counts["requests"] < requests * number / len(schedule):
                await asyncio.sleep(0.05)
            await getattr(self, disturbance)()
            self.counts[disturbance] += 1
        self.is_ending = True

    async def watch_memory(self) -> None:
        processes = {"the supervisor": self.server.process, "a front end": psutil.Process(self.spared_pid)}
        while not self.is_ending:
            for name, process in processes.items():
                self.memory[name].append(process.memory_info().rss)
            await asyncio.sleep(1)

    async def run(self, requests: int, schedule: list[str], clients: int, heavy_pause: float) -> None:
        began = time.monotonic()
        self.spared_pid = await self.status_where(lambda status: status["front_ends"][0]["pid"])
        background = (self.disturb(requests, schedule), self.heavy_client(heavy_pause), self.watch_memory())
        await asyncio.gather(*background, *(self.client() for _ in range(clients)))
        seconds, counts = time.monotonic() - began, self.counts
        status = await self.status_where(lambda status: status if is_idle(status) else {})
        lost = {line.partition(":")[0] for line in self.server.log.read_text().splitlines() if " failed in " in line}
        print(f"{counts['requests']:,} requests in {seconds:.0f} s: {dict(counts)}")
        print(f"{status['failovers']:,} failovers; {len(lost)} workers and controllers lost; no block held")
        assert len(lost) == counts["kill_worker"] + counts["kill_controller"], lost
        assert all(counts[name] for name in ("cancelled", "heavy", *self.expected)) and status["failovers"]

    def check_memory(self) -> None:
        for name, samples in self.memory.items():
            quarter = len(samples) // 4
            early, late = statistics.median(samples[quarter : 2 * quarter]), statistics.median(samples[-quarter:])
            print(f"{name}: {early / 1e6:.0f} MB in the second quarter, {late / 1e6:.0f} MB in the last")
            assert late < early * (1 + MEMORY_GROWTH)


def is_idle(status: Body) -> bool:
    """Whether all workers are ready, and no request or block in use is left anywhere."""
    workers = status["workers"]
    held = sum(worker["cache"]["used_num_blocks"] + worker["running"] + worker["waiting"] for worker in workers)
    left = held + status["open_requests"] + status["controller"]["booked_requests"]
    return not left and all(worker["state"] == "ready" for worker in workers)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000, help="the fewest requests to send")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--round", default=ROUND, help="the disturbances of each round")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--heavy-pause", type=float, default=2, help="seconds between heavy requests")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    cases = draw_cases(random.Random(options.seed), min(300, options.requests // 4))
    schedule, expected = options.round.split(",") * options.rounds, {}
    with tempfile.TemporaryDirectory() as root:
        models = [write_model(Path(root, "first")), write_model(Path(root, "second"), intermediate_size=192)]
        if "roll" in schedule:
            with serving(models[1], FLAGS) as server:
                expected[VERSIONS[1]] = asyncio.run(undisturbed_answers(server.url, cases))
        with serving(models[0], f"{FLAGS} --workers 2 --api-server-count 2") as server:
            expected[VERSIONS[0]] = asyncio.run(undisturbed_answers(server.url, cases))
            assert expected[VERSIONS[0]] != expected.get(VERSIONS[1])
            soak = Soak(server, models, cases, expected, options.seed)
            asyncio.run(soak.run(options.requests, schedule, options.clients, options.heavy_pause))
    if options.rounds >= 4:  # in a shorter run, memory is still warming up
        soak.check_memory()


if __name__ == "__main__":
    main()
