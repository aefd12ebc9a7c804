"""One reader's way through the gathered KV events, mended by snapshots wherever it has a gap."""

from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ray.exceptions import RayError

from shoal.cache.events import Created, Event, EventBatch, EventFollower
from shoal.cluster.messages import Gathered, decode
from shoal.cluster.routing.controller_link import ControllerLink
from shoal.cluster.supervision.worker_handle import WorkerHandle


@dataclass
class _Followed:
    member: WorkerHandle
    follower: EventFollower = field(default_factory=EventFollower)
    behind: bool = True
    last: Event | None = None


async def read_events(
    controller: ControllerLink, ready_workers: Callable[[], list[WorkerHandle]]
) -> AsyncGenerator[Gathered]:
    """Each worker's index as a snapshot, then its changes, and when it has gone, an empty index."""
    followed: dict[tuple[int, int], _Followed] = {}
    cursor = None
    while True:
        page, cursor = await controller.read_events(cursor)
        living = {(member.rank, member.epoch): member for member in ready_workers()}
        for key in [key for key in followed if key not in living]:
            if last := followed.pop(key).last:
                emptied = Event.of(last.event_id + 1, last.window_size, Created([]))
                yield Gathered(page.batch, *key, EventBatch(0, emptied.event_id + 1, [emptied], snapshot=True))
        followed |= {key: _Followed(member) for key, member in living.items() if key not in followed}
        for entry in page.entries:
            if (state := followed.get((entry.rank, entry.epoch))) and not state.behind:
                events = state.follower.accept(entry.events)
                state.behind = events is None
                if events:
                    state.last = events[-1]
                    yield replace(entry, events=replace(entry.events, events=events))
        for key, state in followed.items():
            if state.behind or page.skipped:
                with suppress(RayError):  # it is dead, and will leave the roster
                    snapshot = decode(await state.member.actor.snapshot.remote(), EventBatch)
                    state.behind = False
                    if state.follower.accept(snapshot):
                        state.last = snapshot.events[-1]
                        yield Gathered(page.batch, *key, snapshot)
