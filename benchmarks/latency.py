"""Measures start-up time, the time to first token with a prefix in each cache tier, and an idle engine's cost."""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path

import psutil

from shoal import Engine, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 3
PREFIX = 2048
PREFIXES = [random.Random(seed).choices(range(1000, 30_000), k=PREFIX) for seed in range(ROUNDS)]
_unique_tokens = count(30_000)


def time_to_first_byte(*arguments: str) -> float:
    began = time.perf_counter()
    command = [sys.executable, "-m", "shoal", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout and process.stdout.read(1)
        seconds = time.perf_counter() - began
        process.stdout.read()
    return seconds


def median(measure: Callable[[], float]) -> float:
    return statistics.median(measure() for _ in range(ROUNDS))


def median_ttft(engine: Engine, cached: int, prefixes: list[list[int]] = PREFIXES) -> float:
    """The median time to first token for these prefixes, each of which must hit exactly `cached` tokens."""
    times = []
    for prefix in prefixes:
        began = time.perf_counter()
        answer = engine.generate([*prefix, next(_unique_tokens)], SamplingParams(max_tokens=1))
        times.append(time.perf_counter() - began)
        assert answer.usage.cached_tokens == cached
    return statistics.median(times)


def cache_counter(engine: Engine, counter: str) -> int:
    return sum(worker["cache"][counter] for worker in engine.status()["workers"])


def device_and_host_tiers() -> None:
    """Measure hits in both tiers. The device pool holds one prompt, so the next one offloads it to the host."""
    with Engine(MODEL, kv_max_tokens=PREFIX + 64, host_cache_size="512MiB") as engine:
        cold, host = median_ttft(engine, 0), median_ttft(engine, PREFIX)
        assert cache_counter(engine, "onboarded_blocks") >= ROUNDS * (PREFIX // 32 - 2)
        device = median_ttft(engine, PREFIX, PREFIXES[-1:] * ROUNDS)
    print(f"first token after {PREFIX:,}: cold {cold:.3f} s, from the host {host:.3f} s, on the device {device:.3f} s")


def peer_transfer() -> None:
    """Measure KV transfer. The prefill worker computes each prefix with all the cores, and the other pulls it."""
    with Engine(MODEL, prefill_workers=1, cpu_threads=os.cpu_count()) as engine:
        cold, pulled = median_ttft(engine, 0), median_ttft(engine, PREFIX)
        assert cache_counter(engine, "pulled_blocks") == ROUNDS * PREFIX // 32
    print(f"from a peer {pulled:.3f} s, against {cold:.3f} s cold")


def disk_tier() -> None:
    with tempfile.TemporaryDirectory() as folder:
        with Engine(MODEL, disk_cache_dir=folder) as engine:
            cold = median_ttft(engine, 0)
        os.sync()
        for path in Path(folder).glob("*/??/*"):  # or they would come from the kernel's file cache
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with Engine(MODEL, disk_cache_dir=folder) as engine:
            stored = median_ttft(engine, PREFIX)
    print(f"from the disk after a restart {stored:.3f} s, against {cold:.3f} s cold")


def idle_cost(seconds: float = 30) -> None:
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]

    def used() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before = used()
    time.sleep(seconds)
    share, memory = (used() - before) / seconds, sum(process.memory_full_info().pss for process in processes)
    print(f"idle: {share:.1%} of a core over {len(processes)} processes, which hold {memory / 1e9:.2f} GB (PSS)")


def main() -> None:
    print(f"shoal --help: {median(lambda: time_to_first_byte('--help')):.2f} s")
    cold_start = median(lambda: time_to_first_byte("generate", MODEL, "Hi", "--max-tokens=1"))
    print(f"shoal generate, first token: {cold_start:.1f} s")
    device_and_host_tiers()
    peer_transfer()
    disk_tier()
    with Engine(MODEL, workers=2):
        time.sleep(10)
        idle_cost()


if __name__ == "__main__":
    main()
