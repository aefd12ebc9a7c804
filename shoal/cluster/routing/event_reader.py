"""The stream of KV events for one reader: the controller's buffered events, with any gap filled by a snapshot."""

from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ray.exceptions import RayError

from shoal.cache.events import Created, Event, EventBatch, EventFollower
from shoal.cluster.messages import GatheredEvents, decode
from shoal.cluster.routing.controller_handle import ControllerHandle
from shoal.cluster.supervision.worker_handle import WorkerHandle


@dataclass
class _WorkerStream:
    """How far a reader has come in one worker's events."""

    worker: WorkerHandle
    follower: EventFollower = field(default_factory=EventFollower)
    needs_snapshot: bool = True
    last_event: Event | None = None  # the last one that the reader was given


async def read_events(
    controller: ControllerHandle, ready_workers: Callable[[], list[WorkerHandle]]
) -> AsyncGenerator[GatheredEvents]:
    """Yield for each worker a snapshot of its cache, then its changes, and an empty snapshot once it is gone."""
    streams: dict[tuple[int, int], _WorkerStream] = {}  # by (rank, epoch)
    cursor = None
    while True:
        latest, cursor = await controller.read_events(cursor)
        workers = {(worker.rank, worker.epoch): worker for worker in ready_workers()}
        for key in [key for key in streams if key not in workers]:
            if last := streams.pop(key).last_event:
                cleared = Event.of(last.event_id + 1, last.window_size, Created([]))
                yield GatheredEvents(latest.batch, *key, EventBatch(0, cleared.event_id + 1, [cleared], snapshot=True))
        streams |= {key: _WorkerStream(worker) for key, worker in workers.items() if key not in streams}
        for entry in latest.entries:
            if (stream := streams.get((entry.rank, entry.epoch))) and not stream.needs_snapshot:
                events = stream.follower.accept(entry.events)
                stream.needs_snapshot = events is None
                if events:
                    stream.last_event = events[-1]
                    yield replace(entry, events=replace(entry.events, events=events))
        for key, stream in streams.items():
            if stream.needs_snapshot or latest.skipped:
                with suppress(RayError):  # the worker has died, and will soon be missing from `ready_workers`
                    snapshot = decode(await stream.worker.actor.snapshot.remote(), EventBatch)
                    stream.needs_snapshot = False
                    if stream.follower.accept(snapshot):
                        stream.last_event = snapshot.events[-1]
                        yield GatheredEvents(latest.batch, *key, snapshot)
