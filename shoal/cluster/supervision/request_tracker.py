"""The request tracker: follows each request from submission to its end, on whichever worker.

The tracker keeps a request's tokens so far, which is all that the request needs to continue on another worker. So
failover, pausing, draining and the hand-over after a disaggregated prefill are one operation: withdraw the request,
and submit it again. Each submission is an *attempt* with an id of its own, and outputs of earlier attempts are dropped.

                   routed                 finished, failed or aborted
    submit -> unrouted ----> on a worker ----------------------------> closed
                 ^               |
                 +---------------+  withdrawn: at once, on `resume` or `release_all`, or after a crash's diagnosis

A request that crashes its worker would crash each worker in turn. So after a crash, all requests of that worker are
*quarantined* for their next few tokens, and their new workers run each of them *isolated*, in steps of its own. A
crash in such a step identifies the cause, and only that request fails.

A request on a prefill worker has its next attempt routed ahead of time: see `decode_reservations.py`.

During a rolling upgrade there are two deployments. A request is *pinned* to one as it is first routed, together with
the other choices of its prompt, and runs only there.

The tracker reaches the cluster only through the `Cluster` and `Worker` protocols, and does not import Ray.
"""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count, islice
from weakref import WeakValueDictionary

from shoal.cluster.messages import Failure
from shoal.cluster.supervision.decode_reservations import DecodeReservations
from shoal.cluster.supervision.deployment import Deployment
from shoal.cluster.supervision.routing_batch import next_batch
from shoal.cluster.supervision.tracked_request import QUARANTINE_TOKENS, Interrupted, Pin, TrackedRequest, note_hang
from shoal.cluster.supervision.tracker_protocols import Cluster, Receiver, Worker
from shoal.errors import EngineError, GenerationError, RequestError, ShoalError
from shoal.request import EvictionHint, Output, Request
from shoal.training import ABORT, KEEP

_log = logging.getLogger("shoal")
_PING_SECONDS = 1.0  # an idle tracker still calls `Cluster.route` this often
# A crash outside any step identifies no request, so a request that sees this many in a row fails regardless.
_MAX_CRASHES = 5


