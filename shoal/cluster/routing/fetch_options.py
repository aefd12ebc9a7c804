"""What a rank could fetch of a prompt beyond its own cache: from a peer, or from its store (its disk, or a connector).

A worker loads whatever its store has. It pulls only if the router names a peer, and then prefers the peer to its store.
"""

from typing import NamedTuple

import numpy as np

from shoal.cluster.routing.rank_loads import Costs, Ints

MAX_FETCH_CREDIT = 0.5  # a fetch also takes the source's time, and room for a second copy
PULL_OVERHEAD_TOKENS = 128  # a pull's round trips cost as much as computing so many tokens


class Fetch(NamedTuple):
    """How one rank would get a prompt's prefix. Lengths are in tokens, from the prompt's start."""

    pulls: bool
    cached: int  # the prefix that it would not compute
    cheap: int  # the prefix that it would get faster than by computing
    only_on_peer: int  # the tokens that only a pull would add, if they are enough for one


class FetchOptions(NamedTuple):
    """One prompt's prefixes, in tokens. A cost is the time to fetch a token over the time to compute it."""

    own: Ints  # by rank: in any tier of its cache
    on_peer: int  # the longest that could be pulled
    pull_cost: float
    stored: tuple[Ints, Costs] | None  # by rank: in its store, and the cost of loading; None if no store adds any

    def savings(self) -> Costs | float:
        """By rank, what its better source saves, in computed tokens."""
        savings: Costs | float = 0.0
        if self.pull_cost < 1 and (gain := self.on_peer - PULL_OVERHEAD_TOKENS) > 0:
            savings = min(MAX_FETCH_CREDIT, 1 - self.pull_cost) * np.maximum(gain - self.own, 0)
        if self.stored:
            lengths, costs = self.stored
            loading = np.minimum(MAX_FETCH_CREDIT, 1 - costs) * np.maximum(lengths - self.own, 0)
            savings = np.maximum(savings, loading)
        return savings

    def of_rank(self, rank: int) -> Fetch:
        """A rank pulls if that is faster than to load what its store has of those tokens, and to compute the rest."""
        own = stored = int(self.own[rank])
        load_credit = 0.0
        if self.stored:
            stored, load_credit = max(int(self.stored[0][rank]), own), max(1 - float(self.stored[1][rank]), 0)
        gain, loadable = self.on_peer - PULL_OVERHEAD_TOKENS - own, min(stored, self.on_peer) - own
        pulls = gain > 0 and gain * (1 - self.pull_cost) > loadable * load_credit
        pulled, only_on_peer = self.on_peer if pulls else 0, self.on_peer - stored
        cheap = max(stored if load_credit else own, pulled)
        return Fetch(pulls, max(stored, pulled), cheap, only_on_peer if only_on_peer > PULL_OVERHEAD_TOKENS else 0)
