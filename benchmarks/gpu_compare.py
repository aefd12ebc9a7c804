"""Start engines side by side on one GPU with dummy weights, race them in turn, and print a table. Linux only.

Each workload runs once to warm up, and then twice with new prompts. The better of those two counts.
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import aiohttp
from compare import becomes_ready
from gpu_shapes import SHAPES, WORKLOADS, Workload, write_checkpoint

ENGINES = ("shoal", "shoal-exact", "vllm", "vllm-exact")
KV_TOKENS = 96_000
# The same KV cache for vLLM, which takes it in bytes. For the hybrid it gets more than Shoal, since it pads states.
KV_BYTES = {
    "llama-8b": KV_TOKENS * 131_072,
    "qwen3-30b-24l": KV_TOKENS * 49_152,
    "deepseek-v2-lite": KV_TOKENS * 31_104,
    "qwen3-next-16l": 10 << 30,
}
_FIRST_PORT = 18000
_VLLM_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0",  # the race needs neither package
}  # fmt: skip


def launch(engine: str, model: Path, port: int, args: argparse.Namespace) -> subprocess.Popen[bytes]:
    """Start a server on loopback, with its output in the log folder."""
    is_exact, environment = engine.endswith("-exact"), os.environ | {"HF_HUB_OFFLINE": "1"}
    command: list[object] = [sys.executable, "-m"]
    if engine.startswith("shoal"):
        command += ["shoal", "serve", model, "--grpc-port=0", f"--kv-max-tokens={KV_TOKENS}", "--device=cuda"]
        command += ["--drain-timeout=1", *["--exact"] * is_exact]
    else:
        command += ["vllm.entrypoints.openai.api_server", "--model", model, "--disable-uvicorn-access-log"]
        command += [f"--kv-cache-memory-bytes={KV_BYTES[args.shape]}", "--gpu-memory-utilization=0.2"]
        command += ["--enable-prefix-caching", "--gdn-prefill-backend=triton"]
        command += ["--mamba-ssm-cache-dtype=float32"]  # as Shoal keeps a recurrent state
        environment |= _VLLM_ENVIRONMENT | {"PYTHONPATH": args.vllm_path, "VLLM_BATCH_INVARIANT": str(int(is_exact))}
    command += ["--served-model-name=m", "--load-format=dummy", "--max-model-len=32768", "--max-num-seqs=256"]
    command += ["--max-num-batched-tokens=8192", "--host=127.0.0.1", f"--port={port}"]
    with (args.logs / f"{args.shape}-{engine}.log").open("wb") as log:
        return subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment)


async def measure(port: int, workload: Workload, seed: str) -> float:
    """One server's tokens per second on one run of the workload."""
    settings = {"model": "m", "max_tokens": workload.output, "ignore_eos": True, "temperature": 1.0}
    settings |= {"top_p": workload.top_p, "top_k": workload.top_k}
    settings |= {"stream": True, "stream_options": {"include_usage": True}}
    prompts = workload.prompts(random.Random(seed))
    conversations = [[json.dumps(settings | {"prompt": prompt}) for prompt in turns] for turns in prompts]

    async def converse(bodies: Sequence[str]) -> None:
        for body in bodies:
            async with http.post("/v1/completions", data=body, headers={"Content-Type": "application/json"}) as reply:
                text = await reply.text()
            usage = json.loads(text[text.rindex("data: {") + 6 :].partition("\n")[0]).get("usage") if reply.ok else None
            if not usage or usage["completion_tokens"] != workload.output:
                raise RuntimeError(f"port {port} did not give {workload.output} tokens: {text[-300:]}")

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=40)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector, timeout=timeout) as http:
        start = time.perf_counter()
        await asyncio.gather(*map(converse, conversations))
        return workload.counted_tokens / (time.perf_counter() - start)


def table_cell(port: int, workload: str) -> str:
    """One server's figure and its three runs; or its failure, which must not cost the other servers theirs."""
    try:
        runs = [asyncio.run(measure(port, WORKLOADS[workload], f"{workload} {run}")) for run in range(3)]
    except (aiohttp.ClientError, RuntimeError, TimeoutError, ValueError) as error:
        return f"failed: {error!r}"
    return f"{max(runs[1:]):,.0f} ({' '.join(f'{speed:.0f}' for speed in runs)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("engines", nargs="+", choices=ENGINES)
    parser.add_argument("--vllm-path", default="", help="the folder that has vLLM's packages, if Python's has not")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--logs", type=Path, default=Path(), help="the folder for the servers' output")
    parser.add_argument("--start-timeout", type=float, default=900, help="in seconds")
    args = parser.parse_args()
    if args.shape == "qwen3-next-16l" and "vllm-exact" in args.engines:
        parser.error("vLLM has no batch-invariant mode for linear attention")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        write_checkpoint(Path(folder), args.shape)
        ports, servers, began = dict(zip(args.engines, range(_FIRST_PORT, 1 << 16), strict=False)), {}, time.monotonic()
        for engine, port in ports.items():
            servers[engine] = stack.enter_context(launch(engine, Path(folder), port, args))
            stack.callback(servers[engine].terminate)
        for engine, server in servers.items():
            url = f"http://127.0.0.1:{ports[engine]}/{'ready' if 'shoal' in engine else 'health'}"
            if becomes_ready(server, url, began + args.start_timeout):
                print(f"{engine} is ready within {time.monotonic() - began:.0f} s", flush=True)
            else:
                print(f"{engine} did not start: see its log in {args.logs}", flush=True)
                del ports[engine]
        print(f"| {args.shape} |", " | ".join(f"{engine} (runs)" for engine in ports), "|")
        for name in args.only:
            print(f"| `{name}` |", " | ".join(table_cell(port, name) for port in ports.values()), "|", flush=True)


if __name__ == "__main__":
    main()
