"""The throughput of one controller, in requests routed and indexed. It is the real actor, with fake workers.

All prompts share their first half. A worker stores each prompt's other blocks, and evicts as many old ones. With
`--disk`, every eight workers share a disk tier that keeps all that they store.
"""

import argparse
import asyncio
import gc
import random
import time
from array import array
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count, cycle, islice, product
from types import SimpleNamespace
from typing import Any, NamedTuple

import psutil
import ray

from shoal.cache.events import EventBatch, EventLog, Removed, Stored, StoredBlock
from shoal.cache.hashing import HashChain, short_hash
from shoal.cache.specs import FullAttention
from shoal.cluster.messages import Measurements, Report, RoutedDeployment, RoutingRequest, encode
from shoal.cluster.routing.controller import ControllerActor
from shoal.cluster.runtime.placement import create_actor
from shoal.cluster.runtime.ray_session import ray_session
from shoal.cluster.sockets import Endpoint
from shoal.cluster.worker_actor.report_server import ReportServer
from shoal.config import EngineConfig
from shoal.worker.transfer.store import entry_key
from shoal.worker.transfer.store_log import StoreUpdate

CONFIG, SPEC = EngineConfig(model="none", peer_bytes_per_second=25 * 10**9), FullAttention(2**20)
BLOCK_SIZE = CONFIG.kv_cache_config.tokens_per_block
SECONDS, PROMPTS, PROMPTS_CACHED, ROUTES_PER_CALL, WORKERS_PER_NODE = 8.0, 2048, 4, 128, 8
MEASURED = Measurements(20_000, 128 << 10)  # a pull takes a tenth of the time of prefill


class Prompt(NamedTuple):
    """A prompt, and what a worker reports of it."""

    tokens: bytes
    blocks: list[StoredBlock]
    keys: bytes  # the short keys of its entries on a disk

    @classmethod
    def of(cls, tokens: "array[int]", has_disk: bool) -> "Prompt":
        chain = HashChain(b"model", None, tokens, BLOCK_SIZE)
        blocks = [
            StoredBlock(short_hash(block_hash), chain.block_tokens(at, len(tokens)), 0, 35)
            for at, block_hash in enumerate(chain.hashes())
        ]
        keys = [entry_key(b"gpu", (0, block_hash))[:8] for block_hash in chain.hashes()] if has_disk else []
        return cls(tokens.tobytes(), blocks, b"".join(keys))


@dataclass
class FakeWorker:
    """A worker that computes nothing, and only reports KV events and finished requests."""

    node: str | None = None  # None without a disk tier
    saved: bytes = b""  # short keys
    log: EventLog = field(default_factory=lambda: EventLog(10_000))
    cached: deque[list[int]] = field(default_factory=deque)
    ended: list[str] = field(default_factory=list)
    has_report: asyncio.Event = field(default_factory=asyncio.Event)
    is_connected: asyncio.Event = field(default_factory=asyncio.Event)
    server: ReportServer | None = None

    async def report(self, controller_epoch: int) -> bytes:
        self.is_connected.set()
        await self.has_report.wait()
        self.has_report.clear()
        prefilled = [(request_id, 0) for request_id in self.ended]
        report = Report(self.log.take().hashes_only(), prefilled, self.ended, measured=MEASURED)
        report.store = StoreUpdate(self.node, b"gpu", self.saved) if self.node else None
        self.ended, self.saved = [], b""
        return encode(report)


@dataclass
class FakeActorHandle:
    """Stands in for one worker's actor handle, and forwards the controller's calls to the `FakeCluster`."""

    cluster: Any
    rank: int

    def __getattr__(self, method: str) -> Any:
        if method not in ("attach", "listen_for_controller"):
            raise AttributeError(method)
        return SimpleNamespace(remote=lambda *_: getattr(self.cluster, method).remote(self.rank))


class FakeCluster:
    """One actor that plays all the workers and the front end."""

    def __init__(self, num_workers: int, has_disks: bool) -> None:
        self._has_disks = has_disks
        self._workers = [
            FakeWorker(str(rank // WORKERS_PER_NODE) if has_disks else None) for rank in range(num_workers)
        ]

    async def attach(self, rank: int) -> tuple[bytes, list[str]]:
        return encode(EventBatch(snapshot=True)), []

    async def listen_for_controller(self, rank: int) -> Endpoint:
        worker = self._workers[rank]
        worker.server = ReportServer(worker.report, CONFIG.worker_timeout)
        return await worker.server.listen("127.0.0.1")

    async def drive(self, own: Any, controller: Any, length: int) -> tuple[float, float]:
        """Route prompts of `length` tokens. Returns the requests a second, and the cores that the controller used."""
        rng = random.Random(0)
        shared = rng.choices(range(50_000), k=length // 2)
        prompts = [array("i", shared + rng.choices(range(50_000), k=length // 2)) for _ in range(PROMPTS)]
        traffic, request_ids = cycle([Prompt.of(each, self._has_disks) for each in prompts]), map(str, count())
        workers = [(rank, 0, False, FakeActorHandle(own, rank)) for rank in range(len(self._workers))]
        await controller.attach.remote([RoutedDeployment(0, CONFIG, workers, b"model", [SPEC])])
        await asyncio.gather(*(worker.is_connected.wait() for worker in self._workers))
        gc.freeze()
        process = psutil.Process((await controller.status.remote())["pid"])
        began, used, routed = time.monotonic(), sum(process.cpu_times()[:2]), 0
        while time.monotonic() < began + SECONDS:
            batch = dict(zip(request_ids, islice(traffic, ROUTES_PER_CALL), strict=False))
            routes = encode([RoutingRequest(request_id, prompt.tokens, None) for request_id, prompt in batch.items()])
            for (request_id, prompt), (rank, *_) in zip(
                batch.items(), await controller.route.remote(routes, []), strict=True
            ):
                self._serve(self._workers[rank], request_id, prompt)
            routed += len(batch)
        while (await controller.status.remote())["booked_requests"]:  # until it has applied every report
            await asyncio.sleep(0.01)
        seconds = time.monotonic() - began
        return routed / seconds, (sum(process.cpu_times()[:2]) - used) / seconds

    @staticmethod
    def _serve(worker: FakeWorker, request_id: str, prompt: Prompt) -> None:
        blocks, keys = prompt.blocks, prompt.keys
        own = blocks[len(blocks) // 2 :]
        worker.saved += keys[len(keys) // 2 :] if worker.cached else keys
        worker.log.append(SPEC.window_size, Stored(None, own if worker.cached else blocks[:]))
        worker.cached.append([block.block_hash for block in own])
        if len(worker.cached) > PROMPTS_CACHED:
            worker.log.append(SPEC.window_size, Removed(worker.cached.popleft()))
        worker.ended.append(request_id)
        worker.has_report.set()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 256])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024, 8192], help="a prompt's length")
    parser.add_argument("--disk", action="store_true", help="workers also report saves to their node's disk tier")
    arguments = parser.parse_args()
    with ray_session():
        for ranks, length in product(arguments.workers, arguments.tokens):
            with ExitStack() as cleanup:
                controller = create_actor(cleanup, ControllerActor, CONFIG, 0, num_cpus=0)
                workers = create_actor(cleanup, FakeCluster, ranks, arguments.disk, num_cpus=0)
                rate, cores = ray.get(workers.drive.remote(workers, controller, length))
            print(
                f"{ranks} workers, prompts of {length:,}: {rate:,.0f} requests/s, {rate * length:,.0f} prompt "
                f"tokens/s, on {cores:.0%} of a core"
            )


if __name__ == "__main__":
    main()
