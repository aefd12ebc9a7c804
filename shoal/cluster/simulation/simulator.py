"""Replays a trace through the real router, index and caches, with a clock in place of the GPUs.

The timing model: a worker takes requests in order of arrival, when it has a seat and room for the prompt and
its answer. It brings in the blocks on its host, then pulls what the router found at a peer and is still there, then
computes the rest of the prompt, one prompt at a time.
Decoding takes a fixed time for each token, beside that and in any company. Offloading takes no time. The
controller learns of a change at the end of its gather period.
"""

import heapq
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from statistics import fmean
from typing import Any

from shoal.cache.events import EventFollower
from shoal.cache.hashing import HashChain
from shoal.cache.kv_cache import GroupPlan, KvCache
from shoal.cache.lease import Lease
from shoal.cache.pool import DEVICE
from shoal.cache.specs import FullAttention
from shoal.cluster.routing.cache_map import CacheMap
from shoal.cluster.routing.router import Router
from shoal.cluster.simulation.trace import TOKENS_PER_HASH, TracedRequest
from shoal.config import EngineConfig, SimulationConfig
from shoal.errors import ConfigError


@dataclass(slots=True)
class Served:
    """What became of one request. Times are in seconds from the trace's start."""

    arrival: float
    prompt_tokens: int
    output_tokens: int
    rank: int
    cached_tokens: int = 0
    host_tokens: int = 0  # of those, the ones that came from the host
    pulled_tokens: int = 0  # and from a peer
    first_token: float = 0.0


@dataclass
class _Rank:
    cache: KvCache
    follower: EventFollower = field(default_factory=EventFollower)
    queue: deque[tuple[str, Served, HashChain]] = field(default_factory=deque)
    running: int = 0
    prefilling: bool = False


