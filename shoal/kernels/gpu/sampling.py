"""Sampling and logsumexp. One program streams through one row of logits, a tile at a time, as often as it needs to.

Each pass keeps one running result for every lane of the tile, and reduces across lanes only at its end.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.gpu.pdl import wait_for_inputs
from shoal.kernels.gpu.scratch import row_chunks
from shoal.kernels.gpu.tiles import options
from shoal.kernels.ops import SamplingBatch

_TILE = tl.constexpr(4096)
_WARPS = 8
_SHORTLIST = tl.constexpr(4 * _TILE.value)  # the floats of scratch memory that a row gets for top-k
_MAX_SHORTLISTED = tl.constexpr(_TILE.value // 8)  # a larger k would seldom fit
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _load_tile(row: tl.tensor, start: tl.tensor, vocab_size: tl.tensor) -> tl.tensor:
    tokens = start + tl.arange(0, _TILE)
    return tl.load(row + tokens, mask=tokens < vocab_size, other=-_INFINITY)


@triton.jit
def _winner(scores: tl.tensor, starts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The best of the lanes' scores and its first token, given where the tile of each lane's best starts."""
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, starts + tl.arange(0, _TILE), 2**31 - 1))


@triton.jit
def _largest(row: tl.tensor, vocab_size: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The largest logit, its first token, and each lane's largest. A NaN never wins; token 0 does if nothing can."""
    peaks, starts = tl.full((_TILE,), -_INFINITY, tl.float32), tl.full((_TILE,), 0, tl.int32)
    for start in range(0, vocab_size, _TILE):
        logits = _load_tile(row, start, vocab_size)
        starts = tl.where(logits > peaks, start, starts)
        peaks = tl.where(logits > peaks, logits, peaks)
    peak, token = _winner(peaks, starts)
    return peak, token, peaks


@triton.jit
def _weights(logits: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.exp((logits - peak) / temperature)


@triton.jit
def _mass_from(
    threshold: tl.tensor, row: tl.tensor, vocab_size: tl.tensor, peak: tl.tensor, temperature: tl.tensor
) -> tl.tensor:
    """The total weight of the logits at or above the threshold."""
    mass = tl.full((_TILE,), 0, tl.float32)
    for start in range(0, vocab_size, _TILE):
        logits = _load_tile(row, start, vocab_size)
        mass += tl.where(logits >= threshold, _weights(logits, peak, temperature), 0.0)
    return tl.sum(mass)


@triton.jit
def _least_with_weight(
    weight: tl.tensor, row: tl.tensor, vocab_size: tl.tensor, peak: tl.tensor, temperature: tl.tensor
) -> tl.tensor:
    """The least logit that has this weight or more."""
    least = tl.full((_TILE,), _INFINITY, tl.float32)
    for start in range(0, vocab_size, _TILE):
        logits = _load_tile(row, start, vocab_size)
        least = tl.where(_weights(logits, peak, temperature) >= weight, tl.minimum(least, logits), least)
    return tl.min(least)


@triton.jit
def _raise_threshold(
    threshold: tl.tensor,
    needed: tl.tensor,
    row: tl.tensor,
    vocab_size: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    BY_MASS: tl.constexpr,
) -> tl.tensor:
    """The highest threshold, from `threshold` up, that keeps the `needed` number of tokens, or the `needed` mass.

    It is a bisection whose bounds move to the nearest logit beyond the midpoint. Every pass rules out at least one
    value, so it ends on any input, and it ends as soon as the answer is apart from its neighbours.
    """
    upper = peak
    while threshold < upper:
        middle = 0.5 * threshold + 0.5 * upper
        middle = tl.where((threshold <= middle) & (middle < upper), middle, threshold)  # rounded up, or NaN
        kept = tl.full((_TILE,), 0, tl.float32)
        least_above = tl.full((_TILE,), _INFINITY, tl.float32)
        most_below = tl.full((_TILE,), -_INFINITY, tl.float32)
        for start in range(0, vocab_size, _TILE):
            logits = _load_tile(row, start, vocab_size)
            kept += tl.where(logits > middle, _weights(logits, peak, temperature) if BY_MASS else 1.0, 0.0)
            least_above = tl.where(logits > middle, tl.minimum(least_above, logits), least_above)
            most_below = tl.where(logits <= middle, tl.maximum(most_below, logits), most_below)
        if tl.sum(kept) >= needed:
            threshold = tl.min(least_above)
        else:
            upper = tl.max(most_below)
    return threshold


@triton.jit
def _shortlist(
    top_k: tl.tensor, row: tl.tensor, vocab_size: tl.tensor, peak: tl.tensor, peaks: tl.tensor, scratch: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A short row that has the top k logits and few others, and its length; or the row itself, if they do not fit.

    The k-th largest of the lanes' peaks is at most the k-th largest logit. The logits from there up keep their lanes
    and their order, so any sum over them has the bits that it has over the row.
    """
    lanes = tl.arange(0, _TILE)
    tl.store(scratch + lanes, peaks)
    tl.debug_barrier()
    least = _raise_threshold(tl.full((), -_INFINITY, tl.float32), top_k, scratch, _TILE, peak, 1.0, False)
    tl.debug_barrier()
    ends = tl.full((_TILE,), 0, tl.int32)
    for start in range(0, vocab_size, _TILE):
        logits = _load_tile(row, start, vocab_size)
        is_kept = (logits >= least) & (logits > -_INFINITY)
        for end in tl.static_range(0, _SHORTLIST, _TILE):  # one scattered store would change the tiles' layout
            tl.store(scratch + end + lanes, logits, mask=is_kept & (ends == end))
        ends += tl.where(is_kept, _TILE, 0)
    for end in tl.static_range(0, _SHORTLIST, _TILE):
        tl.store(scratch + end + lanes, -_INFINITY, mask=ends <= end)
    tl.debug_barrier()
    length = tl.max(ends) // _TILE * _TILE  # which tells the compiler that it may load wide
    if length <= _SHORTLIST:
        row, vocab_size = scratch, length
    return row, vocab_size


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _exponential_noise(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """`reference.exponential_noise`, in wrapping 32-bit arithmetic."""
    bits = _mix(_mix(tokens.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Triton has no portable log1p. Scaling by the fraction of `uniform` that survived rounding is as precise.
    rest = 1 - uniform
    return tl.where(rest == 1, uniform, -tl.log(rest) * (uniform / tl.maximum(1 - rest, 2.0**-24)))


@triton.jit(do_not_specialize=["temperatures", "top_ks", "top_ps", "min_ps", "noise_keys", "out", "cutoffs"])
def _sample(
    all_logits: tl.tensor,
    vocab_size: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    noise_keys: tl.tensor,
    out: tl.tensor,
    cutoffs: tl.tensor,
    scratch: tl.tensor,  # [rows, _SHORTLIST]
) -> None:
    """One program samples one row: of the tokens that pass the filters, the largest weight / noise wins."""
    wait_for_inputs()
    index = tl.program_id(0)
    row = all_logits + index.to(tl.int64) * vocab_size
    temperature = tl.load(temperatures + index)
    peak, token, peaks = _largest(row, vocab_size)
    threshold = tl.full((), -_INFINITY, tl.float32)
    if temperature > 0:
        top_k, top_p = tl.load(top_ks + index), tl.load(top_ps + index)
        kept, count = row, tl.cast(vocab_size, tl.int32)  # the logits over which the thresholds are searched
        if top_k < vocab_size:
            if (top_k <= _MAX_SHORTLISTED) & (count > _SHORTLIST):
                kept, count = _shortlist(top_k.to(tl.float32), row, count, peak, peaks, scratch + index * _SHORTLIST)
            threshold = _raise_threshold(threshold, top_k.to(tl.float32), kept, count, peak, temperature, False)
        if top_p < 1:
            needed = top_p * _mass_from(threshold, kept, count, peak, temperature)
            threshold = _raise_threshold(threshold, needed, kept, count, peak, temperature, True)
        min_p = tl.load(min_ps + index)
        if min_p > 0:
            threshold = tl.maximum(threshold, _least_with_weight(min_p, row, vocab_size, peak, temperature))

        key = tl.load(noise_keys + index)
        best_ratios, starts = tl.full((_TILE,), 0, tl.float32), tl.full((_TILE,), 0, tl.int32)
        for start in range(0, vocab_size, _TILE):
            logits = _load_tile(row, start, vocab_size)
            weights = _weights(logits, peak, temperature)
            ratios = weights / _exponential_noise(key, start + tl.arange(0, _TILE))
            leads = (logits >= threshold) & (ratios > best_ratios)
            best_ratios, starts = tl.where(leads, ratios, best_ratios), tl.where(leads, start, starts)
        best, drawn = _winner(best_ratios, starts)
        token = tl.where(best > 0, drawn, token)  # no token has a weight if the peak is infinite
    tl.store(out + index, token)
    tl.store(cutoffs + index, threshold)


def sample(logits: Tensor, params: SamplingBatch, out: Tensor, cutoffs: Tensor, scratch: Tensor) -> None:
    by_row = params.temperature, params.top_k, params.top_p, params.min_p, params.noise_key, out, cutoffs
    vocab_size = logits.shape[1]
    needs = _SHORTLIST.value if vocab_size > _SHORTLIST.value else 1
    for rows, (shortlists,) in row_chunks(scratch, len(logits), (needs, torch.float32)):
        own = (each[rows] for each in by_row)
        _sample[(len(shortlists),)](logits[rows], vocab_size, *own, shortlists, **options(_WARPS))


@triton.jit(do_not_specialize=["out"])
def _logsumexp(all_logits: tl.tensor, vocab_size: tl.tensor, out: tl.tensor) -> None:
    wait_for_inputs()
    row = all_logits + tl.program_id(0).to(tl.int64) * vocab_size
    peak, _, _ = _largest(row, vocab_size)
    peak = tl.where(tl.abs(peak) == _INFINITY, 0.0, peak)
    tl.store(out + tl.program_id(0), peak + tl.log(_mass_from(-_INFINITY, row, vocab_size, peak, 1.0)))


def logsumexp(logits: Tensor, out: Tensor) -> None:
    rows, vocab_size = logits.shape
    _logsumexp[(rows,)](logits, vocab_size, out, **options(_WARPS))
