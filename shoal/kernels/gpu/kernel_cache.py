"""Triton's cache folder, which keeps the compiled kernels and the tuned tiles from one start to the next."""

import hashlib
import json
import logging
import tempfile
from contextlib import suppress
from dataclasses import astuple
from functools import cache
from pathlib import Path

import triton
from triton.runtime.cache import FileCacheManager, get_cache_manager

from shoal.kernels.gpu.tiles import Tile

_log = logging.getLogger(__name__)
_TILES_FILE = "shoal-tiles.json"
_moved_entries: dict[str, str] = {}  # an entry's folder in the cache -> the temporary one that stands in for it


class _FallbackCacheManager(FileCacheManager):  # type: ignore[misc]
    """One entry of Triton's cache. If it cannot be written there, it goes to a temporary folder of this process."""

    cache_dir: str

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        with suppress(OSError):  # its last act is to make the entry's folder
            super().__init__(key, override, dump)
        self.cache_dir = _moved_entries.get(self.cache_dir, self.cache_dir)

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        try:
            return str(super().put(data, filename, binary))
        except OSError:
            moved = tempfile.mkdtemp(dir=_temporary_cache(triton.knobs.cache.dir).name)
            _moved_entries[self.cache_dir] = self.cache_dir = moved
            return str(super().put(data, filename, binary))


def make_cache_writable() -> None:
    """Let Triton compile even if its cache is read-only or full, now or later. It cannot without writing there.

    What the cache has is still read, so an image with a read-only root can bring its kernels.
    """
    triton.knobs.cache.manager_class = triton.knobs.cache.manager_class or _FallbackCacheManager


@cache  # the folder lasts as long as the object
def _temporary_cache(original: str) -> tempfile.TemporaryDirectory[str]:
    _log.warning("%s cannot be written, so each start compiles and tunes what it lacks: set TRITON_CACHE_DIR", original)
    return tempfile.TemporaryDirectory(prefix="shoal-triton-")


def _hash(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def load_tiles(key: str) -> list[Tile]:
    """The tiles that were saved under this key; or none, if the file is missing or damaged."""
    try:
        path = get_cache_manager(_hash(key)).get_file(_TILES_FILE)
        return [Tile(*map(int, fields)) for fields in json.loads(Path(path).read_bytes())] if path else []
    except (OSError, ValueError, TypeError, OverflowError):
        return []


def save_tiles(key: str, tiles: list[Tile]) -> None:
    """Replace the file atomically, so that processes which tune at once need no lock: any one's result will do."""
    try:
        get_cache_manager(_hash(key)).put(json.dumps(list(map(astuple, tiles))), _TILES_FILE, binary=False)
    except OSError as error:
        _log.warning("the tuned tiles could not be saved, so the next start tunes again: %s", error)
