"""Start Shoal, llama.cpp and vLLM on loopback, race them, and print the table in docs/performance.md. Linux only."""

import argparse
import asyncio
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, chdir, suppress
from importlib.metadata import version
from pathlib import Path
from urllib.request import urlopen

import psutil
from race import WORKLOADS, measure
from transformers import AutoConfig

PORTS = {"Shoal": 18000, "baseline": 18001, "llama.cpp": 18002, "vLLM": 18003}
PEERS = ("llama.cpp", "vLLM")
ROUNDS, ENOUGH_SECONDS = 3, 45  # a peer that has spent so long on a workload skips its other rounds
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


def becomes_ready(server: subprocess.Popen[bytes], url: str, deadline: float = math.inf) -> bool:
    """Whether the server answers at this URL before it exits, and before that monotonic time."""
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), urlopen(url, timeout=5):
            return True
        time.sleep(0.5)
    return False


def start(servers: ExitStack, port: int, *command: object, **environment: str) -> subprocess.Popen[bytes]:
    """Start a server on loopback, and wait until it is healthy."""
    log = servers.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    server = servers.enter_context(subprocess.Popen(arguments, stdout=log, stderr=log, env=os.environ | environment))
    servers.callback(server.terminate)
    if not becomes_ready(server, f"http://127.0.0.1:{port}/health"):
        raise SystemExit(os.pread(log.fileno(), 1 << 20, 0).decode())
    return server


def start_shoal(servers: ExitStack, name: str, model: str, checkout: Path) -> subprocess.Popen[bytes]:
    """Serve with the code in this checkout, sending each token at once as the peers do."""
    model, checkout = os.path.abspath(model) if os.path.isdir(model) else model, checkout.resolve()
    serve = ("-m", "shoal", "serve", model, "--grpc-port=0", "--stream-period-ms=0")
    with chdir(checkout):  # the server and Ray's workers all import from the current folder first
        return start(servers, PORTS[name], sys.executable, *serve, PYTHONPATH=str(checkout))


def start_vllm(servers: ExitStack, model: str, venv: Path, dtype: str) -> None:
    vllm = ("-m", "vllm.entrypoints.openai.api_server", "--model", model, "--dtype", dtype, "--max-model-len=4096")
    tuned = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": f"0-{CORES - 1}"}
    tuned |= {"LD_PRELOAD": str(next(venv.rglob("libiomp5.so"), "")), "PATH": f"{venv / 'bin'}:{os.environ['PATH']}"}
    private = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    start(servers, PORTS["vLLM"], venv / "bin/python", *vllm, **tuned, **private)


def race(workload: str, names: list[str]) -> dict[str, list[float]]:
    """Each of these servers' tokens per second on the workload, for each round that it ran."""
    rates: dict[str, list[float]] = {name: [] for name in names}
    spent = dict.fromkeys(names, 0.0)
    for round_ in range(ROUNDS):
        for name in names:
            if name not in PEERS or spent[name] < ENOUGH_SECONDS:
                began = time.monotonic()
                rates[name].append(asyncio.run(measure(PORTS[name], workload, f"{workload} {round_}")))
                spent[name] += time.monotonic() - began
                print(f"{workload}, round {round_ + 1}: {name} {rates[name][-1]:.1f}", file=sys.stderr)
    return rates


def table_row(workload: str, rates: dict[str, list[float]], bound: float) -> dict[str, str]:
    """The workload's cells, by their headings."""
    medians = {name: statistics.median(each) for name, each in rates.items()}
    own, row = medians["Shoal"], {"workload": f"`{workload}`"}
    row |= {name: f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}" for name, rate in medians.items()}
    row["over the faster peer"] = f"{own / max(medians[name] for name in PEERS):.2f}"
    if "baseline" in medians:
        row["over the baseline"] = f"{own / medians['baseline']:.2f}"
    row |= {"limit": f"{bound:,.0f}", "Shoal's share": f"{own / bound:.0%}"}
    return row | {"rounds": ", ".join(str(len(each)) for each in rates.values())}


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
    parser.add_argument("--vllm-dtype", default="bfloat16", help="float32 may be faster without bfloat16 instructions")
    parser.add_argument("--baseline", type=Path, help="another checkout of Shoal, with its C kernels built in place")
    args = parser.parse_args()
    if args.baseline and not (args.baseline / "shoal/__init__.py").is_file():
        parser.error(f"{args.baseline} is not a checkout of Shoal")
    roofline, python = Roofline(args.model), args.vllm_env / "bin/python"
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1]
    print(
        *processor, f"{CORES} cores, {roofline.bandwidth / 1e9:.1f} GB/s, {roofline.flops / 1e9:.0f} GFLOP/s", sep=", "
    )
    print(*(f"{name} {version(name)}" for name in ("shoal", "torch", "ray", "transformers")), sep=", ")
    print("llama.cpp", *re.findall("version: (.*)", command_output(args.llama_server, "--version")))
    print(*re.findall("^vllm.*", command_output(python, "-m", "pip", "freeze"), re.MULTILINE), flush=True)
    with ExitStack() as servers:
        shoal = start_shoal(servers, "Shoal", args.model, Path(__file__).parent.parent)
        if args.baseline:
            start_shoal(servers, "baseline", args.model, args.baseline)
        flags = ("-t", CORES, "-np", 16, "-c", 16384, "-kvu")
        start(servers, PORTS["llama.cpp"], args.llama_server, "-m", args.gguf, *flags)
        start_vllm(servers, args.model, args.vllm_env, args.vllm_dtype)
        names = [name for name in PORTS if args.baseline or name != "baseline"]
        for index, workload in enumerate(WORKLOADS):
            row = table_row(workload, race(workload, names), roofline.tokens_per_second(workload))
            if index == 0:
                print("|", " | ".join(row), "|")
            print("|", " | ".join(row.values()), "|", flush=True)
        overhead = memory_overhead(shoal, roofline.weight_bytes)
        print(f"Shoal's processes hold {overhead / 1e9:.2f} GB beside weights and cache")


if __name__ == "__main__":
    main()
