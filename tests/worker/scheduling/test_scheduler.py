"""Order, preemption, the sharing of a step's budget, and requests that resume."""

import pytest

from tests.cache.fake_runner import undisturbed
from tests.cache.rig import Rig, span

with_and_without_overlap = pytest.mark.parametrize("steps_in_flight", [1, 2])


def large(steps_in_flight=1, **config):
    return Rig(
        **{"blocks": 1000, "size": 32, "max_num_seqs": 16, "budget": 512, "steps_in_flight": steps_in_flight} | config
    )


def sizes(rig):
    return [sum(chunk.end - chunk.start for chunk in step.scheduled) for step in rig.runner.steps]


@with_and_without_overlap
def test_requests_that_arrive_together_compute_their_prefix_once(steps_in_flight):
    rig = Rig(64, budget=16, steps_in_flight=steps_in_flight)
    answers = [rig.add([*span(0, 40), 100 + i]) for i in range(6)]
    rig.drain()
    assert rig.runner.computed.total() == 40 + 6 and [answer.cached for answer in answers] == [0] + [40] * 5


def test_a_cached_prefix_is_used_at_once_while_another_request_scores_it():
    rig = Rig(64, budget=8)
    rig.run(span(0, 100))
    rig.add(span(0, 100), prompt_logprobs=0)
    answer = rig.add(span(0, 101))
    rig.step()
    assert answer.cached == 100


def test_requests_run_by_priority_and_then_by_arrival():
    rig = Rig(max_num_seqs=1)
    answers = [rig.add(span(10 * i, 5), 2, priority=priority) for i, priority in enumerate([1, 0, 1, -5, 0])]
    rig.drain()
    assert sorted(range(5), key=lambda i: answers[i].steps) == [3, 1, 4, 0, 2]


@with_and_without_overlap
@pytest.mark.parametrize("limit", [{"max_num_seqs": 1}, {"blocks": 4}])
@pytest.mark.parametrize(("priority", "preemptions"), [(-1, 1), (0, 0)])
def test_only_a_better_priority_takes_a_running_requests_place(steps_in_flight, limit, priority, preemptions):
    rig = Rig(steps_in_flight=steps_in_flight, **limit)
    first = rig.add(span(0, 6), 8)
    rig.step(3)
    second = rig.run(span(50, 12), 2, priority=priority)
    assert rig.scheduler.queues.num_preemptions == preemptions
    assert (second.steps[-1] < first.steps[-1]) == bool(preemptions)


@with_and_without_overlap
def test_when_the_pool_fills_the_last_in_priority_is_preempted(steps_in_flight):
    rig = Rig(6, steps_in_flight=steps_in_flight)
    worse, better = rig.add(span(0, 4), 16, priority=1), rig.add(span(50, 4), 16)
    rig.drain()
    assert rig.scheduler.queues.num_preemptions == 1
    assert better.steps == span(steps_in_flight, 16) and worse.steps[-1] > better.steps[-1]


def test_a_preempted_requests_hit_on_itself_is_not_counted():
    rig = Rig(max_num_seqs=1)
    victim = rig.add(span(0, 9), 6)
    rig.step(2)
    rig.run(span(50, 3), priority=-1)
    assert rig.scheduler.queues.num_preemptions == 1 and rig.runner.computed[victim.request.id] == 14
    assert victim.cached == 0 and rig.stat("reused_blocks") == 0


@with_and_without_overlap
def test_a_short_prompt_does_not_wait_for_long_ones(steps_in_flight):
    rig = large(steps_in_flight)
    first, second = rig.add(span(0, 10_000)), rig.add(span(20_000, 10_000))
    rig.step(3)
    short = rig.add(span(50_000, 200))
    rig.step(steps_in_flight)
    assert short.finish_reason
    rig.drain()
    # Every step but the last was full, nothing was computed twice, and the long ones did not take turns.
    assert sizes(rig) == [512] * 39 + [20_200 - 512 * 39]
    assert (first.steps, second.steps) == ([19 + steps_in_flight], [39 + steps_in_flight])


