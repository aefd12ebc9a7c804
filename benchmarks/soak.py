"""A soak test: mixed requests with cancellations, while workers and the controller are killed. It checks every token.

The model is SmolLM2's tokenizer on two narrow layers of dummy weights. It exits non-zero at the first fault.
"""

import argparse
import asyncio
import json
import os
import random
import shutil
import signal
import statistics
import tempfile
import time
from collections import Counter
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from shoal import Engine, SamplingParams
from shoal.api.results import Choice, Completion
from shoal.worker.loading.checkpoint import Checkpoint

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
CLIENTS = 32
MEMORY_GROWTH = 0.05  # allowed, from the second quarter of the run to the last

Case = tuple[list[int], SamplingParams]


def write_model(folder: Path) -> None:
    source = Checkpoint.pin(TOKENIZER, None).folder()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(source / name, folder)
    config = json.loads((source / "config.json").read_text()) | SHAPE | {"num_key_value_heads": 2}
    (folder / "config.json").write_text(json.dumps(config))


def draw_cases(rng: random.Random, count: int) -> list[Case]:
    """Random prompts on a dozen shared prefixes, with a variety of sampling parameters."""
    prefixes = [rng.choices(range(1000, 30_000), k=rng.randint(0, 300)) for _ in range(12)]
    variety: list[dict[str, Any]] = [
        {"temperature": 0},
        {"top_k": 40, "top_p": 0.9},
        {"n": 3},
        {"frequency_penalty": 0.5, "repetition_penalty": 1.3},
        {"stop": ["ing", "e t"]},
        {"min_tokens": 4, "logit_bias": {2: 100}},
        {"structured_outputs": {"regex": "[a-z]{10,60}"}},
        {"priority": -1, "cache_salt": "other"},
    ]
    return [
        (
            rng.choice(prefixes) + rng.choices(range(1000, 30_000), k=rng.randint(1, 60)),
            SamplingParams(seed=seed, max_tokens=rng.randint(4, 32), logprobs=0, **rng.choice(variety)),
        )
        for seed in range(count)
    ]


class Soak:
    """One run. The constructor records each case's undisturbed answer, with which all later ones are compared."""

    def __init__(self, engine: Engine, requests: int, kills: int, seed: int) -> None:
        self.engine, self.requests, self.kills = engine, requests, kills
        self.rng = random.Random(seed)
        self.cases = draw_cases(self.rng, min(300, requests // 4))
        self.expected = [engine.generate(*case) for case in self.cases]
        self.counts = Counter[str]()
        self.memory: list[int] = []

    async def ask(self, case: Case, expected: Completion, cancel_after: int | None) -> None:
        """Stream one case and check it. It is cancelled if its first choice reaches `cancel_after` tokens."""
        received = [Choice(index) for index in range(case[1].n)]
        async with aclosing(self.engine.astream(*case)) as pieces:
            async for piece in pieces:
                received[piece.index].extend(piece)
                self.counts["tokens"] += len(piece.token_ids)
                if piece.usage:
                    assert received == expected.choices
                    assert replace(piece.usage, cached_tokens=0) == replace(expected.usage, cached_tokens=0)
                    return
                if len(received[0].token_ids) == cancel_after:
                    assert received[0].logprobs == expected.logprobs[:cancel_after]
                    self.counts["cancelled"] += 1
                    return
        raise AssertionError("a stream ended early")

    async def client(self) -> None:
        while self.counts["requests"] < self.requests:
            self.counts["requests"] += 1
            number, cancel_after = self.rng.randrange(len(self.cases)), self.rng.choice([1, 3, *[None] * 10])
            if self.counts["requests"] % (self.requests // (self.kills + 1)) == 0:
                await self.kill()
            await self.ask(self.cases[number], self.expected[number], cancel_after)

    async def kill(self) -> None:
        """Kill a busy worker or, one time in five, the controller."""
        if (number := self.counts["kills"]) == self.kills:
            return
        self.counts["kills"] += 1
        self.memory.append(psutil.Process().memory_info().rss)
        while True:
            status = await self.engine.astatus()
            ready = [worker for worker in status["workers"] if worker["state"] == "ready" and worker["running"]]
            victim = status["controller"] if number % 5 == 1 else self.rng.choice(ready) if ready else None
            if victim and not self.counts[f"pid {victim['pid']}"]:
                self.counts[f"pid {victim['pid']}"] += 1
                return os.kill(victim["pid"], signal.SIGKILL)
            await asyncio.sleep(0.05)

    async def wait_until_idle(self) -> dict[str, Any]:
        """Wait until all workers are ready, and no request or block in use is left anywhere. Returns the status."""
        while True:
            status = await self.engine.astatus()
            workers = status["workers"]
            held = sum(w["cache"]["used_num_blocks"] + w["running"] + w["waiting"] for w in workers)
            left = held + status["open_requests"] + status["controller"]["booked_requests"]
            if not left and all(worker["state"] == "ready" for worker in workers):
                return status
            await asyncio.sleep(0.2)

    async def run(self) -> None:
        began = time.monotonic()
        await asyncio.gather(*(self.client() for _ in range(CLIENTS)))
        status, counts = await asyncio.wait_for(self.wait_until_idle(), 120), self.counts
        restarts = sum(each["epoch"] for each in (status["controller"], *status["workers"]))
        print(
            f"{counts['requests']:,} requests ({counts['cancelled']:,} cancelled) and {counts['tokens']:,} tokens in "
            f"{time.monotonic() - began:.0f} s, all as undisturbed; {counts['kills']} kills, {restarts} restarts, "
            f"{status['failovers']:,} failovers; no block held"
        )
        assert restarts == self.kills and status["failovers"] and counts["cancelled"]
        if quarter := len(self.memory) // 4:
            early, late = (
                statistics.median(self.memory[quarter : 2 * quarter]),
                statistics.median(self.memory[-quarter:]),
            )
            print(f"the front end: {early / 1e6:.0f} MB in the second quarter, {late / 1e6:.0f} MB in the last")
            assert late < early * (1 + MEMORY_GROWTH)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("requests", 10_000), ("kills", 50), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        small_pools = {"kv_max_tokens": 2048, "host_cache_size": "1MiB"}  # so that blocks are preempted and offloaded
        with Engine(folder, load_format="dummy", device="cpu", workers=2, **small_pools) as engine:
            asyncio.run(Soak(engine, options.requests, options.kills, options.seed).run())


if __name__ == "__main__":
    main()
