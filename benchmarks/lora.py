"""What eight LoRA adapters of rank 16 cost a batch, against the same batch on a worker without `enable_lora`.

The adapters are random, and adapt every linear layer but the LM head. Two workers take turns step by step, so that the
machine's drift affects both equally.
"""

import json
import os
import random
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import click
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from shoal.config import EngineConfig
from shoal.request import LoraRef, Request, SamplingParams
from shoal.worker.build import Worker, start_worker
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.lora.peft_files import PeftAdapter, read_adapter

ADAPTERS, RANK = 8, 16
CORES = len(os.sched_getaffinity(0))
# The prompt and output tokens of each request.
BATCH = [(128 + 17 * i, 64 + 128 * (i * 7 % 16) // 15) for i in range(16)]  # as in race.py
SHORT = [(64, 64)] * 16


def random_adapter(checkpoint: Checkpoint, seed: int) -> PeftAdapter:
    torch.manual_seed(seed)
    tensors = {}
    for path in checkpoint.weight_files():
        file = safe_open(path, framework="pt")
        for name in (key.removesuffix(".weight") for key in list(file.keys()) if key.endswith("_proj.weight")):
            out_features, in_features = file.get_slice(f"{name}.weight").get_shape()
            tensors[f"base_model.model.{name}.lora_A.weight"] = torch.randn(RANK, in_features) / in_features**0.5
            tensors[f"base_model.model.{name}.lora_B.weight"] = torch.randn(out_features, RANK) / 100
    with tempfile.TemporaryDirectory() as folder:
        save_file(tensors, Path(folder, "adapter_model.safetensors"))
        Path(folder, "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))
        return read_adapter(folder, RANK)


def race(workers: list[Worker], batches: list[list[Request]]) -> list[list[float]]:
    """Each worker's seconds for its batch: in steps that prefill, and in those that only decode."""
    seconds, started = [[0.0, 0.0] for _ in workers], [set[str]() for _ in workers]
    for worker, batch in zip(workers, batches, strict=True):
        for request in batch:
            worker.core.add(request)
    while busy := [at for at, worker in enumerate(workers) if not worker.core.is_idle]:
        for at in busy:
            is_decode, began = len(started[at]) == len(batches[at]), time.perf_counter()
            outputs = workers[at].core.step()
            seconds[at][is_decode] += time.perf_counter() - began
            assert not any(output.error for output in outputs)
            started[at].update(output.request_id for output in outputs)
    return seconds


def report(name: str, rounds: list[list[list[float]]]) -> None:
    print(f"{name}:")
    for part, chosen in (("whole batch", slice(None)), ("prefill", slice(0, 1)), ("decode", slice(1, 2))):
        times = [[sum(each[chosen]) for each in one_round] for one_round in rounds]
        costs = [adapted / plain - 1 for plain, adapted in times]
        plain, adapted = map(statistics.median, zip(*times, strict=True))
        spread = f"rounds from {min(costs):+.1%} to {max(costs):+.1%}"
        print(f"  {part}: {plain:.2f} s -> {adapted:.2f} s, {statistics.median(costs):+.1%} ({spread})", flush=True)


@click.command(help=__doc__)
@click.argument("model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--rounds", default=3, show_default=True)
def main(model: str, rounds: int) -> None:
    checkpoint, config = Checkpoint.pin(model, None), EngineConfig.from_dict({"model": model, "kv_max_tokens": 16384})
    lora_config = replace(config, enable_lora=True, max_loras=ADAPTERS, max_lora_rank=RANK)
    workers = [start_worker(each, checkpoint, "cpu", CORES, 4 << 30) for each in (config, lora_config)]
    store, loras = workers[1].runner.loras, []
    assert store is not None
    for seed in range(ADAPTERS):
        store.add(adapter := random_adapter(checkpoint, seed))
        loras.append(LoraRef(str(seed), adapter.key))

    def run_round(lengths: list[tuple[int, int]], with_adapters: bool = True) -> list[list[float]]:
        vocabulary, greedy = range(workers[0].spec.vocab_size), SamplingParams(temperature=0)
        plain = [
            Request(str(i), random.choices(vocabulary, k=n), greedy, out, [], 0) for i, (n, out) in enumerate(lengths)
        ]
        adapted = [replace(each, lora=loras[i % ADAPTERS]) for i, each in enumerate(plain)]
        return race(workers, [plain, adapted if with_adapters else plain])

    report("16 short requests, which first copy the adapters into their slots", [run_round(SHORT)])
    report("`batch` of race.py", [run_round(BATCH) for _ in range(rounds)])
    report("16 short requests", [run_round(SHORT) for _ in range(rounds)])
    report("8 short requests", [run_round(SHORT[:8]) for _ in range(rounds)])
    report("16 short requests, none with an adapter", [run_round(SHORT, False) for _ in range(rounds)])


if __name__ == "__main__":
    main()
