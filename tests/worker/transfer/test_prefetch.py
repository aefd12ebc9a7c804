"""A decode worker pulls a prompt's blocks while a prefill worker computes the rest."""

from dataclasses import replace
from unittest.mock import Mock, patch

import pytest

from shoal.cache.group import GroupPlan
from shoal.cache.specs import FullAttention, Recurrent, SlidingWindow
from shoal.worker.transfer.prefetch import POLL_SECONDS
from shoal.worker.transfer.source import FETCH_TIMEOUT_SECONDS
from tests.cache.rig import WINDOW, Answer, Rig, keep, span
from tests.worker.transfer.test_kv_transfer import as_peer

PROMPT = span(0, 201)  # 50 full blocks, of which a step computes 2
FULL = GroupPlan(FullAttention(WINDOW), 128, 0)


class Pair:
    """A prefill worker and a decode worker, with the request tracker's part between them."""

    def __init__(self, plans=(FULL,), decode_plans=None):
        self.is_dead = False
        self.prefill = Rig(plans=plans, budget=8, connect_peer=lambda name: None)
        self.peer = as_peer(self.prefill, lambda: self.is_dead)
        self.decode = Rig(plans=decode_plans or plans, connect_peer=lambda name: self.peer)
        self.decode.runner.meanings = self.prefill.runner.meanings

    @property
    def num_pulled(self):
        return self.decode.kv_transfer.stats()["pulled_blocks"]

    @property
    def num_read(self):
        return sum(len(read.locations) for step in self.prefill.runner.steps for read in step.reads)

    def start(self, prompt=PROMPT, **params):
        answer = self.prefill.add(prompt, 5, **params)
        self.decode.core.add(replace(answer.request, kv_source="prefill", is_prefetch=True))
        return answer

    def step_decode_worker(self):
        """Meanwhile the prefill worker takes steps only to read blocks, and computes nothing."""
        computes_nothing = patch.object(self.prefill.scheduler, "_assign_tokens", return_value=({}, 0))
        with computes_nothing, patch.object(self.prefill, "step", self.prefill.core.step):
            for _ in range(8):
                self.decode.now += POLL_SECONDS
                self.decode.step()

    def step_until(self, condition):
        for _ in range(200):
            self.step_decode_worker()
            if condition():
                return
            self.prefill.step()
        raise AssertionError("it never happened")

    def hand_over(self, answer):
        """Move a request to the decode worker, and finish it. The rig checks its answer, and that no block is held."""
        if answer.request.id in self.prefill.open:
            self.prefill.abort(answer)
        moved = Answer(replace(answer.request, kv_source="prefill"), answer.tokens, answer.logprobs)
        self.decode.resume(moved)
        self.decode.drain()
        assert answer.request.id not in self.decode.core.request_ids()
        return moved


@pytest.mark.parametrize(
    ("plans", "num_early"),
    [
        ([FULL], 44),
        ([FULL, GroupPlan(SlidingWindow.of(64, 4, 4, 64), 128, 0)], 44 + 1 + 10),
        ([FULL, GroupPlan(Recurrent(), 16, 0)], 44),
    ],
    ids=["full", "window", "state"],
)
def test_blocks_arrive_before_the_prefill_ends_and_none_is_pulled_twice(plans, num_early):
    pair = Pair(plans)
    answer = pair.start(cache_salt="A", logprobs=0)
    pair.step_until(lambda: pair.num_pulled == num_early)
    assert not answer.tokens
    pair.step_until(lambda: answer.tokens)
    assert pair.hand_over(answer).cached == (160 if plans[-1].spec == Recurrent() else 200)
    assert pair.num_read == pair.num_pulled and not pair.decode.core.is_prefetching


def test_a_request_takes_over_the_batch_that_its_prefetch_is_loading():
    pair = Pair()
    answer = pair.start()
    while not answer.tokens:
        pair.prefill.step()
    while not any(fetch.batches for fetch in pair.decode.kv_transfer.fetcher._fetches.values()):
        pair.decode.step()
    assert pair.hand_over(answer).cached == 200 and pair.num_read == 50


def test_an_aborted_prefetch_pulls_no_more_and_holds_nothing():
    pair = Pair()
    answer = pair.start()
    pair.step_until(lambda: pair.num_pulled)
    assert pair.decode.core.request_ids() == [answer.request.id] and not pair.decode.core.is_quiescent
    assert pair.decode.core.abort(answer.request.id)
    pair.decode.drain()
    pulled = pair.num_pulled
    pair.step_until(lambda: answer.finish_reason)
    assert pair.num_pulled == pulled < 50 and pair.decode.core.is_quiescent and not pair.decode.core.is_prefetching


@pytest.mark.parametrize("fault", ["dead", "frozen"])
def test_a_prefill_worker_that_is_lost_half_way_costs_only_the_rest(fault):
    pair = Pair()
    answer = pair.start()
    pair.step_until(lambda: pair.num_pulled >= 20)
    if fault == "dead":
        pair.is_dead, pair.peer.contains = True, lambda refs: 1 / 0
    else:
        pair.decode.threads.is_due = lambda: False
        pair.step_decode_worker()
        pair.decode.now += FETCH_TIMEOUT_SECONDS + 1
    pair.step_decode_worker()
    assert pair.decode.core.is_idle and not pair.decode.kv_transfer.prefetcher._polls
    assert 80 <= pair.hand_over(answer).cached == 4 * pair.num_pulled < 200


def test_a_full_decode_cache_delays_the_prefetch_and_disturbs_no_running_request():
    pair = Pair(decode_plans=[FULL._replace(num_device_blocks=64)])
    running = pair.decode.add(span(1000, 100), 100)
    pair.decode.step(3)
    answer = pair.start()
    pair.step_until(lambda: len(running.tokens) > 90)
    assert pair.prefill.blocks(PROMPT) and not pair.num_pulled
    pair.step_until(lambda: pair.num_pulled)
    assert running.finish_reason and not answer.tokens and not pair.decode.core.stats()["preemptions"]
    pair.step_until(lambda: answer.tokens)
    assert pair.hand_over(answer).cached == 200


def test_a_later_prefetch_does_not_evict_the_blocks_of_an_earlier_one():
    pair = Pair(decode_plans=[FULL._replace(num_device_blocks=64)])
    first, second = pair.start(), pair.start(span(1000, 201))
    pair.step_until(lambda: first.finish_reason and second.finish_reason)
    assert pair.num_pulled == len(pair.decode.blocks(PROMPT)) == 50
    pair.decode.core.abort(first.request.id)
    pair.step_until(lambda: pair.num_pulled == 100)


def test_blocks_that_are_pulled_early_have_their_requests_priority():
    pair = Pair()
    answer = pair.start(**keep(90, 10_000))
    pair.step_until(lambda: pair.num_pulled >= 20)
    assert not answer.tokens and pair.decode.priorities(PROMPT) == [90] * pair.num_pulled


def test_a_prompt_that_waits_at_the_prefill_worker_is_polled_for_seldom_until_its_blocks_appear():
    def polls_in(seconds):
        pair.peer.contains.reset_mock()
        for _ in range(round(seconds / POLL_SECONDS)):
            pair.decode.now += POLL_SECONDS
            pair.decode.step()
        return pair.peer.contains.call_count

    pair = Pair()
    pair.peer.contains = Mock(wraps=pair.peer.contains)
    pair.start()
    polls_in(1)
    assert 4 <= polls_in(1) <= 6
    pair.step_until(lambda: pair.num_pulled >= 20)
    assert polls_in(0.2) >= 5
