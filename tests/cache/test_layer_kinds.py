"""Windows, linear state and encoders' inputs, on the fake runner, which checks every read."""

import pytest

from shoal.cache.group import GroupPlan
from shoal.cache.specs import CrossAttention, FullAttention, Recurrent, SlidingWindow
from tests.cache.rig import WINDOW, Rig, span


def held(rig):
    return [group.num_referenced for group in rig.cache.groups]


def windowed(window, sinks=0, *, blocks=64, budget=8, beside=(), **settings):
    spec = SlidingWindow.of(window, sinks, 4, budget * settings.get("steps_in_flight", 1))
    return Rig(plans=[*beside, GroupPlan(spec, blocks, 0)], budget=budget, **settings)


def hybrid(size=32, *, states=12, host=0, budget=512, **settings):
    plans = [GroupPlan(FullAttention(WINDOW), 16_384 // size, 0), GroupPlan(Recurrent(), states, host)]
    return Rig(size=size, plans=plans, budget=budget, **settings)


def with_encoder(inputs=8, host=0, **settings):
    return Rig(plans=[GroupPlan(FullAttention(WINDOW), 16, 0), GroupPlan(CrossAttention(), inputs, host)], **settings)


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_a_windows_memory_stays_flat_while_full_attentions_grows(steps_in_flight):
    rig = windowed(10, sinks=3, beside=[GroupPlan(FullAttention(WINDOW), 128, 0)], steps_in_flight=steps_in_flight)
    rig.add(span(0, 100), 300)
    seen = []
    while not rig.core.is_idle:
        rig.step()
        seen.append(held(rig))
    full, window = zip(*seen, strict=True)
    assert max(full) == 100
    assert max(window) <= rig.cache.groups[1].spec.max_blocks <= 9
    assert set(window[-200:-3]) <= {4, 5, 6}  # a block of sinks, three of the window, and those being written


def test_a_request_may_be_far_longer_than_a_windows_pool():
    rig = windowed(10, sinks=3, blocks=5)
    assert len(rig.run(span(0, 200), 100).tokens) == 100
    assert rig.scheduler.queues.num_preemptions == 0


def test_blocks_that_left_the_window_serve_hits_until_they_are_evicted():
    roomy, tight = windowed(10), windowed(10, blocks=8)
    for rig in (roomy, tight):
        rig.run(span(0, 100))
    assert [rig.run([*span(0, 100), 7]).cached for rig in (roomy, tight)] == [100, 100]
    assert [rig.run([*span(0, 42), 7]).cached for rig in (roomy, tight)] == [42, 0]


@pytest.mark.parametrize(
    ("shared", "size"), [(1500, 16), (1500, 512), (1487, 32), (1488, 32), (1504, 32), (1519, 64), (1536, 256)]
)
def test_a_hybrid_reuses_what_prompts_share_from_the_third_on(shared, size):
    rig = hybrid(size)
    cached = [rig.run(span(0, shared) + span(2000 + 700 * i, 700), 3).cached for i in range(4)]
    assert cached[:2] == [0, 0]
    assert cached[2] == cached[3] == (shared - 16) // 32 * 32 > shared - 64  # whatever the block size
    assert rig.stat("snapshot_missed_tokens") == shared + 2 * (shared - cached[2])


def test_a_hybrid_hits_wherever_prompts_diverge():
    for shared in range(64, 132):
        rig = hybrid(16)
        cached = [rig.run(span(0, shared) + span(200 + 70 * i, 70)).cached for i in range(3)]
        assert shared - 48 < cached[2] <= shared


@pytest.mark.parametrize("steps_in_flight", [1, 2])
@pytest.mark.parametrize("stop_ids", [(), (3,)])
def test_a_hybrids_next_turn_goes_on_from_the_end_of_the_last(steps_in_flight, stop_ids):
    rig = hybrid(steps_in_flight=steps_in_flight)
    first = rig.run(span(0, 100), 40, stop_ids=stop_ids)
    assert first.finish_reason == ("stop" if stop_ids else "length")
    assert rig.run(span(0, 100) + first.tokens + span(200, 9)).cached >= 100 + len(first.tokens) - 1


def test_a_turn_whose_answer_was_rewritten_goes_on_from_near_its_prompts_end():
    rig = hybrid()
    rig.run(span(0, 150), 20)
    assert rig.run(span(0, 147) + span(500, 30)).cached == 128


def test_a_burst_on_a_hybrid_computes_what_it_shares_once():
    rig = hybrid()
    answers = [rig.add(span(0, 600) + span(1000 + 50 * i, 50)) for i in range(4)]
    rig.drain()
    assert [answer.cached for answer in answers] == [0, 576, 576, 576]


def test_a_snapshot_comes_back_from_the_host():
    rig = hybrid(states=3, host=16, max_num_seqs=1)
    for start in (0, 1000, 2000, 3000):
        rig.run(span(start, 100))
    assert rig.run([*span(0, 100), 7]).cached == 100
    assert rig.stat("onboarded_blocks") == 1


def test_a_hybrid_with_no_spare_state_still_answers():
    rig = hybrid(states=2, max_num_seqs=2)
    answers = [rig.add(span(100 * i, 90), 5) for i in range(5)]
    rig.drain()
    assert [len(answer.tokens) for answer in answers] == [5] * 5


def test_an_encoders_input_is_reused_only_whole():
    rig = with_encoder(16)
    prompts = [span(0, 10), span(0, 10), span(0, 8), span(0, 11), span(0, 8)]
    assert [rig.run(prompt, 3).cached for prompt in prompts] == [0, 10, 0, 0, 8]
    assert rig.run(span(0, 10), cache_salt="other").cached == 0
    assert rig.runner.encoded == 10 + 8 + 11 + 10


def test_an_input_that_arrives_twice_at_once_is_encoded_once():
    rig = with_encoder()
    answers = [rig.add(span(0, 10), 4, seed=seed) for seed in range(3)]
    rig.drain()
    assert ([answer.cached for answer in answers], rig.runner.encoded) == ([0, 10, 10], 10)


def test_an_input_comes_back_from_the_host():
    rig = with_encoder(4, host=8)
    rig.run(span(0, 14))
    rig.run(span(50, 14))
    assert (rig.run(span(0, 14)).cached, rig.stat("onboarded_blocks"), rig.runner.encoded) == (14, 4, 28)