class RequestTracker:
    """Routes the requests of a cluster's front ends, passes on their outputs, and resubmits them when a worker is lost.

    Pass it to `Supervisor.run`, which calls its `on_...` methods, and await its own `run` on the same event loop.
    Call every method from that loop.
    """

    def __init__(self, cluster: Cluster) -> None:
        self.failure: str | None = None  # once set, the reason why no request is accepted
        self.num_computed_tokens = 0  # uncached prompt tokens and output tokens, of all but prefill workers
        self._cluster = cluster
        self._pins = WeakValueDictionary[str, Pin]()  # by parent id
        self._open: dict[TrackedRequest, None] = {}  # an ordered set, by arrival
        self._attempts: dict[str, TrackedRequest] = {}  # current attempts, by attempt id
        self._unrouted: dict[str, TrackedRequest] = {}  # those of them, and reservations, that have no worker yet
        self._attempt_ids = map(str, count())
        self._reservations = DecodeReservations(cluster, self._unrouted, self._attempt_ids)
        self._num_failovers = 0
        self._routing_needed = asyncio.Event()
        self._hold_reasons: set[str] = set()
        self._finishing: set[TrackedRequest] = set()  # the requests for which `hold_all` waits
        self._none_finishing = asyncio.Event()

    @property
    def weight_version(self) -> str:
        """The version of the cluster's weights. An output has its own, which differs during a rolling upgrade."""
        return self._cluster.weight_version

    @property
    def is_holding(self) -> bool:
        """Whether a `hold_all` has yet to be released."""
        return bool(self._hold_reasons)

    async def run(self) -> None:
        """Route requests until cancelled, and then fail those that are still open."""
        try:
            await self._route_forever()
        finally:
            self.failure = "the engine has stopped"
            self._fail_all(self.failure)

    def submit(self, request: Request, receiver: Receiver) -> TrackedRequest:
        """Start a request. It waits for a worker if none is ready."""
        if self.failure:
            raise EngineError(self.failure)
        if request.params.model:
            request.lora = self._cluster.acquire_lora(request.params.model)
        pin = self._pins.setdefault(request.parent_id, Pin()) if request.parent_id else Pin()
        tracked = TrackedRequest(request, receiver, pin)
        self._open[tracked] = None
        self._start_attempt(tracked)
        return tracked

    def abort(self, tracked: TrackedRequest) -> None:
        """Close a request without calling its receiver. Does nothing if it is already closed."""
        if tracked.request.lora and tracked in self._open:
            self._cluster.release_lora(tracked.request.lora)
        self._open.pop(tracked, None)
        self._withdraw(tracked)
        self._finishing.discard(tracked)
        if not self._finishing:
            self._none_finishing.set()

    def pause(self, tracked: TrackedRequest) -> None:
        """Take a request off its worker until `resume`. Its blocks stay in the prefix cache until they are evicted."""
        deployment = tracked.pin.deployment
        must_finish = tracked in self._finishing or (deployment and not deployment.takes_requests)
        if tracked.attempt_id and not must_finish:
            self._withdraw(tracked)
            tracked.paused = True

    def resume(self, tracked: TrackedRequest) -> None:
        """Submit a paused request again. Does nothing to one that is not paused."""
        if tracked.paused:
            tracked.paused = False
            self._start_attempt(tracked)

    def route_waiting_again(self, worker: Worker, number: int) -> None:
        """Take so many requests off a worker, and route them again: the newest of those that have no token yet."""
        waiting = (each for each in reversed(self._open) if each.worker is worker and not each.request.generated)
        for tracked in reversed(list(islice(waiting, number))):
            self._withdraw(tracked)
            self._start_attempt(tracked)

    async def hold_all(self, reason: str, mode: str) -> None:
        """Keep every request off the workers until `release_all`, and return when none is on one.

        `mode` says what becomes of the requests in flight. Those that finish first are no longer paused for a slow
        reader, which may be the very thread that is waiting here.
        """
        in_flight = [tracked for tracked in self._open if not self._hold_reasons or tracked in self._finishing]
        self._hold_reasons.add(reason)
        if mode == ABORT:
            for tracked in list(self._open):
                self._end_as_aborted(tracked)
        elif mode == KEEP:
            self._stop_waiting()
            for tracked in in_flight:
                if tracked.attempt_id:
                    self._withdraw(tracked)
                    tracked.is_held = True
        else:
            self._finishing.update(in_flight)
            for tracked in in_flight:
                self.resume(tracked)
        while self._finishing:
            self._none_finishing.clear()
            await self._none_finishing.wait()

    def release_all(self, reason: str) -> None:
        """End the `hold_all` with that reason. Requests go on when no other is left."""
        self._hold_reasons.discard(reason)
        if not self._hold_reasons:
            self._stop_waiting()
            for tracked in [tracked for tracked in self._open if tracked.is_held]:
                tracked.is_held = False
                self._start_attempt(tracked)

    def _stop_waiting(self) -> None:
        self._finishing.clear()
        self._none_finishing.set()

    def _end_as_aborted(self, tracked: TrackedRequest) -> None:
        request = tracked.request
        if request.pooled:
            self._fail(tracked, EngineError("this embedding was aborted by a pause of the engine: send it again"))
        elif tracked in self._open:
            self.abort(tracked)
            tracked.receiver(Output(request.id, len(request.generated), [], 0, finish_reason="abort"))

    def stats(self) -> dict[str, int]:
        """The tracker's entries in the public status."""
        return {"open_requests": len(self._open), "failovers": self._num_failovers}

    def finish_pinned(self, deployment: Deployment) -> int:
        """Resume the paused requests of a deployment that takes no more, and return the number that are open.

        They are not paused again. Their slow reader would hold up a roll, and may be the very thread that waits for it.
        """
        pinned = [tracked for tracked in self._open if tracked.pin.deployment is deployment]
        for tracked in pinned:
            self.resume(tracked)
        return len(pinned)

    # Attempts

    def _start_attempt(self, tracked: TrackedRequest, attempt_id: str | None = None) -> None:
        """Queue a new attempt for routing, unless the request has been closed or must be held."""
        if self._must_hold(tracked):
            tracked.is_held = True
        elif tracked in self._open:
            tracked.attempt_id = attempt_id or next(self._attempt_ids)
            self._attempts[tracked.attempt_id] = self._unrouted[tracked.attempt_id] = tracked
            if tracked.request.trace_headers and self._cluster.tracer:
                tracked.spans = self._cluster.tracer.start_attempt(tracked.request)
            self._routing_needed.set()

    def _withdraw(self, tracked: TrackedRequest) -> None:
        """End the request's current attempt, if it has one. The request stays open."""
        if tracked.attempt_id:
            del self._attempts[tracked.attempt_id]
            self._unrouted.pop(tracked.attempt_id, None)
            if tracked.worker:
                tracked.worker.abort(tracked.attempt_id)
        self._reservations.cancel(tracked)
        if tracked.spans:
            tracked.spans.end()
        tracked.attempt_id = tracked.worker = tracked.spans = None

    def _migrate(self, tracked: TrackedRequest) -> None:
        """Move a request off a live worker, from which its next worker may pull its blocks."""
        worker = tracked.worker
        tracked.kv_source = worker if worker and worker.deployment.config.peer_bytes_per_second != 0 else None
        reserved = None if self._must_hold(tracked) else self._reservations.take(tracked)
        self._withdraw(tracked)
        self._start_attempt(tracked, reserved.attempt_id if reserved else None)
        if reserved:
            self._dispatch(reserved.attempt_id, reserved.worker, None, reserved.hint)

    def _must_hold(self, tracked: TrackedRequest) -> bool:
        return bool(self._hold_reasons) and tracked not in self._finishing

    def _fail(self, tracked: TrackedRequest, error: ShoalError) -> None:
        if tracked in self._open:
            self.abort(tracked)
            tracked.receiver(error)

    def _fail_all(self, reason: str) -> None:
        for tracked in list(self._open):
            self._fail(tracked, EngineError(reason))

    # Routing

    async def _route_forever(self) -> None:
        unsent: list[str] = []
        while True:
            self._routing_needed.clear()
            batch, is_full = next_batch(self._unrouted, self._open, self._cluster.ready_workers())
            requests = [each.routing_request(id_, has_encoder=self._cluster.has_encoder) for id_, each in batch.items()]
            targets = await self._cluster.route(requests, unsent)
            unsent = []
            for (attempt_id, tracked), target in zip(batch.items(), targets, strict=True):
                if target and tracked.attempt_id == attempt_id:  # the attempt may have been withdrawn meanwhile
                    self._dispatch(attempt_id, *target)
                elif not (target and self._reservations.on_routed(tracked, attempt_id, target[0], target[2])):
                    unsent.append(attempt_id)
            if not (unsent or is_full):
                with suppress(TimeoutError):
                    async with asyncio.timeout(_PING_SECONDS):
                        await self._routing_needed.wait()

    def _dispatch(
        self, attempt_id: str, worker: Worker, routed_kv_source: Worker | None, hint: EvictionHint | None
    ) -> None:
        """Submit an attempt to its worker. As a KV source, the worker that it has just left beats the router's."""
        tracked = self._unrouted.pop(attempt_id)
        kv_source = tracked.kv_source or routed_kv_source
        tracked.worker, tracked.kv_source, tracked.request.eviction_hint = worker, None, hint
        name = kv_source.name if kv_source and kv_source is not worker else None
        if tracked.spans:
            tracked.spans.record_dispatch(worker.rank, worker.epoch, kv_source.rank if kv_source and name else None)
        worker.submit(replace(tracked.request, id=attempt_id, generated=tracked.request.generated[:], kv_source=name))
        if worker.prefill_only and self._reservations.start(tracked):
            self._routing_needed.set()

    # Notifications from the worker pool

    def on_outputs(self, outputs: list[Output]) -> None:
        """Pass a worker's outputs to their requests' receivers."""
        for output in outputs:
            if (tracked := self._attempts.get(output.request_id)) is None:
                continue
            if tracked.spans:
                tracked.spans.record_output(output)
            if tracked.worker and not tracked.worker.prefill_only:
                prefilled = 0 if output.offset else len(tracked.request.prompt) - output.cached_tokens
                self.num_computed_tokens += prefilled + len(output.tokens)
            if output.finish_reason:
                tracked.worker = None  # the worker has dropped the request, and needs no abort
            if output.error:
                _log.warning("Request %r %s: %s", tracked.request.id, output.finish_reason, output.error[:200])
                error_type = RequestError if output.finish_reason == "refused" else GenerationError
                self._fail(tracked, error_type(output.error))
                continue
            assert output.offset == len(tracked.request.generated)
            tracked.request.generated += output.tokens
            tracked.num_crashes, tracked.pin.has_output = 0, True
            assert tracked.pin.deployment
            output.weight_version = tracked.pin.deployment.weight_version
            if output.finish_reason:
                self.abort(tracked)
            tracked.receiver(output)
            if tracked.worker and tracked.worker.prefill_only and self._reservations.has_decode_worker(tracked.worker):
                self._migrate(tracked)  # disaggregated prefill: the first token is out

    def on_workers_changed(self) -> None:
        """Route again, because the set of ready workers may have changed."""
        self._routing_needed.set()

    def on_unavailable(self, reason: str) -> None:
        """Fail every open request, because no worker can be started. Later requests are still accepted."""
        self._fail_all(reason)

    def on_deployment_ended(self, deployment: Deployment) -> None:
        """Fail the deployment's requests that have begun to answer, and route the others anew."""
        for tracked in [tracked for tracked in self._open if tracked.pin.deployment is deployment]:
            if tracked.pin.has_output:
                reason = "the last worker with this request's weights was lost during a rolling upgrade: send it again"
                self._fail(tracked, EngineError(reason))
            else:
                tracked.pin.deployment = tracked.kv_source = None
        self._routing_needed.set()

    def on_worker_lost(self, worker: Worker, diagnosis: asyncio.Future[Failure] | None) -> None:
        """Resubmit a worker's requests. `diagnosis` is None if the worker was drained, and so is still alive.

        A diagnosis can take seconds, so only the quarantined requests wait for it: one of them may be the cause.
        """
        if self._reservations.on_worker_lost(worker):
            self._routing_needed.set()
        requests = [tracked for tracked in self._open if tracked.worker is worker]
        if requests:
            ids = ", ".join(repr(tracked.request.id) for tracked in requests)
            _log.warning("These requests leave worker %d: %s", worker.rank, ids)
        if diagnosis is None:
            for tracked in requests:
                self._migrate(tracked)
            return
        self._num_failovers += len(requests)
        interrupted = []
        for tracked in requests:
            until = len(tracked.request.generated) + QUARANTINE_TOKENS
            interrupted.append(Interrupted(tracked, tracked.attempt_id, until, tracked.is_quarantined))
            if tracked.spans:
                tracked.spans.record_lost_worker()
            self._withdraw(tracked)
            if not tracked.is_quarantined:
                self._start_attempt(tracked)
        diagnosis.add_done_callback(partial(self._on_diagnosis, interrupted))

    # Quarantine

    def _on_diagnosis(self, interrupted: list[Interrupted], diagnosis: asyncio.Future[Failure]) -> None:
        """Fail the request that caused a crash; or, if the crash identifies none, quarantine all that were there."""
        if diagnosis.cancelled():
            return
        failure = diagnosis.result()
        for each in interrupted:
            if (failure.gpu_hung or failure.froze) and not note_hang(each):
                continue
            if each.attempt_id == failure.isolated_id:
                _log.error("Request %r crashed a worker while it ran in isolation", each.tracked.request.id)
                message = f"this request crashed a worker, even in isolation: {failure.reason}"
                self._fail(each.tracked, GenerationError(message))
            elif (failure.crashed or failure.froze) and failure.isolated_id is None:
                self._quarantine(each.tracked, each.quarantine_until, failure)
        for each in interrupted:
            if each.awaits_diagnosis:
                self._start_attempt(each.tracked)

    def _quarantine(self, tracked: TrackedRequest, until: int, crash: Failure) -> None:
        """Have a request run isolated until it has generated `until` tokens, or fail it after too many crashes."""
        was_quarantined = tracked.is_quarantined
        tracked.request.quarantined_until = until
        tracked.num_crashes += 1
        if tracked.num_crashes == _MAX_CRASHES:
            self._fail(tracked, GenerationError(f"workers keep crashing before this request runs: {crash.reason}"))
        elif tracked.worker and tracked.is_quarantined and not was_quarantined:
            # It was resubmitted before the diagnosis, so its new worker does not know of the quarantine.
            self._withdraw(tracked)
            self._start_attempt(tracked)
