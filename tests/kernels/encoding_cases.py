"""The values that are hardest to quantise, for any backend."""

import math

import torch

from shoal.kernels import checks, reference
from shoal.kernels.checks.tools import make_batch
from shoal.kernels.ops import PagedKvCache, head_width


def check_stored_values(ops, encoding, scale):
    """Every FP8 value and every tie between two, with their neighbours; FP4's ties; and what is out of range."""
    sizes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (sizes[1:] + sizes[:-1]) / 2
    fp4_ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]).repeat(2)
    odd = torch.tensor([1e-30, 470, 1e9, math.inf, math.nan]).repeat_interleave(16) * torch.linspace(0.5, 1, 80)
    x = torch.cat((fp4_ties, odd, sizes, ties, ties.nextafter(sizes[1:]), ties.nextafter(sizes[:-1])))
    x = torch.nn.functional.pad(x, (0, -len(x) % 32)).view(-1, 32)
    x = torch.cat((x, -x, torch.where(torch.arange(32) == 3, math.nan, 1)[None])) * scale

    data = ops.empty((len(x), 2, 1, 1, head_width(32, encoding)), torch.uint8).zero_()
    kv_cache = PagedKvCache(data, checks.integers(ops, range(len(x)))[None], encoding, (scale, scale))
    ops.rotate_and_store(x.repeat(1, 2).to(ops.device), None, None, make_batch(ops, [(0, 0, len(x))], 0), kv_cache)
    expected = reference.decode(reference.encode(x, encoding, scale), encoding, scale)
    for half in data.cpu().unbind(1):  # with one token to a block, the order of its bytes is the reference's
        torch.testing.assert_close(
            reference.decode(half.flatten(1), encoding, scale), expected, rtol=0, atol=0, equal_nan=True
        )
