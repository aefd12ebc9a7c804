"""The scheduler's part in fault handling: quarantine, NaN, and grammars after preemption."""

import sys
from dataclasses import replace

import pytest

from tests.cache.rig import Rig
from tests.worker.driver import Driver, random_tokens, request


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_quarantined_requests_get_steps_of_their_own_in_turn_with_the_rest(steps_in_flight):
    rig = Rig(blocks=64, steps_in_flight=steps_in_flight)
    answers = [rig.add([i, 2, 3], 12) for i in range(4)]
    for answer in answers[:2]:
        rig.abort(answer)
        answer.request = replace(answer.request, quarantined_until=5)
        rig.resume(answer)
    rig.drain()
    lone = [step for step in rig.runner.steps if step.isolated]
    assert [(step.isolated, len(step.scheduled)) for step in lone] == [("1", 1), ("2", 1)] * 5
    assert rig.isolations == ["1", None, "2", None] * 5
    assert answers[2].steps[3] < answers[0].steps[4]
    assert max(len(step.scheduled) for step in rig.runner.steps) == 4


@pytest.mark.parametrize("chunk", [16, 512])
def test_blocks_with_nan_are_never_cached(tiny, chunk):
    driver = Driver(tiny, max_num_batched_tokens=chunk, tokens_per_block=4)
    sound = random_tokens(32, vocabulary=200)
    expected, prompt = Driver(tiny).ask(sound), [*sound, 255, *sound]
    embed = driver.worker.ops.embed

    def poisoned(tokens, table, out, scale):
        embed(tokens, table, out, scale)
        out[tokens == 255] = float("nan")

    driver.worker.ops.embed = poisoned
    driver.worker.core._runner.graphs.capture_sizes = ()
    failed, beside = driver.run(request(prompt), request(sound))
    assert (failed.finish_reason, failed.tokens, beside) == ("failed", [], expected)
    assert driver.ask([*sound, 255], 0).finish_reason == "failed"
    assert driver.scheduler.cache.event_snapshot().events[1:] and driver.ask(sound) == expected
    cached = [block.tokens for block in driver.scheduler.cache.groups[0].tree.blocks.values()]
    assert not any(tokens.startswith((255).to_bytes(4, sys.byteorder) + bytes([sound[0]])) for tokens in cached)


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_a_grammar_is_followed_with_any_overlap_and_after_preemption(tiny, steps_in_flight):
    def guided(seed):
        return replace(request(random_tokens(30, seed), 60, temperature=1, seed=seed), grammar="start: /[a-z]{40}/")

    roomy, tight = Driver(tiny), Driver(tiny, kv_max_tokens=160)
    tight.worker.core._max_steps_in_flight = steps_in_flight
    answers = tight.run(*map(guided, range(4)))
    assert answers == [roomy.run(guided(seed))[0] for seed in range(4)]
    assert tight.scheduler.queues.num_preemptions and all(
        len(a.tokens) == 40 and bytes(a.tokens).isalpha() for a in answers
    )
    assert roomy.run(replace(guided(0), grammar="start: nothing"))[0].finish_reason == "refused"
