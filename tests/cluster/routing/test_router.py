from collections import Counter

import pytest

from shoal.cache.events import Created, Event, EventBatch, Removed, Stored, StoredBlock, Updated
from shoal.cache.specs import FullAttention, SlidingWindow
from shoal.cluster.messages import Gathered
from shoal.cluster.routing.cache_map import CacheMap, Prompt
from shoal.cluster.routing.event_buffer import EventBuffer
from shoal.cluster.routing.router import Router
from shoal.config import KvCacheConfig
from tests.cache.rig import NAMESPACE, WINDOW, Rig

FULL = FullAttention(4096)
PREFIX = list(range(100, 164))  # 64 blocks of 32 tokens


def stored(blocks, level=0):
    return Stored(None, [StoredBlock(block, b"", level, 35) for block in blocks])


def make_router(policy, ranks, kinds=(FULL,), **config):
    return Router(policy, ranks, CacheMap(KvCacheConfig(**config), b"", kinds))


def tell(router, rank, change, kind=FULL):
    router.map.apply(rank, Event.of(0, kind.window_size, change))


def prompt(blocks):
    return Prompt(32 * len(blocks) + 5, blocks, None)


def route(router, name, blocks):
    return router.route(name, prompt(blocks))


def serve(router, blocks):
    rank = route(router, "passing", blocks)
    router.ended("passing")
    return rank


@pytest.fixture
def router():
    return make_router("cache-aware", 4)


def test_with_nothing_to_choose_by_the_least_recently_used_wins(router):
    assert [serve(router, [i]) for i in range(6)] == [0, 1, 2, 3, 0, 1]


def test_the_longest_overlap_wins_and_the_host_counts_for_three_quarters(router):
    tell(router, 1, stored(PREFIX[:47]))
    tell(router, 2, stored(PREFIX, level=1))
    assert serve(router, PREFIX) == 2
    tell(router, 1, stored(PREFIX[47:49]))
    assert serve(router, PREFIX) == 1
    for block in PREFIX[:8]:
        tell(router, 2, Updated(block, (1, 0), (35, 35)))
    assert serve(router, PREFIX) == 2


def test_blocks_after_a_missing_one_do_not_count(router):
    tell(router, 1, stored(PREFIX[:10]))
    tell(router, 2, stored(PREFIX))
    tell(router, 2, Removed([PREFIX[5]]))
    assert serve(router, PREFIX) == 1


def test_a_window_needs_only_its_sinks_and_its_latest_blocks_but_every_group_must_agree():
    window = SlidingWindow.of(5 * 32, 4, 32, 32)
    alone, both = make_router("cache-aware", 3, [window]), make_router("cache-aware", 3, [FULL, window])
    held = [PREFIX[:1] + PREFIX[10:15] + PREFIX[55:60], PREFIX[:1] + PREFIX[56:60], PREFIX[1:]]
    for router in (alone, both):
        for rank, blocks in enumerate(held):
            tell(router, rank, stored(blocks), window)
    assert alone.map.overlaps(prompt(PREFIX))[::2] == [60, 1, 0]
    tell(both, 0, stored(PREFIX[:40]))
    assert both.map.overlaps(prompt(PREFIX))[::2] == [15, 0, 0]


def test_the_longest_common_run_counts_where_runs_can_be_moved():
    text = list(range(2000))
    rig, chosen = Rig(64, size=32, cache_reuse=64), {}
    rig.run(text)
    events = rig.cache.log.take().events
    for name, shortest, salt in (("on", 64, None), ("off", 0, None), ("salted", 64, "A"), ("too short", 1600, None)):
        router = make_router("cache-aware", 4, [FullAttention(WINDOW)], cache_reuse=shortest)
        for event in events:
            router.map.apply(2, event)
        router.map.namespace = NAMESPACE
        chosen[name] = router.route(name, router.map.prompt(text[:10] + text[501:], salt))
    assert chosen == {"on": 2, "off": 0, "salted": 0, "too short": 0}


