"""Chooses each request's worker.

The cache-aware cost of a rank, in tokens, is continuous in both its overlap and its load:

    the prompt's tokens that it would compute, where one held on its host or elsewhere in a text counts as a quarter
    + QUEUE_WEIGHT x the prompt tokens that it has yet to compute for others
    + CROWD_WEIGHT x its requests x (the prompt's length + CROWD_FLOOR)

The queue weighs less than the request's own tokens: waiting delays one request, while recomputing also takes
time from all that follow. Crowding grows with the prompt as the overlap does, so the lead in requests at
which a hot prefix spills to another rank is the same for short prompts and long ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from shoal.cluster.cache_map import CacheMap, Prompt

HOST_CREDIT = 0.75
QUEUE_WEIGHT = 0.1
CROWD_WEIGHT = 0.1
CROWD_FLOOR = 256


@dataclass(slots=True)
class Load:
    """Booked at dispatch, so that a burst sees itself before any worker has reported it."""

    alive: bool = True
    requests: int = 0
    queued_tokens: int = 0
    last_used: int = -1
    predicted_cached_tokens: int = 0  # both over the requests that reached their first token
    actual_cached_tokens: int = 0


@dataclass(slots=True)
class _Booking:
    rank: int
    predicted: int | None
    queued_tokens: int
    promised: Sequence[int]


class Router:
    def __init__(self, policy: str, ranks: int, cache_map: CacheMap) -> None:
        self.map = cache_map
        self.map.grow(ranks)
        self.loads = [Load() for _ in range(ranks)]
        self._policy = policy
        self._bookings: dict[str, _Booking] = {}
        self._dispatched = 0

    def route(self, request_id: str, prompt: Prompt) -> int | None:
        """Choose a rank and book the request on it; None if all are dead."""
        overlaps = self.map.overlaps(prompt)
        costs = self._costs(prompt, overlaps)
        living = [(costs[rank], load.last_used, rank) for rank, load in enumerate(self.loads) if load.alive]
        if not living:
            return None
        rank = min(living)[2]
        predicted = min(overlaps[2 * rank] * self.map.size, prompt.length)
        booking = self._bookings[request_id] = _Booking(
            rank, predicted, prompt.length - predicted, prompt.blocks[overlaps[2 * rank + 1] :]
        )
        self.map.promise(rank, booking.promised)
        load = self.loads[rank]
        load.requests += 1
        load.queued_tokens += booking.queued_tokens
        load.last_used = self._dispatched
        self._dispatched += 1
        return rank

    def _costs(self, prompt: Prompt, overlaps: list[int]) -> Sequence[float]:
        if self._policy == "round-robin":
            return [0] * len(self.loads)  # which leaves the least recently used
        crowd = CROWD_WEIGHT * (prompt.length + CROWD_FLOOR)
        busy = [QUEUE_WEIGHT * load.queued_tokens + crowd * load.requests for load in self.loads]
        if self._policy == "least-loaded":
            return busy
        held, on_device = self.map.size * HOST_CREDIT, self.map.size * (1 - HOST_CREDIT)
        ranks = zip(busy, overlaps[::2], overlaps[1::2], strict=True)
        costs = [prompt.length - held * anywhere - on_device * near + load for load, anywhere, near in ranks]
        for rank, pages in self.map.longest_runs(prompt, overlaps).items():
            costs[rank] -= held * pages
        return costs

    def welcome(self, rank: int) -> None:
        """A new worker has this rank."""
        self.map.grow(rank + 1)
        self.loads += [Load(alive=False) for _ in range(len(self.loads), rank + 1)]
        self.loads[rank] = Load()

    def adopt(self, request_id: str, rank: int) -> None:
        """Book a request that an earlier router sent there."""
        if request_id not in self._bookings:
            self._bookings[request_id] = _Booking(rank, None, 0, ())
            self.loads[rank].requests += 1

    def prefilled(self, request_id: str, cached_tokens: int) -> None:
        """From here on the rank's own events speak for the request's blocks."""
        if (booking := self._bookings.get(request_id)) and booking.predicted is not None:
            load = self.loads[booking.rank]
            load.predicted_cached_tokens += booking.predicted
            load.actual_cached_tokens += cached_tokens
            self._settle(booking)

    def ended(self, request_id: str) -> None:
        if booking := self._bookings.pop(request_id, None):
            self._settle(booking)
            self.loads[booking.rank].requests -= 1

    def lose(self, rank: int) -> None:
        self.loads[rank].alive = False
        self.map.forget(rank)
        for request_id in [key for key, booking in self._bookings.items() if booking.rank == rank]:
            self.ended(request_id)

    def _settle(self, booking: _Booking) -> None:
        self.map.withdraw(booking.rank, booking.promised)
        self.loads[booking.rank].queued_tokens -= booking.queued_tokens
        booking.queued_tokens, booking.promised = 0, ()
