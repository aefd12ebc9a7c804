"""The router: chooses each request's worker, as the rank with the lowest cost.

The cache-aware cost of a rank, in tokens, is continuous in both its overlap with the prompt and its load:

    the prompt tokens that it would compute, where a token in its host tier or cached at another position counts as
      a quarter, and one that it would fetch from a peer or its store by the time that takes, but at least as a half
    + QUEUE_WEIGHT x the prompt tokens that it has yet to compute for other requests
    + REQUEST_WEIGHT x its requests x (the prompt's length + REQUEST_BASE_TOKENS)

A rank that lacks the request's LoRA adapter counts as having some more requests: see `lora_affinity`.

The queue weighs less than the request's own tokens: waiting delays one request, while recomputing also takes time
from all that follow. The last term grows with the prompt as the overlap does, so a hot prefix spills to another rank
at the same lead in requests for short prompts and long ones.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shoal.cluster.messages import Measurements
from shoal.cluster.routing.cache_map import CacheMap, HashedPrompt, short_hashes
from shoal.cluster.routing.fetch_options import PULL_OVERHEAD_TOKENS, FetchOptions
from shoal.cluster.routing.rank_loads import Costs, Ints, RankLoads
from shoal.cluster.routing.rates import Rates
from shoal.cluster.routing.reuse_history import ReuseHistory
from shoal.request import EvictionHint

HOST_CREDIT = 0.75  # the part of a token's cost that is saved if it is in the host tier
QUEUE_WEIGHT = 0.1
REQUEST_WEIGHT = 0.1
REQUEST_BASE_TOKENS = 256


@dataclass(slots=True, eq=False)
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
        rates: Rates | None = None,
        max_loras: int = 1,
        eviction_policy: str = "lru",
    ) -> None:
        """A prompt with at least `prefill_min_tokens` uncached tokens goes to a prefill-only rank, if there is one.

        Without `rates`, nothing is pulled from a peer.
        """
        self.map = cache_map
        self.loads = RankLoads()
        self.rates = rates or Rates(peer_bytes_per_second=0)
        for rank in range(num_ranks):
            self.add_rank(rank)
        self._policy = policy
        self._prefill_min_tokens = prefill_min_tokens
        self._max_loras = max_loras
        self._assignments: dict[str, _Assignment] = {}  # by request id
        # By rank: the requests that have yet to get their blocks from the worker that they are leaving.
        self._handovers = defaultdict[int, set[_Assignment]](set)
        self._num_routed = 0
        # Where a hit also needs a window's blocks or a recurrent state, an older prefix alone is not worth keeping.
        adapts = eviction_policy == "adaptive" and policy == "cache-aware" and cache_map.has_only_full_attention
        self._history = ReuseHistory() if adapts else None

    def route(self, request_id: str, prompt: HashedPrompt, *, has_kv_source: bool = False) -> int | None:
        """Choose a request's rank, and add the request to that rank's load. Returns None if no rank is alive.

        A request that `has_kv_source` pulls its blocks from the worker that it has left, and needs no prefill.
        """
        overlaps = self.map.overlaps(prompt)
        options, kv_sources = self._fetch_options(prompt, overlaps, has_kv_source)
        costs = self._costs(prompt, overlaps, options)
        rank = self.loads.cheapest(costs, prefill_only=False)
        if (prefill_rank := self.loads.cheapest(costs, prefill_only=True)) is not None and (
            rank is None or (not has_kv_source and self._needs_prefill(prompt, options, rank))
        ):
            rank = prefill_rank
        if rank is None:
            return None
        pulls, cached_tokens, _, only_on_peer = options.of_rank(rank)
        if only_on_peer and self.rates.is_probing and self.rates.take_probe(only_on_peer):
            pulls, cached_tokens = True, options.on_peer
        predicted = None if has_kv_source else min(cached_tokens, prompt.length)
        queued_tokens = 0 if predicted is None else prompt.length - predicted
        pending_blocks = prompt.blocks[overlaps[2 * rank + 1] :]
        kv_source = int(kv_sources[self.loads.queued_tokens[kv_sources].argmin()]) if pulls else None
        assignment = _Assignment(rank, predicted, queued_tokens, pending_blocks, kv_source, prompt.lora_key)
        self._assign(request_id, assignment)
        if has_kv_source:
            self._handovers[rank].add(assignment)
        return rank

    def _needs_prefill(self, prompt: HashedPrompt, options: FetchOptions, rank: int) -> bool:
        """Whether a decode rank would compute enough of a prompt for it to go to a prefill rank.

        The pending blocks of a handover are not yet there, and may be still to compute. So they count as missing.
        """
        cheap = options.of_rank(rank).cheap
        awaited = {each.pending_blocks[0] for each in self._handovers[rank] if each.pending_blocks}
        if first_blocks := awaited and awaited.intersection(prompt.blocks):
            cheap = min(cheap, self.map.block_size * min(map(prompt.blocks.index, first_blocks)))
        return max(prompt.length - cheap, 0) >= self._prefill_min_tokens

    def _fetch_options(self, prompt: HashedPrompt, overlaps: Ints, has_kv_source: bool) -> tuple[FetchOptions, Ints]:
        """What each rank could fetch of a prompt, and the ranks from which it could pull."""
        rates, block_size = self.rates, self.map.block_size
        num_blocks, kv_sources, stored = 0, overlaps[:0], None
        if self._policy == "cache-aware" and not has_kv_source:
            if rates.pull_cost < 1 or rates.is_probing:
                num_blocks, kv_sources = self.map.kv_sources(prompt, overlaps, PULL_OVERHEAD_TOKENS // block_size)
            if found := self.map.in_stores(prompt, overlaps):
                stored = block_size * found[0], rates.prefill_bytes_per_second * found[1]
        return FetchOptions(block_size * overlaps[::2], block_size * num_blocks, rates.pull_cost, stored), kv_sources

    def kv_source(self, request_id: str) -> int | None:
        """The rank from which a routed request should pull its prefix, if any."""
        return self._assignments[request_id].kv_source

    def record_rates(self, rank: int, measured: Measurements) -> None:
        """Take in the rates of a rank's report, before the progress of its requests."""
        self.rates.record(measured, pulls_may_wait=bool(self._handovers[rank]))

    def eviction_hint(self, prompt: HashedPrompt, *, is_counted: bool = False) -> EvictionHint | None:
        """Add a routed prompt to the history, and return the hint for its worker. There is none while LRU is best.

        A prompt `is_counted` already if its request is only moving to another worker, which is no reuse.
        """
        if not (history := self._history):
            return None
        blocks = short_hashes(prompt.hashes)
        ends = history.look_up(blocks) if is_counted else history.record(blocks, len(self.map))
        lifetimes = history.lifetimes
        return EvictionHint(tuple(end * self.map.block_size for end in ends), lifetimes) if lifetimes else None

    def _costs(self, prompt: HashedPrompt, overlaps: Ints, options: FetchOptions) -> Costs:
        """Each rank's cost under the policy. The module's docstring has the formula."""
        loads = self.loads
        if self._policy == "round-robin":
            return np.zeros(len(loads))  # all tie, so the least recently used rank wins
        per_request = REQUEST_WEIGHT * (prompt.length + REQUEST_BASE_TOKENS)
        load_costs = QUEUE_WEIGHT * loads.queued_tokens + per_request * loads.requests
        if self._policy == "least-loaded":
            return load_costs
        if prompt.lora_key:
            extra_requests = [each.cost(prompt.lora_key, self._max_loras) for each in loads.adapters]
            load_costs += per_request * np.array(extra_requests)
        block_size, in_any_tier, on_device = self.map.block_size, overlaps[::2], overlaps[1::2]
        block_credit, device_bonus = block_size * HOST_CREDIT, block_size * (1 - HOST_CREDIT)
        costs: Costs = prompt.length - block_credit * in_any_tier - device_bonus * on_device + load_costs
        costs -= options.savings()
        for rank, num_blocks in self.map.longest_runs(prompt, overlaps).items():
            costs[rank] -= block_credit * num_blocks
        return costs

    def _assign(self, request_id: str, assignment: _Assignment) -> None:
        self._assignments[request_id] = assignment
        loads, rank = self.loads, assignment.rank
        self.map.add_pending(rank, assignment.pending_blocks)
        loads.requests[rank] += 1
        if assignment.lora_key:
            loads.adapters[rank].add_request(assignment.lora_key)
        loads.queued_tokens[rank] += assignment.queued_tokens
        self._num_routed += 1
        loads.last_used[rank] = self._num_routed

    def prefilled(self, request_id: str, cached_tokens: int) -> None:
        """Record that a request has its first token. From here on, its rank's KV events account for its blocks."""
        if assignment := self._assignments.get(request_id):
            if assignment.predicted_cached_tokens is not None:
                self.loads.predicted_cached_tokens[assignment.rank] += assignment.predicted_cached_tokens
                self.loads.actual_cached_tokens[assignment.rank] += cached_tokens
            self._end_prefill(assignment)

    def ended(self, request_id: str) -> None:
        """Remove a request from its rank's load. An unknown id is ignored."""
        if assignment := self._assignments.pop(request_id, None):
            self._end_prefill(assignment)
            self.loads.requests[assignment.rank] -= 1
            if assignment.lora_key:
                self.loads.adapters[assignment.rank].end_request(assignment.lora_key)

    def _end_prefill(self, assignment: _Assignment) -> None:
        """Drop a request's queued tokens and pending blocks. A second call does nothing."""
        if assignment.pending_blocks:
            self.map.remove_pending(assignment.rank, assignment.pending_blocks)
        self.loads.queued_tokens[assignment.rank] -= assignment.queued_tokens
        self._handovers[assignment.rank].discard(assignment)
        assignment.queued_tokens, assignment.pending_blocks = 0, ()

    def adopt(self, request_id: str, rank: int) -> None:
        """Add to a rank's load a request that an earlier controller routed there."""
        if request_id not in self._assignments:
            self._assignments[request_id] = _Assignment(rank, None, 0, ())
            self.loads.requests[rank] += 1

    def add_rank(self, rank: int, prefill_only: bool = False) -> None:
        """Start routing to a new worker, with no load."""
        self.map.grow(rank + 1)
        self.loads.add(rank, prefill_only)

    def remove_rank(self, rank: int) -> None:
        """Stop routing to a rank, and drop its blocks and its requests."""
        self.loads.remove(rank)
        self.map.clear_rank(rank)
        for request_id in [key for key, assignment in self._assignments.items() if assignment.rank == rank]:
            self.ended(request_id)
