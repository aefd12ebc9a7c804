"""What a CPU worker gains from reading a shared prefix once, and from packed weights. The answers must agree.

usage: cpu_decode.py [MODEL] [--only shared,single]

Two workers in one process, one of them without the feature, take turns so that the machine's drift affects both.
"""

import argparse
import os
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from shoal.config import EngineConfig
from shoal.request import Request, SamplingParams
from shoal.worker.build import Worker, start_worker
from shoal.worker.loading.checkpoint import Checkpoint

CORES = len(os.sched_getaffinity(0))
STEPS_PER_TURN = 8
SAMPLED = SamplingParams(temperature=0.8, top_k=40, top_p=0.95)


def tokens(count: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(1000, 30_000), k=count)


def decode(workers: Sequence[Worker], prompts: Sequence[list[int]], max_tokens: int) -> list[list[float]]:
    """Each worker's seconds for each step in which all the requests got a token."""
    answers, seconds = [list[int]() for _ in workers], [list[float]() for _ in workers]
    for worker in workers:
        for number, prompt in enumerate(prompts):
            worker.core.add(Request(str(number), prompt, SAMPLED, max_tokens, [], number))
    while not all(worker.core.is_idle for worker in workers):
        for worker, answer, times in zip(workers, answers, seconds, strict=True):
            for _ in range(STEPS_PER_TURN):
                began, outputs = time.perf_counter(), worker.core.step()
                if len(outputs) == len(prompts):
                    times.append(time.perf_counter() - began)
                answer += [token for output in outputs for token in output.tokens]
    assert answers[0] == answers[1]
    return seconds


def report(name: str, streams: int, seconds: list[list[float]]) -> None:
    slow, fast = (streams / statistics.median(each) for each in seconds)
    low, median, high = statistics.quantiles((a / b for a, b in zip(*seconds, strict=True)), n=4)
    print(f"{name}: {slow:.1f} -> {fast:.1f} tokens/s ({median:.2f}x; quartiles {low:.2f} and {high:.2f})")


def shared(start: Callable[..., Worker]) -> None:
    workers, prefix = [start(), start()], tokens(4096, 0)
    workers[0].ops.attention_backend._max_shared_rows = lambda rows, kv_heads: 1  # type: ignore[attr-defined]
    decode(workers, [prefix], 1)
    seconds = decode(workers, [prefix + tokens(4, 1 + number) for number in range(16)], 64)
    report("16 streams on 4,096 shared tokens", 16, seconds)


def single(start: Callable[..., Worker]) -> None:
    plain, packed = start(packed_weights=False), start()
    assert packed.plan.packed_bytes, "there is no room for packed weights, or the model is not bfloat16"
    report("one stream on packed weights", 1, decode([plain, packed], [tokens(32, 0)], 256))


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", default="shared,single")
    args = parser.parse_args()
    config = EngineConfig.from_dict({"model": args.model, "kv_max_tokens": 8192})
    checkpoint = Checkpoint.pin(args.model, None)

    def start(packed_weights: bool = True) -> Worker:
        return start_worker(replace(config, packed_weights=packed_weights), checkpoint, "cpu", CORES, 8 << 30)

    for name in args.only.split(","):
        {"shared": shared, "single": single}[name](start)


if __name__ == "__main__":
    main()
