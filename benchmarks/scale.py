"""Cache hit rate and time to first token from 8 workers to 256, simulated: scale.py MOONCAKE_TRACE

Every 8 workers get a copy of the trace's first ten minutes. The copies share only the block with which most prompts
begin, and are spread over the three seconds in which the trace's arrivals come together.
"""

import gc
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import product

from shoal.cluster.simulation.simulator import Simulation
from shoal.cluster.simulation.trace import TOKENS_PER_HASH, TracedRequest, read_trace
from shoal.config import EngineConfig, SimulationConfig

MILLISECONDS = 600_000
SETUPS: dict[str, dict[str, object]] = {
    "round-robin": {"routing": "round-robin"},
    "no pulls": {"peer_bytes_per_second": 0},
    "pulls at 25 GB/s": {"peer_bytes_per_second": "25GB"},
}


def multiplied(trace: list[TracedRequest], copies: int) -> list[TracedRequest]:
    """The start of a trace, repeated so many times over the same period, as the module's docstring describes."""
    early = [request for request in trace if request.timestamp < trace[0].timestamp + MILLISECONDS]
    [(common, _)] = Counter(request.hash_ids[0] for request in early).most_common(1)
    requests = [
        replace(
            request,
            timestamp=request.timestamp + 3000 * copy / copies,
            hash_ids=[each * copies + copy * (each != common) for each in request.hash_ids],
        )
        for copy, request in product(range(copies), early)
    ]
    return sorted(requests, key=lambda request: request.timestamp)


def simulate(path: str, workers: int, setup: str) -> str:
    gc.disable()
    settings = {
        "model": "none",
        "eviction_policy": "lru",
        "workers": workers,
        "kv_max_tokens": 1_024_000,
        "tokens_per_block": TOKENS_PER_HASH,
    }
    simulation = Simulation(EngineConfig.from_dict(settings | SETUPS[setup]), SimulationConfig())
    simulation.run(multiplied(read_trace(path), workers // 8))
    summary = simulation.summary()
    ttfts = ", ".join(f"{percentile} {ttft:,.0f} ms" for percentile, ttft in summary["ttft_ms"].items())
    rate = summary["requests"] / (MILLISECONDS / 1000)
    reuse = f"{summary['hit_rate']:.1%} reused ({summary['peer_hit_rate']:.1%} pulled)"
    return f"{workers} workers, {rate:.0f} requests/s, {setup}: {reuse}, {ttfts}"


if __name__ == "__main__":
    with ProcessPoolExecutor(2, max_tasks_per_child=1) as processes:
        runs = [processes.submit(simulate, sys.argv[1], *case) for case in product((8, 32, 128, 256), SETUPS)]
        for run in runs:
            print(run.result(), flush=True)
