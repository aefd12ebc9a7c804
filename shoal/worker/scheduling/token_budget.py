"""How one step's token budget, `max_num_batched_tokens`, is divided among the running requests.

Every decoding request gets its one token first. Half of the rest goes to the first prefill in priority and arrival
order, so that a long prompt cannot starve. The other half goes to the prefills with the fewest tokens left, so that a
short prompt need not wait for a long one.
"""

from bisect import insort
from collections.abc import Iterable, Mapping

from shoal.worker.scheduling.sequence import Sequence


def token_limits(
    sequences: Iterable[Sequence], budget: int, awaited: Mapping[Sequence, int]
) -> list[tuple[Sequence, int]]:
    """Return (request, most tokens) pairs, to be served in order while the budget lasts. A prefill may appear twice.

    `sequences` are in `sort_key` order. `awaited` has the prefills whose blocks a waiting request will hit, each with
    the fewest tokens that such a request has left: the prefill then counts as that short.
    """
    limits, prefills = [], {}
    for sequence in sequences:
        remaining = sequence.num_schedulable_tokens - sequence.num_scheduled_tokens
        if remaining == 1:
            limits.append((sequence, 1))
        elif remaining > 1:
            prefills[sequence] = remaining
    if prefills:
        first = next(iter(prefills))
        insort(limits, (first, max(1, (budget - len(limits)) // 2)), key=lambda limit: limit[0].sort_key)
        # Another prefill would overtake the first at half speed, which lowers the mean wait only if it is half as long.
        prefills[first] //= 2
        by_length = sorted(prefills, key=lambda s: (s.priority, min(prefills[s], awaited.get(s, prefills[s]))))
        limits += [(sequence, budget) for sequence in by_length]
    return limits
