"""Compares the routing policies in the simulator, on three synthetic workloads: routing.py [MOONCAKE_TRACE ...]"""

import gc
import random
import sys
from itertools import count

from shoal.cluster.simulation.simulator import Simulation
from shoal.cluster.simulation.trace import TOKENS_PER_HASH, TracedRequest, read_trace
from shoal.config import EngineConfig, SimulationConfig

_ids = count()


def fresh(blocks: int) -> list[int]:
    """Hash ids for so many blocks that no other prompt has."""
    return [next(_ids) for _ in range(blocks)]


def traced(seconds: float, ids: list[int], output_length: int) -> TracedRequest:
    return TracedRequest(1000 * seconds, TOKENS_PER_HASH * len(ids), output_length, ids)


def agents(rng: random.Random) -> list[TracedRequest]:
    """Long sessions on one large system prompt, each turn soon after the last."""
    system, requests = fresh(16), []
    for _ in range(600):
        now, history = rng.uniform(0, 600), system
        for _ in range(rng.randint(2, 20)):
            history = history + fresh(rng.randint(1, 6))
            requests.append(traced(now := now + rng.uniform(4, 12), history, rng.randint(20, 250)))
    return requests


def documents(rng: random.Random) -> list[TracedRequest]:
    """Questions on 1,000 documents of Zipfian popularity."""
    library = [fresh(rng.randint(4, 60)) for _ in range(1000)]
    chosen = rng.choices(library, [1 / (index + 1) for index in range(len(library))], k=8000)
    return [traced(rng.uniform(0, 600), document + fresh(1), rng.randint(50, 400)) for document in chosen]


def hot_prefix(rng: random.Random) -> list[TracedRequest]:
    """Bursts of 100 requests, all on one prefix."""
    prefix = fresh(20)
    return [traced(10 * (i // 100), prefix + fresh(rng.randint(1, 4)), rng.randint(50, 400)) for i in range(5000)]


def main() -> None:
    gc.disable()
    made = {shape.__name__: shape(random.Random(0)) for shape in (agents, documents, hot_prefix)}
    for name, trace in (made | {path: read_trace(path) for path in sys.argv[1:]}).items():
        for routing in ("cache-aware", "least-loaded", "round-robin"):
            settings = {"workers": 8, "kv_max_tokens": 1_024_000, "tokens_per_block": TOKENS_PER_HASH}
            simulation = Simulation(
                EngineConfig.from_dict({"model": "none", "routing": routing, "eviction_policy": "lru"} | settings),
                SimulationConfig(),
            )
            simulation.run(sorted(trace, key=lambda request: request.timestamp))
            summary = simulation.summary()
            ttfts = ", ".join(f"{percentile} {ttft:,.0f} ms" for percentile, ttft in summary["ttft_ms"].items())
            print(f"{name}, {routing}: {summary['hit_rate']:.1%} reused, imbalance {summary['imbalance']:.2f}, {ttfts}")


if __name__ == "__main__":
    main()
