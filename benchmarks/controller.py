"""The most that one controller can route and index. It is the real actor; the workers only report.

Half of each prompt is shared by all. Its other blocks are stored, and as many old ones are evicted.
"""

import asyncio
import random
import time
from array import array
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count, cycle, islice
from types import SimpleNamespace
from typing import Any

import psutil
import ray

from shoal.cache.events import EventBatch, EventLog, Removed, Stored, StoredBlock
from shoal.cache.hashing import HashChain, short_hash
from shoal.cache.specs import FullAttention
from shoal.cluster.messages import Report, Route, encode
from shoal.cluster.routing.controller import Controller
from shoal.cluster.runtime.placement import create_actor
from shoal.cluster.runtime.ray_session import ray_session
from shoal.config import EngineConfig

CONFIG, KIND = EngineConfig(model="none"), FullAttention(2**20)
SIZE = CONFIG.kv_cache_config.tokens_per_block
SECONDS, PROMPTS, KEPT, ROUTES_PER_CALL = 8.0, 2048, 4, 128


@dataclass
class Rank:
    log: EventLog = field(default_factory=lambda: EventLog(10_000))
    cached: deque[list[int]] = field(default_factory=deque)
    ended: list[str] = field(default_factory=list)
    news: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class Handle:
    """What the controller takes for one worker's actor."""

    ranks: Any
    rank: int

    def __getattr__(self, method: str) -> Any:
        if method not in ("attach", "report"):
            raise AttributeError(method)
        return SimpleNamespace(remote=lambda _: getattr(self.ranks, method).remote(self.rank))


class Ranks:
    """All the workers, and the door, in one process."""

    async def attach(self, rank: int) -> tuple[bytes, list[str]]:
        return encode(EventBatch(snapshot=True)), []

    async def report(self, rank: int) -> bytes:
        state = self._ranks[rank]
        await state.news.wait()
        state.news.clear()
        ended, state.ended = state.ended, []
        return encode(Report(state.log.take(), [(name, 0) for name in ended], ended, pull_cost=0.1))

    async def drive(self, own: Any, controller: Any, ranks: int, length: int) -> tuple[float, float]:
        """Requests a second, and the cores that the controller used."""
        self._ranks, rng = [Rank() for _ in range(ranks)], random.Random(0)
        shared = rng.choices(range(50_000), k=length // 2)
        prompts = [shared + rng.choices(range(50_000), k=length // 2) for _ in range(PROMPTS)]
        traffic, names = cycle([(prompt, blocks_of(prompt)) for prompt in prompts]), map(str, count())
        await controller.attach.remote([(rank, 0, False, Handle(own, rank)) for rank in range(ranks)], b"model", [KIND])
        process = psutil.Process((await controller.status.remote())["pid"])
        began, used, routed = time.monotonic(), sum(process.cpu_times()[:2]), 0
        while time.monotonic() < began + SECONDS:
            batch = dict(zip(names, islice(traffic, ROUTES_PER_CALL), strict=False))
            routes = encode([Route(name, prompt, None) for name, (prompt, _) in batch.items()])
            for (name, (_, blocks)), (rank, _) in zip(
                batch.items(), await controller.route.remote(routes, []), strict=True
            ):
                self._serve(self._ranks[rank], name, blocks)
            routed += len(batch)
        while (await controller.status.remote())["booked_requests"]:  # so every report has been taken in
            await asyncio.sleep(0.01)
        seconds = time.monotonic() - began
        return routed / seconds, (sum(process.cpu_times()[:2]) - used) / seconds

    @staticmethod
    def _serve(state: Rank, name: str, blocks: list[StoredBlock]) -> None:
        own = blocks[len(blocks) // 2 :]
        state.log.append(KIND.window_size, Stored(None, own if state.cached else blocks[:]))
        state.cached.append([block.block_hash for block in own])
        if len(state.cached) > KEPT:
            state.log.append(KIND.window_size, Removed(state.cached.popleft()))
        state.ended.append(name)
        state.news.set()


def blocks_of(prompt: list[int]) -> list[StoredBlock]:
    chain = HashChain(b"model", None, array("i", prompt), SIZE)
    return [StoredBlock(short_hash(key), chain.block(at, len(prompt)), 0, 35) for at, key in enumerate(chain.hashes())]


def main() -> None:
    with ray_session():
        for ranks in (8, 256):
            for length in (1024, 8192):
                with ExitStack() as cleanup:
                    controller = create_actor(cleanup, Controller, CONFIG, 0, num_cpus=0)
                    workers = create_actor(cleanup, Ranks, num_cpus=0)
                    rate, cores = ray.get(workers.drive.remote(workers, controller, ranks, length))
                print(
                    f"{ranks} workers, prompts of {length:,}: {rate:,.0f} requests/s, {rate * length:,.0f} prompt "
                    f"tokens/s, on {cores:.0%} of a core"
                )


if __name__ == "__main__":
    main()
