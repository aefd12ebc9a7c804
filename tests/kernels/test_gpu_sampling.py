"""Sampling and logsumexp in Triton."""

import math

import pytest
import torch

from benchmarks import kernel_checks as checks
from shoal.kernels.ops import Draw
from shoal.kernels.reference import ReferenceOps, exponential_noise
from tests.kernels.gpu_backend import DEVICE, triton_ops

# The interpreter computes with NumPy, which remarks on infinities.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def sample(ops, logits, keys, temperature=1.0, top_k=None, top_p=1.0, min_p=0.0):
    """One token for each key, all from the same logits."""
    logits, keys = torch.as_tensor(logits, device=DEVICE).float(), torch.as_tensor(keys, device=DEVICE)
    settings = [torch.full(keys.shape, float(x), device=DEVICE) for x in (temperature, top_p, min_p)]
    top_k = torch.full_like(keys, top_k or len(logits), dtype=torch.int32)
    out = torch.full_like(top_k, -1)
    ops.sample(logits.repeat(len(keys), 1), Draw(settings[0], top_k, *settings[1:], keys), out)
    return out.tolist()


def test_logsumexp_over_several_blocks():
    checks.check_logsumexp(triton_ops(), rows=4, vocabulary=9001)


def test_logsumexp_of_nothing_is_minus_infinity():
    out = torch.zeros(1, device=DEVICE)
    triton_ops().logsumexp(torch.full((1, 9), -math.inf, device=DEVICE), out)
    assert out.item() == -math.inf


def test_sampling_over_several_blocks():
    checks.check_sample(triton_ops(), rows=14, vocabulary=9001)


def test_greedy_takes_the_first_of_equal_logits_in_any_block():
    logits = torch.zeros(9001)
    logits[[4200, 8192, 8296]] = 1
    assert sample(triton_ops(), logits, [0], temperature=0) == [4200]


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"top_k": 1}, {3}),
        ({"top_k": 2}, {0, 3, 4}),  # a tie
        ({"top_k": 6}, {0, 1, 3, 4}),  # more than are possible
        ({"top_p": 0.0}, {3}),
        ({"top_p": 0.4}, {0, 3, 4}),
        ({"top_k": 2, "top_p": 0.35}, {3}),  # 0.3 of the whole, but 0.375 of what top-k leaves
        ({"min_p": 0.8}, {0, 3, 4}),
        ({"min_p": 1.0}, {3}),
    ],
    ids=str,
)
def test_filters_keep_exactly_these_tokens(settings, kept):
    logits = torch.tensor([0.25, 0.2, 0, 0.3, 0.25, 0, 0]).log()
    # For each token, a key whose noise lets it win unless it is filtered out.
    noise = exponential_noise(torch.arange(1000), len(logits))
    keys = (noise / noise.sum(1, keepdim=True)).argmin(0)
    tokens = sample(triton_ops(), logits, keys, **settings)
    assert tokens == sample(ReferenceOps(DEVICE, torch.float32), logits, keys, **settings)
    assert set(tokens) == kept


def test_the_smallest_noise_keeps_its_precision():
    keys = torch.arange(1 << 20) * 0x1234567890B
    noise = torch.cat([exponential_noise(part, 2) for part in keys.split(1 << 16)])
    luckiest = noise[:, 1].argmin()
    even = (noise[luckiest, 1] / noise[luckiest, 0]).log().item()  # the logit at which the two tokens tie
    assert even < -10
    ops, key = triton_ops(), [keys[luckiest].item()]
    assert sample(ops, [0, even + 1e-4], key) == [1]
    assert sample(ops, [0, even - 1e-4], key) == [0]


@pytest.mark.parametrize("temperature", [0, 1e-38, 1])
@pytest.mark.parametrize(
    ("logits", "possible"),
    [
        ([-math.inf] * 3, {0, 1, 2}),
        ([math.nan] * 3, {0, 1, 2}),
        ([-math.inf, math.nan, 2], {2}),
        ([-math.inf, 1, math.inf], {2}),
        ([-3e38, 3e38, 0], {1}),
        ([-math.inf, 1.0, 1.0 + 2**-23], {2}),  # neighbours, with no midpoint
    ],
    ids=str,
)
def test_extreme_logits_give_a_possible_token(logits, possible, temperature):
    assert sample(triton_ops(), logits, [-5], temperature, top_k=2, top_p=0.4)[0] in possible
