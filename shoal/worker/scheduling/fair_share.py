"""Keeps one request with many choices, prompts or inputs from filling a worker while others wait.

The sequences with one `parent_id` form a group. Those beyond the group's share of the running batch are *extra*: they
run when there is room, but come after, and are preempted by, every other sequence of the same priority. When one of a
group's other sequences ends, its first extra one takes that place, so no group starves.
"""

from dataclasses import dataclass, field

from shoal.worker.scheduling.sequence import Sequence


@dataclass
class _Group:
    size: int = 0
    extras: dict[Sequence, None] = field(default_factory=dict)  # in order of arrival


class FairShare:
    """Decides which sequences are extra. A group's share is half of `max_num_seqs`."""

    def __init__(self, max_num_seqs: int) -> None:
        self._share = max(1, max_num_seqs // 2)
        self._groups: dict[str, _Group] = {}

    def add(self, sequence: Sequence) -> bool:
        """Count a new sequence, and return whether it is extra."""
        if not sequence.request.parent_id:
            return False
        group = self._groups.setdefault(sequence.request.parent_id, _Group())
        group.size += 1
        if is_extra := group.size > self._share:
            group.extras[sequence] = None
        return is_extra

    def remove(self, sequence: Sequence) -> Sequence | None:
        """Forget a sequence, and return the one that is no longer extra, if any."""
        if not sequence.request.parent_id:
            return None
        group = self._groups[sequence.request.parent_id]
        group.size -= 1
        if not group.size:
            del self._groups[sequence.request.parent_id]
        if not group.extras:
            return None
        leaving = sequence if sequence in group.extras else next(iter(group.extras))
        del group.extras[leaving]
        return None if leaving is sequence else leaving
