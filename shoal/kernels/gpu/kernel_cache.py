"""Triton's cache folder, which keeps the compiled kernels and the tuned tiles from one start to the next."""

import hashlib
import json
import logging
import os
import tempfile
from contextlib import suppress
from dataclasses import astuple
from functools import cache
from pathlib import Path

import triton
from triton.runtime.cache import get_cache_manager

from shoal.kernels.gpu.tiles import Tile

_log = logging.getLogger(__name__)
_TILES_FILE = "shoal-tiles.json"


def make_cache_writable() -> None:
    """If the cache is read-only, give this process a temporary one that links to its entries.

    Triton cannot compile without writing there. An image with a read-only root can so still bring its kernels.
    """
    folder = Path(triton.knobs.cache.dir).absolute()
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        return
    _log.warning("%s is read-only, so each start compiles and tunes what it lacks: set TRITON_CACHE_DIR", folder)
    triton.knobs.cache.dir = _temporary_cache(folder).name


@cache  # the folder lasts as long as the object
def _temporary_cache(original: Path) -> tempfile.TemporaryDirectory[str]:
    temporary = tempfile.TemporaryDirectory(prefix="shoal-triton-")
    for entry in original.glob("*"):
        Path(temporary.name, entry.name).symlink_to(entry)
    return temporary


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
