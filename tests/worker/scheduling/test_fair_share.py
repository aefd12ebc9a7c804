"""One request with many choices does not keep others off a worker."""

import pytest

from tests.cache.rig import Rig, span


def add_group(rig, group, size, max_tokens, **params):
    answers = [rig.add(span(10 * group, 3), max_tokens, seed=seed, **params) for seed in range(size)]
    for answer in answers:
        rig.abort(answer)
        answer.request.parent_id = str(group)
    for answer in answers:
        rig.resume(answer)
    return answers


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_a_group_fills_the_worker_until_another_request_comes(steps_in_flight):
    rig = Rig(256, max_num_seqs=4, steps_in_flight=steps_in_flight)
    group = add_group(rig, 1, 12, 20)
    rig.step(4)
    assert len(rig.scheduler.queues.running) == 4
    small = rig.add(span(50, 3), 3)
    rig.drain()
    assert rig.scheduler.queues.num_preemptions == 1
    assert small.steps[-1] < min(answer.steps[-1] for answer in group)
    assert all(len(answer.tokens) == 20 for answer in group) and not rig.scheduler._fair_share._groups


def test_a_group_keeps_its_share_under_endless_other_requests():
    rig = Rig(256, max_num_seqs=4)
    group = add_group(rig, 1, 8, 3)
    for step in range(60):
        if len(rig.scheduler.queues.waiting) < 10:
            rig.add(span(50 + step, 2), 6)
        rig.step()
    assert all(answer.finish_reason for answer in group) and rig.scheduler.queues.waiting


def test_a_request_waits_for_one_round_of_two_groups_and_not_for_all_their_choices():
    rig = Rig(256, max_num_seqs=4)
    groups = add_group(rig, 1, 8, 5) + add_group(rig, 2, 8, 5)
    small = rig.add(span(50, 3), 1)
    rig.drain()
    assert sum(answer.steps[-1] < small.steps[0] for answer in groups) == 4


def test_a_better_priority_still_comes_first():
    rig = Rig(256, max_num_seqs=4)
    group = add_group(rig, 1, 8, 5, priority=-1)
    small = rig.add(span(50, 3), 1)
    rig.drain()
    assert small.steps[0] > max(answer.steps[0] for answer in group)
