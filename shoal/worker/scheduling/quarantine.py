"""Isolation of the requests that were running when a worker crashed.

Each such request gets steps of its own, with no other step in flight. If the worker crashes again, the request in that
step is the cause, and it alone is failed.
"""

from collections import deque

from shoal.worker.scheduling.sequence import Sequence


class Quarantine:
    """A round robin over the quarantined requests, in which all other requests together take one turn."""

    def __init__(self) -> None:
        self._turns: deque[Sequence | None] = deque([None])  # None stands for all that are not quarantined

    def add(self, sequence: Sequence) -> None:
        self._turns.append(sequence)

    def discard(self, sequence: Sequence) -> None:
        if sequence.request.quarantined_until and sequence in self._turns:
            self._turns.remove(sequence)

    def next_turn(self, running: list[Sequence], has_step_in_flight: bool) -> tuple[Sequence | None, list[Sequence]]:
        """Return the request that has the next step to itself, if any, and the requests that may be in that step."""
        if len(self._turns) == 1:
            return None, running
        self._turns = deque(turn for turn in self._turns if turn is None or turn.is_quarantined)
        while (turn := self._turns[0]) and not turn.lease:  # it is still waiting for admission
            self._turns.rotate(-1)
        if turn and has_step_in_flight:
            return None, []
        self._turns.rotate(-1)
        return turn, [turn] if turn else [sequence for sequence in running if not sequence.is_quarantined]
