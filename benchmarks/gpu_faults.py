"""Serve Llama 8B's shape on a GPU, and repeat one request in a batch, from the host tier, and across a killed worker.

With --exact, its tokens and logprobs must be bit-equal each time.
"""

import argparse
import os
import random
import signal
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from gpu_shapes import write_checkpoint
from tiny_server import serving

from shoal import Client, SamplingParams

KV_TOKENS, PROMPT_TOKENS, OUTPUT_TOKENS = 16_384, 4000, 128

Answer = list[tuple[int, float]]  # each token, with its logprob


def prompt(seed: int, length: int = PROMPT_TOKENS) -> list[int]:
    return random.Random(seed).choices(range(100, 100_000), k=length)


def stream(client: Client, tokens: list[int], disturb: Callable[[], None] = lambda: None) -> tuple[Answer, int, float]:
    """The answer, the cached tokens and the longest pause of one stream. `disturb` follows its first token."""
    answer: Answer = []
    times, cached = [], 0
    for piece in client.stream(tokens, SamplingParams(max_tokens=OUTPUT_TOKENS, ignore_eos=True, seed=1, logprobs=0)):
        if piece.token_ids and not answer:
            disturb()
        answer += zip(piece.token_ids, (each.logprob for each in piece.logprobs), strict=True)
        times.append(time.monotonic())
        cached = piece.usage.cached_tokens if piece.usage else cached
    assert len(answer) == OUTPUT_TOKENS and len(times) > 2
    return answer, cached, max(later - earlier for earlier, later in pairwise(times))


def run(client: Client, exact: bool) -> None:
    def report(what: str, answer: Answer, cached: int, pause: float) -> None:
        same = sum(ours == first for ours, first in zip(answer, alone, strict=True))
        print(
            f"{what}: {cached} tokens cached, longest pause {pause:.2f} s, {same} of {len(answer)} bit-equal",
            flush=True,
        )
        assert answer == alone or not exact

    (before,) = client.status()["workers"]
    alone, *_ = stream(client, prompt(0))
    with ThreadPoolExecutor(32) as threads:  # half of the others share most of the prompt
        others = [prompt(0)[:3500] * (seed % 2) + prompt(seed, 10 * seed) for seed in range(1, 32)]
        in_batch, *_ = threads.map(lambda tokens: stream(client, tokens), [prompt(0), *others])
    report("in a batch", *in_batch)

    for seed in range(100, 101 + KV_TOKENS // PROMPT_TOKENS):
        client.generate(prompt(seed), SamplingParams(max_tokens=1))
    report("from the host tier", *stream(client, prompt(0)))
    (worker,) = client.status()["workers"]
    print(f"{worker['cache']['onboarded_blocks']} blocks came from the host tier")
    assert worker["cache"]["onboarded_blocks"]

    report("worker killed", *stream(client, prompt(0), lambda: os.kill(before["pid"], signal.SIGKILL)))
    assert client.status()["failovers"] == 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exact", action="store_true")
    exact = parser.parse_args().exact
    flags = f"--workers 1 --kv-max-tokens {KV_TOKENS} --max-model-len 8192 --host-cache-size 6GiB" + " --exact" * exact
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), "llama-8b")
        began = time.monotonic()
        with serving(Path(folder), flags, device="cuda") as server, Client(server.address) as client:
            print(f"serving after {time.monotonic() - began:.0f} s", flush=True)
            run(client, exact)


if __name__ == "__main__":
    main()
