"""Chooses the attempts for the request tracker's next call to the router, and the deployment of each new request."""

from collections import Counter
from collections.abc import Iterable, Mapping

from shoal.cluster.supervision.tracked_request import Pin, TrackedRequest
from shoal.cluster.supervision.tracker_protocols import Worker

_MAX_REQUESTS_PER_ROUTING_CALL = 128
_MAX_TOKENS_PER_ROUTING_CALL = 1 << 20  # or 128 choices of a long prompt would hold up the controller


def next_batch(
    unrouted: Mapping[str, TrackedRequest], open_requests: Iterable[TrackedRequest], ready_workers: Iterable[Worker]
) -> tuple[dict[str, TrackedRequest], bool]:
    """The first unrouted attempts that have a worker to go to, and whether they fill a call.

    New requests are pinned where the load is least.
    """
    num_workers = Counter(worker.deployment for worker in ready_workers)
    choices = [deployment for deployment in num_workers if deployment.takes_requests]
    loads = Counter(tracked.pin.deployment for tracked in open_requests) if len(choices) > 1 else Counter()
    batch, num_tokens = dict[str, TrackedRequest](), 0
    new_pins: set[Pin] = set()  # their requests are not yet in `loads`
    for attempt_id, tracked in unrouted.items() if num_workers else ():
        if (pin := tracked.pin).deployment is None and choices:
            pin.deployment = min(choices, key=lambda each: (loads[each] / num_workers[each], -each.number))
            new_pins.add(pin)
        loads[pin.deployment] += pin in new_pins
        if pin.deployment in num_workers:
            batch[attempt_id] = tracked
            num_tokens += len(tracked.request.prompt) + len(tracked.request.generated)
            if len(batch) == _MAX_REQUESTS_PER_ROUTING_CALL or num_tokens >= _MAX_TOKENS_PER_ROUTING_CALL:
                return batch, True
    return batch, False
