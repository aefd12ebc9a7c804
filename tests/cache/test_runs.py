"""Runs of cached tokens that are reused at other positions."""

from array import array

import pytest

from shoal.cache import runs
from shoal.cache.hashing import HashChain
from tests.cache.fake_runner import NAMESPACE
from tests.cache.rig import Rig, span

SYSTEM, OLDEST, REST = span(0, 10), span(100, 23), span(200, 41)
SHORTENED = [*SYSTEM, *REST, 7]


def warm(shortest=8, blocks=64, host=0, **params):
    rig = Rig(blocks, host, cache_reuse=shortest)
    rig.run(SYSTEM + OLDEST + REST, **params)
    return rig


def test_a_run_after_the_prefix_is_moved_and_reported():
    rig = warm()
    answer = rig.run(SHORTENED, 3)
    assert (answer.cached, answer.moved, rig.stat("moved_tokens")) == (10, 41, 41)
    assert rig.runner.computed[answer.request.id] == 3


@pytest.mark.parametrize(("shortest", "moved"), [(0, 0), (41, 41), (42, 0)])
def test_it_is_off_by_default_and_shorter_runs_are_computed(shortest, moved):
    assert warm(shortest).run(SHORTENED).moved == moved


def test_several_runs_in_any_order_with_new_text_between():
    assert warm().run([*SYSTEM, 7, *REST, 7, 7, *OLDEST, 7]).moved == 41 + 23


def test_runs_stay_within_a_salt():
    rig = warm(cache_salt="A")
    assert [rig.run(SHORTENED, cache_salt=salt).moved for salt in (None, "B", "A")] == [0, 0, 41]


def test_what_follows_a_move_never_feeds_an_exact_hit():
    rig = warm()
    first = rig.run([*SHORTENED, *span(300, 20)], 9)
    again = rig.run([*SHORTENED, *span(300, 20), *first.tokens])
    assert again.cached == 10 and again.moved > 41  # its blocks serve again, but only as moved ones
    assert len(rig.blocks(SHORTENED)) == 2


def test_prompt_logprobs_are_computed_in_full():
    assert warm().run(SHORTENED, prompt_logprobs=0).moved == 0


def test_a_run_comes_back_from_the_host():
    rig = warm(blocks=36, host=64)
    rig.run(span(1000, 140))
    assert set(rig.tiers(SYSTEM + OLDEST + REST)) == {"H"}
    assert rig.run(SHORTENED).moved == 41


def test_without_room_for_both_copies_it_is_computed():
    assert warm(blocks=20).run(SHORTENED).moved == 0


@pytest.mark.parametrize("period", [1, 7, 1 << 30])
def test_matching_is_near_linear_even_on_text_that_repeats(monkeypatch, period):
    comparisons = []
    compare = runs.common_prefix_length
    monkeypatch.setattr(
        runs, "common_prefix_length", lambda a, b: comparisons.append(min(len(a), len(b))) or compare(a, b)
    )

    def work(length):
        rig = Rig(length, size=16, budget=length, cache_reuse=32)
        text = [position % period for position in range(length)]
        rig.run(text)
        broken = [1 << 20 if position % 50 == 0 else token for position, token in enumerate(text)]
        comparisons.clear()
        found = rig.cache._run_finder.find(HashChain(NAMESPACE, None, array("i", broken), 16), 0, length)
        assert sum(run.end - run.start for run in found) > 0.8 * length
        return sum(comparisons) + len(comparisons)

    assert work(4000) < 5 * work(1000)
