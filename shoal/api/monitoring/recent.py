"""Statistics of the last two minutes, second by second, for the live page."""

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

HISTORY_SECONDS = 120
WINDOW_SECONDS = 60  # the span of the percentiles and of the mean hit rate
_LISTED_REQUESTS = 8
_BINS_PER_E = 50  # bins for each factor of e, so a percentile is within 1% of a latency that occurred
_MIN_SECONDS = 1e-6


class LatencyHistogram:
    """Counts latencies in logarithmic bins. Prometheus's buckets are too coarse for showing a percentile."""

    __slots__ = ("_bins",)

    def __init__(self) -> None:
        self._bins: dict[int, int] = defaultdict(int)

    def add(self, seconds: float) -> None:
        self._bins[round(_BINS_PER_E * math.log(seconds if seconds > _MIN_SECONDS else _MIN_SECONDS))] += 1

    def update(self, other: "LatencyHistogram") -> None:
        for number, count in other._bins.items():
            self._bins[number] += count

    @staticmethod
    def percentiles_ms(histograms: Sequence["LatencyHistogram"], *percents: int) -> list[float | None]:
        """Nearest-rank percentiles of the histograms together, or None for each if they are all empty."""
        bins: Counter[int] = Counter()
        for histogram in histograms:
            bins.update(histogram._bins)
        ordered, total = sorted(bins.items()), bins.total()

        def percentile(percent: int) -> float | None:
            seen = 0
            for number, count in ordered:
                if (seen := seen + count) * 100 >= percent * total:
                    return 1000 * math.exp(number / _BINS_PER_E)
            return None

        return list(map(percentile, percents))


@dataclass(slots=True)
class SecondStats:
    """The token counts and latencies of the second that begins at `start`."""

    start: int
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    ttft: LatencyHistogram = field(default_factory=LatencyHistogram)
    itl: LatencyHistogram = field(default_factory=LatencyHistogram)

    def update(self, other: "SecondStats") -> None:
        self.prompt_tokens += other.prompt_tokens
        self.cached_tokens += other.cached_tokens
        self.generated_tokens += other.generated_tokens
        self.ttft.update(other.ttft)
        self.itl.update(other.itl)


@dataclass(frozen=True, slots=True)
class FinishedRequest:
    """A row of the live page's table of the latest requests."""

    id: str
    reason: str
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    first_token_ms: float | None
    total_ms: float
    time: float = field(default_factory=time.time)  # when it ended, in Unix time


def _hit_rate(seconds: Sequence[SecondStats]) -> float | None:
    prompt_tokens = sum(second.prompt_tokens for second in seconds)
    return sum(second.cached_tokens for second in seconds) / prompt_tokens if prompt_tokens else None


def _latency_summary(histograms: Sequence[LatencyHistogram]) -> dict[str, Any]:
    p50, p99 = LatencyHistogram.percentiles_ms(histograms[-WINDOW_SECONDS - 1 :], 50, 99)
    return {
        "p50": p50,
        "p99": p99,
        "history": [LatencyHistogram.percentiles_ms([histogram], 50)[0] for histogram in histograms[:-1]],
    }


class RecentStats:
    """A sliding window of `SecondStats`, and the latest requests. Its size does not depend on the load."""

    def __init__(self) -> None:
        self.finished: deque[FinishedRequest] = deque(maxlen=_LISTED_REQUESTS)
        self._seconds = deque([SecondStats(-1)], maxlen=HISTORY_SECONDS + 1)  # only those in which something happened

    @classmethod
    def merged(cls, parts: Iterable[tuple["RecentStats", float]], now: float) -> "RecentStats":
        """The sum of several processes' statistics, each given with what its clock says at `now`."""
        merged, seconds, finished = cls(), dict[int, SecondStats](), list[FinishedRequest]()
        for part, its_now in parts:
            finished += part.finished
            for second in part._seconds:
                start = second.start + int(now) - int(its_now)
                seconds.setdefault(start, SecondStats(start)).update(second)
        merged._seconds.extend(seconds[start] for start in sorted(seconds))
        merged.finished.extend(sorted(finished, key=lambda request: request.time))
        return merged

    def at(self, now: float) -> SecondStats:
        """The statistics of the current second, for the caller to add to."""
        if (second := self._seconds[-1]).start != int(now):
            self._seconds.append(second := SecondStats(int(now)))
        return second

    def summary(self, now: float) -> dict[str, Any]:
        """The live page's figures. Histories end with the last whole second; percentiles include the current one."""
        known = {second.start: second for second in self._seconds}
        seconds = [known.get(start) or SecondStats(start) for start in range(int(now) - HISTORY_SECONDS, int(now) + 1)]
        return {
            "window_seconds": WINDOW_SECONDS,
            "generated_tokens": [second.generated_tokens for second in seconds[:-1]],
            "prompt_tokens": [second.prompt_tokens for second in seconds[:-1]],
            "hit_rate": {
                "mean": _hit_rate(seconds[-WINDOW_SECONDS - 1 :]),
                "history": [_hit_rate([second]) for second in seconds[:-1]],
            },
            "first_token_ms": _latency_summary([second.ttft for second in seconds]),
            "inter_token_ms": _latency_summary([second.itl for second in seconds]),
            "finished": [asdict(request) for request in reversed(self.finished)],
        }
