"""The router's view of every rank's load, as arrays by rank, so that a decision takes no loop over the ranks."""

import numpy as np
import numpy.typing as npt

from shoal.cluster.routing.lora_affinity import RankAdapters

Ints = npt.NDArray[np.int64]
Costs = npt.NDArray[np.float64]  # by rank

_GONE, _DECODES, _PREFILLS_ONLY = range(3)


class RankLoads:
    """Each rank's role and load. A request counts once it is routed, so a burst spreads before any report."""

    def __init__(self) -> None:
        self.adapters: list[RankAdapters] = []
        self._resize(0)

    def __len__(self) -> int:
        return len(self.adapters)

    def _resize(self, num_ranks: int) -> None:
        table = np.zeros((6, num_ranks), np.int64)
        if self.adapters:
            table[:, : len(self)] = self._table
        self.adapters += [RankAdapters() for _ in range(len(self), num_ranks)]
        self._table: Ints = table
        self.requests: Ints = table[0]
        self.queued_tokens: Ints = table[1]  # prompt tokens that it has yet to compute
        self.last_used: Ints = table[2]  # the number of its latest request, from 1
        # These two are sums over the requests that have reached their first token.
        self.predicted_cached_tokens: Ints = table[3]
        self.actual_cached_tokens: Ints = table[4]
        self._roles: Ints = table[5]
        self._list_ranks()

    def add(self, rank: int, prefill_only: bool) -> None:
        """Start a rank with no load. A prefill-only one takes long prompts, which move on after their first token."""
        if rank >= len(self):
            self._resize(rank + 1)
        self._table[:, rank], self.adapters[rank] = 0, RankAdapters()
        self._roles[rank] = _PREFILLS_ONLY if prefill_only else _DECODES
        self._list_ranks()

    def remove(self, rank: int) -> None:
        self._roles[rank] = _GONE
        self._list_ranks()

    def _list_ranks(self) -> None:
        self._decode_ranks = np.flatnonzero(self._roles == _DECODES)
        self._prefill_ranks = np.flatnonzero(self._roles == _PREFILLS_ONLY)

    def cheapest(self, costs: Costs, *, prefill_only: bool) -> int | None:
        """The live rank of that role with the lowest cost. A tie goes to the least recently used."""
        if not len(ranks := self._prefill_ranks if prefill_only else self._decode_ranks):
            return None
        own = costs[ranks]
        tied = ranks[own == own[own.argmin()]]
        return int(tied[self.last_used[tied].argmin()])
