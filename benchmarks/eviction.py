"""Compares the eviction policies in the simulator, on synthetic workloads and on traces: eviction.py [TRACE ...]"""

import gc
import random
import sys

from routing import agents, documents, fresh, traced

from shoal.cluster.simulation.simulator import Simulation
from shoal.cluster.simulation.trace import TOKENS_PER_HASH, TracedRequest, read_trace
from shoal.config import EngineConfig, SimulationConfig

SIZES = (256_000, 1_024_000)  # in tokens, for each of eight workers


def two_turns(rng: random.Random) -> list[TracedRequest]:
    """Each prompt comes back exactly once, so a block that has been seen before is never used again."""
    requests = []
    for _ in range(4000):
        now, prompt = rng.uniform(0, 1800), fresh(rng.randint(4, 40))
        requests += [traced(now, prompt, 100), traced(now + rng.expovariate(1 / 60), prompt + fresh(1), 100)]
    return requests


def news(rng: random.Random) -> list[TracedRequest]:
    """Documents that are in demand for a few minutes each, and then never again."""
    requests = []
    for _ in range(1000):
        start, document = rng.uniform(0, 1800), fresh(rng.randint(4, 60))
        for _ in range(min(round(rng.paretovariate(0.8)), 100)):
            requests.append(traced(start + rng.expovariate(1 / 100), document + fresh(1), 100))
    return requests


def changing(rng: random.Random) -> list[TracedRequest]:
    """Questions on documents, which favour frequent blocks, and then `two_turns`, which does not."""
    later = [traced(600 + each.timestamp / 1000, each.hash_ids, each.output_length) for each in two_turns(rng)]
    return documents(rng) + later


def hit_rate(trace: list[TracedRequest], size: int, policy: str) -> float:
    settings = {"workers": 8, "kv_max_tokens": size, "tokens_per_block": TOKENS_PER_HASH, "eviction_policy": policy}
    simulation = Simulation(EngineConfig.from_dict({"model": "none"} | settings), SimulationConfig())
    simulation.run(sorted(trace, key=lambda request: request.timestamp))
    return float(simulation.summary()["hit_rate"])


def main() -> None:
    gc.disable()
    made = {shape.__name__: shape(random.Random(0)) for shape in (agents, documents, two_turns, news, changing)}
    for name, trace in (made | {path: read_trace(path) for path in sys.argv[1:]}).items():
        for size in SIZES:
            lru, adaptive = (hit_rate(trace, size, policy) for policy in ("lru", "adaptive"))
            print(f"{name}, {size:,} tokens: {lru:.1%} reused with lru, {adaptive:.1%} with adaptive", flush=True)
            gc.collect()


if __name__ == "__main__":
    main()
