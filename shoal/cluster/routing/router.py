"""Chooses each request's worker.

The cache-aware cost of a rank, in tokens, is continuous in both its overlap and its load:

    the prompt's tokens that it would compute, where one held on its host or elsewhere in a text counts as a quarter,
      and one that it would pull from a peer as the time that takes, but at least a half
    + QUEUE_WEIGHT x the prompt tokens that it has yet to compute for others
    + CROWD_WEIGHT x its requests x (the prompt's length + CROWD_FLOOR)

The queue weighs less than the request's own tokens: waiting delays one request, while recomputing also takes
time from all that follow. Crowding grows with the prompt as the overlap does, so the lead in requests at
which a hot prefix spills to another rank is the same for short prompts and long ones.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from shoal.cluster.routing.cache_map import CacheMap, Prompt

HOST_CREDIT = 0.75
MOST_PULL_CREDIT = 0.5  # a pull also takes the holder's time, and room for a second copy
LEAST_PULL = 128  # tokens, which stand for its round trips
QUEUE_WEIGHT = 0.1
CROWD_WEIGHT = 0.1
CROWD_FLOOR = 256


@dataclass(slots=True)
class Load:
    """Booked at dispatch, so that a burst sees itself before any worker has reported it."""

    alive: bool = True
    prefills: bool = False  # it takes long prompts, and hands them on after their first token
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
    holder: int | None = None


class Router:
    def __init__(self, policy: str, ranks: int, cache_map: CacheMap) -> None:
        self.map = cache_map
        self.map.grow(ranks)
        self.loads = [Load() for _ in range(ranks)]
        self.pull_cost = math.inf  # the time to pull a token, over the time to compute it
        self.prefill_min_tokens = 0
        self._policy = policy
        self._bookings: dict[str, _Booking] = {}
        self._dispatched = 0

    def route(self, request_id: str, prompt: Prompt, *, has_kv_source: bool = False) -> int | None:
        """Choose a rank and book the request on it; None if all are dead."""
        overlaps, size = self.map.overlaps(prompt), self.map.size
        may_pull = self._policy == "cache-aware" and self.pull_cost < 1 and not has_kv_source
        depth, holders = self.map.holders(prompt, overlaps) if may_pull else (0, [])
        worth_pulling = depth * size - LEAST_PULL  # for a rank that has fewer tokens than this
        costs = self._costs(prompt, overlaps, worth_pulling)

        def cached(rank: int) -> int:
            own = overlaps[2 * rank] * size
            return min(depth * size if own < worth_pulling else own, prompt.length)

        rank = self._cheapest(costs, prefills=False)
        is_long = rank is None or (not has_kv_source and prompt.length - cached(rank) >= self.prefill_min_tokens)
        if is_long and (prefiller := self._cheapest(costs, prefills=True)) is not None:
            rank = prefiller
        if rank is None:
            return None
        promised = prompt.blocks[overlaps[2 * rank + 1] :]
        predicted = None if has_kv_source else cached(rank)
        booking = _Booking(rank, predicted, 0 if predicted is None else prompt.length - predicted, promised)
        if overlaps[2 * rank] * size < worth_pulling:
            booking.holder = min(holders, key=lambda holder: self.loads[holder].queued_tokens)
        self._book(request_id, booking)
        return rank

    def holder(self, request_id: str) -> int | None:
        """The rank from which a request that has been routed should pull."""
        return self._bookings[request_id].holder

    def _cheapest(self, costs: Sequence[float], *, prefills: bool) -> int | None:
        loads = enumerate(self.loads)
        able = [(costs[rank], load.last_used, rank) for rank, load in loads if load.alive and load.prefills == prefills]
        return min(able)[2] if able else None

    def _book(self, request_id: str, booking: _Booking) -> None:
        self._bookings[request_id] = booking
        self.map.promise(booking.rank, booking.promised)
        load = self.loads[booking.rank]
        load.requests += 1
        load.queued_tokens += booking.queued_tokens
        load.last_used = self._dispatched
        self._dispatched += 1

    def _costs(self, prompt: Prompt, overlaps: list[int], worth_pulling: int) -> Sequence[float]:
        if self._policy == "round-robin":
            return [0] * len(self.loads)  # which leaves the least recently used
        crowd = CROWD_WEIGHT * (prompt.length + CROWD_FLOOR)
        busy = [QUEUE_WEIGHT * load.queued_tokens + crowd * load.requests for load in self.loads]
        if self._policy == "least-loaded":
            return busy
        held, on_device = self.map.size * HOST_CREDIT, self.map.size * (1 - HOST_CREDIT)
        ranks = zip(busy, overlaps[::2], overlaps[1::2], strict=True)
        costs = [prompt.length - held * anywhere - on_device * near + load for load, anywhere, near in ranks]
        if worth_pulling > 0:
            credit, size = min(MOST_PULL_CREDIT, 1 - self.pull_cost), self.map.size
            pulls = (worth_pulling - size * own for own in overlaps[::2])
            costs = [cost - credit * pull if pull > 0 else cost for cost, pull in zip(costs, pulls, strict=True)]
        for rank, blocks in self.map.longest_runs(prompt, overlaps).items():
            costs[rank] -= held * blocks
        return costs

    def welcome(self, rank: int, prefills: bool = False) -> None:
        """A new worker has this rank."""
        self.map.grow(rank + 1)
        self.loads += [Load(alive=False) for _ in range(len(self.loads), rank + 1)]
        self.loads[rank] = Load(prefills=prefills)

    def adopt(self, request_id: str, rank: int) -> None:
        """Book a request that an earlier router sent there."""
        if request_id not in self._bookings:
            self._bookings[request_id] = _Booking(rank, None, 0, ())
            self.loads[rank].requests += 1

    def prefilled(self, request_id: str, cached_tokens: int) -> None:
        """From here on the rank's own events speak for the request's blocks."""
        if booking := self._bookings.get(request_id):
            if booking.predicted is not None:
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
