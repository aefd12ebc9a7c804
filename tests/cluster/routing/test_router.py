"""The router's choices, given KV events and load. Block hashes are small integers here."""

from array import array
from collections import Counter
from itertools import takewhile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.cache.events import Created, Event, Removed, Stored, StoredBlock, Updated
from shoal.cache.hashing import HashChain, short_hash
from shoal.cache.specs import FullAttention, SlidingWindow
from shoal.cluster.messages import Measurements
from shoal.cluster.routing.cache_map import CacheMap, HashedPrompt
from shoal.cluster.routing.rates import Rates
from shoal.cluster.routing.router import Router
from shoal.config import KvCacheConfig
from tests.cache.rig import NAMESPACE, WINDOW, Rig

FULL = FullAttention(4096)
PREFIX = list(range(100, 164))  # 64 blocks of 32 tokens


def stored(blocks, level=0):
    return Stored(None, [StoredBlock(block, b"", level, 35) for block in blocks])


def make_router(policy, ranks, specs=(FULL,), **config):
    return Router(policy, ranks, CacheMap(KvCacheConfig(**config), NAMESPACE, specs))


def report(router, rank, change, spec=FULL):
    router.map.apply(rank, Event.of(0, spec.window_size, change))


def set_pull_cost(router, pull_cost):
    router.rates = Rates(peer_bytes_per_second=1000)
    router.rates.record(Measurements(prefill_tokens_per_second=pull_cost, kv_bytes_per_token=1000))


def prompt(blocks):
    return HashedPrompt(32 * len(blocks) + 5, blocks, None)


def route(router, name, blocks):
    return router.route(name, prompt(blocks))


def serve(router, blocks):
    """Route a request that ends at once. Returns its rank."""
    rank = route(router, "passing", blocks)
    router.ended("passing")
    return rank


@pytest.fixture
def router():
    return make_router("cache-aware", 4)


def test_on_a_tie_the_least_recently_used_wins(router):
    assert [serve(router, [i]) for i in range(6)] == [0, 1, 2, 3, 0, 1]


def test_the_longest_overlap_wins_and_the_host_counts_for_three_quarters(router):
    report(router, 1, stored(PREFIX[:47]))
    report(router, 2, stored(PREFIX, level=1))
    assert serve(router, PREFIX) == 2
    report(router, 1, stored(PREFIX[47:49]))
    assert serve(router, PREFIX) == 1
    for block in PREFIX[:8]:
        report(router, 2, Updated(block, (1, 0), (35, 35)))
    assert serve(router, PREFIX) == 2


def test_blocks_after_a_missing_one_do_not_count(router):
    report(router, 1, stored(PREFIX[:10]))
    report(router, 2, stored(PREFIX))
    report(router, 2, Removed([PREFIX[5]]))
    assert serve(router, PREFIX) == 1


def test_a_window_needs_only_its_sinks_and_its_latest_blocks_but_every_group_must_agree():
    window = SlidingWindow.of(5 * 32, 4, 32, 32)
    window_only, both = make_router("cache-aware", 3, [window]), make_router("cache-aware", 3, [FULL, window])
    held = [PREFIX[:1] + PREFIX[10:15] + PREFIX[55:60], PREFIX[:1] + PREFIX[56:60], PREFIX[1:]]
    for router in (window_only, both):
        for rank, blocks in enumerate(held):
            report(router, rank, stored(blocks), window)
    assert window_only.map.overlaps(prompt(PREFIX))[::2].tolist() == [60, 1, 0]
    report(both, 0, stored(PREFIX[:40]))
    assert both.map.overlaps(prompt(PREFIX))[::2].tolist() == [15, 0, 0]


def test_the_longest_common_run_counts_where_runs_can_be_moved():
    text = list(range(2000))
    rig, chosen = Rig(64, size=32, cache_reuse=64), {}
    rig.run(text)
    events = rig.cache.log.take().events
    for name, shortest, salt in (("on", 64, None), ("off", 0, None), ("salted", 64, "A"), ("too short", 1600, None)):
        router = make_router("cache-aware", 4, [FullAttention(WINDOW)], cache_reuse=shortest)
        for event in events:
            router.map.apply(2, event)
        chosen[name] = router.route(name, router.map.hash_prompt(text[:10] + text[501:], salt))
    assert chosen == {"on": 2, "off": 0, "salted": 0, "too short": 0}


def test_removing_one_ranks_copy_leaves_the_others(router):
    for rank in (1, 3):
        report(router, rank, stored(PREFIX))
    report(router, 1, Removed(PREFIX))
    assert [serve(router, PREFIX) for _ in range(3)] == [3, 3, 3]


def test_a_request_in_flight_counts_as_cached_until_its_rank_reports(router):
    assert route(router, "first", PREFIX) == route(router, "second", [*PREFIX, 1]) == 0
    for name in ("first", "second"):
        router.prefilled(name, 0)
        router.ended(name)
    assert router.map.overlaps(prompt(PREFIX)).tolist() == [0] * 8
    assert (router.loads.predicted_cached_tokens[0], router.loads.actual_cached_tokens[0]) == (2048, 0)
    assert (router.loads.requests[0], router.loads.queued_tokens[0]) == (0, 0)


