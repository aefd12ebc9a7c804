"""Start Shoal, llama.cpp and vLLM on loopback, race them, and print the table in docs/performance.md. Linux only."""

import argparse
import asyncio
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from importlib.metadata import version
from pathlib import Path
from urllib.request import urlopen

import psutil
from race import WORKLOADS, measure
from transformers import AutoConfig

PORTS = {"Shoal": 18000, "llama.cpp": 18001, "vLLM": 18002}
ROUNDS, ENOUGH_SECONDS = 3, 45  # a server that has spent so long on a workload skips its other rounds
CORES = len(os.sched_getaffinity(0))
# For each workload: the length of the prefix that all share, and each request's (cached, new, output) tokens after it.
TRAFFIC = {
    "single": (0, [(0, 32, 256)]),
    "prefill": (0, [(0, 2048, 1)]),
    "batch": (0, [(0, 128 + 17 * i, 64 + 128 * (i * 7 % 16) // 15) for i in range(16)]),
    "agents": (1024, [(96 * turn, 96, 32) for turn in range(3)] * 8),
}


def command_output(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True, stderr=subprocess.STDOUT)


class Roofline:
    """An upper bound on this machine's throughput, from its measured FLOP/s and memory bandwidth.

    A workload takes at least as long as its arithmetic at the peak rate, and as reading the weights once for each step.
    """

    def __init__(self, model: str) -> None:
        config = AutoConfig.from_pretrained(model)
        hidden_size, num_layers, num_heads = config.hidden_size, config.num_hidden_layers, config.num_attention_heads
        kv_size = hidden_size // num_heads * config.num_key_value_heads
        self._layer_params = num_layers * hidden_size * (2 * hidden_size + 2 * kv_size + 3 * config.intermediate_size)
        self._lm_head_params = hidden_size * config.vocab_size
        self._macs_per_attended_token = 2 * num_layers * hidden_size
        self.weight_bytes = 2 * (self._layer_params + self._lm_head_params)
        with tempfile.TemporaryDirectory() as folder:
            source, program = Path(__file__).with_name("limits.c"), Path(folder, "limits")
            command_output("cc", "-O3", "-march=native", "-fopenmp", source, "-o", program)
            pinned = ("env", "OMP_PROC_BIND=spread", program)  # or its threads may share a core for the whole run
            self.bandwidth, self.flops = map(float, command_output(*pinned, CORES, self.weight_bytes).split())

    def tokens_per_second(self, workload: str) -> float:
        shared, requests = TRAFFIC[workload]
        spans = [(0, shared), *((shared + cached, shared + cached + new + out - 1) for cached, new, out in requests)]
        macs = sum(
            (end - start) * (self._layer_params + self._macs_per_attended_token * (start + end) / 2)
            for start, end in spans
        )
        output_lens = [out for *_, out in requests]
        steps = sum(output_lens[:3]) if shared else max(output_lens)
        compute_seconds = 2 * (macs + self._lm_head_params * sum(output_lens)) / self.flops
        seconds = max(compute_seconds, steps * self.weight_bytes / self.bandwidth)
        return float((2048 if workload == "prefill" else sum(output_lens)) / seconds)


def start(servers: ExitStack, port: int, *command: object, **environment: str) -> subprocess.Popen[bytes]:
    """Start a server on loopback, and wait until it is healthy."""
    log = servers.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    server = servers.enter_context(subprocess.Popen(arguments, stdout=log, stderr=log, env=os.environ | environment))
    servers.callback(server.terminate)
    while server.poll() is None:
        with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
            return server
        time.sleep(1)
    raise SystemExit(os.pread(log.fileno(), 1 << 20, 0).decode())


def race(workload: str) -> dict[str, list[float]]:
    """Each server's tokens per second on the workload, for each round that it ran."""
    rates: dict[str, list[float]] = {name: [] for name in PORTS}
    spent = dict.fromkeys(PORTS, 0.0)
    for round_ in range(ROUNDS):
        for name, port in PORTS.items():
            if name == "Shoal" or spent[name] < ENOUGH_SECONDS:
                began = time.monotonic()
                rates[name].append(asyncio.run(measure(port, workload, f"{workload} {round_}")))
                spent[name] += time.monotonic() - began
    return rates


def memory_overhead(server: subprocess.Popen[bytes], weight_bytes: int) -> int:
    """The proportional set size of Shoal's processes, less the weights and the cached KV blocks."""
    with urlopen(f"http://127.0.0.1:{PORTS['Shoal']}/status") as reply:
        cache = json.load(reply)["workers"][0]["cache"]
    cached: int = cache["allocated_bytes"] * cache["cached_num_blocks"] // cache["max_num_blocks"]
    processes = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
    return sum(int(process.memory_full_info().pss) for process in processes) - weight_bytes - cached


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--gguf", required=True, help="the same model, in bfloat16")
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--vllm-env", required=True, type=Path, help="the virtual environment that has it")
    args = parser.parse_args()
    roofline, python = Roofline(args.model), args.vllm_env / "bin/python"
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1]
    print(
        *processor, f"{CORES} cores, {roofline.bandwidth / 1e9:.1f} GB/s, {roofline.flops / 1e9:.0f} GFLOP/s", sep=", "
    )
    print(*(f"{name} {version(name)}" for name in ("shoal", "torch", "ray", "transformers")), sep=", ")
    print("llama.cpp", *re.findall("version: (.*)", command_output(args.llama_server, "--version")))
    print(*re.findall("^vllm.*", command_output(python, "-m", "pip", "freeze"), re.MULTILINE), flush=True)
    with ExitStack() as servers:
        serve = ("-m", "shoal", "serve", args.model, "--grpc-port=0")
        shoal = start(servers, PORTS["Shoal"], sys.executable, *serve, "--stream-period-ms=0")  # as the others stream
        flags = ("-t", CORES, "-np", 16, "-c", 16384, "-kvu")
        start(servers, PORTS["llama.cpp"], args.llama_server, "-m", args.gguf, *flags)
        vllm = ("-m", "vllm.entrypoints.openai.api_server", "--model", args.model, "--dtype=bfloat16")
        tuned = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": f"0-{CORES - 1}"}
        tuned |= {"LD_PRELOAD": str(next(args.vllm_env.rglob("libiomp5.so"), ""))}
        tuned |= {"PATH": f"{python.parent}:{os.environ['PATH']}"}
        private = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
        start(servers, PORTS["vLLM"], python, *vllm, "--max-model-len=4096", **tuned, **private)
        print("| workload |", " | ".join(PORTS), "| ratio | limit | Shoal's share | rounds |")
        for workload in WORKLOADS:
            rates, bound = race(workload), roofline.tokens_per_second(workload)
            own, *peers = medians = list(map(statistics.median, rates.values()))
            cells = [f"{x:,.0f}" if x >= 100 else f"{x:.3g}" for x in medians]
            cells += [f"{own / max(peers):.2f}", f"{bound:,.0f}", f"{own / bound:.0%}"]
            rounds = ", ".join(str(len(each)) for each in rates.values())
            print(f"| `{workload}` |", " | ".join(cells), f"| {rounds} |", flush=True)
        overhead = memory_overhead(shoal, roofline.weight_bytes)
        print(f"Shoal's processes hold {overhead / 1e9:.2f} GB beside weights and cache")


if __name__ == "__main__":
    main()
