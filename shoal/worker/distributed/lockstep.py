"""Lockstep for expert parallelism. Workers hold each other's experts, so they run the model together or not at all."""

from enum import IntEnum

import torch

from shoal.worker.distributed.groups import ProcessGroups
from shoal.worker.step import Step


class _Vote(IntEnum):
    IDLE = 0
    RUN = 1
    RUN_ISOLATED = 2  # its step is a quarantined request's alone


class Lockstep:
    """One worker's part in the vote, an all-gather, that precedes each step.

    After a vote in which no worker had work, they stop voting. The first that gets work wakes the others.
    """

    def __init__(self, groups: ProcessGroups) -> None:
        self._groups = groups
        self._next_vote = 0
        self._last_called_vote = -1
        self._is_awake = False

    def wake(self, vote_number: int) -> None:
        """Note that another worker has called a vote, which this one must join even if it is idle."""
        self._last_called_vote = max(self._last_called_vote, vote_number)

    def vote(self, step: Step | None) -> tuple[bool, bool]:
        """Return whether any worker runs the model now, and whether this worker must postpone its own step.

        Only one worker at a time runs an isolated step: a hang stops them all, and only one request may be to blame.
        """
        own = _Vote.IDLE if not (step and step.scheduled) else _Vote.RUN_ISOLATED if step.isolated else _Vote.RUN
        if not self._is_awake and self._last_called_vote < self._next_vote:
            if own == _Vote.IDLE:
                return False, False
            self._groups.wake_workers(self._next_vote)
        self._next_vote += 1
        votes = self._groups.ep.all_gather(torch.tensor(int(own))).tolist()
        self._is_awake = any(votes)
        return self._is_awake, own == _Vote.RUN_ISOLATED and votes.index(own) != self._groups.parallel.ep_rank
