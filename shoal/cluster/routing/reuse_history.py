"""The router's history of prompt blocks, from which it tells workers how to evict better than LRU.

A block's *frequency class* says how many prompts have had it, even if it was evicted in between: 1, 2, up to 4, or
more. Only the router can know that, since an evicted prefix may come back on any worker. Frequent blocks tend to be
used again, but whether it pays to keep them for longer depends on the traffic and on the size of the caches.

So the history measures, for each class, how old a block is when it is next used. If a class is evicted at the age T,
then for each use of one of its blocks

    hits(T)      = the share that are used again before the age T
    occupancy(T) = the mean of min(T, the age at which it is used again)

and the caches are full when the classes' occupancies add up to their capacity (Che's approximation). Of the ages that
fill them, those with the most hits give the classes' *relative lifetimes*. If all are equal, that is LRU.

Time is counted in prompt blocks routed, so neither idle time nor the speed of the workers changes anything.
"""

import math
from collections import OrderedDict, deque
from itertools import groupby, repeat

import numpy as np
import numpy.typing as npt
from numpy.lib.stride_tricks import sliding_window_view

from shoal.request import NUM_FREQUENCY_CLASSES

_COUNT_BITS = NUM_FREQUENCY_CLASSES - 1
_MAX_COUNT = (1 << _COUNT_BITS) - 1
_CLASS_OF_COUNT = [(count - 1).bit_length() for count in range(_MAX_COUNT + 1)]
_BINS_PER_DOUBLING = 4  # ages are counted in logarithmic bins
_NUM_BINS = 60 * _BINS_PER_DOUBLING
_BIN_ENDS = 2.0 ** (np.arange(1, _NUM_BINS + 1) / _BINS_PER_DOUBLING)
_MAX_SHIFT = 10 * _BINS_PER_DOUBLING  # in bins, between the lifetimes of two classes
_HISTORY_CAPACITIES = 16  # it remembers so many times the blocks that the caches hold, and its counts fade as slowly
_MAX_ENTRIES = 1 << 17  # past this, it follows only a sample of the blocks, chosen by their hashes
_FITS_PER_CAPACITY = 4  # how often lifetimes are fitted while as many blocks are routed as the caches hold
_MIN_BLOCKS_PER_FIT = 1024
_MIN_OBSERVED = 0.25  # an age that a smaller share of the uses has reached gives too few reuses to scale up further
_TINY = 1e-9
_MIN_GAIN = 1.002  # a smaller predicted gain over LRU may be noise

_Floats = npt.NDArray[np.float64]


def _zero_counts() -> list[list[int]]:
    """By class: the reuses in each bin of ages, and last the number of uses."""
    return [[0] * (_NUM_BINS + 1) for _ in range(NUM_FREQUENCY_CLASSES)]


def _at_least(ends: list[int]) -> list[int]:
    """From the end of each class's last block, the number of leading blocks that reach each class but the first."""
    return [max(ends[frequency_class:]) for frequency_class in range(1, NUM_FREQUENCY_CLASSES)]


