"""The autoscaling policy: how many workers to add or retire, given the load. The server and the simulator both run it.

It adds workers when requests have queued for `upscale_delay`, and the queue is not about to end. It retires workers
when, for `downscale_delay`, fewer would have carried the load with room to spare.

A worker's capacity is seldom its `max_num_seqs`, since its KV cache or its speed may be the limit. So the policy
measures it while requests queue, both as requests at once and as tokens a second. That prevents flapping: the load
that made it add a worker is too large to make it retire that worker. Requests alone would not do. A worker that is
relieved of half its traffic gets faster, and so has far fewer than half as many requests open.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from shoal.config import EngineConfig

SAMPLE_PERIOD_SECONDS = 1.0
_TARGET_UTILISATION = 0.7  # of the workers that would remain after a scale-down
_MAX_FACTOR = 2  # by which one decision multiplies or divides the workers: a backlog overstates the lasting load
_CATCH_UP_SECONDS = 60.0  # a queue that will be gone so soon would be gone before a new worker is ready


@dataclass(frozen=True)
class LoadSample:
    """The load at one moment. Prefill workers are left out of every field, since their number is fixed."""

    num_workers: int  # with those that are starting or wait for a node, and without those that are leaving
    num_ready: int
    running: int  # requests, summed over the ready workers
    waiting: int
    tokens_per_second: float  # uncached prompt tokens and output tokens, since the previous sample
    max_num_seqs: int  # of one worker


@dataclass
class _Queueing:
    """Sums over the samples since requests began to queue."""

    first_waiting: int
    num_samples: int = 0
    running: int = 0
    tokens_per_second: float = 0.0


class _Demand:
    """One measure of the load, and how much of it one worker can carry."""

    def __init__(self, config: EngineConfig) -> None:
        self.capacity = math.inf
        self._recent = 0.0  # on all workers; a moving average over about `upscale_delay`
        self._lasting = 0.0  # on each worker; a moving average over about `downscale_delay`
        self._recent_weight = SAMPLE_PERIOD_SECONDS / config.upscale_delay
        self._lasting_weight = SAMPLE_PERIOD_SECONDS / config.downscale_delay

    def record(self, demand: float, carried_by_each: float) -> None:
        self._recent += self._recent_weight * (demand - self._recent)
        self._lasting += self._lasting_weight * (carried_by_each - self._lasting)
        self.capacity = max(self.capacity, self._lasting)  # the traffic may be lighter than when it was measured

    def set_capacity(self, carried_by_each: float) -> None:
        self.capacity = self._lasting = max(carried_by_each, 1)

    def workers_needed(self, max_capacity: float = math.inf) -> int:
        return math.ceil(self._recent / (_TARGET_UTILISATION * min(self.capacity, max_capacity)))


class AutoscalingPolicy:
    """Turns a sample of the load, taken every `SAMPLE_PERIOD_SECONDS`, into a decision. It has no clock and no I/O."""

    def __init__(self, config: EngineConfig) -> None:
        assert config.max_workers
        self._config = config
        self._fewest = config.fewest_workers - config.prefill_workers
        self._most = config.max_workers - config.prefill_workers
        self._requests, self._tokens = _Demand(config), _Demand(config)
        self._size = (0, 0)  # the workers and the ready workers, on which the delays below were counted
        self._queueing: _Queueing | None = None
        self._num_quiet_samples = 0  # in a row, in which fewer workers would have been enough
        self._most_needed = 0  # in any of those samples

    def decide(self, load: LoadSample) -> int:
        """How many workers to add or, if it is negative, to retire."""
        if self._size != (load.num_workers, load.num_ready):
            self._size = load.num_workers, load.num_ready
            self.restart_delays()
        if not load.num_ready:
            return 0  # the workers are being replaced, so the load says nothing about their number
        self._requests.record(load.running + load.waiting, load.running / load.num_ready)
        self._tokens.record(load.tokens_per_second, load.tokens_per_second / load.num_ready)
        if load.waiting >= self._config.upscale_queue_length * load.num_ready:
            self._num_quiet_samples = self._most_needed = 0
            return self._workers_to_add(load)
        self._queueing = None
        return -self._workers_to_retire(load)

    def restart_delays(self) -> None:
        """Count both delays afresh, because the recent samples no longer describe these workers."""
        self._queueing, self._num_quiet_samples, self._most_needed = None, 0, 0

    def _workers_to_add(self, load: LoadSample) -> int:
        if not (queueing := self._queueing):
            self._queueing = _Queueing(load.waiting)
            return 0
        queueing.num_samples += 1
        queueing.running += load.running
        queueing.tokens_per_second += load.tokens_per_second
        if (seconds := queueing.num_samples * SAMPLE_PERIOD_SECONDS) < self._config.upscale_delay:
            return 0
        self._queueing = _Queueing(load.waiting)
        if (queueing.first_waiting - load.waiting) / seconds * _CATCH_UP_SECONDS > load.waiting:
            return 0
        self._requests.set_capacity(queueing.running / queueing.num_samples / load.num_ready)
        self._tokens.set_capacity(queueing.tokens_per_second / queueing.num_samples / load.num_ready)
        needed = math.ceil((load.running + load.waiting) / self._requests.capacity)
        # The bound is on the ready workers, so those that wait for a node cannot lead to ever more.
        target = min(max(needed, load.num_ready + 1), _MAX_FACTOR * load.num_ready, self._most)
        return max(0, target - load.num_workers)

    def _workers_to_retire(self, load: LoadSample) -> int:
        needed = max(self._requests.workers_needed(load.max_num_seqs), self._tokens.workers_needed(), self._fewest)
        if needed >= load.num_workers:
            self._num_quiet_samples = self._most_needed = 0
            return 0
        self._num_quiet_samples += 1
        self._most_needed = max(self._most_needed, needed)
        if self._num_quiet_samples * SAMPLE_PERIOD_SECONDS <= self._config.downscale_delay:
            return 0
        return load.num_workers - max(self._most_needed, math.ceil(load.num_workers / _MAX_FACTOR))


def requests_to_move(loads: Sequence[tuple[int, int]]) -> list[int]:
    """Given each ready worker's (running, waiting) requests, how many of its waiting ones exceed an even share.

    A request waits on the worker to which it was routed. So these are routed again when a new worker is ready.
    """
    share = math.ceil(sum(map(sum, loads)) / len(loads))
    return [min(waiting, max(0, running + waiting - share)) for running, waiting in loads]
