"""The draft policy, on a clock that the test advances by what each step would cost."""

import random
from dataclasses import replace
from itertools import takewhile
from types import SimpleNamespace

import pytest

from shoal.worker.scheduling import draft_scheduler
from shoal.worker.scheduling.draft_policy import DraftPolicy, StepReport
from tests.models import save_model
from tests.worker.driver import Driver, random_tokens, request
from tests.worker.speculation.drafting import counts


def speedup(policy, acceptance, cost, *, num_steps=3000, batch_size=1, answer_steps=100, catch_up=0.0):
    """Tokens a second over those without drafts. `cost` gives a step's time by its draft length, and is 1 for none.

    Before the first draft of each answer the draft model catches up, which takes that much time.
    """
    chance, num_tokens, total, is_behind = random.Random(0), 0, 0.0, False
    for step in range(num_steps):
        is_behind |= bool(catch_up) and not step % answer_steps
        length = (
            (policy.choose(batch_size, batch_size, 5) or 0) if policy.may_explore(batch_size) or not is_behind else 0
        )
        catches_up, is_behind = is_behind and length > 0, is_behind and not length
        seconds = cost(length) + catch_up * catches_up
        right = [len([*takewhile(lambda _: chance.random() < acceptance, range(length))]) for _ in range(batch_size)]
        report = StepReport(
            seconds=seconds * chance.uniform(0.9, 1.1),
            batch_size=batch_size,
            draft_length=length,
            is_decode=True,
            is_catching_up=catches_up,
            has_draft_work=length > 0,
            num_accepted=sum(right),
            num_rejected=sum(count < length for count in right),
        )
        policy.record(report)
        num_tokens, total = num_tokens + batch_size + sum(right), total + seconds
    return num_tokens / batch_size / total


def cheap(length):
    return 1 + 0.15 * length


@pytest.mark.parametrize(
    ("acceptance", "cost"),
    [(0.4, cheap), (0.7, cheap), (0.95, cheap), (0.8, lambda length: 1 + 0.9 * bool(length))],
    ids=["0.4", "0.7", "0.95", "only long drafts pay"],
)
def test_it_gains_nearly_as_much_as_the_best_length(acceptance, cost):
    best = max(sum(acceptance**i for i in range(length + 1)) / cost(length) for length in range(6))
    assert speedup(DraftPolicy(2), acceptance, cost) > 0.94 * best > 1


@pytest.mark.parametrize(
    ("acceptance", "cost", "options"),
    [
        (0, cheap, {}),
        (0.12, cheap, {}),
        (0, cheap, {"catch_up": 10}),
        (0.7, lambda length: 1 + length, {"batch_size": 8}),
        (0.9, lambda length: 1 + 3 * length, {}),
        (0.7, cheap, {"catch_up": 20, "answer_steps": 5}),
    ],
    ids=["never right", "seldom right", "long prompts", "compute-bound", "slow draft model", "short answers"],
)
def test_where_drafts_do_not_pay_it_loses_little(acceptance, cost, options):
    assert speedup(DraftPolicy(2), acceptance, cost, **options) > 0.975


def test_it_follows_a_change_of_text_in_both_directions():
    policy = DraftPolicy(2)
    for _ in range(2):
        assert speedup(policy, 0.8, cheap, num_steps=500) > 1.7
        assert speedup(policy, 0, cheap, num_steps=1000) > 0.97


def test_a_large_batch_tries_drafts_only_once_it_has_earned_the_time():
    assert speedup(DraftPolicy(2), 0.7, lambda length: 1 + length, batch_size=8, num_steps=60, catch_up=2) == 1
    assert speedup(DraftPolicy(2), 0.7, cheap, batch_size=8, catch_up=2) > 1.4


def test_a_long_prompt_that_is_paid_for_is_used():
    assert speedup(DraftPolicy(2), 0.7, cheap, num_steps=300, answer_steps=300, catch_up=30) > 1.4


@pytest.fixture
def timed(tiny, monkeypatch):
    """Runs waves of requests on a new worker. Returns the accepted and drafted tokens, and catching up's time share."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(draft_scheduler, "time", clock)

    def run(draft, cost, *waves):
        driver, began, catch_ups = Driver(tiny, speculative_model=str(draft)), clock.now, []
        drafter, launch = driver.scheduler.drafter, driver.worker.runner.launch
        drafter.config = replace(drafter.config, relative_size=0.08)

        def launch_and_take_time(step):
            catch_ups.append(sum(0.01 * (x.end - x.start) for x in step.draft_step.scheduled) if step.draft_step else 0)
            clock.now += cost(max(len(each.draft) for each in step.scheduled)) + catch_ups[-1]
            return launch(step)

        monkeypatch.setattr(driver.worker.runner, "launch", launch_and_take_time)
        for lengths, max_tokens in waves:
            driver.run(*(request(random_tokens(n, seed=n), max_tokens, logprobs=None) for n in lengths))
        return *counts(driver), sum(catch_ups) / (clock.now - began)

    return run


@pytest.mark.sets_speculation
def test_a_worker_drafts_only_while_that_pays(tiny, tmp_path, timed):
    save_model(tmp_path, seed=1)
    assert timed(tiny, cheap, ([40], 200))[0] > 150
    assert timed(tiny, lambda length: 1 + 2 * length, ([40], 200))[1] < 8
    assert timed(tmp_path, cheap, ([40], 200))[1] < 24


@pytest.mark.sets_speculation
def test_a_busy_worker_catches_up_only_on_what_it_has_earned_the_time_for(tiny, timed):
    waves = ([20, 21, 22], 250), ([30, 400, 401], 150)
    _, drafted, share = timed(tiny, lambda length: 1 + length, *waves)
    assert drafted and share < 0.01
    assert timed(tiny, cheap, *waves)[0] > 150  # more than the short prompt's: what it saves pays for the others