def test_one_copy_going_leaves_the_other(router):
    for rank in (1, 3):
        tell(router, rank, stored(PREFIX))
    tell(router, 1, Removed(PREFIX))
    assert [serve(router, PREFIX) for _ in range(3)] == [3, 3, 3]


def test_a_request_in_flight_counts_as_cached_until_its_rank_reports(router):
    assert route(router, "first", PREFIX) == route(router, "second", [*PREFIX, 1]) == 0
    for name in ("first", "second"):
        router.prefilled(name, 0)
        router.ended(name)
    assert router.map.overlaps(prompt(PREFIX)) == [0] * 8
    assert (router.loads[0].predicted_cached_tokens, router.loads[0].actual_cached_tokens) == (2048, 0)
    assert (router.loads[0].requests, router.loads[0].queued_tokens) == (0, 0)


def test_a_burst_on_a_hot_prefix_spreads_before_any_report(router):
    tell(router, 2, stored(PREFIX))
    ranks = [route(router, str(i), [*PREFIX, i]) for i in range(80)]
    assert ranks[:3] == [2, 2, 2]
    assert len(Counter(ranks)) == 4
    assert max(Counter(ranks).values()) <= 25


def test_one_hot_rank_does_not_turn_affinity_off_elsewhere(router):
    tell(router, 0, stored(PREFIX))
    tell(router, 3, stored(range(200, 264)))
    for i in range(12):
        route(router, str(i), [*PREFIX, i])
    assert serve(router, list(range(200, 264))) == 3


@pytest.mark.parametrize(("pull_cost", "lead", "holder"), [(2, 9, None), (0.8, 8, 2), (0.5, 5, 2), (0.01, 5, 2)])
def test_a_prefix_is_pulled_when_that_is_cheaper_and_so_spreads_sooner(router, pull_cost, lead, holder):
    router.pull_cost = pull_cost
    tell(router, 2, stored(PREFIX))
    assert [route(router, str(i), PREFIX) for i in range(lead + 1)] == [2] * lead + [0]
    assert [router.holder(str(i)) for i in range(lead + 1)] == [None] * lead + [holder]


def test_what_is_short_or_only_promised_is_not_pulled(router):
    router.pull_cost = 0.1
    tell(router, 2, stored(PREFIX[:4]))
    assert len({route(router, str(i), PREFIX) for i in range(40)}) == 4
    assert not any(router.holder(str(i)) is not None for i in range(40))


def test_only_long_new_prompts_go_to_a_prefill_worker_while_another_lives(router):
    router.welcome(0, prefills=True)
    router.prefill_min_tokens = 512
    tell(router, 3, stored(PREFIX[:60]))
    assert [serve(router, blocks) for blocks in (range(16), range(15), PREFIX)] == [0, 1, 3]
    assert router.route("handed on", prompt(range(16)), has_kv_source=True) == 2
    for rank in (1, 2, 3):
        router.lose(rank)
    assert serve(router, [1]) == 0


def test_a_restarted_ranks_entries_go(router):
    tell(router, 2, stored(PREFIX))
    tell(router, 2, Created([10]))
    assert len(router.map) == 0


@pytest.mark.parametrize(("policy", "expected"), [("round-robin", [1, 2, 0, 1]), ("least-loaded", [1, 2, 1, 2])])
def test_the_other_policies_ignore_the_cache(policy, expected):
    router = make_router(policy, 3)
    tell(router, 2, stored(PREFIX))
    route(router, "long", [1])
    assert [serve(router, PREFIX) for _ in range(4)] == expected


def test_the_buffer_serves_many_readers_and_tells_one_that_fell_behind():
    buffer = EventBuffer(3)
    cursor = buffer.read(None).cursor
    for number in range(3):
        buffer.append(Gathered(number, 0, 0, EventBatch()))
    assert buffer.read(cursor) == buffer.read(cursor)
    assert [entry.batch for entry in buffer.read(cursor + 1).entries] == [1, 2]
    buffer.append(Gathered(3, 0, 0, EventBatch()))
    assert (buffer.read(cursor).skipped, buffer.read(cursor + 1).skipped) == (True, False)
