"""Run the GPU workloads on one worker with dummy weights, without Ray, and print where the GPU's time goes.

With programmatic dependent launch, a kernel starts before the last has ended. Its time is counted from that end.
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from gpu_shapes import SHAPES, WORKLOADS, Workload, write_checkpoint
from torch.profiler import ProfilerActivity, profile

from shoal.check.workers import run
from shoal.config import EngineConfig
from shoal.request import Request, SamplingParams
from shoal.worker.build import Worker, build_worker
from shoal.worker.loading.checkpoint import Checkpoint


def start_worker(shape: str, layers: int | None, exact: bool) -> Worker:
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), shape, num_hidden_layers=layers or SHAPES[shape]["num_hidden_layers"])
        settings = {"model": folder, "load_format": "dummy", "exact": exact, "kv_max_tokens": 96_000}
        return build_worker(EngineConfig.from_dict(settings), Checkpoint.pin(folder, None), torch.device("cuda"))


def seconds(worker: Worker, workload: Workload) -> float:
    """The time of one run with new prompts. A turn starts when all conversations have ended the last."""
    params = SamplingParams(top_p=workload.top_p, top_k=max(workload.top_k, 0))
    turns = [
        [Request(str(seed), prompt, params, workload.output, [], seed) for seed, prompt in enumerate(prompts)]
        for prompts in zip(*workload.prompts(random.Random()), strict=True)
    ]
    start = time.perf_counter()
    for requests in turns:
        run(worker, requests)
    return time.perf_counter() - start


def print_profile(worker: Worker, name: str, kernels: int) -> None:
    workload = WORKLOADS[name]
    wall = seconds(worker, workload)
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        seconds(worker, workload)
    assert profiled.profiler is not None and profiled.profiler.kineto_results is not None
    events = (each for each in profiled.profiler.kineto_results.events() if each.device_type().name == "CUDA")
    nanoseconds, calls, last_end = Counter[str](), Counter[str](), 0
    for start, end, kernel in sorted((each.start_ns(), each.end_ns(), each.name()[:60]) for each in events):
        nanoseconds[kernel] += max(end - max(start, last_end), 0)
        calls[kernel] += 1
        last_end = max(end, last_end)
    speed, busy = workload.counted_tokens / wall, nanoseconds.total() / 1e6
    print(f"{name}: {speed:,.0f} tokens/s, {wall * 1e3:.0f} ms, of which kernels take {busy:.0f}")
    for kernel, total in nanoseconds.most_common(kernels):
        print(f"  {total / 1e6:7.1f} ms {calls[kernel]:6} x {total / calls[kernel] / 1e3:7.1f} us  {kernel}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--layers", type=int, help="instead of the shape's own number")
    parser.add_argument("--exact", action="store_true")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--kernels", type=int, default=12, help="how many to list")
    args = parser.parse_args()
    worker = start_worker(args.shape, args.layers, args.exact)
    for name in args.only:
        seconds(worker, WORKLOADS[name])
        print_profile(worker, name, args.kernels)


if __name__ == "__main__":
    main()
