"""A simulation in which the autoscaling policy chooses the number of workers.

It adds to the simulator's timing model:

- A new worker is ready after `startup_seconds`, with an empty cache. Waiting requests are then shared out again.
- A retired worker hands over its waiting requests and its hot blocks at once, and finishes those that it runs.
"""

from functools import partial
from itertools import count, pairwise
from typing import Any, NamedTuple

from shoal.cache.lease import Lease
from shoal.cache.transfer import HANDOVER_FRACTION, commit_imports, hot_blocks
from shoal.cluster.autoscaling.policy import SAMPLE_PERIOD_SECONDS, AutoscalingPolicy, LoadSample, requests_to_move
from shoal.cluster.simulation.simulator import SimulatedRequest, SimulatedWorker, Simulation
from shoal.cluster.simulation.trace import TracedRequest
from shoal.config import EngineConfig, SimulationConfig


class _Size(NamedTuple):
    """The number of workers from a moment on."""

    time_s: float
    workers: int  # with those that are starting
    ready: int


class AutoscaledSimulation(Simulation):
    """A `Simulation` for a config with `max_workers`. Its summary has the further key "autoscaling"."""

    def __init__(self, config: EngineConfig, timing: SimulationConfig) -> None:
        super().__init__(config, timing)
        self._policy = AutoscalingPolicy(config)
        self._fewest = config.fewest_workers
        self._starting: list[SimulatedWorker] = []  # oldest first; they get their ranks when they are ready
        self._sizes = [_Size(0.0, len(self._workers), len(self._workers))]
        self._is_sampling = False  # whether a call of `_autoscale` is due
        self._num_tokens = 0  # computed since the latest sample
        self._num_decoding = 0
        self._last_finish = 0.0

    def _ready_ranks(self) -> list[int]:
        return [rank for rank, worker in enumerate(self._workers) if not worker.is_retired]

    def _arrive(self, request: TracedRequest) -> None:
        super()._arrive(request)
        if not self._is_sampling:
            self._is_sampling = True
            self._call_later(SAMPLE_PERIOD_SECONDS, self._autoscale)

    def _end_prefill(self, request_id: str, request: SimulatedRequest, lease: Lease) -> None:
        super()._end_prefill(request_id, request, lease)
        self._num_tokens += request.prompt_tokens - request.cached_tokens
        self._num_decoding += 1

    def _finish(self, request_id: str, request: SimulatedRequest, lease: Lease) -> None:
        super()._finish(request_id, request, lease)
        self._num_decoding -= 1
        self._last_finish = self._now

    def _autoscale(self) -> None:
        """Take a sample, and apply the policy's decision. Sampling rests while the fewest workers are idle."""
        ready = [self._workers[rank] for rank in self._ready_ranks()]
        step_ms = self._timing.decode_step_ms
        load = LoadSample(
            num_workers=len(ready) + len(self._starting),
            num_ready=len(ready),
            running=sum(worker.running for worker in ready),
            waiting=sum(len(worker.queue) for worker in ready),
            tokens_per_second=self._num_tokens / SAMPLE_PERIOD_SECONDS
            + (step_ms and self._num_decoding / step_ms * 1e3),
            max_num_seqs=self._max_num_seqs,
        )
        self._num_tokens = 0
        if change := self._policy.decide(load):
            for _ in range(change):
                self._starting.append(worker := self._new_worker())
                self._call_later(self._timing.startup_seconds, partial(self._make_ready, worker))
            self._retire(max(0, -change))
            self._record_size()
        self._is_sampling = bool(load.running or load.waiting) or load.num_workers > self._fewest
        if self._is_sampling:
            self._call_later(SAMPLE_PERIOD_SECONDS, self._autoscale)

    def _make_ready(self, worker: SimulatedWorker) -> None:
        """Give a started worker the lowest free rank, unless it was retired meanwhile."""
        if worker not in self._starting:
            return
        self._starting.remove(worker)
        taken = {rank for rank, other in enumerate(self._workers) if not other.is_retired or other.running}
        rank = next(rank for rank in count() if rank not in taken)
        self._workers[rank : rank + 1] = [worker]
        self._router.add_rank(rank)
        self._record_size()
        ready = [self._workers[rank] for rank in self._ready_ranks()]
        for each, number in zip(ready, requests_to_move([(w.running, len(w.queue)) for w in ready]), strict=True):
            self._route_again(each, number)

    def _retire(self, number: int) -> None:
        """Retire so many workers: first those that are starting, and then the highest ranks."""
        while number and self._starting:
            self._starting.pop()
            number -= 1
        ranks = self._ready_ranks()[::-1][:number]
        for rank in ranks:
            self._workers[rank].is_retired = True
            self._router.remove_rank(rank)
        for worker in (self._workers[rank] for rank in ranks):
            if self._peer_bytes_per_second:
                self._hand_over_blocks(worker)
            self._route_again(worker, len(worker.queue))

    def _route_again(self, worker: SimulatedWorker, number: int) -> None:
        """Route a worker's newest waiting requests again."""
        moved = [worker.queue.pop() for _ in range(number)]
        for request_id, _, _ in moved:
            self._router.ended(request_id)
        for request_id, request, chain in reversed(moved):
            self._route(request_id, request, chain.tokens)

    def _hand_over_blocks(self, retired: SimulatedWorker) -> None:
        """Copy a retired worker's hot blocks to the worker with the fewest cached blocks."""
        rank = min(self._ready_ranks(), key=lambda rank: len(self._workers[rank].cache.groups[0].tree.blocks))
        cache = self._workers[rank].cache
        metas = [meta for _, meta in hot_blocks(retired.cache.groups, HANDOVER_FRACTION)]
        while metas:
            metas = metas[len(commit_imports(cache.groups[0], metas)) :]
            if not (offloads := cache.take_copies()[1]):
                break
            for transfer in offloads:  # which make room for more
                cache.finish_transfer(transfer.id, succeeded=True)
        self._report(rank)

    def _record_size(self) -> None:
        num_ready = len(self._ready_ranks())
        self._sizes.append(_Size(self._now, num_ready + len(self._starting), num_ready))

    def summary(self) -> dict[str, Any]:
        """The figures up to the end of the last request. A worker that is starting counts, since it is paid for."""
        end = self._last_finish
        sizes = [size for size in self._sizes if size.time_s <= end]
        worker_seconds = sum(a.workers * (b.time_s - a.time_s) for a, b in pairwise([*sizes, _Size(end, 0, 0)]))
        changes = [after.workers - before.workers for before, after in pairwise(sizes)]
        autoscaling = {
            "mean_workers": worker_seconds / end,
            "peak_workers": max(size.workers for size in sizes),
            "scale_ups": sum(change > 0 for change in changes),
            "scale_downs": sum(change < 0 for change in changes),
            "timeline": [size._asdict() for size in sizes],
        }
        return super().summary() | {"duration_s": end, "autoscaling": autoscaling}
