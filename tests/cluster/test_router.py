from collections import Counter

import pytest

from shoal.cache.events import Created, EventBatch, Removed, Stored, StoredBlock, Updated
from shoal.cluster.event_buffer import EventBuffer
from shoal.cluster.messages import Gathered
from shoal.cluster.router import Router

PREFIX = list(range(100, 164))  # 64 blocks of 32 tokens


def stored(blocks, level=0):
    return Stored(None, [StoredBlock(block, b"", level, 35) for block in blocks])


def route(router, name, blocks):
    return router.route(name, 32 * len(blocks) + 5, blocks)


def serve(router, blocks):
    rank = route(router, "passing", blocks)
    router.ended("passing")
    return rank


@pytest.fixture
def router():
    return Router("cache-aware", 4, 32)


def test_with_nothing_to_choose_by_the_least_recently_used_wins(router):
    assert [serve(router, [i]) for i in range(6)] == [0, 1, 2, 3, 0, 1]


def test_the_longest_overlap_wins_and_the_host_counts_for_three_quarters(router):
    router.index.apply(1, stored(PREFIX[:47]))
    router.index.apply(2, stored(PREFIX, level=1))
    assert serve(router, PREFIX) == 2
    router.index.apply(1, stored(PREFIX[47:49]))
    assert serve(router, PREFIX) == 1
    for block in PREFIX[:8]:
        router.index.apply(2, Updated(block, (1, 0), (35, 35)))
    assert serve(router, PREFIX) == 2


def test_blocks_after_a_missing_one_do_not_count(router):
    router.index.apply(1, stored(PREFIX[:10]))
    router.index.apply(2, stored(PREFIX))
    router.index.apply(2, Removed([PREFIX[5]]))
    assert serve(router, PREFIX) == 1


def test_one_copy_going_leaves_the_other(router):
    for rank in (1, 3):
        router.index.apply(rank, stored(PREFIX))
    router.index.apply(1, Removed(PREFIX))
    assert [serve(router, PREFIX) for _ in range(3)] == [3, 3, 3]


def test_a_request_in_flight_counts_as_cached_until_its_rank_reports(router):
    assert route(router, "first", PREFIX) == route(router, "second", [*PREFIX, 1]) == 0
    for name in ("first", "second"):
        router.prefilled(name, 0)
        router.ended(name)
    assert router.index.overlaps(PREFIX) == [0] * 8
    assert (router.loads[0].predicted_cached_tokens, router.loads[0].actual_cached_tokens) == (2048, 0)
    assert (router.loads[0].requests, router.loads[0].queued_tokens) == (0, 0)


def test_a_burst_on_a_hot_prefix_spreads_before_any_report(router):
    router.index.apply(2, stored(PREFIX))
    ranks = [route(router, str(i), [*PREFIX, i]) for i in range(80)]
    assert ranks[:3] == [2, 2, 2]
    assert len(Counter(ranks)) == 4
    assert max(Counter(ranks).values()) <= 25


def test_one_hot_rank_does_not_turn_affinity_off_elsewhere(router):
    router.index.apply(0, stored(PREFIX))
    router.index.apply(3, stored(range(200, 264)))
    for i in range(12):
        route(router, str(i), [*PREFIX, i])
    assert serve(router, list(range(200, 264))) == 3


def test_a_restarted_ranks_entries_go(router):
    router.index.apply(2, stored(PREFIX))
    router.index.apply(2, Created([10]))
    assert len(router.index) == 0


@pytest.mark.parametrize(("policy", "expected"), [("round-robin", [1, 2, 0, 1]), ("least-loaded", [1, 2, 1, 2])])
def test_the_other_policies_ignore_the_cache(policy, expected):
    router = Router(policy, 3, 32)
    router.index.apply(2, stored(PREFIX))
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
