"""The last two minutes, second by second, for the live page. Its size does not depend on the load."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

HISTORY_SECONDS = 120
WINDOW_SECONDS = 60  # what the headline figures cover
_LISTED_REQUESTS = 8
_BINS_PER_E = 50  # so a percentile is within 1% of a latency that occurred
_SHORTEST = 1e-6


class Latencies:
    """Counts in bins of equal ratio. Prometheus's buckets are too coarse to show a figure from."""

    __slots__ = ("_bins",)

    def __init__(self) -> None:
        self._bins: dict[int, int] = defaultdict(int)

    def add(self, seconds: float) -> None:
        self._bins[round(_BINS_PER_E * math.log(seconds if seconds > _SHORTEST else _SHORTEST))] += 1

    @staticmethod
    def percentiles_ms(parts: Sequence["Latencies"], *percents: int) -> list[float | None]:
        """By nearest rank, over all the parts; None where they are empty."""
        bins: Counter[int] = Counter()
        for part in parts:
            bins.update(part._bins)
        ordered, total = sorted(bins.items()), bins.total()

        def at(percent: int) -> float | None:
            seen = 0
            for number, count in ordered:
                if (seen := seen + count) * 100 >= percent * total:
                    return 1000 * math.exp(number / _BINS_PER_E)
            return None

        return list(map(at, percents))


@dataclass(slots=True)
class Second:
    start: int
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    first_token: Latencies = field(default_factory=Latencies)
    inter_token: Latencies = field(default_factory=Latencies)


@dataclass(frozen=True, slots=True)
class Finished:
    id: str
    reason: str
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    first_token_ms: float | None
    total_ms: float


def _hit_rate(seconds: Sequence[Second]) -> float | None:
    prompt_tokens = sum(second.prompt_tokens for second in seconds)
    return sum(second.cached_tokens for second in seconds) / prompt_tokens if prompt_tokens else None


def _latency(parts: Sequence[Latencies]) -> dict[str, Any]:
    p50, p99 = Latencies.percentiles_ms(parts[-WINDOW_SECONDS - 1 :], 50, 99)
    return {"p50": p50, "p99": p99, "history": [Latencies.percentiles_ms([part], 50)[0] for part in parts[:-1]]}


class Recent:
    def __init__(self) -> None:
        self.finished: deque[Finished] = deque(maxlen=_LISTED_REQUESTS)
        self._seconds = deque([Second(-1)], maxlen=HISTORY_SECONDS + 1)  # only those in which something happened

    def at(self, now: float) -> Second:
        if (second := self._seconds[-1]).start != int(now):
            self._seconds.append(second := Second(int(now)))
        return second

    def summary(self, now: float) -> dict[str, Any]:
        """Histories run from the oldest second to the last whole one. The window includes the current one too."""
        known = {second.start: second for second in self._seconds}
        seconds = [known.get(start) or Second(start) for start in range(int(now) - HISTORY_SECONDS, int(now) + 1)]
        return {
            "window_seconds": WINDOW_SECONDS,
            "generated_tokens": [second.generated_tokens for second in seconds[:-1]],
            "prompt_tokens": [second.prompt_tokens for second in seconds[:-1]],
            "hit_rate": {
                "mean": _hit_rate(seconds[-WINDOW_SECONDS - 1 :]),
                "history": [_hit_rate([second]) for second in seconds[:-1]],
            },
            "first_token_ms": _latency([second.first_token for second in seconds]),
            "inter_token_ms": _latency([second.inter_token for second in seconds]),
            "finished": [asdict(request) for request in reversed(self.finished)],
        }
