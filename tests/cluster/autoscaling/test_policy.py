"""The autoscaling policy and its settings, on made-up loads."""

import random

import pytest

from shoal import ConfigError
from shoal.cluster.autoscaling.policy import AutoscalingPolicy, LoadSample, requests_to_move
from shoal.config import EngineConfig


def make_policy(**settings):
    return AutoscalingPolicy(EngineConfig(model="m", **{"max_workers": 16, "downscale_delay": 60} | settings))


def sizes(policy, clients, capacity, workers=1):
    """The sizes that the policy goes through, when at each second so many `clients` have a request open."""
    history = [workers]
    for num_clients in clients:
        running = min(num_clients, capacity * (size := history[-1]))
        if change := policy.decide(LoadSample(size, size, running, num_clients - running, 50 * running, 256)):
            history.append(size + change)
    return history


def test_a_lasting_queue_adds_workers_up_to_the_need_and_at_most_doubles_them():
    assert sizes(make_policy(), [50] * 1000, capacity=10) == [1, 2, 4, 5]
    assert sizes(make_policy(max_workers=3), [50] * 1000, capacity=10) == [1, 2, 3]
    assert sizes(make_policy(max_workers=3, prefill_workers=1), [50] * 1000, capacity=10) == [1, 2]


def test_a_short_or_brief_queue_adds_none():
    assert sizes(make_policy(), [11] * 1000, capacity=10) == [1]
    assert sizes(make_policy(upscale_queue_length=1), [11] * 1000, capacity=10) == [1, 2]
    assert sizes(make_policy(), ([100] * 10 + [5]) * 50, capacity=10) == [1]
    assert sizes(make_policy(upscale_delay=9), [100] * 10, capacity=10) == [1, 2]


def test_a_shrinking_queue_adds_workers_only_if_it_will_last():
    assert sizes(make_policy(), range(200, 0, -4), capacity=10) == [1]
    assert sizes(make_policy(), range(200, 180, -1), capacity=10) == [1, 2]


def test_workers_that_wait_for_nodes_lead_to_no_more_and_go_when_the_load_does():
    policy = make_policy()
    assert not any(policy.decide(LoadSample(4, 2, 20, 100 + second, 1000, 256)) for second in range(3600))
    assert not any(policy.decide(LoadSample(4, 0, 0, 0, 0, 256)) for _ in range(600))
    assert next(filter(None, (policy.decide(LoadSample(4, 2, 0, 0, 0, 256)) for _ in range(600)))) < 0


def test_spare_workers_are_retired_after_the_delay_and_down_to_the_minimum():
    assert sizes(make_policy(), [0] * 60, capacity=10, workers=8) == [8]
    assert sizes(make_policy(min_workers=3), [0] * 1000, capacity=10, workers=8) == [8, 4, 3]
    assert sizes(make_policy(min_workers=3, prefill_workers=1), [0] * 1000, capacity=10, workers=8) == [8, 4, 2]


def test_a_load_that_hovers_around_a_threshold_does_not_flap():
    """Far below max_num_seqs, the load looks small enough for one worker until its capacity has been measured."""
    load = ([13] * 100 + [8] * 100) * 20
    assert sizes(make_policy(), load, capacity=10, workers=2) == [2, 1, 2]
    assert sizes(make_policy(), load + [6] * 200, capacity=10) == [1, 2, 1]


@pytest.mark.parametrize("load", [1.1, 1.3, 2.2, 4.5])
def test_steady_traffic_does_not_flap_on_workers_that_slow_down_as_they_fill(load):
    """A worker makes 2,000 tokens a second with 64 requests, and 1,000 with 8. `load` is in full workers."""
    policy, generator, history, num_open = make_policy(), random.Random(0), [1], 0.0
    for _ in range(7200):
        running = min(num_open, 64 * (size := history[-1]))
        tokens = size * 2333 * (running / size) / (running / size + 10.67)
        num_open += (load * 2000 * generator.uniform(0.5, 1.5) - tokens) / 300  # of 300 tokens each
        if change := policy.decide(
            LoadSample(size, size, round(running), round(max(0, num_open - running)), tokens, 64)
        ):
            history.append(size + change)
    peak = history.index(max(history))
    assert history == sorted(history[:peak]) + sorted(history[peak:], reverse=True)
    assert load < history[-1] <= load / 0.7 + 1.5


def test_a_capacity_measured_on_heavy_requests_does_not_keep_workers_for_light_ones():
    policy = make_policy()
    assert sizes(policy, [8] * 100, capacity=2) == [1, 2, 4]
    assert sizes(policy, [200] * 600 + [50] * 200, capacity=100, workers=4)[-1] < 4


def test_only_waiting_requests_beyond_an_even_share_move():
    assert requests_to_move([(8, 192), (0, 0)]) == [100, 0]
    assert requests_to_move([(60, 2), (10, 30), (10, 0), (0, 0)]) == [2, 12, 0, 0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_workers": 2}, "min_workers is for autoscaling, which max_workers turns on"),
        ({"downscale_delay": 5}, "downscale_delay is for autoscaling"),
        ({"min_workers": 0, "max_workers": 2}, "min_workers must be"),
        ({"min_workers": 3, "max_workers": 2}, "at least min_workers, which is 3"),
        ({"workers": 5, "max_workers": 4}, "from min_workers to max_workers: 1 to 4"),
        ({"min_workers": 1, "max_workers": 4, "prefill_workers": 1}, "set min_workers above 1"),
        ({"max_workers": 4, "expert_parallel": True}, "expert_parallel fixes the number of workers"),
    ],
)
def test_impossible_bounds_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        EngineConfig(model="m", **settings)
