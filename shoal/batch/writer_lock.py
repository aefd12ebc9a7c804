"""A single-writer lock in an object store, which has no locks and cannot tell that a process has died."""

import logging
import secrets
import threading
import time
from contextlib import suppress

from shoal.batch.conditional import ObjectVersion
from shoal.batch.storage import BatchError, Location

LOCK_NAME = "_writer.lock"
_HEARTBEAT_SECONDS = 2.0
_MISSED_HEARTBEATS = 10

_log = logging.getLogger("shoal")


class WriterLock:
    """A lock on a folder, held from construction until `release`.

    The holder rewrites one object as a heartbeat. Another job that finds the object watches it: if it changes, the
    holder is alive, and if it does not, the lock is taken over. No clocks are compared.

    Every write is conditional on the version that was last read. So of two jobs that take over at once only one
    succeeds, and a holder that wakes from a pause neither overwrites nor deletes its successor's lock.
    """

    def __init__(self, target: Location) -> None:
        self._target = target
        self._path = f"{target.path}/{LOCK_NAME}"
        self._token = secrets.token_hex(16).encode()
        self._released = threading.Event()
        self._acquire()
        self._heartbeat_thread = threading.Thread(target=self._send_heartbeats, name="shoal-batch-lock", daemon=True)
        self._heartbeat_thread.start()

    def _read(self) -> ObjectVersion:
        return ObjectVersion.read(self._target.store, self._path)

    def _acquire(self) -> None:
        name = self._target.name
        busy = BatchError(f"another job is writing {name}: stop that one, or choose another output")
        first = last = self._read()
        if first.data is not None:
            _log.info(
                "%s is locked. Waiting %g s to see whether its writer is alive.",
                name,
                _MISSED_HEARTBEATS * _HEARTBEAT_SECONDS,
            )
            for _ in range(_MISSED_HEARTBEATS):
                time.sleep(_HEARTBEAT_SECONDS)
                if (last := self._read()).data is None:
                    break
                if last.data != first.data:
                    raise busy
        if not last.replace(self._token):
            raise busy
        self._send_heartbeat()  # so that a store which refuses conditional writes is found before the model loads

    def check(self) -> ObjectVersion:
        """Return the lock's object, or raise BatchError if the lock is lost. That follows a long pause."""
        if not ((lock := self._read()).data or b"").startswith(self._token):
            raise BatchError(f"another job has taken over {self._target.name}, so this one stops")
        return lock

    def _send_heartbeat(self) -> None:
        self.check().replace(self._token + b" " + secrets.token_hex(8).encode())

    def _send_heartbeats(self) -> None:
        while not self._released.wait(_HEARTBEAT_SECONDS):
            with suppress(Exception):  # the job's next write hits the same error, and reports it
                self._send_heartbeat()

    def release(self) -> None:
        self._released.set()
        self._heartbeat_thread.join()
        with suppress(Exception):  # a lock that stays only delays the next job
            self.check().replace(None)
