"""Eviction by the router's hints, within retention priorities."""

import pytest

from shoal.request import EvictionHint
from tests.cache.rig import Rig, keep, span

LIFETIMES = (1.0, 8.0, 8.0, 8.0)
NEW, SEEN = EvictionHint((0, 0, 0), LIFETIMES), EvictionHint((8, 0, 0), LIFETIMES)


def run(rig, prompt, hint, **params):
    rig.eviction_hint = hint
    return rig.run(prompt, **params).cached


def survivors(hint, later_prompts, later_hint=NEW, **later_params):
    """The tokens of a first prompt of two full blocks that are cached after others, in a pool of eight blocks."""
    rig = Rig(8, enable_partial_reuse=False)
    run(rig, span(0, 9), hint)
    for number in range(1, later_prompts + 1):
        run(rig, span(10 * number, 9), later_hint, **later_params)
    return run(rig, span(0, 9), later_hint)


def test_a_block_that_earlier_prompts_had_outlives_newer_ones_but_not_for_ever():
    assert (survivors(NEW, 5), survivors(SEEN, 5), survivors(SEEN, 20)) == (0, 8, 0)


@pytest.mark.parametrize("later", [{"later_hint": None}, keep(36)])
def test_it_goes_first_once_the_hints_stop_or_if_the_others_have_a_higher_priority(later):
    assert survivors(SEEN, 5, **later) == 0
