"""The router: chooses each request's worker, as the rank with the lowest cost.

The cache-aware cost of a rank, in tokens, is continuous in both its overlap with the prompt and its load:

    the prompt tokens that it would compute, where a token in its host tier or cached at another position counts as
      a quarter, and one that it would pull from a peer as `pull_cost`, but at least a half
    + QUEUE_WEIGHT x the prompt tokens that it has yet to compute for other requests
    + REQUEST_WEIGHT x its requests x (the prompt's length + REQUEST_BASE_TOKENS)

A rank that lacks the request's LoRA adapter counts as having some more requests: see `lora_affinity`.

The queue weighs less than the request's own tokens: waiting delays one request, while recomputing also takes time
from all that follow. The last term grows with the prompt as the overlap does, so a hot prefix spills to another rank
at the same lead in requests for short prompts and long ones.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from shoal.cluster.routing.cache_map import CacheMap, HashedPrompt
from shoal.cluster.routing.lora_affinity import RankAdapters
from shoal.cluster.routing.reuse_history import ReuseHistory
from shoal.request import EvictionHint

HOST_CREDIT = 0.75  # the part of a token's cost that is saved if it is in the host tier
MAX_PULL_CREDIT = 0.5  # a pull also takes the source's time, and room for a second copy
PULL_OVERHEAD_TOKENS = 128  # a pull's round trips cost as much as computing so many tokens
QUEUE_WEIGHT = 0.1
REQUEST_WEIGHT = 0.1
REQUEST_BASE_TOKENS = 256


@dataclass(slots=True)
class RankLoad:
    """The router's view of one rank. A request counts once it is routed, so a burst spreads before any report."""

    alive: bool = True
    prefill_only: bool = False  # disaggregated prefill: it takes long prompts, which move on after their first token
    requests: int = 0
    queued_tokens: int = 0  # prompt tokens that it has yet to compute
    last_used: int = -1  # the sequence number of its latest request; ties go to the least recently used rank
    predicted_cached_tokens: int = 0  # this and the next are sums over the requests that reached their first token
    actual_cached_tokens: int = 0
    adapters: RankAdapters = field(default_factory=RankAdapters)


@dataclass(slots=True)
class _Assignment:
    """What one routed request adds to its rank's load, kept so that it can be subtracted again."""

    rank: int
    predicted_cached_tokens: int | None  # None if the router made no prediction
    queued_tokens: int
    pending_blocks: Sequence[int]
    kv_source: int | None = None
    lora_key: bytes | None = None


