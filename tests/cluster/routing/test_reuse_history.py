"""The router's history of blocks, and the hit rates that its hints give in the simulator."""

import random
from itertools import count

import pytest

from shoal.cache.specs import FullAttention, Recurrent
from shoal.cluster.routing import reuse_history
from shoal.cluster.routing.cache_map import CacheMap
from shoal.cluster.routing.reuse_history import ReuseHistory
from shoal.cluster.routing.router import Router
from shoal.cluster.simulation.simulator import Simulation
from shoal.cluster.simulation.trace import TracedRequest
from shoal.config import EngineConfig, KvCacheConfig, SimulationConfig


def test_a_prompts_blocks_are_classed_by_how_many_prompts_have_had_them():
    history = ReuseHistory()
    ends = [history.record(range(length), 0) for length in (5, 4, 3, 2, 1, 6)]
    assert ends == [[0, 0, 0], [4, 0, 0], [3, 3, 0], [2, 2, 0], [1, 1, 1], [5, 4, 2]]


def test_its_memory_is_bounded_however_large_the_caches_are(monkeypatch):
    monkeypatch.setattr(reuse_history, "_MAX_ENTRIES", 1000)
    history, rng = ReuseHistory(), random.Random(0)
    prompts = [[rng.getrandbits(64) for _ in range(1000)] for _ in range(200)]
    for prompt in prompts:
        history.record(prompt, 10_000)
        assert len(history._last_uses) <= 1000
    assert history.record(prompts[100], 10_000)[0] > 0 == history.record(prompts[0], 10_000)[0]


def prompts(kind):
    """Prompts of eight blocks: a few that recur among many that do not, or only ones that come exactly twice."""
    ids, rng = count(), random.Random(0)
    fresh = [[next(ids) for _ in range(8)] for _ in range(1500)]
    if kind == "twice":
        timed = [(index + delay, each) for index, each in enumerate(fresh[:750]) for delay in (0, rng.uniform(1, 80))]
        return [each for _, each in sorted(timed)]
    return [rng.choice(fresh[:30]) if rng.random() < 0.4 else each for each in fresh]


def simulate(kind, policy):
    settings = {"workers": 2, "kv_max_tokens": 160 * 512, "tokens_per_block": 512, "eviction_policy": policy}
    simulation = Simulation(EngineConfig.from_dict({"model": "none"} | settings), SimulationConfig())
    simulation.run([TracedRequest(1000 * index, 8 * 512 + 1, 1, [*ids, -1]) for index, ids in enumerate(prompts(kind))])
    return simulation.summary()["hit_rate"], sum(bool(each.eviction_hint) for each in simulation.served)


def test_prompts_that_recur_are_hit_more_often_than_under_lru():
    (lru, lru_hints), (adaptive, _) = simulate("recurring", "lru"), simulate("recurring", "adaptive")
    assert not lru_hints and adaptive > lru + 0.1


def test_where_a_repeated_block_is_never_used_again_it_stays_lru():
    assert simulate("twice", "adaptive") == simulate("twice", "lru")


@pytest.mark.parametrize(
    ("policy", "specs"), [("round-robin", [FullAttention(64)]), ("cache-aware", [FullAttention(64), Recurrent()])]
)
def test_other_routing_and_hybrid_models_keep_no_history(policy, specs):
    assert Router(policy, 1, CacheMap(KvCacheConfig(), b"", specs), eviction_policy="adaptive")._history is None