def test_a_long_conversations_next_turn_counts_as_short():
    rig = large()
    rig.run(span(20_000, 12_000))
    rig.add(span(0, 10_000))
    turn = rig.add(span(20_000, 12_100))
    rig.step()
    assert turn.cached == 12_000


def test_a_short_prompt_hurries_the_prefill_whose_blocks_it_waits_for():
    rig = large()
    rig.add(span(0, 10_000))
    rig.add(span(20_000, 10_000))
    short = rig.add([*span(20_000, 64), *span(0, 20)])
    rig.step(2)
    assert short.cached == 64


@with_and_without_overlap
def test_a_flood_of_short_prompts_leaves_a_long_one_half_of_each_step(steps_in_flight):
    rig = large(steps_in_flight)
    long, shorts = rig.add(span(0, 10_000)), []
    for _ in range(39 + steps_in_flight):
        shorts += [rig.add(span(20_000 + 100 * (len(shorts) + i), 100)) for i in range(4)]
        rig.step()
    assert long.finish_reason and rig.scheduler.queues.waiting
    assert sum(bool(short.finish_reason) for short in shorts) >= 100


def test_a_prefill_of_worse_priority_takes_nothing_from_a_better_one():
    rig = large()
    long, short = rig.add(span(0, 2048)), rig.add(span(5000, 20), priority=1)
    rig.drain()
    assert (long.steps, short.steps) == ([4], [5])


@with_and_without_overlap
def test_a_prefill_stalls_no_stream(steps_in_flight):
    rig = large(steps_in_flight)
    stream = rig.add(span(0, 5), 15)
    rig.step()
    long = rig.run(span(100, 10_000), priority=-1)
    assert stream.steps == span(steps_in_flight, 15) and long.steps[0] > 15


def test_streams_that_fill_the_budget_do_not_stall_a_better_prefill():
    rig = Rig(64, budget=2)
    streams = [rig.add([i], 30) for i in range(2)]
    rig.step()
    urgent = rig.add(span(50, 4), priority=-1)
    rig.step(4)
    assert urgent.finish_reason and not any(stream.finish_reason for stream in streams)


@with_and_without_overlap
@pytest.mark.parametrize(("prompt_length", "max_tokens"), [(16, 0), (15, 1), (1, 15), (1, 0)])
def test_a_request_may_fill_the_pool_or_ask_for_nothing(steps_in_flight, prompt_length, max_tokens):
    answer = Rig(4, steps_in_flight=steps_in_flight).run(span(0, prompt_length), max_tokens)
    assert (len(answer.tokens), answer.finish_reason) == (max_tokens, "length")


@pytest.mark.parametrize(("elsewhere", "cached", "computed"), [(True, 0, 18), (False, 9, 6)])
def test_a_request_resumes_after_the_tokens_that_it_has(elsewhere, cached, computed):
    rig = Rig()
    answer = rig.add(span(0, 9), 10, prompt_logprobs=0, logprobs=0)
    rig.step(4)
    rig.abort(answer)
    assert len(answer.tokens) == 4
    rig = Rig() if elsewhere else rig
    rig.runner.computed.clear()
    rig.runner.steps.clear()
    rig.resume(answer)
    rig.drain()
    assert (len(answer.tokens), answer.cached, rig.runner.computed.total()) == (10, cached, computed)
    assert not any(chunk.scored for step in rig.runner.steps for chunk in step.scheduled)


@with_and_without_overlap
@pytest.mark.parametrize(("stop_ids", "reason"), [((), "length"), ((0,), "stop")])
def test_a_request_that_resumes_with_its_whole_answer_only_ends(steps_in_flight, stop_ids, reason):
    rig = Rig(steps_in_flight=steps_in_flight)
    answer = rig.run(span(0, 9), 50, stop_ids=stop_ids)
    rig.resume(answer)
    rig.drain()
    assert answer.finish_reason == reason and answer.tokens == undisturbed(answer.request)[0]
