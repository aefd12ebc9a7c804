"""Offload and onboard, with copies that are slow or fail."""

import pytest

from shoal.cache.pool import DEVICE, HOST
from tests.cache.rig import Rig, keep, span

A = span(100, 8)


def flush(rig):
    """Push everything off the device, with blocks that are not worth offloading."""
    rig.run(span(1000 * (rig.steps + 1), 4 * rig.stat("max_num_blocks")), 0, **keep(0))


def test_blocks_go_to_the_host_and_come_back():
    rig = Rig(4, 8)
    rig.run(A)
    flush(rig)
    assert rig.tiers(A) == "HH"
    again = rig.run([*A, 0])
    assert again.cached == 8 and rig.runner.computed[again.request.id] == 1 and rig.tiers(A) == "DD"
    assert (rig.stat("offloaded_blocks"), rig.stat("onboarded_blocks")) == (2, 2)


def test_without_a_host_pool_nothing_is_copied():
    rig = Rig(4)
    rig.run(A)
    flush(rig)
    assert rig.tiers(A) == "" and not any(step.transfers for step in rig.runner.steps)


@pytest.mark.parametrize(
    ("config", "priority", "tiers"),
    [({}, 29, ""), ({}, 30, "HH"), ({"secondary_offload_min_priority": 36}, 35, "")],
)
def test_a_block_below_the_least_priority_is_dropped(config, priority, tiers):
    rig = Rig(4, 8, **config)
    rig.run(A, **keep(priority))
    flush(rig)
    assert rig.tiers(A) == tiers


def test_a_block_that_is_on_the_host_is_not_copied_again():
    rig = Rig(4, 8)
    rig.run(A)
    flush(rig)
    rig.run([*A, 0])
    assert rig.tiers(A) == "DD"
    flush(rig)
    assert rig.tiers(A) == "HH" and rig.stat("offloaded_blocks") == 3  # the third holds the added token


def test_a_full_host_gives_up_no_block_for_one_of_lower_priority():
    rig = Rig(4, 2)
    for prompt, priority, tiers in [(A, 60, "HH"), (span(200, 8), 59, "HH"), (span(300, 8), 60, "")]:
        rig.run(prompt, **keep(priority))
        flush(rig)
        assert rig.tiers(A) == tiers


def test_a_host_too_small_for_a_sequence_keeps_its_head():
    rig = Rig(6, 2)
    rig.run(span(0, 24), 0)
    flush(rig)
    assert rig.tiers(span(0, 24)) == "HH"


def test_a_block_may_take_its_own_childs_place_on_the_host():
    rig = Rig(2, 1)
    rig.run(A, 0)
    rig.run(span(200, 4), **keep(100))
    assert rig.tiers(A) == "DH"
    rig.run(span(300, 4))
    assert rig.tiers(A) == "H" and rig.run(A[:5]).cached == 4


def test_a_block_id_is_not_reallocated_while_it_is_being_copied_out():
    rig = Rig(2, 8)
    rig.run(A, 0)
    rig.runner.fate = lambda transfer: None
    newcomer = rig.add(span(200, 7))
    rig.step(5)
    assert rig.core.is_stalled and rig.cache.is_transferring and not rig.runner.computed[newcomer.request.id]
    rig.runner.fate = lambda transfer: True
    rig.drain()
    assert rig.tiers(A) == "HH" and rig.run(A[:5]).cached == 4


def test_a_request_that_waits_for_its_blocks_stalls_no_other():
    rig = Rig(16, 16)
    rig.run(A)
    flush(rig)
    rig.runner.fate = lambda transfer: transfer.destination == HOST or None
    earlier, waiter, later = rig.add(span(200, 5), 6), rig.add([*A, *span(0, 8)]), rig.add(span(300, 5), 6)
    start = rig.steps
    rig.step(8)
    assert earlier.steps == later.steps == span(start + 1, 6) and not waiter.steps
    rig.runner.fate = lambda transfer: True
    rig.drain()
    assert waiter.cached == 8


@pytest.mark.parametrize("failing", [HOST, DEVICE])
def test_a_failed_copy_is_a_miss(failing):
    rig = Rig(4, 8)
    rig.runner.fate = lambda transfer: transfer.destination != failing
    rig.run(A)
    flush(rig)
    assert rig.tiers(A) == ("" if failing == HOST else "HH")
    assert rig.run([*A, 0]).cached == 0 and rig.stat("failed_transfers") > 0


def test_a_failed_onboarding_is_recomputed_in_the_step_that_learns_of_it():
    rig = Rig(4, 8)
    rig.run(A)
    flush(rig)
    rig.runner.fate = lambda transfer: False
    answer = rig.add([*A, 0])
    rig.step(2)
    assert rig.stat("failed_transfers") == 1 and answer.finish_reason == "length"


def test_an_abort_during_onboarding_leaks_nothing():
    rig = Rig(4, 8)
    rig.run(A)
    flush(rig)
    answer = rig.add([*A, 0])
    rig.step()
    assert [block.copying_to for block in rig.blocks(A)] == [DEVICE, DEVICE]
    rig.abort(answer)
    rig.drain()
    assert rig.tiers(A) == "DD"


@pytest.mark.parametrize(("host", "recomputed"), [(16, 0), (0, 14)])
def test_a_preempted_request_comes_back_from_the_host(host, recomputed):
    rig = Rig(6, host)
    victim = rig.add(span(0, 10), 10)
    rig.step(5)
    rig.run(span(100, 23), priority=-1)
    assert rig.scheduler.queues.num_preemptions == 1 and rig.stat("onboarded_blocks") == (4 if host else 0)
    assert rig.runner.computed[victim.request.id] == 19 + recomputed
