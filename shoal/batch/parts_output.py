"""Results in an object store, which cannot append: a folder of finished parts, and a manifest that lists them."""

import io
import json
import re
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

from shoal.batch.storage import BatchError, Location, failing_to
from shoal.batch.writer_lock import LOCK_NAME, WriterLock

_MANIFEST = "manifest.json"
_FORMAT = "shoal-batch-1"
_PART = re.compile(r"part-(\d{6,})\.jsonl")
_PART_BYTES = 16 << 20


def _part_name(number: int) -> str:
    return f"part-{number:06}.jsonl"


class PartsOutput:
    """The parts are the truth, since a kill can come between a part and the manifest.

    Parts are numbered in order and created only if absent. So a writer that has lost the lock unawares collides
    with its successor, and no row is stored twice.
    """

    def __init__(self, target: Location, part_seconds: float) -> None:
        self.name = target.name
        self._store, self._folder = target.store, target.path.rstrip("/")
        self._part_seconds = part_seconds
        self._rows: dict[int, int] = {}  # in each part, by its number
        self._next_number = 0
        self._buffer = bytearray()
        self._oldest = 0.0
        self._uploader = ThreadPoolExecutor(1)
        self._uploading: Future[None] | None = None
        self._closed = False
        with failing_to(f"write {self.name}"):
            self._refuse_unrelated()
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

    def _refuse_unrelated(self) -> None:
        if self._store.isfile(self._folder):
            raise BatchError(f"{self.name} is an object, but results need a folder of their own: choose another output")
        if not (names := self._names() - {LOCK_NAME}):
            return
        with suppress(ValueError, TypeError, KeyError):
            if _MANIFEST in names and json.loads(self._store.cat_file(self._path(_MANIFEST)))["format"] == _FORMAT:
                return
        raise BatchError(f"{self.name} holds {min(names)}, and no results of shoal batch: choose an empty folder")

    def _read(self, number: int) -> list[bytes]:
        return io.BytesIO(self._store.cat_file(self._path(_part_name(number)))).readlines()

    def lines(self) -> Iterator[bytes]:
        with failing_to(f"read {self.name}"):
            for number in sorted(int(match[1]) for match in map(_PART.fullmatch, self._names()) if match):
                lines = self._read(number)
                self._rows[number], self._next_number = len(lines), number + 1
                yield from lines

    def begin(self, stale: Iterator[int]) -> None:
        with failing_to(f"write {self.name}"):
            self._write_manifest()
            position, start = next(stale, None), 0
            for number, count in list(self._rows.items()):
                unwanted = set()
                while position is not None and position < start + count:
                    unwanted.add(position - start)
                    position = next(stale, None)
                if unwanted:
                    self._rewrite(number, unwanted)
                start += count

    def _rewrite(self, number: int, unwanted: set[int]) -> None:
        kept = [line for index, line in enumerate(self._read(number)) if index not in unwanted]
        self._lock.check()
        if kept:
            self._store.pipe_file(self._path(_part_name(number)), b"".join(kept))
            self._rows[number] = len(kept)
        else:
            self._store.rm_file(self._path(_part_name(number)))
            del self._rows[number]

    def append(self, line: bytes) -> None:
        if not self._buffer:
            self._oldest = time.monotonic()
        self._buffer += line
        if len(self._buffer) >= _PART_BYTES:
            self._flush()

    def tick(self) -> None:
        if self._uploading and not self._uploading.done():
            return
        self._await_upload()
        if self._buffer and time.monotonic() - self._oldest >= self._part_seconds:
            self._flush()

    def _await_upload(self) -> None:
        if self._uploading:
            with failing_to(f"write {self.name}"):
                self._uploading.result()

    def _flush(self) -> None:
        """Waits for the part before, so a slow store holds the job back and memory stays bounded."""
        self._await_upload()
        if self._buffer:
            self._uploading = self._uploader.submit(self._upload, bytes(self._buffer))
            self._buffer.clear()

    def _upload(self, data: bytes) -> None:
        self._lock.check()
        path = self._path(_part_name(self._next_number))
        try:
            self._store.pipe_file(path, data, mode="create")
        except FileExistsError:
            if self._store.cat_file(path) != data:  # if equal, the client lost the reply and sent it again
                raise BatchError(f"another job wrote to {self.name}, so this one stops") from None
        self._rows[self._next_number] = data.count(b"\n")
        self._next_number += 1
        self._write_manifest()

    def _write_manifest(self, summary: dict[str, Any] | None = None) -> None:
        parts = [{"name": _part_name(number), "rows": rows} for number, rows in self._rows.items()]
        manifest = {"format": _FORMAT, "complete": summary is not None, "summary": summary, "parts": parts}
        self._lock.check()
        self._store.pipe_file(self._path(_MANIFEST), json.dumps(manifest, indent=1).encode())

    def close(self, summary: dict[str, Any] | None = None) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            self._flush()
            self._await_upload()
            if summary:
                with failing_to(f"write {self.name}"):
                    self._write_manifest(summary)
        finally:
            self._uploader.shutdown()
            self._lock.release()
