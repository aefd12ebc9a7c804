"""The disk tier: a connector that keeps a file for each block, in a folder that any number of workers may share.

    FOLDER/shoal-kv-1/usage       the bytes in use, as text. It is locked while files are added or removed
    FOLDER/shoal-kv-1/ab/abcd...  an entry, named by its key. Its modification time is that of its last use

Nothing is synced. An entry that a power cut damages fails its checksum, and is a cache miss.
"""

import fcntl
import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from shoal.cache.connector import Connector
from shoal.errors import ConfigError

_log = logging.getLogger(__name__)
_TRIMMED_TO = 0.9  # of the limit. Eviction lists every file, so it frees room for many at once
_FILE_SYSTEM_BLOCK_BYTES = 4096
_USAGE_DIGITS = 20


def _size_on_disk(size: int) -> int:
    return -(-size // _FILE_SYSTEM_BLOCK_BYTES) * _FILE_SYSTEM_BLOCK_BYTES


class DiskCache(Connector):
    """A store of at most `limit` bytes that evicts the least recently used entries.

    Finding and loading an entry need no write, so a disk that is full or read-only still gives what it has.
    """

    def __init__(self, folder: str, limit: int) -> None:
        self._root = Path(folder, "shoal-kv-1")
        self._limit = limit
        try:
            self._root.mkdir(0o700, parents=True, exist_ok=True)
            if self._root.lstat().st_uid != os.getuid():
                raise ConfigError(f"{self._root} belongs to another user: choose another disk_cache_dir")
        except OSError as error:
            raise ConfigError(f"disk_cache_dir {folder} cannot be used: {error}") from None
        try:
            self._root.chmod(0o700)
            with suppress(BlockingIOError), self._usage(wait=False) as usage:  # the lock's holder may be frozen
                _write_count(usage, self._trim(limit))
        except OSError as error:
            _log.warning("disk_cache_dir %s cannot be written, so it gives only the blocks it has: %s", folder, error)

    def _path(self, key: bytes) -> Path:
        return self._root / key[:1].hex() / key.hex()

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        now = time.time_ns()
        # Later blocks are marked as slightly older, so that a sequence's tail is evicted before its head.
        return [self._touch(key, now - index) for index, key in enumerate(keys)]

    def _touch(self, key: bytes, nanoseconds: int) -> bool:
        try:
            os.utime(self._path(key), ns=(nanoseconds, nanoseconds))
        except FileNotFoundError:
            return False
        except OSError:
            return os.path.exists(self._path(key))
        return True

    def load(self, key: bytes) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._path(key).read_bytes()
        return None

    def save(self, key: bytes, entry: bytes) -> None:
        path, size = self._path(key), _size_on_disk(len(entry))
        for folder in (self._root, path.parent):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        with self._usage() as usage:
            counted = os.pread(usage, _USAGE_DIGITS, 0)
            used = int(counted) if counted.isdigit() else self._limit
            if used + size > self._limit:
                used = self._trim(int(self._limit * _TRIMMED_TO) - size)
            unfinished = self._root / "unfinished"
            try:
                with open(_open_private(unfinished, os.O_WRONLY | os.O_TRUNC), "wb") as file:
                    file.write(entry)
                _write_count(usage, used + size)  # first, so that a crash leaves it too high and never too low
                unfinished.replace(path)
            finally:
                unfinished.unlink(missing_ok=True)

    @contextmanager
    def _usage(self, *, wait: bool = True) -> Iterator[int]:
        """Lock the folder against other workers, and yield the descriptor of its usage file."""
        usage = _open_private(self._root / "usage", os.O_RDWR)
        try:
            fcntl.flock(usage, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield usage
        finally:
            os.close(usage)

    def _trim(self, target: int) -> int:
        """Evict the least recently used entries until at most `target` bytes are in use. Return the bytes in use."""
        found = ((path.stat(), path) for path in self._root.glob("??/" + "[0-9a-f]" * 64))
        entries = sorted((status.st_mtime_ns, _size_on_disk(status.st_size), path) for status, path in found)
        used = sum(size for _, size, _ in entries)
        for _, size, path in entries:
            if used <= target:
                break
            path.unlink()
            used -= size
        return used


def _open_private(path: Path, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


def _write_count(usage: int, used: int) -> None:
    os.pwrite(usage, str(used).zfill(_USAGE_DIGITS).encode(), 0)
