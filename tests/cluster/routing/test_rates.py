"""Routing by measured rates. The workers are as fast as GPUs: they compute 2.6 GB of KV a second."""

from itertools import count

import pytest

from shoal.cluster.messages import Measurements
from shoal.cluster.routing.rates import Rates, TransferRate
from shoal.worker.core import _PrefillTimer
from tests.cluster.routing.test_router import make_router, report, route, stored
from tests.worker.driver import Driver, random_tokens

GPU = Measurements(prefill_tokens_per_second=20_000, kv_bytes_per_token=128 << 10)
FAST_LINK, SLOW_LINK = 25e9, 0.1e9


class TwoWorkers:
    """Rank 0 has every prefix, and is too busy for another request. Rank 1 reports how long its pulls take."""

    def __init__(self, peer_bytes_per_second=None):
        self.router, self._blocks = make_router("cache-aware", 2), count()
        self.router.rates = Rates(peer_bytes_per_second)
        self.router.rates.record(GPU)
        for number in range(20):
            self.router.adopt(str(number), 0)

    def pulls(self, link, num_blocks=256):
        """Serve a request for a new prefix, and return whether it was pulled. A pull has a latency of 20 ms."""
        report(self.router, 0, stored(blocks := [next(self._blocks) for _ in range(num_blocks)]))
        assert route(self.router, "request", blocks) == 1
        pulls = self.router.kv_source("request") == 0
        num_bytes = 32 * num_blocks * GPU.kv_bytes_per_token
        self.router.rates.record(GPU._replace(pulled=(num_bytes, 0.02 + num_bytes / link)) if pulls else GPU)
        self.router.ended("request")
        return pulls


def test_a_fast_gpu_pulls_over_a_fast_link_from_the_first_request():
    workers = TwoWorkers()
    assert workers.router.rates.pull_cost > 1
    assert all(workers.pulls(FAST_LINK) for _ in range(20))


def test_on_a_slow_link_it_computes_but_for_rare_probes_which_notice_a_better_link():
    workers = TwoWorkers()
    pulled = [number for number in range(300) if workers.pulls(SLOW_LINK)]
    assert pulled == [0, 2, 5, 10, 19, 36, 69, 134, 199, 264]
    assert [workers.pulls(FAST_LINK) for _ in range(50)] == [False] * 29 + [True] * 21


def test_pulls_stop_when_the_link_becomes_slow():
    workers = TwoWorkers()
    assert all(workers.pulls(FAST_LINK) for _ in range(20))
    assert sum(workers.pulls(SLOW_LINK) for _ in range(100)) == 5 + 7  # most of the samples, and then probes


@pytest.mark.parametrize(("link", "num_blocks", "missed"), [(FAST_LINK, 5, 0), (1e6, 256, 1)], ids=["tiny", "stalled"])
def test_a_bad_first_pull_does_not_turn_pulls_off(link, num_blocks, missed):
    workers = TwoWorkers()
    assert workers.pulls(link, num_blocks) and workers.router.rates.pull_cost > 1
    assert [workers.pulls(FAST_LINK) for _ in range(10)] == [False] * missed + [True] * (10 - missed)


@pytest.mark.parametrize(
    "samples", [[(10**9, 9.0)], [(0, 10.0)], [(10**6, 0.1)] * 7], ids=["stalled", "failed", "many tiny"]
)
def test_bad_pulls_after_a_good_one_leave_the_rate(samples):
    rate = TransferRate()
    for sample in [(10**9, 0.5), *samples]:
        rate.record(*sample)
    assert rate.bytes_per_second == 2e9


def test_a_link_on_which_pulls_only_fail_counts_as_slow():
    rates = Rates(None)
    rates.record(cpu := Measurements(1000, 20_000))
    assert rates.pull_cost < 1
    rates.record(cpu._replace(pulled=(0, 10.0)))
    assert rates.is_probing


@pytest.mark.parametrize(
    ("setting", "link", "pulls"), [(0, FAST_LINK, False), (10**9, FAST_LINK, False), (25 * 10**9, SLOW_LINK, True)]
)
def test_a_given_bandwidth_is_believed_and_never_probed(setting, link, pulls):
    workers = TwoWorkers(setting)
    workers.router.rates.record(GPU._replace(pulled=(int(link), 1.0)))
    assert {workers.pulls(link) for _ in range(20)} == {pulls}


def test_the_rate_of_prefill_is_that_of_long_chunks_and_forgets_a_slow_start(tiny):
    driver = Driver(tiny, max_num_batched_tokens=2048, max_model_len=2048)
    steps, launch = [], driver.worker.runner.launch
    driver.worker.runner.launch = lambda step: steps.append(step) or launch(step)
    driver.ask(random_tokens(2000), 2)
    driver.ask(random_tokens(20, seed=1), 1)
    long, decode, short = (step for step in steps if step.scheduled)
    timer, now = _PrefillTimer(), 0.0
    # A GPU takes 10 ms for any step, and 20,000 tokens a second beyond that. Its first step compiles kernels.
    for step, seconds in [(long, 5.0), *[(long, 0.1), *[(short, 0.01), (decode, 0.01)] * 30] * 20]:
        timer.record(step, now, now := now + seconds)
    assert timer.tokens_per_second == pytest.approx(20_000, rel=0.05)
    assert driver.core.prefill_tokens_per_second > 0
