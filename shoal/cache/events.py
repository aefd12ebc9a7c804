"""KV events: the change log of a worker's prefix cache, which the router and outside readers follow.

Replaying the log, or a snapshot and the events after it, rebuilds the cache's contents exactly. Hashes here are short
hashes.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple


class StoredBlock(NamedTuple):
    """One block of a `Stored` event."""

    block_hash: int
    tokens: bytes  # of array("i"); the last block of a sequence may be partly filled
    cache_level: int  # the fastest tier that holds it: 0 is the device, 1 the host
    priority: int


@dataclass(slots=True)
class Created:
    """The event that a cache group is empty. Every log and every snapshot starts with one for each group."""

    num_blocks_per_cache_level: list[int]


@dataclass(slots=True)
class Stored:
    """The event that blocks were committed. Each is the parent of the next."""

    parent_hash: int | None
    blocks: list[StoredBlock]
    scope: int = field(default=0, compare=False)  # the root hash: equal for all blocks under one cache salt
    approximate: bool = False  # they hold or follow moved tokens (`cache_reuse`), so no prefix match hits them
    lora_name: str | None = None  # of the adapter under which they were computed
    cache_salt: str | None = None  # for outside routers only, and so left out of the events' public form
    device_hashes: list[int] | None = None  # in place of `blocks`: see `EventBatch.hashes_only`


@dataclass(slots=True)
class Removed:
    """The event that blocks have left their last tier. Where blocks need their ancestors, children come first."""

    block_hashes: list[int]


@dataclass(slots=True)
class Updated:
    """The event that a block's tier or retention priority has changed."""

    block_hash: int
    cache_level: tuple[int, int]  # old and new, which may be equal
    priority: tuple[int, int]


Change = Created | Stored | Removed | Updated


@dataclass(slots=True)
class Event:
    """One KV event of the cache group that `window_size` identifies. Exactly one of the four changes is set."""

    event_id: int
    window_size: int
    created: Created | None = None
    stored: Stored | None = None
    removed: Removed | None = None
    updated: Updated | None = None

    @classmethod
    def of(cls, event_id: int, window_size: int, change: Change) -> "Event":
        event = cls(event_id, window_size)
        setattr(event, type(change).__name__.lower(), change)
        return event

    @property
    def change(self) -> Change:
        change = self.stored or self.removed or self.updated or self.created
        assert change is not None
        return change


@dataclass(slots=True)
class EventBatch:
    """A batch of KV events: those from `first_id` up to `next_id`, or a snapshot that replaces all before `next_id`."""

    first_id: int = 0
    next_id: int = 0
    events: list[Event] = field(default_factory=list)
    snapshot: bool = False
    has_hashes_only: bool = False

    def hashes_only(self) -> "EventBatch":
        """Return the batch with only the hashes of stored blocks, which is enough for the router but for no other."""
        events = []
        for event in self.events:
            if (stored := event.stored) and not any(block.cache_level for block in stored.blocks):
                brief = Stored(stored.parent_hash, [], device_hashes=[block.block_hash for block in stored.blocks])
                events.append(Event(event.event_id, event.window_size, stored=brief))
            else:
                events.append(event)
        return replace(self, events=events, has_hashes_only=True)


class EventLog:
    """A buffer of KV events that have not yet been sent. When full it only counts them, which readers see as a gap."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._batch = EventBatch()
        self._sealed = 0  # later changes may not be merged into the events below this id

    def __bool__(self) -> bool:
        return self._batch.next_id > self._batch.first_id

    def seal(self) -> int:
        """Return an event id that separates all changes so far from all later ones."""
        self._sealed = self._batch.next_id
        return self._sealed

    def append(self, window_size: int, change: Change) -> None:
        batch = self._batch
        if not self.capacity:
            return
        last_is_open = batch.next_id > self._sealed and batch.events[-1].event_id == batch.next_id - 1
        if last_is_open and self._merge(batch.events[-1], window_size, change):
            return
        if len(batch.events) < self.capacity:
            batch.events.append(Event.of(batch.next_id, window_size, change))
        batch.next_id += 1

    @staticmethod
    def _merge(last: Event, window_size: int, change: Change) -> bool:
        """Extend the last event with a change that continues it. Return whether that was possible."""
        if last.window_size != window_size:
            return False
        if isinstance(change, Removed) and last.removed:
            last.removed.block_hashes += change.block_hashes
        elif isinstance(change, Stored) and last.stored and last.stored.blocks[-1][0] == change.parent_hash:
            last.stored.blocks += change.blocks
        else:
            return False
        return True

    def take(self) -> EventBatch:
        batch, self._batch = self._batch, EventBatch(self.seal(), self.seal())
        return batch


class EventFollower:
    """One reader's position in one worker's event log. It drops repeated events and detects gaps."""

    def __init__(self) -> None:
        self._next_id = 0

    def accept(self, batch: EventBatch) -> list[Event] | None:
        """Return the batch's events that are new to this reader, or None if there is a gap and it needs a snapshot."""
        if batch.next_id <= self._next_id:
            return []
        if batch.snapshot:
            events = batch.events
        elif batch.first_id <= self._next_id and len(batch.events) == batch.next_id - batch.first_id:
            events = batch.events[self._next_id - batch.first_id :]
        else:
            return None
        self._next_id = batch.next_id
        return events
