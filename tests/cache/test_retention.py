"""Retention priorities, their durations, and the order of eviction."""

import pytest

from shoal.errors import RequestError
from shoal.request import KvCacheRetention, TokenRange
from tests.cache.rig import Rig, keep, span

A, B, C = span(100, 8), span(200, 8), span(300, 8)


def ranges(*spans, **decode):
    configs = [TokenRange(token_start=start, token_end=end, priority=priority) for start, end, priority in spans]
    return KvCacheRetention(token_range_retention_configs=configs, **decode)


def test_a_block_takes_the_range_that_holds_its_first_token():
    rig = Rig(size=64)
    rig.run(span(0, 256), kv_cache_retention=ranges((0, 65, 80), (65, 129, 30)))
    assert rig.priorities(span(0, 256)) == [80, 80, 30, 35]


def test_ranges_are_half_open_and_decoded_blocks_have_their_own_priority():
    rig = Rig()
    retention = ranges((0, 4, 80), (8, None, 60), decode_retention_priority=10, decode_duration_ms=1000)
    answer = rig.run(span(0, 14), 7, kv_cache_retention=retention)
    assert rig.priorities(span(0, 14) + answer.tokens) == [80, 35, 60, 60, 10]
    rig.now = 1
    rig.step()
    assert rig.priorities(span(0, 14) + answer.tokens) == [80, 35, 60, 60, 35]


@pytest.mark.parametrize(
    "spans", [[(0, 5, 1), (4, 8, 1)], [(9, 12, 1), (0, None, 1)], [(0, 4, 101)], [(0, 4, -1)], [(4, 4, 1)]]
)
def test_overlaps_and_priorities_out_of_range_are_refused(spans):
    with pytest.raises(RequestError):
        ranges(*spans)


def test_a_reused_block_keeps_its_priority_unless_the_request_sets_one():
    rig = Rig()
    rig.run(A, **keep(80))
    assert rig.run([*A, 0]).cached == 8 and rig.priorities(A) == [80, 80]
    assert rig.run([*A, 0], kv_cache_retention=ranges((4, None, 5))).cached == 8 and rig.priorities(A) == [80, 5]


def test_a_short_block_keeps_its_priority_when_the_next_turn_fills_it():
    rig = Rig()
    rig.run(A[:2], **keep(80))
    assert rig.run(A).cached == 2 and rig.priorities(A) == [80, 35]


def test_a_duration_runs_from_the_last_release():
    rig = Rig()

    def priorities_at(seconds):
        rig.now = seconds
        rig.step()
        return rig.priorities(A)

    rig.add(A, 5, **keep(80, duration_ms=2000))
    assert priorities_at(0) == priorities_at(10) == [80, 80]
    rig.drain()
    assert priorities_at(11) == [80, 80]
    rig.run([*A, 9])
    assert priorities_at(12.999) == [80, 80]
    assert priorities_at(13) == [35, 35]


def test_the_least_recently_used_goes_first_and_tails_before_heads():
    rig = Rig(7)
    for prompt in (A, B, C, A):
        rig.run(prompt)
    rig.run(span(400, 8))
    assert [rig.tiers(prompt) for prompt in (A, B, C)] == ["DD", "D", "DD"]
    rig.run(span(500, 8))
    assert [rig.tiers(prompt) for prompt in (A, B, C)] == ["DD", "", "D"]


def test_the_lowest_priority_goes_first_however_recent():
    rig = Rig(6)
    rig.run(A, **keep(36))
    rig.run(B)
    rig.run(C, **keep(34))
    rig.run(span(400, 12))
    assert [rig.tiers(prompt) for prompt in (A, B, C)] == ["DD", "D", ""]


def test_an_expired_priority_protects_no_longer():
    rig = Rig(4)
    rig.run(A, **keep(90, duration_ms=5))
    rig.run(B, **keep(40))
    rig.now = 1
    rig.run(C)
    assert [rig.tiers(prompt) for prompt in (A, B)] == ["", "DD"]


def test_a_head_stays_for_as_long_as_a_tail_of_higher_priority_needs_it():
    rig = Rig(4)
    rig.run(A, kv_cache_retention=ranges((0, 4, 0), (4, 8, 90)))
    rig.run(B)
    rig.run(C)
    assert [rig.tiers(prompt) for prompt in (A, B)] == ["DD", ""]