class Router:
    """Routes requests by a policy ("cache-aware", "least-loaded" or "round-robin"), and tracks the ranks' loads.

    It does no I/O: the controller and the simulator feed it. A request counts from `route` until `ended`.
    """

    def __init__(
        self,
        policy: str,
        num_ranks: int,
        cache_map: CacheMap,
        *,
        prefill_min_tokens: int = 0,
        pull_cost: float = math.inf,
        max_loras: int = 1,
        eviction_policy: str = "lru",
    ) -> None:
        """A prompt with at least `prefill_min_tokens` uncached tokens goes to a prefill-only rank, if there is one.

        `pull_cost` is the time to pull a token from a peer, divided by the time to compute it.
        """
        self.map = cache_map
        self.map.grow(num_ranks)
        self.loads = [RankLoad() for _ in range(num_ranks)]
        self._policy = policy
        self._prefill_min_tokens = prefill_min_tokens
        self._pull_cost = pull_cost
        self._max_loras = max_loras
        self._assignments: dict[str, _Assignment] = {}  # by request id
        self._num_routed = 0
        # Where a hit also needs a window's blocks or a recurrent state, an older prefix alone is not worth keeping.
        adapts = eviction_policy == "adaptive" and policy == "cache-aware" and cache_map.has_only_full_attention
        self._history = ReuseHistory() if adapts else None

    def route(self, request_id: str, prompt: HashedPrompt, *, has_kv_source: bool = False) -> int | None:
        """Choose a request's rank, and add the request to that rank's load. Returns None if no rank is alive.

        A request that `has_kv_source` pulls its blocks from the worker that it has left, and needs no prefill.
        """
        overlaps, block_size = self.map.overlaps(prompt), self.map.block_size
        may_pull = self._policy == "cache-aware" and self._pull_cost < 1 and not has_kv_source
        pullable_blocks, kv_sources = self.map.kv_sources(prompt, overlaps) if may_pull else (0, [])
        pull_threshold = pullable_blocks * block_size - PULL_OVERHEAD_TOKENS  # a rank with fewer tokens would pull
        costs = self._costs(prompt, overlaps, pull_threshold)

        def cached_tokens(rank: int) -> int:
            own = overlaps[2 * rank] * block_size
            return min(pullable_blocks * block_size if own < pull_threshold else own, prompt.length)

        rank = self._cheapest(costs, prefill_only=False)
        prefers_prefill_rank = rank is None or (
            not has_kv_source and prompt.length - cached_tokens(rank) >= self._prefill_min_tokens
        )
        if prefers_prefill_rank and (prefill_rank := self._cheapest(costs, prefill_only=True)) is not None:
            rank = prefill_rank
        if rank is None:
            return None
        predicted = None if has_kv_source else cached_tokens(rank)
        queued_tokens = 0 if predicted is None else prompt.length - predicted
        pending_blocks = prompt.blocks[overlaps[2 * rank + 1] :]
        pulls = overlaps[2 * rank] * block_size < pull_threshold
        kv_source = min(kv_sources, key=lambda source: self.loads[source].queued_tokens) if pulls else None
        self._assign(
            request_id, _Assignment(rank, predicted, queued_tokens, pending_blocks, kv_source, prompt.lora_key)
        )
        return rank

    def kv_source(self, request_id: str) -> int | None:
        """The rank from which a routed request should pull its prefix, if any."""
        return self._assignments[request_id].kv_source

    def eviction_hint(self, prompt: HashedPrompt) -> EvictionHint | None:
        """Add a routed prompt to the history, and return the hint for its worker. There is none while LRU is best."""
        if not self._history:
            return None
        ends, lifetimes = self._history.record(prompt.blocks, len(self.map)), self._history.lifetimes
        return EvictionHint(tuple(end * self.map.block_size for end in ends), lifetimes) if lifetimes else None

    def _costs(self, prompt: HashedPrompt, overlaps: list[int], pull_threshold: int) -> Sequence[float]:
        """Each rank's cost under the policy. The module's docstring has the formula."""
        if self._policy == "round-robin":
            return [0] * len(self.loads)  # all tie, so the least recently used rank wins
        per_request = REQUEST_WEIGHT * (prompt.length + REQUEST_BASE_TOKENS)
        load_costs = [QUEUE_WEIGHT * load.queued_tokens + per_request * load.requests for load in self.loads]
        if self._policy == "least-loaded":
            return load_costs
        if prompt.lora_key:
            for rank, load in enumerate(self.loads):
                load_costs[rank] += per_request * load.adapters.cost(prompt.lora_key, self._max_loras)
        block_size = self.map.block_size
        block_credit, device_bonus = block_size * HOST_CREDIT, block_size * (1 - HOST_CREDIT)
        costs = [
            prompt.length - block_credit * in_any_tier - device_bonus * on_device + load_cost
            for load_cost, in_any_tier, on_device in zip(load_costs, overlaps[::2], overlaps[1::2], strict=True)
        ]
        if pull_threshold > 0:
            credit = min(MAX_PULL_CREDIT, 1 - self._pull_cost)
            gains = (pull_threshold - block_size * own for own in overlaps[::2])  # in tokens, net of the overhead
            costs = [cost - credit * gain if gain > 0 else cost for cost, gain in zip(costs, gains, strict=True)]
        for rank, num_blocks in self.map.longest_runs(prompt, overlaps).items():
            costs[rank] -= block_credit * num_blocks
        return costs

    def _cheapest(self, costs: Sequence[float], *, prefill_only: bool) -> int | None:
        """The live rank with the lowest cost, among the prefill-only ranks or among the others."""
        candidates = [
            (costs[rank], load.last_used, rank)
            for rank, load in enumerate(self.loads)
            if load.alive and load.prefill_only == prefill_only
        ]
        return min(candidates)[2] if candidates else None

    def _assign(self, request_id: str, assignment: _Assignment) -> None:
        self._assignments[request_id] = assignment
        self.map.add_pending(assignment.rank, assignment.pending_blocks)
        load = self.loads[assignment.rank]
        load.requests += 1
        if assignment.lora_key:
            load.adapters.add_request(assignment.lora_key)
        load.queued_tokens += assignment.queued_tokens
        load.last_used = self._num_routed
        self._num_routed += 1

    def prefilled(self, request_id: str, cached_tokens: int) -> None:
        """Record that a request has its first token. From here on, its rank's KV events account for its blocks."""
        if assignment := self._assignments.get(request_id):
            if assignment.predicted_cached_tokens is not None:
                load = self.loads[assignment.rank]
                load.predicted_cached_tokens += assignment.predicted_cached_tokens
                load.actual_cached_tokens += cached_tokens
            self._end_prefill(assignment)

    def ended(self, request_id: str) -> None:
        """Remove a request from its rank's load. An unknown id is ignored."""
        if assignment := self._assignments.pop(request_id, None):
            self._end_prefill(assignment)
            self.loads[assignment.rank].requests -= 1
            if assignment.lora_key:
                self.loads[assignment.rank].adapters.end_request(assignment.lora_key)

    def _end_prefill(self, assignment: _Assignment) -> None:
        """Drop a request's queued tokens and pending blocks. A second call does nothing."""
        self.map.remove_pending(assignment.rank, assignment.pending_blocks)
        self.loads[assignment.rank].queued_tokens -= assignment.queued_tokens
        assignment.queued_tokens, assignment.pending_blocks = 0, ()

    def adopt(self, request_id: str, rank: int) -> None:
        """Add to a rank's load a request that an earlier controller routed there."""
        if request_id not in self._assignments:
            self._assignments[request_id] = _Assignment(rank, None, 0, ())
            self.loads[rank].requests += 1

    def update_pull_cost(self, pull_cost: float) -> None:
        """Replace the pull cost with one that a worker has measured."""
        self._pull_cost = pull_cost

    def add_rank(self, rank: int, prefill_only: bool = False) -> None:
        """Start routing to a new worker, with no load."""
        self.map.grow(rank + 1)
        self.loads += [RankLoad(alive=False) for _ in range(len(self.loads), rank + 1)]
        self.loads[rank] = RankLoad(prefill_only=prefill_only)

    def remove_rank(self, rank: int) -> None:
        """Stop routing to a rank, and drop its blocks and its requests."""
        self.loads[rank].alive = False
        self.map.clear_rank(rank)
        for request_id in [key for key, assignment in self._assignments.items() if assignment.rank == rank]:
            self.ended(request_id)
