"""Embed texts of mixed lengths with Shoal and with sentence-transformers, taking turns. Needs the `dev` extra."""

import argparse
import os
import random
import statistics
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shoal import Engine, PoolingParams


def mixed_texts(count: int) -> list[str]:
    """Runs of the manual's words, with log-uniform lengths from a short query to a passage."""
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    words = [word for page in pages for word in page.read_text().split() if word.isalpha()]
    rng = random.Random(0)
    spans = [(rng.randrange(len(words) - 200), round(4 * 50 ** rng.random())) for _ in range(count)]
    return [" ".join(words[start : start + length]) for start, length in spans]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    texts = mixed_texts(arguments.texts)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    peer = import_module("sentence_transformers").SentenceTransformer(arguments.model, device="cpu")
    with Engine(arguments.model, device="cpu", dtype="float32") as engine:
        params = PoolingParams(truncate_prompt_tokens=-1)
        runs: dict[str, Callable[[list[str]], Any]] = {
            "Shoal": lambda texts: engine.embed(texts, params).vectors,
            "sentence-transformers": peer.encode,
        }
        own, expected = (run(texts[:32]) for run in runs.values())
        print(f"largest difference: {np.abs(own - expected).max():.1e}")
        rates: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(arguments.rounds):
            for name, run in runs.items():
                began = time.perf_counter()
                run(texts)
                rates[name].append(len(texts) / (time.perf_counter() - began))
    for name, each in rates.items():
        print(f"{name}: {statistics.median(each):.1f} texts/s ({min(each):.1f} to {max(each):.1f})")
    print(f"ratio: {statistics.median(rates['Shoal']) / statistics.median(rates['sentence-transformers']):.2f}")


if __name__ == "__main__":
    main()
