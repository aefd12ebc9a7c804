"""A connector, as a worker uses it: every entry is sealed, and one that fails its check is a miss.

An entry is a header and then the block. The header is "SHOALKV", the format's version in one byte, the entry's key,
and the CRC-32 of the block, big-endian.
"""

import logging
import pkgutil
import time
import zlib
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from shoal.cache import Connector
from shoal.cache.disk import DiskCache
from shoal.cache.hashing import digest
from shoal.cache.transfer import BlockRef
from shoal.config import EngineConfig
from shoal.errors import ConfigError
from shoal.worker.step import BlockBytes

_log = logging.getLogger(__name__)
_MAGIC = b"SHOALKV\x01"
_HEADER_BYTES = len(_MAGIC) + 32 + 4
_DEFAULT_DISK_BYTES = 16 << 30
_WARNING_SECONDS = 60.0
_READERS = 8  # a disk, like a network, gives more to several requests at once


def open_connector(config: EngineConfig, block_bytes: int) -> Connector | None:
    cache = config.kv_cache_config
    if cache.disk_cache_dir:
        if (limit := cache.disk_cache_size or _DEFAULT_DISK_BYTES) < 2 * block_bytes:  # with room for rounding
            raise ConfigError(f"disk_cache_size holds no block: it must be at least {2 * block_bytes} bytes")
        return DiskCache(cache.disk_cache_dir, limit)
    if cache.disk_cache_size:
        raise ConfigError("disk_cache_size needs disk_cache_dir")
    if not config.kv_connector:
        return None
    try:
        connector = pkgutil.resolve_name(config.kv_connector)(**config.kv_connector_extra_config or {})
    except Exception as error:  # it is the user's own code
        raise ConfigError(f"kv_connector {config.kv_connector} failed on a worker: {error!r}") from None
    if not isinstance(connector, Connector):
        raise ConfigError(f"kv_connector {config.kv_connector} must be a subclass of shoal.cache.Connector")
    return connector


def _header(key: bytes, block: BlockBytes) -> bytes:
    return _MAGIC + key + zlib.crc32(block.data).to_bytes(4)


class Store:
    def __init__(self, connector: Connector, hardware_fingerprint: bytes) -> None:
        self.saved = self.failed = 0
        self._connector = connector
        self._hardware_fingerprint = hardware_fingerprint
        self._writer = ThreadPoolExecutor(1, "shoal-store")
        self._readers = ThreadPoolExecutor(_READERS, "shoal-store-reader")
        self._warned = -_WARNING_SECONDS

    def _key(self, name: BlockRef) -> bytes:
        return digest(_MAGIC, self._hardware_fingerprint, name[0].to_bytes(4), name[1])

    def holds(self, names: Sequence[BlockRef]) -> Sequence[bool]:
        return self._connector.contains(list(map(self._key, names)))

    def load(self, names: Sequence[BlockRef]) -> list[BlockBytes]:
        blocks = []
        for block in self._readers.map(self._load_block, map(self._key, names)):
            if block is None:
                break
            blocks.append(block)
        return blocks

    def _load_block(self, key: bytes) -> BlockBytes | None:
        entry = self._connector.load(key) or b""
        block = np.frombuffer(entry, np.uint8)[_HEADER_BYTES:]
        return block if entry[:_HEADER_BYTES] == _header(key, block) else None

    def start_saving(
        self, names: Sequence[BlockRef], blocks: Sequence[BlockBytes], used: Sequence[Sequence[BlockRef]]
    ) -> Future[None]:
        """And then tell the connector of these sequences, which requests have been using."""
        return self._writer.submit(self._save, names, blocks, used)

    def _save(
        self, names: Sequence[BlockRef], blocks: Sequence[BlockBytes], used: Sequence[Sequence[BlockRef]]
    ) -> None:
        try:
            for key, block in zip(map(self._key, names), blocks, strict=True):
                self._connector.save(key, _header(key, block) + block.data)
                self.saved += 1
            for sequence in used:
                self.holds(sequence)
        except Exception as error:  # a full disk, or whatever an outside store raises
            self.failed += 1
            if time.monotonic() > self._warned + _WARNING_SECONDS:
                self._warned = time.monotonic()
                _log.warning("blocks could not be stored: %r", error)
