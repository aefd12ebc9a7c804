"""A batch job's output in an object store: a folder of part files, and a manifest that lists them."""

import io
import json
import re
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

from shoal.batch.conditional import ObjectVersion
from shoal.batch.storage import BatchError, Location, storage_errors
from shoal.batch.writer_lock import LOCK_NAME, WriterLock

_MANIFEST = "manifest.json"
_FORMAT = "shoal-batch-1"
_PART = re.compile(r"part-(\d{6,})\.jsonl")
_PART_BYTES = 16 << 20


def _part_name(number: int) -> str:
    return f"part-{number:06}.jsonl"


class ObjectStoreOutput:
    """A `BatchOutput` in a store that cannot append. Results are buffered, and uploaded as numbered parts.

    Resuming reads the parts and not the manifest, since a kill can come between a part's upload and the manifest's.

    Parts are numbered in order, and every write is conditional. So a writer that has lost the lock without noticing
    collides with its successor: no row is stored twice, and nothing of the successor's is overwritten.
    """

    def __init__(self, target: Location, part_seconds: float) -> None:
        self.name = target.name
        self._store, self._folder = target.store, target.path.rstrip("/")
        self._part_seconds = part_seconds
        self._rows_by_part: dict[int, int] = {}  # part number -> its number of results
        self._next_number = 0
        self._buffer = bytearray()
        self._buffered_since = 0.0
        self._uploader = ThreadPoolExecutor(1)
        self._uploading: Future[None] | None = None
        self._closed = False
        with storage_errors(f"write {self.name}"):
            self._check_folder()
            self._lock = WriterLock(replace(target, path=self._folder))

    def _path(self, name: str) -> str:
        return f"{self._folder}/{name}"

    def _names(self) -> set[str]:
        self._store.invalidate_cache()
        try:
            paths = self._store.ls(self._folder, detail=False)
        except FileNotFoundError:
            return set()
        return {path.removeprefix(self._folder).strip("/") for path in paths} - {""}

    def _check_folder(self) -> None:
        """Raise BatchError unless the folder is empty or holds the output of `shoal batch`."""
        if self._store.isfile(self._folder):
            raise BatchError(f"{self.name} is an object, but results need a folder of their own: choose another output")
        if not (names := self._names() - {LOCK_NAME}):
            return
        with suppress(ValueError, TypeError, KeyError):
            if _MANIFEST in names and json.loads(self._store.cat_file(self._path(_MANIFEST)))["format"] == _FORMAT:
                return
        raise BatchError(f"{self.name} holds {min(names)}, and no results of shoal batch: choose an empty folder")

    def _read(self, name: str) -> ObjectVersion:
        return ObjectVersion.read(self._store, self._path(name))

    def _replace(self, version: ObjectVersion, data: bytes | None) -> None:
        """Write or delete an object. The lock is checked after `version` was read, so that is not a successor's."""
        self._lock.check()
        if not version.replace(data):
            raise BatchError(f"another job wrote to {self.name}, so this one stops")

    def lines(self) -> Iterator[bytes]:
        with storage_errors(f"read {self.name}"):
            for number in sorted(int(match[1]) for match in map(_PART.fullmatch, self._names()) if match):
                lines = io.BytesIO(self._store.cat_file(self._path(_part_name(number)))).readlines()
                self._rows_by_part[number], self._next_number = len(lines), number + 1
                yield from lines

    def start_appending(self, stale: Iterator[int]) -> None:
        with storage_errors(f"write {self.name}"):
            self._write_manifest()
            position, start = next(stale, None), 0
            for number, count in list(self._rows_by_part.items()):
                to_remove = set()
                while position is not None and position < start + count:
                    to_remove.add(position - start)
                    position = next(stale, None)
                if to_remove:
                    self._rewrite(number, to_remove)
                start += count

    def _rewrite(self, number: int, to_remove: set[int]) -> None:
        """Remove the lines at these indices from a part, and the part itself if none is left."""
        part = self._read(_part_name(number))
        if part.data is None:
            raise FileNotFoundError(part.path)
        kept = [line for index, line in enumerate(io.BytesIO(part.data)) if index not in to_remove]
        self._replace(part, b"".join(kept) or None)
        if kept:
            self._rows_by_part[number] = len(kept)
        else:
            del self._rows_by_part[number]

    def append(self, line: bytes) -> None:
        if not self._buffer:
            self._buffered_since = time.monotonic()
        self._buffer += line
        if len(self._buffer) >= _PART_BYTES:
            self._flush()

    def tick(self) -> None:
        if self._uploading and not self._uploading.done():
            return
        self._await_upload()
        if self._buffer and time.monotonic() - self._buffered_since >= self._part_seconds:
            self._flush()

    def _await_upload(self) -> None:
        if self._uploading:
            with storage_errors(f"write {self.name}"):
                self._uploading.result()

    def _flush(self) -> None:
        """Upload the buffer as a part, after the previous one. So a slow store slows the job, and memory is bounded."""
        self._await_upload()
        if self._buffer:
            self._uploading = self._uploader.submit(self._upload, bytes(self._buffer))
            self._buffer.clear()

    def _upload(self, data: bytes) -> None:
        self._replace(ObjectVersion(self._store, self._path(_part_name(self._next_number))), data)
        self._rows_by_part[self._next_number] = data.count(b"\n")
        self._next_number += 1
        self._write_manifest()

    def _write_manifest(self, summary: dict[str, Any] | None = None) -> None:
        parts = [{"name": _part_name(number), "rows": rows} for number, rows in self._rows_by_part.items()]
        manifest = {"format": _FORMAT, "complete": summary is not None, "summary": summary, "parts": parts}
        self._replace(self._read(_MANIFEST), json.dumps(manifest, indent=1).encode())

    def close(self, summary: dict[str, Any] | None = None) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            self._flush()
            self._await_upload()
            if summary:
                with storage_errors(f"write {self.name}"):
                    self._write_manifest(summary)
        finally:
            self._uploader.shutdown()
            self._lock.release()
