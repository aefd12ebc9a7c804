"""What a worker tells the router about its store: the entries that it has seen there, and how fast it loads them.

This is apart from the KV events, which describe the worker's own cache to outside readers too. A *short key* is the
first 8 bytes of an entry's key.
"""

import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shoal.cache.disk import entry_names
from shoal.worker.transfer.meter import PullMeter

MAX_LISTED_KEYS = 1 << 19  # of a larger disk, only the most recently used entries are listed
_MAX_ADDED_KEYS = 1 << 16  # between two reports
_SHORT_KEY_BYTES = 8


@dataclass(slots=True)
class StoreUpdate:
    """The news of one worker's store. Times are those of the monotonic clock, which the workers of a node share."""

    node: str  # whose disk it is; empty for a connector
    hardware_fingerprint: bytes  # which the worker's keys cover
    added: bytes = b""  # the short keys of entries that were saved or loaded
    added_at: float = 0.0  # the time of the last of them
    listing: bytes | None = None  # the short keys of all entries, which replace those known before `listed_at`
    listed_at: float = 0.0
    loaded: tuple[int, float] = (0, 0.0)  # the bytes that were loaded, and the seconds that it took


class StoreLog:
    """Collects the next `StoreUpdate`, from any thread and in bounded memory."""

    def __init__(self, folder: str | None = None) -> None:
        """`folder` is that of the disk tier, or None for a connector, which cannot be listed."""
        self.meter = PullMeter(time.monotonic)  # of the loads, several of which run at once
        self._folder = folder
        self._lock = threading.Lock()
        self._added: deque[bytes] = deque(maxlen=_MAX_ADDED_KEYS)
        self._added_at = self._listed_at = 0.0
        self._listing: bytes | None = None
        self._has_new_controller = False

    @property
    def is_urgent(self) -> bool:
        """Whether the update should not wait for a report. Added blocks can, since this worker has them cached."""
        return self._has_new_controller or self._listing is not None

    @property
    def has_update(self) -> bool:
        return self.is_urgent or bool(self._added) or self.meter.has_bytes

    def note_entries(self, keys: Iterable[bytes]) -> None:
        with self._lock:
            self._added += (key[:_SHORT_KEY_BYTES] for key in keys)
            self._added_at = time.monotonic()

    def note_listing(self, names: Sequence[str], began: float) -> None:
        """Note the file names of all the disk's entries, with the most recently used last."""
        listing = bytes.fromhex("".join(name[: 2 * _SHORT_KEY_BYTES] for name in names[-MAX_LISTED_KEYS:]))
        with self._lock:
            if began > self._listed_at:
                self._listing, self._listed_at = listing, began

    def start_again(self) -> None:
        """Prepare for a controller that knows nothing. The disk may hang, so it is listed on a thread of its own."""
        with self._lock:
            self._has_new_controller, self._listing = True, None
        if folder := self._folder:
            began = time.monotonic()
            threading.Thread(
                target=lambda: self.note_listing(entry_names(folder, MAX_LISTED_KEYS), began),
                name="shoal-store-lister",
                daemon=True,
            ).start()

    def take(self, node: str, hardware_fingerprint: bytes) -> StoreUpdate:
        """Return what has been noted since the last call, for a worker on that node."""
        num_bytes, seconds = self.meter.take()
        with self._lock:
            update = StoreUpdate(
                node if self._folder else "",
                hardware_fingerprint,
                b"".join(self._added),
                self._added_at,
                self._listing,
                self._listed_at,
                (num_bytes, seconds if num_bytes else 0.0),  # a miss says nothing of the rate
            )
            self._added.clear()
            self._listing, self._has_new_controller = None, False
        return update
