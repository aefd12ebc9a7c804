"""The edges of sampling, on which every backend must agree."""

import math

import torch

from shoal.kernels.ops import SamplingBatch
from shoal.kernels.reference import ReferenceOps, exponential_noise

_PROBABILITIES = [0.25, 0.2, 0, 0.3, 0.25, 0, 0]
FILTERS = [
    ({"top_k": 1}, {3}),
    ({"top_k": 2}, {0, 3, 4}),  # a tie
    ({"top_k": 6}, {0, 1, 3, 4}),  # more than are possible
    ({"top_p": 0.0}, {3}),
    ({"top_p": 0.4}, {0, 3, 4}),
    ({"top_k": 2, "top_p": 0.35}, {3}),  # 0.3 of the whole, but 0.375 of what top-k leaves
    ({"min_p": 0.8}, {0, 3, 4}),
    ({"min_p": 1.0}, {3}),
]

TEMPERATURES = [0, 1e-38, 1]
EXTREMES = [
    ([-math.inf] * 3, {0, 1, 2}),
    ([math.nan] * 3, {0, 1, 2}),
    ([-math.inf, math.nan, 2], {2}),
    ([-math.inf, 1, math.inf], {2}),
    ([-3e38, 3e38, 0], {1}),
    ([-math.inf, 1.0, 1.0 + 2**-23], {2}),  # neighbours, with no midpoint
]


def sample(*arguments, **settings):
    return sample_with_cutoffs(*arguments, **settings)[0]


def sample_with_cutoffs(ops, logits, keys, temperature=1.0, top_k=None, top_p=1.0, min_p=0.0):
    """One token and one cutoff for each key, all from the same logits."""
    logits, keys = torch.as_tensor(logits, device=ops.device).float(), torch.as_tensor(keys, device=ops.device)
    settings = [torch.full(keys.shape, float(x), device=ops.device) for x in (temperature, top_p, min_p)]
    top_k = torch.full_like(keys, top_k or len(logits), dtype=torch.int32)
    out, cutoffs = torch.full_like(top_k, -1), torch.full_like(settings[0], math.nan)
    ops.sample(logits.repeat(len(keys), 1), SamplingBatch(settings[0], top_k, *settings[1:], keys), out, cutoffs)
    return out.tolist(), cutoffs.tolist()


def check_filter(ops, settings, kept):
    logits = torch.tensor(_PROBABILITIES).log()
    # For each token, a key whose noise lets it win unless it is filtered out.
    noise = exponential_noise(torch.arange(1000), len(logits))
    keys = (noise / noise.sum(1, keepdim=True)).argmin(0)
    tokens, cutoffs = sample_with_cutoffs(ops, logits, keys, **settings)
    assert tokens == sample(ReferenceOps(ops.device, torch.float32), logits, keys, **settings), settings
    assert set(tokens) == kept, settings
    assert {token for token, x in enumerate(logits.tolist()) if -math.inf < x >= cutoffs[0]} == kept, settings
    assert sample_with_cutoffs(ops, logits, [0], temperature=0, **settings)[1] == [-math.inf]


def check_extreme(ops, logits, possible, temperature):
    (token,) = sample(ops, logits, [-5], temperature, top_k=2, top_p=0.4)
    assert token in possible, f"token {token} from {logits} at temperature {temperature}"
