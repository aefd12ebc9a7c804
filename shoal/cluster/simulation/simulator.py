"""The simulator: replays a trace through the real router and KV caches, with a simulated clock in place of GPUs.

The timing model:

- A worker admits requests in order of arrival, when it runs fewer than `max_num_seqs` and has the blocks for the next
  one's prompt and output.
- It prefills one prompt at a time: it onboards the blocks in its host tier, pulls those that the router found on a
  peer and that are still there, and computes the rest.
- Decoding overlaps with prefill, and takes a fixed time for each token, whatever the batch size.
- Offloading takes no time.
- The router learns of a change at the end of the gather period in which it happens. It knows the rates from
  the start.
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
from shoal.cache.group import GroupPlan
from shoal.cache.hashing import HashChain
from shoal.cache.kv_cache import KvCache
from shoal.cache.lease import Lease
from shoal.cache.pool import DEVICE
from shoal.cache.specs import FullAttention
from shoal.cluster.messages import Measurements
from shoal.cluster.routing.cache_map import CacheMap
from shoal.cluster.routing.rates import ASSUMED_PEER_BYTES_PER_SECOND, Rates
from shoal.cluster.routing.router import Router
from shoal.cluster.simulation.trace import TOKENS_PER_HASH, TracedRequest
from shoal.config import EngineConfig, SimulationConfig
from shoal.errors import ConfigError
from shoal.request import EvictionHint


@dataclass(slots=True)
class SimulatedRequest:
    """The outcome of one simulated request. Times are in seconds from the trace's start."""

    arrival: float
    prompt_tokens: int
    output_tokens: int
    rank: int = 0
    cached_tokens: int = 0
    host_tokens: int = 0  # the cached tokens that were onboarded from the host tier
    pulled_tokens: int = 0  # the cached tokens that were pulled from a peer
    first_token: float = 0.0  # the time of its first token
    eviction_hint: EvictionHint | None = None


@dataclass(eq=False)
class SimulatedWorker:
    """One worker: a real KV cache without tensors, and its queue."""

    cache: KvCache
    follower: EventFollower = field(default_factory=EventFollower)
    queue: deque[tuple[str, SimulatedRequest, HashChain]] = field(default_factory=deque)  # the str is the request id
    running: int = 0
    prefilling: bool = False
    is_retired: bool = False  # by autoscaling


