"""What the router knows of a rank's LoRA adapters, and what it costs to send a request for one there."""

from collections import Counter
from dataclasses import dataclass, field

# Both are in requests: a rank that holds the adapter is preferred until it has so many more requests than the other.
LOAD_COST = 2  # the rank would copy the adapter into a slot
WAIT_COST = 8  # it would first wait for other adapters' requests to end, since they use all of its slots


@dataclass(slots=True)
class RankAdapters:
    """The adapters, by key, that a rank holds in its slots or is about to."""

    reported: frozenset[bytes] = frozenset()  # those in its slots, as of its latest report
    _requests: Counter[bytes] = field(default_factory=Counter)  # that were routed to it, and have not ended

    def cost(self, key: bytes, max_loras: int) -> int:
        if key in self._requests:
            return 0
        if len(self._requests) >= max_loras:
            return WAIT_COST
        return 0 if key in self.reported else LOAD_COST

    def add_request(self, key: bytes) -> None:
        self._requests[key] += 1

    def end_request(self, key: bytes) -> None:
        self._requests -= Counter([key])
