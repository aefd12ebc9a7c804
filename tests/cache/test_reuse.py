"""Hashes, hits, partial hits and the stats."""

import os
import subprocess
import sys
from array import array

import pytest

from shoal.cache.hashing import HashChain, digest, hash_block
from shoal.cache.specs import FullAttention, SlidingWindow, prefix_hits
from tests.cache.fake_runner import NAMESPACE, undisturbed
from tests.cache.rig import WINDOW, Rig, span


@pytest.mark.parametrize(("prompt_length", "generated", "reused"), [(9, 0, 8), (9, 1, 9), (5, 0, 4), (9, 2, 10)])
def test_all_but_the_last_token_can_be_reused(prompt_length, generated, reused):
    rig = Rig()
    first = rig.run(span(0, 9), 2)
    assert rig.run(span(0, prompt_length) + first.tokens[:generated]).cached == reused


@pytest.mark.parametrize(("partial", "reused"), [(True, 7), (False, 4)])
def test_a_prompt_of_whole_blocks_leaves_something_to_compute(partial, reused):
    rig = Rig(enable_partial_reuse=partial)
    rig.run(span(0, 8))
    again = rig.run(span(0, 8))
    assert again.cached == reused and rig.runner.computed[again.request.id] == 8 - reused


def test_only_the_same_salt_shares():
    rig = Rig()
    assert [rig.run(span(0, 9), cache_salt=salt).cached for salt in (None, "A", "A", "B", None)] == [0, 0, 8, 0, 8]


def test_a_salt_holds_for_part_of_a_block_and_on_the_host():
    rig = Rig(4, 16)
    rig.run(span(0, 9), cache_salt="A")
    rig.run(span(50, 15))
    assert [block.on_device for block in rig.blocks(span(0, 9), "A")] == [False, False]
    assert [rig.run(span(0, 3), cache_salt=salt).cached for salt in (None, "B", "A")] == [0, 0, 2]
    assert rig.run(span(0, 9), cache_salt="A").cached == 8


def test_blocks_of_other_weights_are_not_served():
    rig = Rig()
    rig.run(span(0, 9))
    chains = [HashChain(namespace, None, array("i", span(0, 9)), 4) for namespace in (NAMESPACE, b"other weights")]
    assert [rig.cache.match_prefix(chain, 8).num_tokens for chain in chains] == [8, 0]


def test_hashed_fields_cannot_run_together():
    assert digest(b"ab", b"c") != digest(b"a", b"bc")
    assert HashChain(b"ab", "c", array("i"), 4).root_hash != HashChain(b"a", "bc", array("i"), 4).root_hash
    assert hash_block(digest(), b"tokens") == digest(digest(), b"tokens")


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_hashes_are_the_same_in_another_process(hash_seed):
    code = (
        "from array import array; from shoal.cache.hashing import HashChain;"
        "print(*(key.hex() for key in HashChain(b'weights', 'salt', array('i', range(9)), 4).hashes()))"
    )
    theirs = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": hash_seed})
    ours = HashChain(b"weights", "salt", array("i", range(9)), 4).hashes()
    assert len(ours) == 2 and theirs.decode().split() == [key.hex() for key in ours]


def test_a_hit_is_an_intersection_of_the_groups():
    specs = [FullAttention(64), SlidingWindow.of(5, 0, 4, 4)]
    present = [{0, 1, 2}, {0, 4}]  # alone, they could continue after 3 blocks and after 5
    assert list(prefix_hits(specs, lambda group, block: block in present[group], range(5, 0, -1))) == [1]


def test_with_reuse_off_nothing_is_kept():
    rig = Rig(enable_block_reuse=False)
    assert [rig.run(span(0, 9)).cached for _ in range(2)] == [0, 0]
    assert rig.stat("cached_num_blocks") == 0


