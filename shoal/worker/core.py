"""Turns the scheduler and a runner over, with up to `depth` steps in flight."""

import time
from collections import deque
from collections.abc import Callable

from shoal.request import Output
from shoal.worker.scheduling.scheduler import Scheduler
from shoal.worker.step import PendingStep, Runner, Step

Agree = Callable[[Step | None], tuple[bool, bool]]  # see `Lockstep.agree`

_LEAST_TIMED_TOKENS = 16  # in one chunk: a step of decoding says nothing of what a prompt costs
_DECAY = 0.9


class EngineCore:
    def __init__(self, scheduler: Scheduler, runner: Runner, depth: int, agree: Agree | None = None) -> None:
        self.scheduler = scheduler
        self.steps = 0
        self.stalled = False  # the last turn did nothing: only a transfer's end or a request can change that
        self.on_isolated: Callable[[str | None], None] = lambda _: None  # told as a lone step starts and ends
        self._runner = runner
        self._depth = depth
        self._agree = agree
        self._postponed: Step | None = None
        self._in_flight: deque[tuple[Step, float, PendingStep]] = deque()
        self._settled_at = self._timed_seconds = self._timed_tokens = 0.0

    @property
    def idle(self) -> bool:
        scheduler = self.scheduler
        is_copying = scheduler.cache.transferring or scheduler.kv_transfer.busy
        return not (scheduler.running or scheduler.waiting or self._in_flight or self._postponed or is_copying)

    @property
    def seconds_per_token(self) -> float | None:
        """Of prompts, lately."""
        return self._timed_seconds / self._timed_tokens if self._timed_tokens else None

    def step(self) -> list[Output]:
        """Launch a step, then settle the oldest. At depth 2 the device never waits for either."""
        for transfer_id, succeeded in self._runner.finished_transfers():
            self.scheduler.cache.finish_transfer(transfer_id, succeeded)
        for read_id, blocks in self._runner.finished_reads():
            self.scheduler.kv_transfer.finish_read(read_id, blocks)
        step = self._postponed or self.scheduler.plan()
        if self._agree:
            others_run, must_wait = self._agree(step)
            self._postponed = step if must_wait else None
            if others_run and (must_wait or step is None):
                self._runner.launch(Step(is_dummy_batch=True)).result()
                self.steps, self.stalled = self.steps + 1, False
                return self.scheduler.take_refusals()
            if step:
                step.is_dummy_batch = others_run and not step.scheduled
        if step is not None:
            if step.isolated:
                self.on_isolated(step.isolated)
            self._in_flight.append((step, time.monotonic(), self._runner.launch(step)))
        self.stalled = not self._in_flight
        if self.stalled or (step is not None and len(self._in_flight) < self._depth):
            return self.scheduler.take_refusals()
        step, launched_at, pending = self._in_flight.popleft()
        self.steps += 1
        result = pending.result()
        self._time(step, launched_at)
        outputs = self.scheduler.settle(step, result)
        if step.isolated:
            self.on_isolated(None)
        return outputs + self.scheduler.take_refusals()

    def _time(self, step: Step, launched_at: float) -> None:
        began, self._settled_at = max(launched_at, self._settled_at), time.monotonic()
        counts = [chunk.end - chunk.start - len(chunk.draft) for chunk in step.scheduled]
        counts += [len(each.tokens) for each in step.encoder_inputs if not each.is_cached]
        if max(counts, default=0) >= _LEAST_TIMED_TOKENS:
            self._timed_seconds = _DECAY * self._timed_seconds + self._settled_at - began
            self._timed_tokens = _DECAY * self._timed_tokens + sum(counts)
