"""How long users wait: for the command, for a first token from each tier. And what an idle engine costs."""

import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import psutil

from shoal import Engine, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 3
PREFIX = 2048


def first_byte(*arguments: str) -> float:
    began = time.perf_counter()
    command = [sys.executable, "-m", "shoal", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout and process.stdout.read(1)
        seconds = time.perf_counter() - began
        process.stdout.read()
    return seconds


def median(measure: Callable[[], float]) -> float:
    return statistics.median(measure() for _ in range(ROUNDS))


def tiers(engine: Engine) -> None:
    """The device pool holds one prompt, so the next one pushes it out to the host."""
    rng = random.Random(0)

    def first_token(prefix: list[int], cached: int) -> float:
        began = time.perf_counter()
        answer = engine.generate([*prefix, rng.randrange(30_000, 40_000)], SamplingParams(max_tokens=1))
        assert answer.usage.cached_tokens == cached
        return time.perf_counter() - began

    prefixes = [rng.choices(range(1000, 30_000), k=PREFIX) for _ in range(ROUNDS)]
    cold = statistics.median([first_token(prefix, 0) for prefix in prefixes])
    host = statistics.median([first_token(prefix, PREFIX) for prefix in prefixes])
    loaded = sum(worker["cache"]["onboarded_blocks"] for worker in engine.status()["workers"])
    assert loaded >= ROUNDS * (PREFIX // 32 - 2), loaded
    device = median(lambda: first_token(prefixes[-1], PREFIX))
    print(f"first token after {PREFIX:,}: cold {cold:.3f} s, from the host {host:.3f} s, on the device {device:.3f} s")


def idle(seconds: float = 30) -> None:
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]

    def used() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before = used()
    time.sleep(seconds)
    share, memory = (used() - before) / seconds, sum(process.memory_full_info().pss for process in processes)
    print(f"idle: {share:.1%} of a core over {len(processes)} processes, which hold {memory / 1e9:.2f} GB (PSS)")


def main() -> None:
    print(f"shoal --help: {median(lambda: first_byte('--help')):.2f} s")
    print(f"shoal generate, first token: {median(lambda: first_byte('generate', MODEL, 'Hi', '--max-tokens=1')):.1f} s")
    with Engine(MODEL, kv_max_tokens=PREFIX + 64, host_cache_size="512MiB") as engine:
        tiers(engine)
    with Engine(MODEL, workers=2) as engine:
        time.sleep(10)
        idle()


if __name__ == "__main__":
    main()
