"""The workloads of `shoal bench`, and the arithmetic of its report."""

from array import array
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.bench.config import BenchConfig
from shoal.bench.endpoint import Reply
from shoal.bench.report import summarise
from shoal.bench.run import Measurement
from shoal.bench.workload import BenchRequest, make_workload, shared_tokens
from shoal.cluster.simulation.trace import TracedRequest
from shoal.errors import ConfigError

TRACE = [TracedRequest(timestamp, 600, 9, [1, 2]) for timestamp in (5000, 5000, 8000)]


def workload(trace=None, limit=None, **values):
    return make_workload(BenchConfig(**values), trace, 1, limit)


def requests_of(made):
    return [request for conversation in made.conversations for request in conversation.requests]


def match(one, other):
    pairs = list(zip(one, other, strict=False))
    return next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs))


def longest_matches(prompts):
    return [max((match(p[:-1], q) for q in prompts[:i]), default=0) for i, p in enumerate(prompts)]


def test_conversations_share_their_prefix_and_their_history():
    made = workload(num_prompts=23, turns=2, num_prefixes=3, prefix_len=40, suffix_len=20, length_spread=0.5)
    requests = requests_of(made)
    prompts = [request.prompt(1, 2**30) for request in requests]
    assert made.num_requests == 23
    assert list(Counter(tuple(prompt[:40]) for prompt in prompts[::2]).values()) == [4, 4, 4]
    matches = longest_matches(prompts)
    assert sorted(matches[::2]) == [0] * 3 + [40] * 9
    assert matches[1::2] == list(map(len, prompts[:-1:2]))
    assert shared_tokens(requests) == sum(matches)
    assert (
        32
        <= min(request.output_len for request in requests)
        < 64
        < max(request.output_len for request in requests)
        <= 96
    )
    assert set(BenchRequest(((0, 5000),), 1).prompt(1, 64)) == set(range(32, 64))


@settings(max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=3), st.integers(0, 511)), min_size=1))
def test_traced_prompts_are_equal_for_as_long_as_their_ids(rows):
    trace = [TracedRequest(0, 512 * len(ids) - short, 1, ids) for ids, short in rows]
    requests = requests_of(workload(trace, shrink=32))
    prompts = [request.prompt(1, 2**30) for request in requests]
    for traced, prompt in zip(trace, prompts, strict=True):
        assert len(prompt) == -(-traced.input_length // 32)
        same_ids = match(traced.hash_ids, trace[0].hash_ids)
        assert match(prompt, prompts[0]) == min(16 * same_ids, len(prompt), len(prompts[0]))
    assert shared_tokens(requests) == sum(longest_matches(prompts))


@pytest.mark.parametrize(
    ("trace", "values", "starts", "concurrency"),
    [
        (None, {"num_prompts": 2}, [None, None], 8),
        (TRACE, {}, [0, 0, 3], None),
        (TRACE, {"num_prompts": 2}, [0, 0], None),
        (TRACE, {"max_concurrency": 2}, [None] * 3, 2),
        (TRACE, {"max_concurrency": 2, "speedup": 4}, [0, 0, 0.75], 2),
    ],
)
def test_when_requests_start(trace, values, starts, concurrency):
    made = workload(trace, **values)
    assert ([conversation.start for conversation in made.conversations], made.concurrency) == (starts, concurrency)


def test_a_rate_counts_requests_and_is_poisson():
    gaps = np.diff([each.start for each in workload(num_prompts=4000, turns=2, request_rate=20).conversations])
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.1, 0.1), rel=0.1)


def test_a_trace_must_fit_the_model():
    assert workload(TRACE, limit=609).num_requests == 3
    with pytest.raises(ConfigError, match="shortest request has 609 tokens, but the server allows 608: raise --shrink"):
        workload(TRACE, limit=608)


def test_the_summary():
    first, second = (BenchRequest(((0, 60), (own, 40)), 5) for own in (1, 2))
    summary = summarise(
        [
            Measurement(first, Reply(10, 11, array("d", [10.1, 10.2, 10.5]), 5), None),  # chunks of several tokens
            Measurement(second, Reply(11, 12, array("d", [11.3, 11.5]), 2, cached_tokens=32), 10.75),
            Measurement(second, Reply(10, 12.5, array("d", [12.4]), error="lost"), 9),
        ]
    )
    expected = {"completed": 2, "failed": 1, "cut_short": 1, "duration_s": 2.5, "hit_rate": 0.16, "ideal_hit_rate": 0.3}
    expected |= {"output_tokens_per_second": 2.8, "prompt_tokens_per_second": 80, "requests_per_second": 0.8}
    assert {key: summary[key] for key in expected} == expected
    assert summary["ttft_ms"] == {"mean": 200, "p10": 120, "p50": 200, "p90": 280, "p99": 298, "max": 300}
    figures = {"itl_ms": (200, 300), "tpot_ms": (150, 200), "e2e_ms": (1000, 1000), "send_delay_ms": (250, 250)}
    figures |= {"request_output_rate": (3.5, 5), "total_output_rate": (3.5, 5)}
    assert {key: (summary[key]["p50"], summary[key]["max"]) for key in figures} == figures
