"""The controller's buffer of recent KV events."""

import asyncio
from collections import deque
from itertools import islice

from shoal.cluster.messages import EventSlice, GatheredEvents

_MAX_ENTRIES_PER_READ = 256


def _size(entry: GatheredEvents) -> int:
    """How much of the capacity an entry takes. An empty one counts too, so that the buffer stays bounded."""
    return max(1, len(entry.events.events))


class EventBuffer:
    """The latest `capacity` KV events, for any number of readers.

    Each reader keeps its own cursor, which counts entries. Old entries are dropped whether or not all have read them.
    A new reader starts at the end, so nothing is kept until there has been one.
    """

    def __init__(self, capacity: int) -> None:
        self.end = 0  # the cursor of a reader that has seen everything
        self._capacity = capacity
        self._entries: deque[GatheredEvents] = deque()
        self._size = 0
        self._has_had_reader = False
        self._wakeup = asyncio.Event()

    def append(self, entry: GatheredEvents) -> None:
        if not self._has_had_reader:
            return
        self._entries.append(entry)
        self._size += _size(entry)
        self.end += 1
        while self._size > self._capacity:
            self._size -= _size(self._entries.popleft())
        self.wake_readers()

    async def wait(self) -> None:
        """Wait for the next entry, or for `wake_readers`."""
        await self._wakeup.wait()

    def wake_readers(self) -> None:
        self._wakeup.set()
        self._wakeup.clear()

    def read(self, cursor: int | None) -> EventSlice:
        """The entries after `cursor`. A new reader (None), or one whose entries were dropped, skips to the end."""
        self._has_had_reader = True
        if cursor is None or self.end - cursor > len(self._entries):
            return EventSlice([], self.end, skipped=True)
        entries = list(islice(reversed(self._entries), self.end - cursor))[::-1][:_MAX_ENTRIES_PER_READ]
        return EventSlice(entries, cursor + len(entries), skipped=False)
