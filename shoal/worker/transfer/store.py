"""The external store: a connector, with a checksum on every entry. An entry that fails its check is a cache miss.

An entry is a header and then the block's bytes. The header is "SHOALKV", the format's version in one byte, the entry's
key, and the block's CRC-32, big-endian.
"""

import logging
import time
import zlib
from collections.abc import Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial

import numpy as np

from shoal.cache import Connector
from shoal.cache.hashing import digest
from shoal.cache.transfer import BlockRef
from shoal.worker.step import BlockBytes
from shoal.worker.transfer.store_log import StoreLog

_log = logging.getLogger(__name__)
_MAGIC = b"SHOALKV\x01"
_HEADER_BYTES = len(_MAGIC) + 32 + 4
_WARNING_INTERVAL_SECONDS = 60.0
_NUM_READERS = 8  # a disk, like a network, is faster with several requests at once


def entry_key(hardware_fingerprint: bytes, ref: BlockRef) -> bytes:
    """Return the key of a block's entry. It covers the hardware, since other hardware gives other bits."""
    group, block_hash = ref
    return digest(_MAGIC, hardware_fingerprint, group.to_bytes(4), block_hash)


def _header(key: bytes, block: BlockBytes) -> bytes:
    return _MAGIC + key + zlib.crc32(block.data).to_bytes(4)


class Store:
    """Saves and loads blocks through a connector, and notes them in `log` for the router."""

    def __init__(
        self,
        connector: Connector,
        hardware_fingerprint: bytes,
        *,
        log: StoreLog | None = None,
        writer: Executor | None = None,
        readers: Executor | None = None,
    ) -> None:
        self.num_saved = self.num_failures = 0
        self._connector = connector
        self._key = partial(entry_key, hardware_fingerprint)
        self.log = log or StoreLog()
        self._writer = writer or ThreadPoolExecutor(1, "shoal-store")
        self._readers = readers or ThreadPoolExecutor(_NUM_READERS, "shoal-store-reader")
        self._last_warning = -_WARNING_INTERVAL_SECONDS

    def contains(self, refs: Sequence[BlockRef]) -> Sequence[bool]:
        return self._connector.contains(list(map(self._key, refs)))

    def load(self, refs: Sequence[BlockRef]) -> list[BlockBytes]:
        """Return the content of these blocks, up to the first that is missing or damaged."""
        keys, blocks = list(map(self._key, refs)), []
        for block in self._readers.map(self._load_block, keys):
            if block is None:
                break
            blocks.append(block)
        if blocks:
            self.log.note_entries(keys[: len(blocks)])
        return blocks

    def _load_block(self, key: bytes) -> BlockBytes | None:
        entry = self._connector.load(key) or b""
        block = np.frombuffer(entry, np.uint8)[_HEADER_BYTES:]
        return block if entry[:_HEADER_BYTES] == _header(key, block) else None

    def start_saving(
        self, refs: Sequence[BlockRef], blocks: Sequence[BlockBytes], uses: Sequence[Sequence[BlockRef]]
    ) -> Future[None]:
        """Save these blocks on another thread, and then mark each prefix in `uses` as recently used."""
        return self._writer.submit(self._save, refs, blocks, uses)

    def _save(self, refs: Sequence[BlockRef], blocks: Sequence[BlockBytes], uses: Sequence[Sequence[BlockRef]]) -> None:
        try:
            for key, block in zip(map(self._key, refs), blocks, strict=True):
                self._connector.save(key, _header(key, block) + block.data)
                self.log.note_entries([key])
                self.num_saved += 1
            for prefix in uses:
                self.contains(prefix)
        except Exception as error:  # a full disk, or whatever a user's connector raises
            self.num_failures += 1
            if time.monotonic() > self._last_warning + _WARNING_INTERVAL_SECONDS:
                self._last_warning = time.monotonic()
                _log.warning("blocks could not be stored: %r", error)
