"""Ranks that hold each other's experts run the model together, or not at all."""

import torch

from shoal.worker.sharding.group import Partners


class Lockstep:
    """They vote before each step. After a vote in which none had work they sleep, until one that has calls the next."""

    def __init__(self, partners: Partners) -> None:
        self._partners = partners
        self._next_vote = 0
        self._called = -1
        self._is_awake = False

    def call(self, vote: int) -> None:
        self._called = max(self._called, vote)

    def agree(self, computes: bool) -> bool:
        """Whether the model runs in this turn. If it does, the next turn must follow at once."""
        if not self._is_awake and self._called < self._next_vote:
            if not computes:
                return False
            self._partners.wake_ranks(self._next_vote)
        self._next_vote += 1
        self._is_awake = bool(self._partners.ranks.gather(torch.tensor([int(computes)])).any())
        return self._is_awake
