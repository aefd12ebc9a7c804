"""The latest gathered events, for any number of readers. Each keeps its own cursor, and none holds it up."""

from collections import deque
from itertools import islice

from shoal.cluster.messages import EventPage, Gathered

_PAGE_ENTRIES = 256


def _weight(entry: Gathered) -> int:
    return max(1, len(entry.events.events))


class EventBuffer:
    def __init__(self, capacity: int) -> None:
        self.end = 0  # the cursor of a reader that has seen everything
        self._capacity = capacity
        self._entries: deque[Gathered] = deque()
        self._events = 0

    def append(self, entry: Gathered) -> None:
        self._entries.append(entry)
        self._events += _weight(entry)
        self.end += 1
        while self._events > self._capacity:
            self._events -= _weight(self._entries.popleft())

    def read(self, cursor: int | None) -> EventPage:
        if cursor is None or self.end - cursor > len(self._entries):
            return EventPage([], self.end, skipped=True)
        entries = list(islice(reversed(self._entries), self.end - cursor))[::-1][:_PAGE_ENTRIES]
        return EventPage(entries, cursor + len(entries), skipped=False)
