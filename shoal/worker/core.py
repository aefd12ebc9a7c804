"""The engine core: one worker's scheduler and model runner, behind `add`, `abort`, `step` and `stats`.

It knows nothing of Ray. One thread owns it, and only `stats`, `contains_blocks` and `is_importing` may be called from
another.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from operator import methodcaller
from typing import Any, Protocol, TypeVar

from shoal.cache.events import EventBatch
from shoal.cache.transfer import BlockRef, ImportList, hot_blocks
from shoal.request import Output, Request
from shoal.worker.scheduling.scheduler import Scheduler
from shoal.worker.step import PendingStep, Runner, Step
from shoal.worker.transfer.export import ExportedBlocks

T = TypeVar("T")

_MIN_TIMED_TOKENS = 16  # in one request's chunk: a decode step says nothing about the cost of prefill
_TIMING_HALF_LIFE_TOKENS = 4096
_DUMMY_BATCH = Step(is_dummy_batch=True)  # the step of an expert-parallel worker whose scheduler has none to run


class StepSynchronizer(Protocol):
    """Keeps expert-parallel workers in lockstep, since each forward pass needs all of their experts."""

    def vote(self, step: Step | None) -> tuple[bool, bool]:
        """Return whether any worker runs the model now, and whether this worker must postpone its own step."""

    def wake(self, vote_number: int) -> None:
        """Note that another worker has called a vote."""


class _PrefillTimer:
    """A moving average of the tokens that prefill computes in a second, which the router weighs against fetching KV.

    Only long prefixes are fetched, and a short chunk's time is mostly that of reading the weights, or of the decodes
    beside it. So a step counts, and ages the earlier ones, in proportion to its prefill tokens.
    """

    def __init__(self) -> None:
        self._last_step_end = self._seconds = self._tokens = 0.0

    @property
    def tokens_per_second(self) -> float:
        return self._tokens / self._seconds if self._seconds else 0.0

    def record(self, step: Step, launched_at: float, ended_at: float) -> None:
        """Count a step that has ended. It began when it was launched, or when the step before it ended."""
        began, self._last_step_end = max(launched_at, self._last_step_end), ended_at
        counts = [each.end - each.start - len(each.draft) for each in step.scheduled]
        counts += [len(each.tokens) for each in step.encoder_inputs if not each.is_cached]
        if max(counts, default=0) >= _MIN_TIMED_TOKENS:
            weight = sum(count for count in counts if count >= _MIN_TIMED_TOKENS)
            decay = 0.5 ** (weight / _TIMING_HALF_LIFE_TOKENS)
            self._seconds = decay * self._seconds + weight * (ended_at - began)
            self._tokens = decay * self._tokens + weight * sum(counts)


class EngineCore:
    """Schedules, launches and finishes steps, with up to `max_steps_in_flight` of them launched at once.

    With two in flight, the next step is scheduled and launched while the device runs the last, so that it never waits
    for Python.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        max_steps_in_flight: int,
        *,
        lockstep: StepSynchronizer | None = None,
        on_isolated: Callable[[str | None], None] = lambda _: None,
    ) -> None:
        """`on_isolated` gets a request's id before a step that the request has to itself, and None after that step."""
        self.scheduler = scheduler
        self.num_steps = 0
        self.is_stalled = False  # the last `step` did nothing, and waits for a request, a transfer or a grammar
        self._cache = scheduler.cache
        self._kv_transfer = scheduler.kv_transfer
        self._runner = runner
        runner.on_read = self._kv_transfer.exporter.finish_read
        self._max_steps_in_flight = max_steps_in_flight
        self._lockstep = lockstep
        self._on_isolated = on_isolated
        self._postponed: Step | None = None
        self._in_flight: deque[tuple[Step, float, PendingStep]] = deque()  # with the time of its launch
        self._prefill_timer = _PrefillTimer()

    def add(self, request: Request) -> None:
        """Queue a request. It must have an id of its own, and fit the KV cache when it is alone.

        A request that `is_prefetch` does not run. It lasts until it is aborted, or is added again without that flag.
        """
        if request.is_prefetch:
            self._kv_transfer.prefetcher.add(request, self.scheduler.config.namespace)
        else:
            self._kv_transfer.prefetcher.remove(request.id)
            self.scheduler.add(request)

    def abort(self, request_id: str) -> bool:
        """Drop a request. Return whether it was still here."""
        return self.scheduler.abort(request_id) or self._kv_transfer.prefetcher.remove(request_id)

    def run_on_shards(self, call: Callable[[Any], T]) -> list[T]:
        """Call a function with each shard's `ModelRunner`, after the steps so far: see `Runner.run_on_shards`."""
        return self._runner.run_on_shards(call)

    def remove_lora(self, key: bytes) -> bool:
        """Drop an adapter from every shard's host memory, unless it may still be needed. Return whether it is gone."""
        if self._postponed or self.scheduler.uses_lora(key):
            return False
        self.run_on_shards(methodcaller("remove_lora", key))
        return True

    def step(self) -> list[Output]:
        """Launch the next step, then wait for the oldest unless more may be in flight. Return the new outputs."""
        for transfer_id, succeeded in self._runner.finished_transfers():
            self._cache.finish_transfer(transfer_id, succeeded)
        step = self._postponed or self.scheduler.schedule()
        outputs = self.scheduler.take_outputs()
        if self._lockstep:
            step = self._vote(self._lockstep, step)
        if step is not None:
            if step.isolated:
                while self._in_flight:  # dummy batches, whose hang would not be this request's fault
                    self._finish_oldest_step()
                self._on_isolated(step.isolated)
            if step.defers_sampling:
                return outputs + self._launch_with_deferred_sampling(step)
            self._in_flight.append((step, time.monotonic(), self._runner.launch(step)))
        self.is_stalled = not self._in_flight
        if self.is_stalled or (step is not None and len(self._in_flight) < self._max_steps_in_flight):
            return outputs
        return outputs + self._finish_oldest_step()

    def _vote(self, lockstep: StepSynchronizer, step: Step | None) -> Step | None:
        """Vote with the other workers, and return the step to launch: a dummy batch, if only they run the model."""
        if step is None and any(each is not _DUMMY_BATCH for each, _, _ in self._in_flight):
            return None  # the next step may depend on that one, so it ends before this worker votes
        model_runs, must_postpone = lockstep.vote(step)
        self._postponed = step if must_postpone else None
        if model_runs and (must_postpone or step is None):
            return _DUMMY_BATCH
        if step:
            step.is_dummy_batch = model_runs and not step.scheduled
        return step

    def _launch_with_deferred_sampling(self, step: Step) -> list[Output]:
        """Launch a step's forward pass, finish the step before it meanwhile, and then sample under the new bitmasks."""
        launched_at = time.monotonic()
        self._runner.launch(step)
        outputs = self._finish_oldest_step()
        self._in_flight.append((step, launched_at, self._runner.sample(self.scheduler.deferred_grammar_bitmasks())))
        self.is_stalled = False
        return outputs

    def _finish_oldest_step(self) -> list[Output]:
        step, launched_at, pending = self._in_flight.popleft()
        self.num_steps += 1
        result = pending.result()
        self._prefill_timer.record(step, launched_at, time.monotonic())
        if step is _DUMMY_BATCH:
            return []
        outputs = self.scheduler.update(step, result)
        if step.isolated:
            self._on_isolated(None)
        return outputs

    def stats(self) -> dict[str, Any]:
        """Return this worker's counters, under the keys of the public status."""
        scheduler = self.scheduler
        return {
            "running": len(scheduler.queues.running),
            "waiting": len(scheduler.queues.waiting),
            "preemptions": scheduler.queues.num_preemptions,
            "drafted_tokens": scheduler.num_draft_tokens,
            "accepted_tokens": scheduler.num_accepted_tokens,
            "steps": self.num_steps,
            "loaded_loras": len(scheduler.loras.loaded),
            "lora_slots": [lora.name for lora in scheduler.loras.resident],
            "cache": self._cache.stats() | self._kv_transfer.stats(),
        }

    @property
    def is_idle(self) -> bool:
        """Whether the core has no request, no step in flight and no block being copied."""
        queues = self.scheduler.queues
        is_copying = self._cache.is_transferring or self._kv_transfer.is_busy
        return not (queues.running or queues.waiting or self._in_flight or self._postponed or is_copying)

    def request_ids(self) -> list[str]:
        return self.scheduler.request_ids() + self._kv_transfer.prefetcher.request_ids()

    def wake(self, vote_number: int) -> None:
        """Note that another expert-parallel worker has work, and has called a vote."""
        if self._lockstep:
            self._lockstep.wake(vote_number)

    # Weight updates and sleep. Abort all requests, step until `is_quiescent`, and only then call the others.

    @property
    def is_quiescent(self) -> bool:
        """Whether no step and no copy uses the weights or the KV pool. A save to the store may still be running."""
        is_copying = self._cache.is_transferring or self._kv_transfer.exporter.is_busy
        return not (self.request_ids() or self._in_flight or self._postponed or is_copying)

    def reset_prefix_cache(self) -> None:
        """Remove every block from the device and host tiers, and fetch no more."""
        self._kv_transfer.fetcher.cancel_all()
        self._cache.reset()
        if self.scheduler.drafter:
            self.scheduler.drafter.reset()

    def commit_weights(self, namespace: bytes) -> None:
        """Switch every shard to its staged weights, whose blocks have that namespace."""
        self.run_on_shards(methodcaller("commit_weights"))
        self.set_namespace(namespace)

    def set_namespace(self, namespace: bytes) -> None:
        """Hash later requests under this namespace. Blocks of another could never be hit again, so they are removed."""
        if namespace != self.scheduler.config.namespace:
            self.scheduler.config = replace(self.scheduler.config, namespace=namespace)
            self.reset_prefix_cache()

    def sleep(self, level: int) -> None:
        self.reset_prefix_cache()
        self.run_on_shards(methodcaller("sleep", level))

    def wake_up(self, tags: Sequence[str]) -> None:
        self.run_on_shards(methodcaller("wake_up", tags))

    def capture_graphs(self) -> None:
        """Make a worker that has slept able to run steps, once it is wholly awake and has weights."""
        self.run_on_shards(methodcaller("capture_graphs"))

    # What the router is told.

    @property
    def prefill_tokens_per_second(self) -> float:
        """The recent rate of prefill, or 0 before the first."""
        return self._prefill_timer.tokens_per_second

    def take_pulled(self) -> tuple[int, float]:
        """Return the bytes that this worker has pulled from peers since the last call, and the seconds that it took."""
        return self._kv_transfer.fetcher.meter.take()

    @property
    def has_kv_events(self) -> bool:
        return bool(self._cache.log)

    def take_kv_events(self) -> EventBatch:
        """Return the KV events since the last call."""
        return self._cache.log.take()

    def kv_event_snapshot(self) -> EventBatch:
        """Return the cache's whole contents as KV events, for a reader that is new or has missed some."""
        return self._cache.event_snapshot()

    # KV transfer with peers.

    @property
    def is_transferring_kv(self) -> bool:
        """Whether any block is still to be fetched, exported to a peer or saved to the store."""
        return self._kv_transfer.is_busy

    @property
    def is_prefetching(self) -> bool:
        """Whether a peer must be polled for new blocks, which takes a `step` now and then, even while `is_idle`."""
        return self._kv_transfer.prefetcher.is_polling

    def contains_blocks(self, refs: Sequence[BlockRef]) -> list[bool]:
        return self._kv_transfer.exporter.contains(refs)

    def export_blocks(self, refs: Sequence[BlockRef], answer: Future[ExportedBlocks]) -> None:
        """Have the next step read these blocks of one group, up to the first that is not cached, into `answer`."""
        self._kv_transfer.exporter.export(refs, answer)

    def hot_blocks(self, fraction: float) -> ImportList:
        """Return the cached blocks that are most worth handing to another worker, up to that fraction of the pool."""
        return hot_blocks(self._cache.groups, fraction)

    def import_blocks(self, peer: str, imports: ImportList) -> None:
        """Start to fetch these blocks from a peer. `is_importing` tells when that has ended."""
        self._kv_transfer.fetcher.import_blocks(peer, imports)

    def is_importing(self, peer: str) -> bool:
        return self._kv_transfer.fetcher.is_fetching(peer)
