"""Turns the scheduler and a runner over, with up to `depth` steps in flight."""

from collections import deque
from collections.abc import Callable

from shoal.request import Output
from shoal.worker.scheduler import Scheduler
from shoal.worker.step import Pending, Runner, Step


class StepLoop:
    def __init__(self, scheduler: Scheduler, runner: Runner, depth: int) -> None:
        self.scheduler = scheduler
        self.steps = 0
        self.stalled = False  # the last turn did nothing: only a transfer's end or a request can change that
        self.on_alone: Callable[[str | None], None] = lambda _: None  # told as a lone step starts and ends
        self._runner = runner
        self._depth = depth
        self._in_flight: deque[tuple[Step, Pending]] = deque()

    @property
    def idle(self) -> bool:
        scheduler = self.scheduler
        return not (scheduler.running or scheduler.waiting or self._in_flight or scheduler.cache.transferring)

    def turn(self) -> list[Output]:
        """Launch a step, then settle the oldest. At depth 2 the device never waits for either."""
        for transfer_id, succeeded in self._runner.finished_transfers():
            self.scheduler.cache.finish_transfer(transfer_id, succeeded)
        step = self.scheduler.plan()
        if step is not None:
            if step.alone:
                self.on_alone(step.alone)
            self._in_flight.append((step, self._runner.launch(step)))
        self.stalled = not self._in_flight
        if self.stalled or (step is not None and len(self._in_flight) < self._depth):
            return self.scheduler.take_refusals()
        step, pending = self._in_flight.popleft()
        self.steps += 1
        outputs = self.scheduler.settle(step, pending.result())
        if step.alone:
            self.on_alone(None)
        return outputs + self.scheduler.take_refusals()
