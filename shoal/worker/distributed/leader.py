"""Tensor parallelism's control plane: shard 0 schedules, and sends each step to the other shards.

Every shard executes the same steps with the same block ids, on its own part of each block.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

import numpy as np

from shoal.errors import ShoalError
from shoal.worker.distributed.groups import ProcessGroup
from shoal.worker.step import BlockBytes, PendingStep, ReadReceiver, Runner, Step

T = TypeVar("T")


class _EndedCopies:
    """The transfers and the reads that have ended on this shard, which are kept until the leader polls for them."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._reads = reads = deque[tuple[int, BlockBytes]]()
        runner.on_read = lambda read_id, blocks: reads.append((read_id, blocks))

    def take(self) -> tuple[list[tuple[int, bool]], list[tuple[int, BlockBytes]]]:
        return self._runner.finished_transfers(), [self._reads.popleft() for _ in range(len(self._reads))]


class Leader:
    """Shard 0's runner for a whole sharded worker. A transfer or a read has ended when it has on every shard."""

    on_read: ReadReceiver

    def __init__(self, runner: Runner, tp_group: ProcessGroup) -> None:
        self._runner = runner
        self._own_copies = _EndedCopies(runner)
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
            transfers, reads = self._tp_group.receive(shard) if shard else self._own_copies.take()
            for transfer_id, succeeded in transfers:
                self._transfers[transfer_id].append(succeeded)
            for read_id, blocks in reads:
                self._add_read(read_id, shard, blocks)
        ended = [key for key, outcomes in self._transfers.items() if len(outcomes) == self._tp_group.size]
        self._unfinished -= len(ended)
        return [(key, all(self._transfers.pop(key))) for key in ended]

    def _add_read(self, read_id: int, shard: int, blocks: BlockBytes) -> None:
        """Keep one shard's part of a read. With the last part, deliver the whole blocks."""
        self._reads[read_id][shard] = blocks
        if len(self._reads[read_id]) == self._tp_group.size:
            self._unfinished -= 1
            self.on_read(read_id, np.hstack([part for _, part in sorted(self._reads.pop(read_id).items())]))


def _result_or_error(runner: Runner, call: Callable[[Any], T]) -> T | ShoalError:
    try:
        return runner.run_on_shards(call)[0]
    except ShoalError as error:
        return error


def follow(runner: Runner, tp_group: ProcessGroup, on_isolated: Callable[[str | None], None]) -> NoReturn:
    """Run a shard other than 0.

    The leader sends it steps, a deferred step's grammar bitmasks, functions to call, and None as a poll.
    """
    isolated, copies = None, _EndedCopies(runner)
    while True:
        match tp_group.receive(0):
            case None:
                tp_group.send(copies.take(), 0)
            case Step() as step:
                if step.isolated != isolated:
                    on_isolated(isolated := step.isolated)
                runner.launch(step)
            case dict() as grammar_bitmasks:
                runner.sample(grammar_bitmasks)
            case call:
                tp_group.send(_result_or_error(runner, call), 0)
