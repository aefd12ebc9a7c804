"""One writer at a time in an object store, which has no locks and cannot tell that a process has died.

The holder keeps rewriting one object. Whoever finds it watches it: if it changes there is a writer, and if it
stands still it is taken over. No clocks are compared.
"""

import logging
import secrets
import threading
import time
from contextlib import suppress

from shoal.batch.storage import BatchError, Location

LOCK_NAME = "_writer.lock"
_BEAT_SECONDS = 2.0
_SILENT_BEATS = 10

_log = logging.getLogger("shoal")


class WriterLock:
    def __init__(self, target: Location) -> None:
        self._target = target
        self._path = f"{target.path}/{LOCK_NAME}"
        self._token = secrets.token_hex(16).encode()
        self._released = threading.Event()
        self._take()
        self._beating = threading.Thread(target=self._beat, name="shoal-batch-lock", daemon=True)
        self._beating.start()

    def _read(self) -> bytes | None:
        self._target.store.invalidate_cache()
        try:
            return bytes(self._target.store.cat_file(self._path))
        except FileNotFoundError:
            return None

    def _take(self) -> None:
        name = self._target.name
        busy = BatchError(f"another job is writing {name}: stop that one, or choose another output")
        if (found := self._read()) is not None:
            _log.info("%s is locked. Watching for %g s whether its writer lives.", name, _SILENT_BEATS * _BEAT_SECONDS)
            for _ in range(_SILENT_BEATS):
                time.sleep(_BEAT_SECONDS)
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
        """Of two jobs that take over together, and after a long pause, the one that wrote last holds the lock."""
        if not (self._read() or b"").startswith(self._token):
            raise BatchError(f"another job has taken over {self._target.name}, so this one stops")

    def _beat(self) -> None:
        while not self._released.wait(_BEAT_SECONDS):
            with suppress(Exception):  # the job's next write meets the same fault, and reports it
                self.check()
                self._target.store.pipe_file(self._path, self._token + b" " + secrets.token_hex(8).encode())

    def release(self) -> None:
        self._released.set()
        self._beating.join()
        with suppress(Exception):  # a lock that stays only delays the next job
            self.check()
            self._target.store.rm_file(self._path)
