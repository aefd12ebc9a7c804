"""A batch job's output in a local file."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

from fsspec.utils import infer_compression

from shoal.batch.storage import BatchError, Location, storage_errors

_SYNC_SECONDS = 1.0
_RAY_JOB_FOLDER = ("runtime_resources", "working_dir_files")


def _check_output_path(path: Path, name: str, source: Location) -> None:
    """Raise BatchError for a path where results would be lost, be misread or overwrite the input."""
    if _RAY_JOB_FOLDER in pairwise(path.parts):
        raise BatchError(
            f"{name} is inside the Ray job's working folder, which Ray deletes: give an absolute path on lasting "
            "storage, or a URL such as s3://bucket/results"
        )
    if source.is_local and path.exists() and path.samefile(source.path):
        raise BatchError(f"{name} is the input: choose another output")
    if os.path.exists(name) and not os.path.isfile(name):
        raise BatchError(f"{name} is a folder, a pipe or a device: the output must be a file, since a rerun reads it")
    if not path.parent.is_dir():
        raise BatchError(f"cannot write {name}: there is no folder {path.parent}")
    if infer_compression(name):
        raise BatchError(f"results are written as plain text, so {name} would mislead: end the name in .jsonl")


class FileOutput:
    """A `BatchOutput` in one local file. Each result is appended at once, and the file is synced every second.

    It is locked with `flock`, which the kernel releases however the process dies.
    """

    def __init__(self, target: Location, source: Location) -> None:
        self.name = target.name
        self._path = Path(target.path).resolve()
        self._cleanup = ExitStack()
        self._syncer = ThreadPoolExecutor(1)
        self._syncing: Future[None] | None = None
        self._synced_at = time.monotonic()
        self._num_lines = self._last_line_bytes = 0
        with storage_errors(f"write {self.name}"), ExitStack() as cleanup:
            _check_output_path(self._path, self.name, source)
            self._file = self._lock(cleanup, self._path)
            self._cleanup = cleanup.pop_all()

    def _lock(self, cleanup: ExitStack, path: Path) -> BinaryIO:
        """Open and lock `path`, or raise BatchError if another job has it."""
        file = cleanup.enter_context(path.open("a+b"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # else another job has just replaced it
                return file
        except BlockingIOError:
            pass
        raise BatchError(f"another job is writing {self.name}: stop that one, or choose another output")

    def lines(self) -> Iterator[bytes]:
        with storage_errors(f"read {self.name}"):
            self._file.seek(0)
            for count, line in enumerate(self._file, 1):
                self._num_lines, self._last_line_bytes = count, len(line)
                yield line

    def start_appending(self, stale: Iterator[int]) -> None:
        with storage_errors(f"write {self.name}"):
            first = next(stale, None)
            if first == self._num_lines - 1:
                self._file.truncate(self._file.seek(0, os.SEEK_END) - self._last_line_bytes)
            elif first is not None:
                self._rewrite(first, stale)
            if (size := self._file.seek(0, os.SEEK_END)) and os.pread(self._file.fileno(), 1, size - 1) != b"\n":
                self.append(b"\n")

    def _rewrite(self, first: int, later: Iterator[int]) -> None:
        """Drop the stale lines by writing a copy and renaming it, so that a kill leaves the old file or the new."""
        temporary = self._path.with_name(f".{self._path.name}.shoal-draft")
        temporary.unlink(missing_ok=True)
        try:
            file = self._lock(self._cleanup, temporary)
            shutil.copymode(self._path, temporary)
            to_remove: int | None = first
            for position, line in enumerate(self.lines()):
                if position == to_remove:
                    to_remove = next(later, None)
                else:
                    file.write(line)
            file.flush()
            os.fsync(file)
            temporary.replace(self._path)
        finally:
            temporary.unlink(missing_ok=True)
        self._file.close()
        self._file = file

    def append(self, line: bytes) -> None:
        with storage_errors(f"write {self.name}"):
            self._file.write(line)
            self._file.flush()

    def tick(self) -> None:
        if time.monotonic() - self._synced_at < _SYNC_SECONDS or (self._syncing and not self._syncing.done()):
            return
        with storage_errors(f"write {self.name}"):
            if self._syncing:
                self._syncing.result()
            if not os.fstat(self._file.fileno()).st_nlink:
                raise BatchError(f"{self.name} was deleted or replaced while the job ran: run the job again")
        self._syncing, self._synced_at = self._syncer.submit(os.fsync, self._file), time.monotonic()

    def close(self, summary: dict[str, Any] | None = None) -> None:
        self._syncer.shutdown()
        with storage_errors(f"write {self.name}"), self._cleanup:
            if not self._file.closed:
                os.fsync(self._file)
