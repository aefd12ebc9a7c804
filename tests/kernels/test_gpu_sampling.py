"""Sampling and logsumexp in Triton."""

import math

import pytest
import torch

from shoal.kernels import checks
from shoal.kernels.ops import SamplingBatch
from shoal.kernels.reference import ReferenceOps, exponential_noise
from tests.kernels import sampling_cases
from tests.kernels.gpu_backend import DEVICE, triton_ops
from tests.kernels.sampling_cases import sample

# The interpreter computes with NumPy, which remarks on infinities.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def test_logsumexp_over_several_tiles():
    checks.check_logsumexp(triton_ops(), rows=4, vocab_size=9001)


def test_logsumexp_of_nothing_is_minus_infinity():
    out = torch.zeros(1, device=DEVICE)
    triton_ops().logsumexp(torch.full((1, 9), -math.inf, device=DEVICE), out)
    assert out.item() == -math.inf


def test_sampling_over_several_tiles():
    checks.check_sample(triton_ops(), rows=7, vocab_size=9001)


@pytest.mark.parametrize("stride", [401, 4096], ids=["the best fit a shortlist", "the best are all in one lane"])
def test_top_k_and_top_p_over_a_large_vocabulary(stride):
    logits = checks.noise(triton_ops(), 1, 6 * 4096, seed=0)
    logits[0, ::stride][:6] = 9 - torch.arange(6, device=DEVICE) / 2
    results = []
    for ops in (triton_ops(), ReferenceOps(DEVICE, torch.float32)):
        for top_k, top_p in ((5, 1.0), (7, 0.8)):
            fields = (torch.tensor([value], device=DEVICE) for value in (1.0, top_p, 0.0, 12345))
            temperature, top_ps, min_ps, keys = fields
            token, cutoff = checks.integers(ops, [-1]), torch.zeros(1, device=DEVICE)
            ops.sample(
                logits, SamplingBatch(temperature, checks.integers(ops, [top_k]), top_ps, min_ps, keys), token, cutoff
            )
            results.append((int(token), int((logits >= cutoff).sum())))
    assert results[:2] == results[2:]
    assert [kept for _, kept in results[:2]] == [5, 3]


def test_greedy_takes_the_first_of_equal_logits_in_any_tile():
    logits = torch.zeros(9001)
    logits[[4200, 8192, 8296]] = 1
    assert sample(triton_ops(), logits, [0], temperature=0) == [4200]


@pytest.mark.parametrize(("settings", "kept"), sampling_cases.FILTERS, ids=str)
def test_filters_keep_exactly_these_tokens(settings, kept):
    sampling_cases.check_filter(triton_ops(), settings, kept)


def test_the_smallest_noise_keeps_its_precision():
    keys = torch.arange(1 << 20) * 0x1234567890B
    noise = torch.cat([exponential_noise(part, 2) for part in keys.split(1 << 16)])
    smallest = noise[:, 1].argmin()
    even = (noise[smallest, 1] / noise[smallest, 0]).log().item()  # the logit at which the two tokens tie
    assert even < -10
    ops, key = triton_ops(), [keys[smallest].item()]
    assert sample(ops, [0, even + 1e-4], key) == [1]
    assert sample(ops, [0, even - 1e-4], key) == [0]


@pytest.mark.parametrize("temperature", sampling_cases.TEMPERATURES)
@pytest.mark.parametrize(("logits", "possible"), sampling_cases.EXTREMES, ids=str)
def test_extreme_logits_give_a_possible_token(logits, possible, temperature):
    sampling_cases.check_extreme(triton_ops(), logits, possible, temperature)