def test_prompt_logprobs_are_computed_at_cached_positions_too():
    rig = Rig(budget=5)
    rig.run(span(0, 13))
    scored = rig.run(span(0, 13), 0, prompt_logprobs=0)
    assert scored.cached == 0 and [logprob.token_id for logprob in scored.prompt_logprobs] == span(1, 12)
    assert rig.run(span(0, 13)).cached == 12


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_an_aborted_prefill_commits_only_what_was_written(steps_in_flight):
    rig = Rig(budget=6, steps_in_flight=steps_in_flight)
    answer = rig.add(span(0, 30))
    rig.step(steps_in_flight)
    rig.abort(answer)
    rig.drain()
    assert rig.run(span(0, 30)).cached == 6


def test_a_partly_matched_block_is_copied_and_stays():
    rig = Rig()
    rig.run(span(0, 9))
    assert rig.run([*span(0, 6), 50, 51]).cached == 6
    assert len(rig.runner.steps[-1].copies) == 1 and rig.tiers(span(0, 9)) == "DD"


def test_without_copying_an_idle_leaf_is_taken_over():
    rig = Rig(copy_on_partial_reuse=False)
    rig.run(span(0, 8))
    assert rig.run([*span(0, 6), 50, 51]).cached == 6
    assert not rig.runner.steps[-1].copies and rig.tiers(span(0, 8)) == "D"


@pytest.mark.parametrize(("copy", "reused"), [(True, 6), (False, 4)])
@pytest.mark.parametrize("busy", [False, True])
def test_a_block_that_is_busy_or_has_children_can_only_be_copied(busy, copy, reused):
    rig = Rig(copy_on_partial_reuse=copy)
    rig.add(span(0, 9), 4 if busy else 1)
    rig.step()
    assert bool(rig.open) == busy
    assert rig.run([*span(0, 6), 50, 51]).cached == reused and rig.tiers(span(0, 9)) == "DD"


def test_a_copy_is_admitted_only_when_it_fits_beside_its_original():
    rig = Rig(4)
    rig.run(span(0, 4))
    rig.add(span(50, 9), 4)  # which leaves one block, and the original is in it
    rig.step()
    assert rig.run([0, 1, 9]).cached == 2 and rig.scheduler.queues.num_preemptions == 0


def test_a_copy_from_the_host_may_go_on_to_fill_the_pool():
    rig = Rig(3, 8)
    rig.run(span(0, 4))
    rig.run(span(50, 11))
    assert rig.tiers(span(0, 4)) == "H"
    assert rig.run([0, 1, *span(20, 9)]).cached == 2 and rig.scheduler.queues.num_preemptions == 0


def test_blocks_computed_twice_are_kept_once():
    rig = Rig()
    twins = [rig.add([1, 2], 12) for _ in range(2)]
    rig.step(11)
    assert [rig.runner.computed[twin.request.id] for twin in twins] == [12, 12]
    assert rig.stat("used_num_blocks") == 3
    rig.drain()
    assert twins[0].tokens == twins[1].tokens == undisturbed(twins[0].request)[0]


def test_the_stats():
    rig = Rig(16, 5)
    rig.run(span(0, 12))
    rig.add([*span(0, 8), *span(50, 7)], 2)
    rig.step()
    assert rig.cache.stats() == {
        "max_num_blocks": 16,
        "free_num_blocks": 12,  # one of which is cached
        "used_num_blocks": 4,
        "cached_num_blocks": 4,
        "host_max_num_blocks": 5,
        "host_used_num_blocks": 0,
        "tokens_per_block": 4,
        "alloc_total_blocks": 7,
        "alloc_new_blocks": 5,
        "reused_blocks": 2,
        "missed_blocks": 5,
        "offloaded_blocks": 0,
        "onboarded_blocks": 0,
        "failed_transfers": 0,
        "snapshot_missed_tokens": 0,
        "moved_tokens": 0,
        "cache_hit_rate": 2 / 7,
        "num_free_blocks_per_window_size": {str(WINDOW): 12},
    }
    rig.drain()
    assert (rig.stat("free_num_blocks"), rig.stat("cached_num_blocks")) == (16, 5)
