"""The disk tier: a connector that keeps a file for each block, in a folder that any number of workers may share.

    FOLDER/shoal-kv-1/usage       the bytes in use, as text. It is locked while files are added or removed
    FOLDER/shoal-kv-1/ab/abcd...  an entry, named by its key. Its modification time is that of its last use

Nothing is synced. An entry that a power cut damages fails its checksum, and is a cache miss.
"""

import fcntl
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from shoal.cache.connector import Connector
from shoal.errors import ConfigError

_log = logging.getLogger(__name__)
_TRIMMED_TO = 0.9  # of the limit. Eviction lists every file, so it frees room for many at once
_FILE_SYSTEM_BLOCK_BYTES = 4096
_USAGE_DIGITS = 20
_ROOT_NAME = "shoal-kv-1"
_ENTRY_NAME = re.compile("[0-9a-f]{64}")


def _size_on_disk(size: int) -> int:
    return -(-size // _FILE_SYSTEM_BLOCK_BYTES) * _FILE_SYSTEM_BLOCK_BYTES


def _entry_files(root: Path) -> Iterator[os.DirEntry[str]]:
    """Yield the entries under `root`, leaving out any folder that is gone or cannot be read."""
    for first_byte in range(256):
        with suppress(OSError), os.scandir(root / f"{first_byte:02x}") as files:
            yield from (file for file in files if _ENTRY_NAME.fullmatch(file.name))


def _by_last_use(root: Path) -> list[tuple[int, str, int]]:
    """Return each entry as (the time of its last use, its name, its size on disk), from the longest unused."""
    entries = []
    for file in _entry_files(root):
        with suppress(OSError):
            status = file.stat()
            entries.append((status.st_mtime_ns, file.name, _size_on_disk(status.st_size)))
    return sorted(entries)


def entry_names(folder: str, limit: int) -> list[str]:
    """Return the file names of a folder's entries, or of the `limit` most recently used. It takes no lock."""
    root = Path(folder, _ROOT_NAME)
    names = [file.name for file in _entry_files(root)]
    return names if len(names) <= limit else [name for _, name, _ in _by_last_use(root)[-limit:]]


class DiskCache(Connector):
    """A store of at most `limit` bytes that evicts the least recently used entries.

    Finding and loading an entry need no write, so a disk that is full or read-only still gives what it has.
    """

    def __init__(self, folder: str, limit: int, on_trim: Callable[[list[str], float], None] = lambda *_: None) -> None:
        """`on_trim` gets the file names that eviction has left, by last use, and the monotonic time when it began."""
        self._root = Path(folder, _ROOT_NAME)
        self._on_trim = on_trim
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
        began, entries, kept = time.monotonic(), _by_last_use(self._root), []
        used = sum(size for _, _, size in entries)
        for _, name, size in entries:
            if used > target:
                self._path(bytes.fromhex(name)).unlink(missing_ok=True)
                used -= size
            else:
                kept.append(name)
        self._on_trim(kept, began)
        return used


def _open_private(path: Path, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


def _write_count(usage: int, used: int) -> None:
    os.pwrite(usage, str(used).zfill(_USAGE_DIGITS).encode(), 0)
