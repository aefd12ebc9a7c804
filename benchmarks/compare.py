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
ROUNDS, ENOUGH_SECONDS = 3, 45  # a server that has spent so long on a workload sits out the other rounds
CORES = len(os.sched_getaffinity(0))
# For each workload: the tokens that all share, and each request's (cached, new, answer) beyond those.
TRAFFIC = {
    "single": (0, [(0, 32, 256)]),
    "prefill": (0, [(0, 2048, 1)]),
    "batch": (0, [(0, 128 + 17 * i, 64 + 128 * (i * 7 % 16) // 15) for i in range(16)]),
    "agents": (1024, [(96 * turn, 96, 32) for turn in range(3)] * 8),
}


def output(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True, stderr=subprocess.STDOUT)


class Limit:
    """A workload takes at least its arithmetic at the peak rate, and at least its weights once for each step."""

    def __init__(self, model: str) -> None:
        config = AutoConfig.from_pretrained(model)
        hidden, layers, heads = config.hidden_size, config.num_hidden_layers, config.num_attention_heads
        keys = hidden // heads * config.num_key_value_heads
        self._body = layers * hidden * (2 * hidden + 2 * keys + 3 * config.intermediate_size)
        self._head, self._per_pair = hidden * config.vocab_size, 2 * layers * hidden
        self.weight_bytes = 2 * (self._body + self._head)
        with tempfile.TemporaryDirectory() as folder:
            source, program = Path(__file__).with_name("limits.c"), Path(folder, "limits")
            output("cc", "-O3", "-march=native", "-fopenmp", source, "-o", program)
            pinned = ("env", "OMP_PROC_BIND=spread", program)  # or its threads may share a core for the whole run
            self.bandwidth, self.flops = map(float, output(*pinned, CORES, self.weight_bytes).split())

    def tokens_per_second(self, workload: str) -> float:
        shared, requests = TRAFFIC[workload]
        spans = [(0, shared), *((shared + cached, shared + cached + new + out - 1) for cached, new, out in requests)]
        products = sum((end - start) * (self._body + self._per_pair * (start + end) / 2) for start, end in spans)
        answers = [out for *_, out in requests]
        steps = sum(answers[:3]) if shared else max(answers)
        hardware_fingerprint = 2 * (products + self._head * sum(answers)) / self.flops
        seconds = max(hardware_fingerprint, steps * self.weight_bytes / self.bandwidth)
        return float((2048 if workload == "prefill" else sum(answers)) / seconds)


def start(servers: ExitStack, port: int, *command: object, **environment: str) -> subprocess.Popen[bytes]:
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
    rates: dict[str, list[float]] = {name: [] for name in PORTS}
    spent = dict.fromkeys(PORTS, 0.0)
    for round_ in range(ROUNDS):
        for name, port in PORTS.items():
            if name == "Shoal" or spent[name] < ENOUGH_SECONDS:
                began = time.monotonic()
                rates[name].append(asyncio.run(measure(port, workload, f"{workload} {round_}")))
                spent[name] += time.monotonic() - began
    return rates


def memory_beside(server: subprocess.Popen[bytes], weight_bytes: int) -> int:
    """Proportional set size, less the weights and the blocks that are cached."""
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
    given = parser.parse_args()
    limit, python = Limit(given.model), given.vllm_env / "bin/python"
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1]
    print(*processor, f"{CORES} cores, {limit.bandwidth / 1e9:.1f} GB/s, {limit.flops / 1e9:.0f} GFLOP/s", sep=", ")
    print(*(f"{name} {version(name)}" for name in ("shoal", "torch", "ray", "transformers")), sep=", ")
    print("llama.cpp", *re.findall("version: (.*)", output(given.llama_server, "--version")))
    print(*re.findall("^vllm.*", output(python, "-m", "pip", "freeze"), re.MULTILINE), flush=True)
    with ExitStack() as servers:
        shoal = start(servers, PORTS["Shoal"], sys.executable, "-m", "shoal", "serve", given.model, "--grpc-port=0")
        flags = ("-t", CORES, "-np", 16, "-c", 16384, "-kvu")
        start(servers, PORTS["llama.cpp"], given.llama_server, "-m", given.gguf, *flags)
        vllm = ("-m", "vllm.entrypoints.openai.api_server", "--model", given.model, "--dtype=bfloat16")
        tuned = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": f"0-{CORES - 1}"}
        tuned |= {"LD_PRELOAD": str(next(given.vllm_env.rglob("libiomp5.so"), ""))}
        tuned |= {"PATH": f"{python.parent}:{os.environ['PATH']}"}
        private = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
        start(servers, PORTS["vLLM"], python, *vllm, "--max-model-len=4096", **tuned, **private)
        print("| workload |", " | ".join(PORTS), "| ratio | limit | Shoal's share | rounds |")
        for workload in WORKLOADS:
            rates, most = race(workload), limit.tokens_per_second(workload)
            own, *peers = medians = list(map(statistics.median, rates.values()))
            cells = [f"{x:,.0f}" if x >= 100 else f"{x:.3g}" for x in medians]
            cells += [f"{own / max(peers):.2f}", f"{most:,.0f}", f"{own / most:.0%}"]
            rounds = ", ".join(str(len(each)) for each in rates.values())
            print(f"| `{workload}` |", " | ".join(cells), f"| {rounds} |", flush=True)
        print(
            f"Shoal's processes hold {memory_beside(shoal, limit.weight_bytes) / 1e9:.2f} GB beside weights and cache"
        )


if __name__ == "__main__":
    main()
