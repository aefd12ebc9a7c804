"""A single-writer lock in an object store, which has no locks and cannot tell that a process has died."""

import logging
import secrets
import threading
import time
from contextlib import suppress

from shoal.batch.storage import BatchError, Location

LOCK_NAME = "_writer.lock"
_HEARTBEAT_SECONDS = 2.0
_MISSED_HEARTBEATS = 10

_log = logging.getLogger("shoal")


class WriterLock:
    """A lock on a folder, held from construction until `release`.

    The holder rewrites one object as a heartbeat. Another job that finds the object watches it: if it changes, the
    holder is alive, and if it does not, the lock is taken over. No clocks are compared.
    """

    def __init__(self, target: Location) -> None:
        self._target = target
        self._path = f"{target.path}/{LOCK_NAME}"
        self._token = secrets.token_hex(16).encode()
        self._released = threading.Event()
        self._acquire()
        self._heartbeat_thread = threading.Thread(target=self._send_heartbeats, name="shoal-batch-lock", daemon=True)
        self._heartbeat_thread.start()

    def _read(self) -> bytes | None:
        self._target.store.invalidate_cache()
        try:
            return bytes(self._target.store.cat_file(self._path))
        except FileNotFoundError:
            return None

    def _acquire(self) -> None:
        name = self._target.name
        busy = BatchError(f"another job is writing {name}: stop that one, or choose another output")
        if (found := self._read()) is not None:
            _log.info(
                "%s is locked. Waiting %g s to see whether its writer is alive.",
                name,
                _MISSED_HEARTBEATS * _HEARTBEAT_SECONDS,
            )
            for _ in range(_MISSED_HEARTBEATS):
                time.sleep(_HEARTBEAT_SECONDS)
                if (now := self._read()) is None:
                    found = None
                    break
                if now != found:
                    raise busy
        try:
            self._target.store.pipe_file(self._path, self._token, mode="create" if found is None else "overwrite")
        except FileExistsError:
            raise busy from None

    def check(self) -> None:
        """Raise BatchError if the lock is lost. That follows a long pause, or two jobs taking it over at once."""
        if not (self._read() or b"").startswith(self._token):
            raise BatchError(f"another job has taken over {self._target.name}, so this one stops")

    def _send_heartbeats(self) -> None:
        while not self._released.wait(_HEARTBEAT_SECONDS):
            with suppress(Exception):  # the job's next write hits the same error, and reports it
                self.check()
                self._target.store.pipe_file(self._path, self._token + b" " + secrets.token_hex(8).encode())

    def release(self) -> None:
        self._released.set()
        self._heartbeat_thread.join()
        with suppress(Exception):  # a lock that stays only delays the next job
            self.check()
            self._target.store.rm_file(self._path)