class ReuseHistory:
    """Remembers recent prompts' blocks in bounded memory, and fits `lifetimes` to them."""

    def __init__(self) -> None:
        self.lifetimes: tuple[float, ...] | None = None  # by class, relative to the first; None while LRU is best
        self._now = self._last_fit = 0
        self._last_uses = OrderedDict[int, int]()  # (time << _COUNT_BITS) + prompts, by block hash, from the oldest
        self._max_entries = _MAX_ENTRIES
        self._sample_mask = 0  # a block is followed if its hash has none of these bits
        self._recent_counts = _zero_counts()  # since the last fit
        self._counts = np.array(_zero_counts(), float)
        self._observable = np.zeros((NUM_FREQUENCY_CLASSES, _NUM_BINS))  # the uses that have reached each age
        # At each recent fit, the time and each class's uses so far.
        self._total_uses = deque([(0, np.zeros(NUM_FREQUENCY_CLASSES))], _HISTORY_CAPACITIES * _FITS_PER_CAPACITY * 4)

    def record(self, blocks: npt.ArrayLike, capacity: int) -> list[int]:
        """Note a prompt's block hashes. For each class but the first, return how many leading blocks reach it.

        `capacity` is the number of blocks that the caches hold.
        """
        hashes = np.asarray(blocks, np.uint64)
        self._now += len(hashes)
        now, last_uses, counts = self._now, self._last_uses, self._recent_counts
        [indices] = (hashes & self._sample_mask == 0).nonzero()
        sampled, ends, end = hashes[indices].tolist(), [0] * NUM_FREQUENCY_CLASSES, 0
        # The blocks that were last used together are counted together.
        for last_use, run in groupby(list(map(last_uses.pop, sampled, repeat(0)))):
            end += (length := len(list(run)))
            if count := last_use & _MAX_COUNT:
                age = now - (last_use >> _COUNT_BITS)
                counts[_CLASS_OF_COUNT[count]][int(_BINS_PER_DOUBLING * math.log2(age or 1))] += length
            count += count < _MAX_COUNT
            counts[frequency_class := _CLASS_OF_COUNT[count]][-1] += length
            ends[frequency_class] = indices.item(end - 1) + 1
            use = (now << _COUNT_BITS) + count
            for block in sampled[end - length : end]:
                last_uses[block] = use
        while len(last_uses) > self._max_entries:
            last_uses.popitem(last=False)
        if capacity and now - self._last_fit >= max(capacity // _FITS_PER_CAPACITY, _MIN_BLOCKS_PER_FIT):
            self._fit(capacity)
        return _at_least(ends)

    def look_up(self, blocks: npt.ArrayLike) -> list[int]:
        """Return what `record` does, for a prompt that it has counted already."""
        ends = [0] * NUM_FREQUENCY_CLASSES
        for end, block in enumerate(np.asarray(blocks, np.uint64).tolist(), 1):
            if last_use := self._last_uses.get(block):
                ends[_CLASS_OF_COUNT[last_use & _MAX_COUNT]] = end
        return _at_least(ends)

    def _fit(self, capacity: int) -> None:
        span = _HISTORY_CAPACITIES * max(capacity, _MIN_BLOCKS_PER_FIT)
        fading = math.exp((self._last_fit - self._now) / span)
        recent = (self._sample_mask + 1) * np.array(self._recent_counts)
        self._total_uses.append((self._now, self._total_uses[-1][1] + recent[:, -1]))
        self._counts = fading * self._counts + recent
        until_now, until_last_fit = self._uses_until(self._now, self._last_fit)
        self._observable = fading * self._observable + until_now - until_last_fit
        self._recent_counts, self._last_fit = _zero_counts(), self._now
        self._sample_mask = (1 << (span // _MAX_ENTRIES).bit_length()) - 1
        self._max_entries = span // (self._sample_mask + 1)
        if num_uses := (uses := self._counts[:, -1]).sum():
            # A young use cannot yet have been followed by a late one, so late reuses are undercounted at first.
            observed = np.maximum(self._observable / np.maximum(uses[:, None], _TINY), _MIN_OBSERVED)
            self.lifetimes = best_lifetimes(self._counts[:, :-1] / observed / num_uses, uses / num_uses, capacity)

    def _uses_until(self, *moments: int) -> _Floats:
        """[moment, class, age bin]: how many uses had reached that age at that time."""
        times, totals = map(np.array, zip(*self._total_uses, strict=True))
        return np.array([[np.interp(each - _BIN_ENDS, times, of_class) for of_class in totals.T] for each in moments])


def best_lifetimes(reuses: _Floats, uses: _Floats, capacity: int) -> tuple[float, ...] | None:
    """The relative lifetimes that give the most hits, or None if LRU is as good.

    `reuses` is [class, age bin] and `uses` is [class], both for each block routed. Only the step from the first class
    to the second is fitted, since a free lifetime for each class follows the noise. From there on, lifetimes are in
    proportion to the chance of reuse.
    """
    hits = reuses.cumsum(axis=1)
    not_yet_reused = np.maximum(uses[:, None] - hits + reuses / 2, 0)  # in the middle of each bin
    occupancy = (not_yet_reused * np.diff(_BIN_ENDS, prepend=0)).cumsum(axis=1)
    # A block must outlive its children, whose class is no higher. So the chances are made never to fall.
    chances = np.maximum.accumulate(np.maximum(hits[:, -1] / np.maximum(uses, _TINY), _TINY))
    later_steps = np.minimum(_BINS_PER_DOUBLING * np.log2(chances[1:] / chances[1]), _MAX_SHIFT).round().astype(int)
    # [candidate, class]: a class's lifetime over that of the first, in bins. The last candidate is LRU.
    shifts = np.zeros((_MAX_SHIFT + 2, len(uses)), int)
    shifts[:-1, 1:] = np.arange(_MAX_SHIFT + 1)[:, None] + later_steps

    def total(by_age: _Floats) -> _Floats:
        """[candidate, the first class's lifetime]: the sum over the classes."""
        windows = sliding_window_view(by_age, _NUM_BINS - 2 * _MAX_SHIFT, axis=1)
        return np.asarray(windows[np.arange(len(uses)), shifts].sum(axis=1))

    *total_hits, lru_hits = map(np.interp, repeat(capacity), total(occupancy), total(hits))
    best = int(np.argmax(total_hits))
    if total_hits[best] <= _MIN_GAIN * lru_hits:
        return None
    return tuple((2 ** (shifts[best] / _BINS_PER_DOUBLING)).tolist())
