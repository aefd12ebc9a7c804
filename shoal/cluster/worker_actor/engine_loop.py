"""The busy loop of a worker's engine thread: run the calls that the actor has queued, step, and send the outputs."""

import queue
from collections.abc import Callable, Iterable
from typing import NoReturn

from shoal.cluster.messages import Command
from shoal.cluster.worker_actor.output_batcher import OutputBatcher
from shoal.cluster.worker_actor.reporter import ControllerReporter
from shoal.request import Request
from shoal.worker.core import EngineCore
from shoal.worker.transfer.prefetch import POLL_SECONDS

_IDLE_WAIT_SECONDS = 1.0  # an idle worker still iterates, so that retention priorities expire
_TRANSFER_WAIT_SECONDS = 0.0005


class EngineLoop:
    """Drives an engine core. Other threads may call only `call_soon`, and read the two counters."""

    def __init__(self, core: EngineCore, batcher: OutputBatcher, reporter: ControllerReporter) -> None:
        self.core = core
        self.reporter = reporter
        self.is_paused = False
        self.num_iterations = self.num_requests_served = 0
        self._batcher = batcher
        self._calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._awaiting_first_output: set[str] = set()

    def call_soon(self, call: Callable[[], object]) -> None:
        """Have the engine thread run a function before its next step."""
        self._calls.put(call)

    def run(self) -> NoReturn:
        while True:
            self._run_queued_calls()
            self.iterate()

    def _run_queued_calls(self) -> None:
        try:
            if self.core.is_stalled:
                idle_seconds = POLL_SECONDS if self.core.is_prefetching else _IDLE_WAIT_SECONDS
                self._calls.get(timeout=idle_seconds if self.core.is_idle else _TRANSFER_WAIT_SECONDS)()
            while True:
                self._calls.get_nowait()()
        except queue.Empty:
            pass

    def pause(self) -> None:
        """Drop every request, and those that arrive before `resume`. The front end has withdrawn them all."""
        self.is_paused = True
        self.apply(self.core.request_ids())

    def resume(self) -> None:
        self.is_paused = False

    def apply(self, commands: Iterable[Command]) -> None:
        """Add each request, and abort each request id."""
        for command in commands:
            if isinstance(command, Request) and self.is_paused:
                self.reporter.note([], [command.id])
            elif isinstance(command, Request):
                self.core.add(command)
                self._awaiting_first_output.add(command.id)
            elif self.core.abort(command):
                self._awaiting_first_output.discard(command)
                self.reporter.note([], [command])

    def iterate(self) -> None:
        """Take one engine step, and pass its outputs to the front end and its KV events to the controller."""
        self.num_iterations += 1
        outputs, prefilled = self.core.step(), []
        if awaiting := self._awaiting_first_output:
            prefilled = [(each.request_id, each.cached_tokens) for each in outputs if each.request_id in awaiting]
            awaiting.difference_update(request_id for request_id, _ in prefilled)
        ended = [output.request_id for output in outputs if output.finish_reason]
        self.num_requests_served += len(ended)
        self._batcher.add(outputs, flush=bool(prefilled or ended or self.core.is_stalled))
        self.reporter.note(prefilled, ended)
        self.reporter.report_if_polled()