@given(st.lists(st.tuples(st.sampled_from("DHRPE"), st.sampled_from([0, 1, 40]), st.slices(6)), max_size=30))
def test_overlaps_follow_any_events_and_pending_requests(changes):
    """Blocks are stored on the Device or the Host, Removed, or Pending until their request Ends."""
    router, blocks = make_router("cache-aware", 41), PREFIX[:6]
    tiers, pending = {}, []
    for kind, rank, part in changes:
        if kind in "DH":
            report(router, rank, stored(blocks[part], level=int(kind == "H")))
            tiers |= {(rank, block): kind for block in blocks[part]}
        elif kind == "R":
            report(router, rank, Removed(blocks[part]))
            tiers |= {(rank, block): kind for block in blocks[part]}
        elif kind == "P":
            pending.append((rank, blocks[part]))
            router.map.add_pending(*pending[-1])
        elif pending:
            router.map.remove_pending(*pending.pop(rank % len(pending)))
        seen = tiers | {(rank, block): "D" for rank, own in pending for block in own}
        found = (
            [seen.get((rank, block), "R") in kinds for block in blocks] for rank in range(41) for kinds in ("DH", "D")
        )
        assert router.map.overlaps(prompt(blocks)).tolist() == [len(list(takewhile(bool, each))) for each in found]


@pytest.mark.parametrize("block_size", [16, 32, 2048])
def test_remembered_pieces_of_prompts_have_the_hashes_of_a_worker(block_size):
    cache_map, text = make_router("cache-aware", 1, tokens_per_block=block_size).map, list(range(5000))
    for tokens, salt in ((text, None), (text[:4096], None), (text, "A"), ([9, *text[1:]], None), (text[:9], None)):
        expected = HashChain(NAMESPACE, salt, array("i", tokens), block_size).hashes()
        assert cache_map.hash_prompt(array("i", tokens).tobytes(), salt).blocks == list(map(short_hash, expected))


def test_a_burst_on_a_hot_prefix_spreads_before_any_report(router):
    report(router, 2, stored(PREFIX))
    ranks = [route(router, str(i), [*PREFIX, i]) for i in range(80)]
    assert ranks[:3] == [2, 2, 2]
    assert len(Counter(ranks)) == 4
    assert max(Counter(ranks).values()) <= 25


def test_one_hot_rank_does_not_turn_affinity_off_elsewhere(router):
    report(router, 0, stored(PREFIX))
    report(router, 3, stored(range(200, 264)))
    for i in range(12):
        route(router, str(i), [*PREFIX, i])
    assert serve(router, list(range(200, 264))) == 3


@pytest.mark.parametrize(("pull_cost", "lead", "kv_source"), [(2, 9, None), (0.8, 8, 2), (0.5, 5, 2), (0.01, 5, 2)])
def test_a_prefix_is_pulled_when_that_is_cheaper_and_so_spreads_sooner(router, pull_cost, lead, kv_source):
    set_pull_cost(router, pull_cost)
    report(router, 2, stored(PREFIX))
    assert [route(router, str(i), PREFIX) for i in range(lead + 1)] == [2] * lead + [0]
    assert [router.kv_source(str(i)) for i in range(lead + 1)] == [None] * lead + [kv_source]


def test_what_is_short_or_only_pending_is_not_pulled(router):
    set_pull_cost(router, 0.1)
    report(router, 2, stored(PREFIX[:4]))
    assert len({route(router, str(i), PREFIX) for i in range(40)}) == 4
    assert not any(router.kv_source(str(i)) is not None for i in range(40))


def test_only_long_new_prompts_go_to_a_prefill_worker_while_another_lives():
    router = Router("cache-aware", 4, CacheMap(KvCacheConfig(), b"", [FULL]), prefill_min_tokens=512)
    router.add_rank(0, prefill_only=True)
    report(router, 3, stored(PREFIX[:60]))
    assert [serve(router, blocks) for blocks in (range(16), range(15), PREFIX)] == [0, 1, 3]
    assert router.route("handed on", prompt(range(16)), has_kv_source=True) == 2
    for rank in (1, 2, 3):
        router.remove_rank(rank)
    assert serve(router, [1]) == 0


def test_a_restarted_ranks_blocks_leave_the_index(router):
    report(router, 2, stored(PREFIX))
    report(router, 2, Created([10]))
    assert len(router.map) == 0


@pytest.mark.parametrize(("policy", "expected"), [("round-robin", [1, 2, 0, 1]), ("least-loaded", [1, 2, 1, 2])])
def test_the_other_policies_ignore_the_cache(policy, expected):
    router = make_router(policy, 3)
    report(router, 2, stored(PREFIX))
    route(router, "long", [1])
    assert [serve(router, PREFIX) for _ in range(4)] == expected
