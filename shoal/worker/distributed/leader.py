"""A rank's first shard plans, and the others carry out the same steps on their own part of each block."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

import numpy as np

from shoal.worker.distributed.groups import ProcessGroup
from shoal.worker.step import BlockBytes, PendingStep, Runner, Step


class Leader:
    """A runner for the whole rank. A transfer or a read has ended when it has on every shard."""

    def __init__(self, runner: Runner, shards: ProcessGroup) -> None:
        self._runner = runner
        self._shards = shards
        self._unfinished = 0
        self._transfers: defaultdict[int, list[bool]] = defaultdict(list)
        self._reads: defaultdict[int, dict[int, BlockBytes]] = defaultdict(dict)

    def launch(self, step: Step) -> PendingStep:
        self._unfinished += len(step.transfers) + len(step.reads)
        for shard in range(1, self._shards.size):
            self._shards.send(self._part(step, shard), shard)
        return self._runner.launch(self._part(step, 0))

    def _part(self, step: Step, shard: int) -> Step:
        writes = [write._replace(blocks=np.hsplit(write.blocks, self._shards.size)[shard]) for write in step.writes]
        return replace(step, writes=writes)

    def finished_transfers(self) -> list[tuple[int, bool]]:
        for shard in range(self._shards.size if self._unfinished else 0):
            if shard:
                self._shards.send(None, shard)
            transfers, reads = self._shards.receive(shard) if shard else _finished(self._runner)
            for transfer_id, succeeded in transfers:
                self._transfers[transfer_id].append(succeeded)
            for read_id, blocks in reads:
                self._reads[read_id][shard] = blocks
        ended = [key for key, outcomes in self._transfers.items() if len(outcomes) == self._shards.size]
        self._unfinished -= len(ended)
        return [(key, all(self._transfers.pop(key))) for key in ended]

    def finished_reads(self) -> list[tuple[int, BlockBytes]]:
        """As of the last call for transfers."""
        ended = [key for key, parts in self._reads.items() if len(parts) == self._shards.size]
        self._unfinished -= len(ended)
        return [(key, np.hstack([part for _, part in sorted(self._reads.pop(key).items())])) for key in ended]


def _finished(runner: Runner) -> tuple[list[tuple[int, bool]], list[tuple[int, BlockBytes]]]:
    return runner.finished_transfers(), runner.finished_reads()


def follow(runner: Runner, shards: ProcessGroup, on_isolated: Callable[[str | None], None]) -> NoReturn:
    alone = None
    while True:
        if (step := shards.receive(0)) is None:
            shards.send(_finished(runner), 0)
            continue
        if step.isolated != alone:
            on_isolated(alone := step.isolated)
        runner.launch(step)
