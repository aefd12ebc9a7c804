"""Decides how many tokens a draft model drafts in each step, from measured step times and the acceptance rate.

It takes the length that should give the most tokens a second, which may be none. Finding that out costs time, and so
does a draft model's pass over a long prompt. A time budget bounds that cost: it grows by the time that drafts save and
by 1% of all time, and shrinks by what drafts lose. While it is negative, only what has been measured to gain goes on.
In a large batch drafts are unlikely to gain, so there the budget must cover an attempt before it starts.
"""

import math
from collections import defaultdict, deque
from typing import NamedTuple

_EXPLORATION_SHARE = 0.01
_MAX_BUDGET_STEPS = 64  # the budget holds no more than the time of so many steps
_ATTEMPT_STEPS = 2  # about what it costs to time a few lengths
_GRACE_STEPS = 8  # for which exploration outlasts the budget, so that a pass over a prompt is not paid for in vain
_PRIOR_ACCEPTANCE = 0.7  # it weighs as much as one draft token
_INITIAL_TOKENS = 3.0  # at the start it weighs this much more, so that a few early rejections do not end the attempt
_TOKEN_DECAY, _STEP_DECAY = 0.97, 0.995  # of the acceptance counts, for each verified token and for each step
_MIN_SAMPLES, _MAX_SAMPLES = 2, 4  # of a step time. The least counts, since other work only ever adds to it
_SAMPLE_LIFETIME = 256  # in steps of the same batch size
_BATCH_SIZE_BITS = 3  # batch sizes that differ only below their leading bits share their step times


class StepReport(NamedTuple):
    """What a finished step cost, and what its drafts gave."""

    seconds: float
    batch_size: int
    draft_length: int  # the longest draft
    is_decode: bool  # apart from drafts, it had one token of each request
    is_catching_up: bool  # the draft model made a long pass over a request's earlier tokens
    has_draft_work: bool  # the draft model ran for the sake of this step's drafts, or of the next one's
    num_accepted: int
    num_rejected: int  # at most one for each request, since the tokens after it say nothing


class _StepTimes:
    """The recent times of decode steps of one batch size, by draft length."""

    def __init__(self) -> None:
        self.seconds: dict[int, float] = {}
        self._samples: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_MAX_SAMPLES))
        self._expiry: dict[int, int] = {}
        self._num_steps = 0

    def record(self, draft_length: int, seconds: float) -> None:
        self._num_steps += 1
        self._expiry[draft_length] = self._num_steps + _SAMPLE_LIFETIME
        (samples := self._samples[draft_length]).append(seconds)
        if len(samples) >= _MIN_SAMPLES:
            self.seconds[draft_length] = min(samples)
        for length in [length for length, expiry in self._expiry.items() if expiry < self._num_steps]:
            del self._expiry[length], self._samples[length]
            self.seconds.pop(length, None)


class DraftPolicy:
    """Chooses the draft length of each step. Its choices change how long an answer takes, and never the answer."""

    def __init__(self, max_small_batch: int) -> None:
        self._max_small_batch = max_small_batch
        self._times: defaultdict[int, _StepTimes] = defaultdict(_StepTimes)
        self._accepted, self._verified = _PRIOR_ACCEPTANCE * _INITIAL_TOKENS, _INITIAL_TOKENS
        self._budget_seconds = 0.0
        self._steps_over_budget = 0  # in a row
        self._steps_below_attempt = _GRACE_STEPS  # in a row, in which the budget did not cover an attempt

    def may_explore(self, batch_size: int) -> bool:
        """Whether time may be spent on what is not known to gain: an untried length, or a long pass over a prompt."""
        is_small = batch_size <= self._max_small_batch
        return (self._steps_over_budget if is_small else self._steps_below_attempt) < _GRACE_STEPS

    def can_afford(self, batch_size: int, num_steps: float) -> bool:
        """Whether a long pass may start that takes the time of so many steps."""
        plain_seconds = self._times_of(batch_size).seconds.get(0, math.inf)
        return batch_size <= self._max_small_batch or num_steps * plain_seconds <= self._budget_seconds

    def choose(self, batch_size: int, num_drafting: int, max_length: int) -> int | None:
        """Return the draft length for `num_drafting` of a batch's requests.

        None means that drafts do not pay. 0 means that they may, but that a step without them must be timed first.
        """
        measured = self._times_of(batch_size).seconds
        if 0 not in measured:
            return 0
        may_explore = self.may_explore(batch_size)
        acceptance = (self._accepted + _PRIOR_ACCEPTANCE * may_explore) / (self._verified + 1)
        num_tokens, seconds = float(batch_size), measured[0]
        best, best_rate = None, num_tokens / seconds
        for length in range(1, min(max_length, max(measured) + 1) + 1):
            num_tokens += num_drafting * acceptance**length
            seconds = measured.get(length, seconds)  # an untried length is taken to cost no more than a shorter one
            if (length in measured or may_explore) and num_tokens / seconds > best_rate:
                best, best_rate = length, num_tokens / seconds
        return best

    def record(self, report: StepReport) -> None:
        times = self._times_of(report.batch_size)
        num_verified = report.num_accepted + report.num_rejected
        decay = _STEP_DECAY * _TOKEN_DECAY**num_verified
        self._accepted = decay * self._accepted + report.num_accepted
        self._verified = decay * self._verified + num_verified
        self._budget_seconds += _EXPLORATION_SHARE * report.seconds
        if plain_seconds := times.seconds.get(0):
            if report.has_draft_work:
                self._budget_seconds += plain_seconds * (1 + report.num_accepted / report.batch_size) - report.seconds
            self._budget_seconds = min(self._budget_seconds, _MAX_BUDGET_STEPS * plain_seconds)
        if report.is_catching_up:
            return
        if report.is_decode:
            times.record(report.draft_length, report.seconds)
        covers_attempt = self._budget_seconds >= _ATTEMPT_STEPS * (plain_seconds or math.inf)
        self._steps_over_budget = 0 if self._budget_seconds >= 0 else self._steps_over_budget + 1
        self._steps_below_attempt = 0 if covers_attempt else self._steps_below_attempt + 1

    def _times_of(self, batch_size: int) -> _StepTimes:
        dropped_bits = max(batch_size.bit_length() - _BATCH_SIZE_BITS, 0)
        return self._times[batch_size >> dropped_bits << dropped_bits]
