"""Tensor parallelism's control plane: shard 0 schedules, and sends each step to the other shards.

Every shard executes the same steps with the same block ids, on its own part of each block.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

import numpy as np

from shoal.errors import ShoalError
from shoal.worker.distributed.groups import ProcessGroup
from shoal.worker.step import BlockBytes, PendingStep, Runner, Step

T = TypeVar("T")


class Leader:
    """Shard 0's runner for a whole sharded worker. A transfer or a read has ended when it has on every shard."""

    def __init__(self, runner: Runner, tp_group: ProcessGroup) -> None:
        self._runner = runner
        self._tp_group = tp_group
        self._followers = range(1, tp_group.size)
        self._unfinished = 0  # transfers and reads. The shards are polled only while there are any
        self._transfers: defaultdict[int, list[bool]] = defaultdict(list)
        self._reads: defaultdict[int, dict[int, BlockBytes]] = defaultdict(dict)

    def launch(self, step: Step) -> PendingStep:
        self._unfinished += len(step.transfers) + len(step.reads)
        if not step.writes:
            self._tp_group.send(step, *self._followers)
            return self._runner.launch(step)
        for shard in self._followers:
            self._tp_group.send(self._part(step, shard), shard)
        return self._runner.launch(self._part(step, 0))

    def sample(self, grammar_bitmasks: dict[int, bytes]) -> PendingStep:
        self._tp_group.send(grammar_bitmasks, *self._followers)
        return self._runner.sample(grammar_bitmasks)

    def run_on_shards(self, call: Callable[[Any], T]) -> list[T]:
        self._tp_group.send(call, *self._followers)
        own = _result_or_error(self._runner, call)
        results = []
        for outcome in [own, *map(self._tp_group.receive, self._followers)]:
            if isinstance(outcome, ShoalError):
                raise outcome
            results.append(outcome)
        return results

    def _part(self, step: Step, shard: int) -> Step:
        """Return a step in which each block write holds only that shard's part of the blocks."""
        writes = [write._replace(blocks=np.hsplit(write.blocks, self._tp_group.size)[shard]) for write in step.writes]
        return replace(step, writes=writes)

    def finished_transfers(self) -> list[tuple[int, bool]]:
        if not self._unfinished:
            return []
        self._tp_group.send(None, *self._followers)
        for shard in range(self._tp_group.size):
            transfers, reads = self._tp_group.receive(shard) if shard else _finished(self._runner)
            for transfer_id, succeeded in transfers:
                self._transfers[transfer_id].append(succeeded)
            for read_id, blocks in reads:
                self._reads[read_id][shard] = blocks
        ended = [key for key, outcomes in self._transfers.items() if len(outcomes) == self._tp_group.size]
        self._unfinished -= len(ended)
        return [(key, all(self._transfers.pop(key))) for key in ended]

    def finished_reads(self) -> list[tuple[int, BlockBytes]]:
        """Return the reads that had ended on every shard when `finished_transfers` last polled them."""
        ended = [key for key, parts in self._reads.items() if len(parts) == self._tp_group.size]
        self._unfinished -= len(ended)
        return [(key, np.hstack([part for _, part in sorted(self._reads.pop(key).items())])) for key in ended]


def _result_or_error(runner: Runner, call: Callable[[Any], T]) -> T | ShoalError:
    try:
        return runner.run_on_shards(call)[0]
    except ShoalError as error:
        return error


def _finished(runner: Runner) -> tuple[list[tuple[int, bool]], list[tuple[int, BlockBytes]]]:
    return runner.finished_transfers(), runner.finished_reads()


def follow(runner: Runner, tp_group: ProcessGroup, on_isolated: Callable[[str | None], None]) -> NoReturn:
    """Run a shard other than 0.

    The leader sends it steps, a deferred step's grammar bitmasks, functions to call, and None as a poll.
    """
    isolated = None
    while True:
        match tp_group.receive(0):
            case None:
                tp_group.send(_finished(runner), 0)
            case Step() as step:
                if step.isolated != isolated:
                    on_isolated(isolated := step.isolated)
                runner.launch(step)
            case dict() as grammar_bitmasks:
                runner.sample(grammar_bitmasks)
            case call:
                tp_group.send(_result_or_error(runner, call), 0)