class Simulation:
    def __init__(self, config: EngineConfig, timing: SimulationConfig) -> None:
        cache = self._cache_config = config.kv_cache_config
        if cache.max_tokens is None:
            raise ConfigError("a simulation needs the size of each worker's pool: set --kv-max-tokens")
        size = self._size = cache.tokens_per_block
        block_bytes = size * timing.kv_bytes_per_token
        if cache.host_cache_size and cache.host_cache_size < block_bytes:
            raise ConfigError(f"host_cache_size holds no block: it must be at least {block_bytes} bytes")
        slots = -(-cache.max_tokens // size)
        self._longest = slots * size
        plan = GroupPlan(FullAttention(self._longest), slots, (cache.host_cache_size or 0) // block_bytes)
        self._timing = timing
        self._seats = config.max_num_seqs or 256
        self._now = 0.0
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._ranks = [_Rank(KvCache(cache, [plan], lambda: self._now)) for _ in range(config.workers or 1)]
        self._router = Router(config.routing, len(self._ranks), CacheMap(cache, b"", [plan.spec]))
        if speed := config.peer_bytes_per_second:
            self._router.pull_cost = timing.kv_bytes_per_token / speed * timing.prefill_tokens_per_second
        self._token_of: dict[int, int] = {}  # each hash id stands for a run of one token
        self.served: list[Served] = []
        self.too_long = 0

    def run(self, trace: Sequence[TracedRequest], on_arrival: Callable[[], object] = lambda: None) -> None:
        for request in trace:
            self._advance((request.timestamp - trace[0].timestamp) / 1000)
            self._arrive(request)
            on_arrival()
        while self._agenda:
            self._advance(self._agenda[0][0])
        if not self.served:
            shortest = min(request.input_length + request.output_length for request in trace)
            raise ConfigError(f"no request fits a worker's pool: the shortest needs --kv-max-tokens {shortest}")

    def _advance(self, until: float) -> None:
        while self._agenda and self._agenda[0][0] <= until:
            self._now, _, action = heapq.heappop(self._agenda)
            action()
        self._now = until

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (self._now + seconds, next(self._order), action))

    def _arrive(self, request: TracedRequest) -> None:
        if request.input_length + request.output_length > self._longest:
            self.too_long += 1
            return
        tokens = array("i")
        for hash_id in request.hash_ids:
            tokens += array("i", [self._token_of.setdefault(hash_id, len(self._token_of))]) * TOKENS_PER_HASH
        del tokens[request.input_length :]
        prompt, name = self._router.map.prompt(tokens, None), str(len(self.served))
        rank = self._router.route(name, prompt)
        assert rank is not None
        self.served.append(Served(self._now, request.input_length, request.output_length, rank))
        self._ranks[rank].queue.append((name, self.served[-1], prompt.chain))
        self._start_next(self._ranks[rank])

    def _start_next(self, rank: _Rank) -> None:
        if rank.prefilling or not rank.queue or rank.running == self._seats:
            return
        name, request, chain = rank.queue[0]
        cache, length = rank.cache, request.prompt_tokens + max(request.output_tokens - 1, 0)
        match = cache.match(chain, request.prompt_tokens - 1)
        if not cache.fits(match, length, ()):
            return
        lease = cache.lease(chain, match, request.prompt_tokens, None)
        loaded = 0
        while cache.grow(lease, match.tokens, length) < length:
            for transfer in cache.take_copies()[1]:
                loaded += len(transfer.device_block_ids) * self._size * (transfer.destination == DEVICE)
                cache.finish_transfer(transfer.id, succeeded=True)
        cache.take_copies()
        request.cached_tokens, request.host_tokens = match.tokens, min(loaded, match.tokens)
        seconds = 0.0
        if (holder := self._router.holder(name)) is not None:
            held = self._ranks[holder].cache.match(chain, request.prompt_tokens - 1).tokens // self._size * self._size
            request.pulled_tokens = max(held - match.tokens, 0)
            request.cached_tokens += request.pulled_tokens
            seconds = request.pulled_tokens * self._router.pull_cost / self._timing.prefill_tokens_per_second
        rank.queue.popleft()
        rank.running, rank.prefilling = rank.running + 1, True
        self._report(request.rank)
        timing = self._timing
        seconds += loaded * timing.kv_bytes_per_token / timing.host_bytes_per_second
        seconds += (request.prompt_tokens - request.cached_tokens) / timing.prefill_tokens_per_second
        self._after(seconds, partial(self._first_token, name, request, lease))

    def _first_token(self, name: str, request: Served, lease: Lease) -> None:
        rank = self._ranks[request.rank]
        request.first_token, rank.prefilling = self._now, False
        rank.cache.publish(lease, request.prompt_tokens)
        self._report(request.rank, partial(self._router.prefilled, name, request.cached_tokens))
        steps = max(request.output_tokens - 1, 0)
        # The trace does not say what was answered, so an answer takes up room but is never found again.
        lease.chain.tokens += array("i", [-1 - int(name)]) * steps
        self._after(steps * self._timing.decode_step_ms / 1000, partial(self._finish, name, request, lease))
        self._start_next(rank)

    def _finish(self, name: str, request: Served, lease: Lease) -> None:
        rank, written = self._ranks[request.rank], len(lease.chain.tokens)
        rank.cache.publish(lease, written)
        rank.cache.release(lease, written, written)
        rank.running -= 1
        self._report(request.rank, partial(self._router.ended, name))
        self._start_next(rank)

    def _report(self, number: int, progress: Callable[[], None] = lambda: None) -> None:
        rank = self._ranks[number]
        events = rank.follower.accept(rank.cache.log.take())
        if events is None:
            events = rank.follower.accept(rank.cache.snapshot())

        def gather() -> None:
            for event in events or ():
                self._router.map.apply(number, event)
            progress()

        period = self._cache_config.attention_dp_events_gather_period_ms / 1000
        self._after((self._now // period + 1) * period - self._now, gather)

    def summary(self) -> dict[str, Any]:
        ranks = [_totals([each for each in self.served if each.rank == rank]) for rank in range(len(self._ranks))]
        totals, computed = _totals(self.served), [rank["computed_tokens"] for rank in ranks]
        waits = sorted(1000 * (request.first_token - request.arrival) for request in self.served)
        return {
            "hit_rate": totals["cached_tokens"] / totals["prompt_tokens"],
            "host_hit_rate": sum(request.host_tokens for request in self.served) / totals["prompt_tokens"],
            "peer_hit_rate": sum(request.pulled_tokens for request in self.served) / totals["prompt_tokens"],
            "imbalance": max(computed) / fmean(computed),
            "ttft_ms": {f"p{share}": waits[(len(waits) - 1) * share // 100] for share in (50, 90, 99)},
            "duration_s": self._now,
            **totals,
            "too_long": self.too_long,
            "ranks": ranks,
        }


def _totals(requests: Sequence[Served]) -> dict[str, int]:
    prompt, cached = sum(each.prompt_tokens for each in requests), sum(each.cached_tokens for each in requests)
    return {
        "requests": len(requests),
        "prompt_tokens": prompt,
        "cached_tokens": cached,
        "computed_tokens": prompt - cached + sum(each.output_tokens for each in requests),
    }