class Simulation:
    """A discrete-event simulation of a cluster. Call `run` once, and then read `summary()` or `served`."""

    def __init__(self, config: EngineConfig, timing: SimulationConfig) -> None:
        cache = self._cache_config = config.kv_cache_config
        if cache.max_tokens is None:
            raise ConfigError("a simulation needs the size of each worker's pool: set --kv-max-tokens")
        size = self._block_size = cache.tokens_per_block
        block_bytes = size * timing.kv_bytes_per_token
        if cache.host_cache_size and cache.host_cache_size < block_bytes:
            raise ConfigError(f"host_cache_size holds no block: it must be at least {block_bytes} bytes")
        num_blocks = -(-cache.max_tokens // size)
        self._max_tokens = num_blocks * size
        plan = GroupPlan(FullAttention(self._max_tokens), num_blocks, (cache.host_cache_size or 0) // block_bytes)
        self._timing = timing
        self._max_num_seqs = config.max_num_seqs or 256
        self._now = 0.0
        # A heap of (time, sequence number, action). The number keeps simultaneous actions in order.
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._timer_ids = count()
        self._plan = plan
        self._workers = [self._new_worker() for _ in range(config.workers or config.fewest_workers)]  # by rank
        speed = config.peer_bytes_per_second
        self._peer_bytes_per_second = ASSUMED_PEER_BYTES_PER_SECOND if speed is None else speed
        rates = Rates(self._peer_bytes_per_second)
        rates.record(Measurements(timing.prefill_tokens_per_second, timing.kv_bytes_per_token))
        cache_map = CacheMap(cache, b"", [plan.spec])
        self._router = Router(
            config.routing,
            len(self._workers),
            cache_map,
            rates=rates,
            eviction_policy=config.eviction_policy,
        )
        self._token_of: dict[int, int] = {}  # by hash id: the token id that is repeated to stand for its text
        self.served: list[SimulatedRequest] = []
        self.too_long = 0  # the number of requests that were skipped because no KV cache could hold them

    def run(self, trace: Sequence[TracedRequest], on_arrival: Callable[[], object] = lambda: None) -> None:
        """Replay a trace, sorted by time, until every request has finished. `on_arrival` is for a progress bar."""
        for request in trace:
            self._advance((request.timestamp - trace[0].timestamp) / 1000)
            self._arrive(request)
            on_arrival()
        while self._timers:
            self._advance(self._timers[0][0])
        if not self.served:
            shortest = min(request.input_length + request.output_length for request in trace)
            raise ConfigError(f"no request fits a worker's pool: the shortest needs --kv-max-tokens {shortest}")

    def _new_worker(self) -> SimulatedWorker:
        return SimulatedWorker(KvCache(self._cache_config, [self._plan], lambda: self._now))

    def _advance(self, until: float) -> None:
        """Move the clock forward to `until`, running every action that falls due."""
        while self._timers and self._timers[0][0] <= until:
            self._now, _, action = heapq.heappop(self._timers)
            action()
        self._now = until

    def _call_later(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (self._now + seconds, next(self._timer_ids), action))

    def _arrive(self, request: TracedRequest) -> None:
        """Make up tokens for a traced request, and route it."""
        if request.input_length + request.output_length > self._max_tokens:
            self.too_long += 1
            return
        tokens = array("i")
        for hash_id in request.hash_ids:
            tokens += array("i", [self._token_of.setdefault(hash_id, len(self._token_of))]) * TOKENS_PER_HASH
        del tokens[request.input_length :]
        self.served.append(SimulatedRequest(self._now, request.input_length, request.output_length))
        self._route(str(len(self.served) - 1), self.served[-1], tokens)

    def _route(self, request_id: str, request: SimulatedRequest, tokens: "array[int]") -> None:
        """Choose a request's worker, and queue it there."""
        prompt = self._router.map.hash_prompt(tokens, None)
        rank = self._router.route(request_id, prompt)
        assert rank is not None
        request.rank, request.eviction_hint = rank, self._router.eviction_hint(prompt)
        self._workers[rank].queue.append((request_id, request, prompt.chain))
        self._start_next(self._workers[rank])

    def _start_next(self, worker: SimulatedWorker) -> None:
        """Start the prefill of a worker's oldest waiting request, if the worker can take it."""
        if worker.prefilling or not worker.queue or worker.running == self._max_num_seqs:
            return
        request_id, request, chain = worker.queue[0]
        cache, length = worker.cache, request.prompt_tokens + max(request.output_tokens - 1, 0)
        match = cache.match_prefix(chain, request.prompt_tokens - 1)
        if not cache.can_admit(match, length, ()):
            return
        lease = cache.acquire(chain, match, request.prompt_tokens, None, request.eviction_hint)
        onboarded = 0
        while cache.allocate(lease, match.num_tokens, length) < length:
            for transfer in cache.take_copies()[1]:
                onboarded += len(transfer.device_block_ids) * self._block_size * (transfer.destination == DEVICE)
                cache.finish_transfer(transfer.id, succeeded=True)
        cache.take_copies()
        request.cached_tokens, request.host_tokens = match.num_tokens, min(onboarded, match.num_tokens)
        seconds = 0.0
        if (kv_source := self._router.kv_source(request_id)) is not None and not self._workers[kv_source].is_retired:
            available = self._workers[kv_source].cache.match_prefix(chain, request.prompt_tokens - 1).num_tokens
            available -= available % self._block_size  # only full blocks are pulled
            request.pulled_tokens = max(available - match.num_tokens, 0)
            request.cached_tokens += request.pulled_tokens
            seconds = request.pulled_tokens * self._timing.kv_bytes_per_token / self._peer_bytes_per_second
        worker.queue.popleft()
        worker.running, worker.prefilling = worker.running + 1, True
        self._report(request.rank)
        timing = self._timing
        seconds += onboarded * timing.kv_bytes_per_token / timing.host_bytes_per_second
        seconds += (request.prompt_tokens - request.cached_tokens) / timing.prefill_tokens_per_second
        self._call_later(seconds, partial(self._end_prefill, request_id, request, lease))

    def _end_prefill(self, request_id: str, request: SimulatedRequest, lease: Lease) -> None:
        worker = self._workers[request.rank]
        request.first_token, worker.prefilling = self._now, False
        worker.cache.commit(lease, request.prompt_tokens)
        self._report(request.rank, partial(self._router.prefilled, request_id, request.cached_tokens))
        steps = max(request.output_tokens - 1, 0)
        # The trace has no output tokens. These stand-ins are unique to the request: they take blocks, but never hit.
        lease.chain.tokens += array("i", [-1 - int(request_id)]) * steps
        self._call_later(steps * self._timing.decode_step_ms / 1000, partial(self._finish, request_id, request, lease))
        self._start_next(worker)

    def _finish(self, request_id: str, request: SimulatedRequest, lease: Lease) -> None:
        worker, written = self._workers[request.rank], len(lease.chain.tokens)
        worker.cache.commit(lease, written)
        worker.cache.release(lease, written, written)
        worker.running -= 1
        self._report(request.rank, partial(self._router.ended, request_id))
        self._start_next(worker)

    def _report(self, rank: int, progress: Callable[[], None] = lambda: None) -> None:
        """At the next gather, give the router a worker's KV events so far, and then call `progress`."""
        worker = self._workers[rank]
        events = worker.follower.accept(worker.cache.log.take())
        if events is None:
            events = worker.follower.accept(worker.cache.event_snapshot())

        def gather() -> None:
            if worker.is_retired:
                return
            for event in events or ():
                self._router.map.apply(rank, event)
            progress()

        period = self._cache_config.attention_dp_events_gather_period_ms / 1000
        self._call_later((self._now // period + 1) * period - self._now, gather)

    def summary(self) -> dict[str, Any]:
        """The figures that `shoal simulate --json` prints."""
        ranks = [_totals([each for each in self.served if each.rank == rank]) for rank in range(len(self._workers))]
        totals, computed = _totals(self.served), [rank["computed_tokens"] for rank in ranks]
        ttfts = sorted(1000 * (request.first_token - request.arrival) for request in self.served)
        return {
            "hit_rate": totals["cached_tokens"] / totals["prompt_tokens"],
            "host_hit_rate": sum(request.host_tokens for request in self.served) / totals["prompt_tokens"],
            "peer_hit_rate": sum(request.pulled_tokens for request in self.served) / totals["prompt_tokens"],
            "imbalance": max(computed) / fmean(computed),
            "ttft_ms": {f"p{p}": ttfts[(len(ttfts) - 1) * p // 100] for p in (50, 90, 99)},
            "duration_s": self._now,
            **totals,
            "too_long": self.too_long,
            "ranks": ranks,
        }


def _totals(requests: Sequence[SimulatedRequest]) -> dict[str, int]:
    """The requests' number and their token counts. "computed_tokens" includes the output tokens."""
    prompt, cached = sum(each.prompt_tokens for each in requests), sum(each.cached_tokens for each in requests)
    return {
        "requests": len(requests),
        "prompt_tokens": prompt,
        "cached_tokens": cached,
        "computed_tokens": prompt - cached + sum(each.output_tokens for each in requests),
    }
