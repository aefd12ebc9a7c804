"""Measures the pause of a weight update against a plain copy of the weights, and the memory that sleep gives back.

    python benchmarks/weight_updates.py [MODEL]

A client sends one-token requests back to back throughout. Before each update, the KV cache is filled with other
prompts, since the pause includes removing their blocks.
"""

import logging
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil
import torch

from shoal import Engine, SamplingParams
from shoal._fields import format_size
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.loading.weights import open_safetensors

ROUNDS, KV_TOKENS, PROMPT_TOKENS = 7, 4096, 128
ONE_TOKEN = SamplingParams(max_tokens=1, temperature=0)


class PauseLog(logging.Handler):
    """Collects the pauses that the engine logs, in milliseconds."""

    def __init__(self) -> None:
        super().__init__()
        self.pauses: list[Any] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.msg.startswith("Weight version") and isinstance(record.args, tuple):
            self.pauses.append(record.args[-1])


def plain_copy_ms(num_bytes: int) -> float:
    """The median time to copy so many bytes on one thread, between memory that is already mapped."""
    source, destination, times = torch.ones(num_bytes, dtype=torch.uint8), torch.ones(num_bytes, dtype=torch.uint8), []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        destination.copy_(source)
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times)


def fill_cache(engine: Engine) -> None:
    prompts = [random.choices(range(1000), k=PROMPT_TOKENS) for _ in range(KV_TOKENS // PROMPT_TOKENS)]
    engine.generate_many(prompts, ONE_TOKEN)


def latencies_across_update(engine: Engine, tensors: dict[str, torch.Tensor]) -> tuple[float, float, float]:
    """In milliseconds: the whole update, the median request during it, and the request that waited for its pause."""
    version, began, latencies = engine.generate([1], ONE_TOKEN).weight_version, time.perf_counter(), []
    with ThreadPoolExecutor(1) as thread:
        update = thread.submit(engine.update_weights, tensors)
        while True:
            sent = time.perf_counter()
            is_new = engine.generate([1], ONE_TOKEN).weight_version != version
            latencies.append(1000 * (time.perf_counter() - sent))
            if is_new or update.done():
                break
        update.result()
    return 1000 * (time.perf_counter() - began), statistics.median(latencies), latencies[-1]


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    torch.set_num_threads(1)
    logging.getLogger("shoal").setLevel(logging.INFO)
    logging.getLogger("shoal").addHandler(log := PauseLog())
    tensors = {name: read() for name, read in open_safetensors(Checkpoint.pin(model, None).weight_files()).items()}
    with Engine(model, kv_max_tokens=KV_TOKENS, max_model_len=KV_TOKENS) as engine:
        [worker], rounds = engine.status()["workers"], []
        weight_bytes, pool_bytes = worker["members"][0]["weight_bytes"], worker["cache"]["allocated_bytes"]
        for _ in range(ROUNDS):
            fill_cache(engine)
            tensors = {name: x * 1.01 for name, x in tensors.items()}
            rounds.append(latencies_across_update(engine, tensors))
        whole, usual, waited = map(statistics.median, zip(*rounds, strict=True))
        copy, pause = plain_copy_ms(weight_bytes), statistics.median(log.pauses)
        print(f"plain copy of {format_size(weight_bytes)}: {copy:.1f} ms; whole update: {whole:.0f} ms")
        print(f"pause: {pause:.1f} ms, {pause / copy:.2f} copies (longest: {max(log.pauses):.1f} ms)")
        print(f"request that waited: {waited:.1f} ms; median request during an update: {usual:.1f} ms")

        fill_cache(engine)
        for level, name, size in ((1, "KV pool", pool_bytes), (2, "weights", weight_bytes)):
            before = psutil.Process(worker["pid"]).memory_info().rss
            engine.sleep(level)
            freed = before - psutil.Process(worker["pid"]).memory_info().rss
            print(f"level {level} gives back {format_size(freed)}: {freed / size:.1%} of the {name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
