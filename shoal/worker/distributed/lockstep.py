"""Ranks that hold each other's experts run the model together, or not at all."""

import torch

from shoal.worker.distributed.groups import ProcessGroups
from shoal.worker.step import Step

_NOTHING, _COMPUTES, _ALONE = range(3)


class Lockstep:
    """They vote before each step. After a vote in which none had work they sleep, until one that has calls the next."""

    def __init__(self, groups: ProcessGroups) -> None:
        self._groups = groups
        self._next_vote = 0
        self._called = -1
        self._is_awake = False

    def call(self, vote: int) -> None:
        self._called = max(self._called, vote)

    def agree(self, step: Step | None) -> tuple[bool, bool]:
        """Whether the model runs in this turn, so that the next must follow at once; and whether that step must wait.

        Suspects go one rank at a time, since a hang stops them all.
        """
        wish = _NOTHING if not (step and step.scheduled) else _ALONE if step.isolated else _COMPUTES
        if not self._is_awake and self._called < self._next_vote:
            if wish == _NOTHING:
                return False, False
            self._groups.wake_ranks(self._next_vote)
        self._next_vote += 1
        wishes = self._groups.ep.gather(torch.tensor(wish)).tolist()
        self._is_awake = any(wishes)
        return self._is_awake, wish == _ALONE and wishes.index(_ALONE) != self._groups.parallel.ep_rank
