"""The SHA-256 of a weight file, without reading the file again at every start of every shard."""

import fcntl
import hashlib
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from shoal.cache.hashing import digest

_MIN_CACHED_BYTES = 64 << 20  # a smaller file is hashed in about a tenth of a second
_TIMESTAMP_TICK_SECONDS = 2.0  # the coarsest resolution of a file system's timestamps
_HASH_BYTES = 32
_HUB_BLOB = re.compile(r"(?:\.\./)+blobs/([0-9a-f]{64})")


def file_sha256(path: Path) -> bytes:
    """The SHA-256 of a file's content: as the hub gave it, or from this user's cache, or else by reading the file."""
    if known := _hub_hash(path):
        return known
    if path.stat().st_size >= _MIN_CACHED_BYTES:
        with suppress(OSError, RuntimeError):  # the cache cannot be written, or there is no home folder
            return _cached_hash(path.resolve())
    return _read_and_hash(path)


def _hub_hash(path: Path) -> bytes | None:
    """The hash of a file in the hub's cache, which is a link to a blob that is named by its SHA-256.

    The link is made after the download, so a blob that is newer than its link has been edited, and its name is wrong.
    """
    blob = _HUB_BLOB.fullmatch(os.readlink(path)) if path.is_symlink() else None
    return bytes.fromhex(blob[1]) if blob and path.stat().st_mtime_ns <= path.lstat().st_mtime_ns else None


def _cached_hash(path: Path) -> bytes:
    """Look a file's hash up, or compute and store it. Other processes wait for the entry's lock, and then find it.

    An entry is the hash, and then a digest of that hash with the file's version. So a stale entry and a damaged one
    fail the same comparison.
    """
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shoal" / "file-hashes"
    name = digest(os.fsencode(path), str(path.stat().st_ino).encode()).hex()  # nodes may share a home folder
    with suppress(FileNotFoundError):  # first without the lock, which a read-only cache cannot give
        if known := _hash_in((folder / name).read_bytes(), path.stat()):
            return known
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / name).open("a+b", buffering=0) as entry:
        fcntl.flock(entry, fcntl.LOCK_EX)
        status = path.stat()
        if known := _hash_in(os.pread(entry.fileno(), 2 * _HASH_BYTES, 0), status):
            return known
        # A write in the same tick as the last one leaves the timestamps as they are, so read only after that tick.
        time.sleep(min(max(status.st_ctime + _TIMESTAMP_TICK_SECONDS - time.time(), 0), _TIMESTAMP_TICK_SECONDS))
        content_hash = _read_and_hash(path)
        with suppress(OSError):  # the disk is full
            entry.truncate(0)
            entry.write(content_hash + digest(content_hash, _version(status)))
        return content_hash


def _hash_in(entry: bytes, status: os.stat_result) -> bytes | None:
    """The hash in a cache entry, if the entry is whole and was made for this version of the file."""
    content_hash = entry[:_HASH_BYTES]
    return content_hash if entry[_HASH_BYTES:] == digest(content_hash, _version(status)) else None


def _version(status: os.stat_result) -> bytes:
    """What changes when a file is written or replaced. A program can restore `mtime`, but not `ctime`."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}".encode()


def _read_and_hash(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
