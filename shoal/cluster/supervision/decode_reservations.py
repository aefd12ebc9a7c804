"""Disaggregated prefill: chooses a request's decode worker while its prefill runs, so that its blocks can move early.

    start -> on_routed: the decode worker gets a prefetch -> take: at the first token, the attempt goes there

A reservation has the id of the attempt to come. So the router counts the request on its decode worker from the start,
and stops when that worker reports the id as ended, whether the prefetch was aborted or the request has run.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from shoal.cluster.supervision.tracked_request import TrackedRequest
from shoal.cluster.supervision.tracker_protocols import Cluster, Worker
from shoal.request import EvictionHint


class Reservation(NamedTuple):
    """An attempt that has been routed ahead of time, and whose worker is prefetching its blocks."""

    attempt_id: str
    worker: Worker
    hint: EvictionHint | None


class DecodeReservations:
    """The reservations of the requests that are on prefill workers. `unrouted` is the tracker's queue for routing."""

    def __init__(self, cluster: Cluster, unrouted: dict[str, TrackedRequest], attempt_ids: Iterator[str]) -> None:
        self._cluster = cluster
        self._unrouted = unrouted
        self._attempt_ids = attempt_ids
        self._queued: dict[TrackedRequest, str] = {}  # the attempt ids of those in `unrouted`
        self._routed: dict[TrackedRequest, Reservation] = {}

    def has_decode_worker(self, prefill_worker: Worker) -> bool:
        deployment = prefill_worker.deployment
        return any(each.deployment is deployment and not each.prefill_only for each in self._cluster.ready_workers())

    def start(self, tracked: TrackedRequest) -> bool:
        """Queue a reservation for routing, and return True, if the request will pull its blocks and then decode.

        An encoder computes its whole input in the step that gives the first token, so there is nothing to pull early.
        """
        request, worker = tracked.request, tracked.worker
        assert worker
        will_decode = request.max_tokens > len(request.generated) + 1 and self.has_decode_worker(worker)
        if not will_decode or self._cluster.has_encoder:
            return False
        attempt_id = self._queued[tracked] = next(self._attempt_ids)
        self._unrouted[attempt_id] = tracked
        return True

    def on_routed(self, tracked: TrackedRequest, attempt_id: str, worker: Worker, hint: EvictionHint | None) -> bool:
        """Send the prefetch, and return True, unless the reservation was cancelled or no decode worker is left."""
        if self._queued.get(tracked) != attempt_id:
            return False
        del self._queued[tracked], self._unrouted[attempt_id]
        if worker.prefill_only:
            return False
        assert tracked.worker
        self._routed[tracked] = Reservation(attempt_id, worker, hint)
        request, source = tracked.request, tracked.worker.name
        worker.submit(
            replace(request, id=attempt_id, generated=request.generated[:], kv_source=source, is_prefetch=True)
        )
        return True

    def take(self, tracked: TrackedRequest) -> Reservation | None:
        """Remove and return a request's reservation, if its worker still takes requests."""
        if (reserved := self._routed.get(tracked)) and reserved.worker in self._cluster.ready_workers():
            return self._routed.pop(tracked)
        return None

    def cancel(self, tracked: TrackedRequest) -> None:
        if attempt_id := self._queued.pop(tracked, None):
            del self._unrouted[attempt_id]
        elif reserved := self._routed.pop(tracked, None):
            reserved.worker.abort(reserved.attempt_id)

    def on_worker_lost(self, worker: Worker) -> bool:
        """Queue the reservations of a decode worker for routing again. Return whether it had any."""
        lost = [tracked for tracked, reserved in self._routed.items() if reserved.worker is worker]
        for tracked in lost:
            self.cancel(tracked)
            self.start(tracked)
        return bool(lost)
