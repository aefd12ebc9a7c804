"""The rates that workers measure while they serve, by which the router weighs fetching KV against computing it."""

import math
from collections import deque
from itertools import accumulate

from shoal.cluster.messages import Measurements

ASSUMED_PEER_BYTES_PER_SECOND = 10**9  # until a pull has been measured
_NUM_SAMPLES = 8
_PREFILL_WEIGHT = 0.1  # of one report, in the moving average
_MAX_PROBE_INTERVAL = 64  # in tokens computed for each token that a probe pulls


class TransferRate:
    """The rate of recent transfers: their median by bytes, or the latest rate if that is higher.

    Delays and fixed costs only ever lower a sample. So one slow or small transfer among others does not lower it, and
    one fast transfer is enough to try the next.
    """

    def __init__(self) -> None:
        self.bytes_per_second: float | None = None
        self._samples: deque[tuple[float, int]] = deque(maxlen=_NUM_SAMPLES)  # (rate, bytes)

    def record(self, num_bytes: int, seconds: float) -> None:
        """Add a sample, unless it took no time. One without bytes has failed, and weighs as much as the largest."""
        if seconds <= 0:
            return
        latest = max(num_bytes, 1) / seconds
        self._samples.append((latest, num_bytes or max((size for _, size in self._samples), default=1)))
        rates, sizes = zip(*sorted(self._samples, reverse=True), strict=True)
        half = sum(sizes) / 2
        median = next(rate for rate, size in zip(rates, accumulate(sizes), strict=True) if size >= half)
        self.bytes_per_second = max(median, latest)


class Rates:
    """One deployment's rates of prefill and of pulls. `pull_cost` is the time to pull over the time to compute.

    Only a pull can show that pulls have become fast. So while they seem too slow, a few are made anyway, as *probes*.
    """

    def __init__(self, peer_bytes_per_second: int | None) -> None:
        """`peer_bytes_per_second` is the setting: None to measure it, and 0 for no pulls."""
        self.prefill_bytes_per_second = 0.0  # the KV that a worker computes; 0 until one has reported it
        self.pull_cost = math.inf
        self._peer_bytes_per_second = peer_bytes_per_second
        self._pulls = TransferRate()
        self._probe_interval = 1
        self._tokens_until_probe = 0

    def record(self, measured: Measurements, *, pulls_may_wait: bool = False) -> None:
        """Take in what one worker has reported.

        If its `pulls_may_wait` for a prefill, they went no faster than that prefill. So they can only raise the rate.
        """
        if latest := measured.prefill_tokens_per_second * measured.kv_bytes_per_token:
            weight = _PREFILL_WEIGHT if self.prefill_bytes_per_second else 1
            self.prefill_bytes_per_second += weight * (latest - self.prefill_bytes_per_second)
        num_bytes, seconds = measured.pulled
        if not pulls_may_wait or num_bytes > seconds * self._link_rate:
            self._pulls.record(num_bytes, seconds)
        if (link_rate := self._link_rate) and self.prefill_bytes_per_second:
            self.pull_cost = self.prefill_bytes_per_second / link_rate
        if self.pull_cost < 1:
            self._probe_interval, self._tokens_until_probe = 1, 0

    @property
    def _link_rate(self) -> float:
        if self._peer_bytes_per_second is None:
            return self._pulls.bytes_per_second or ASSUMED_PEER_BYTES_PER_SECOND
        return self._peer_bytes_per_second

    @property
    def is_probing(self) -> bool:
        """Whether pulls seem slower than computing, by a rate that a probe could correct."""
        return self._peer_bytes_per_second is None and 1 <= self.pull_cost < math.inf

    def take_probe(self, num_tokens: int) -> bool:
        """Return whether to pull these tokens as a probe. Each probe doubles the interval to the next, to a limit."""
        self._tokens_until_probe -= num_tokens
        if self._tokens_until_probe >= 0:
            return False
        self._tokens_until_probe = self._probe_interval * num_tokens
        self._probe_interval = min(2 * self._probe_interval, _MAX_PROBE_INTERVAL)
        return True
