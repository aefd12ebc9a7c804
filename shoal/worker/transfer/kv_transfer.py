"""KV transfer between this worker's cache and its peers or its external store (the disk tier, or a connector).

    fetch:    a thread asks who has which blocks -> threads load batches -> each is committed, and a step writes it
    export:   a step reads the blocks -> a thread sends them to a peer, or saves them to the store

Blocks are written and read in step order, so none is pinned for another process, and no crash elsewhere can leak one.
A request waits for its fetch before it is admitted. Whatever goes wrong, it only has more to compute.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor

import numpy as np

from shoal.cache.hashing import HashChain
from shoal.cache.kv_cache import KvCache
from shoal.worker.step import BlockRead, BlockWrite
from shoal.worker.transfer.export import BlockExporter
from shoal.worker.transfer.fetch import BlockFetcher
from shoal.worker.transfer.prefetch import Prefetcher
from shoal.worker.transfer.source import BlockSource, NewBuffer
from shoal.worker.transfer.store import Store
from shoal.worker.transfer.write_back import WriteBack

_BATCH_BYTES = 32 << 20  # of blocks that are loaded or saved together


class KvTransfer:
    """A worker's fetcher, prefetcher, exporter and write-back, and the writes and reads that they need of a step."""

    def __init__(
        self,
        cache: KvCache,
        block_bytes: Sequence[int],
        new_threads: Callable[[], Executor],
        *,
        store: Store | None = None,
        connect_peer: Callable[[str], BlockSource] | None = None,
        new_buffer: NewBuffer = lambda num_blocks, size: np.empty((num_blocks, size), np.uint8),
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`block_bytes` is by cache group, over all shards. `connect_peer` takes a worker's name.

        `new_threads` is called once for each source of blocks, and `new_buffer` for each batch, on those threads.
        """
        batch_sizes = [max(1, _BATCH_BYTES // size) for size in block_bytes]
        self.exporter = BlockExporter(cache)
        self._write_back = WriteBack(cache, store, self.exporter, batch_sizes) if store else None
        self.fetcher = BlockFetcher(
            cache, block_bytes, batch_sizes, new_threads, new_buffer, self._write_back, connect_peer, clock
        )
        self.prefetcher = Prefetcher(cache, self.fetcher, clock)

    @property
    def is_busy(self) -> bool:
        """Whether any block is still to be fetched, exported or saved."""
        return self.fetcher.is_busy or self.exporter.is_busy or bool(self._write_back and self._write_back.is_busy)

    def take_writes(self) -> list[BlockWrite]:
        """Return the fetched blocks that the next step must write. Call it before anything is allocated for it."""
        self.prefetcher.poll()
        return self.fetcher.poll()

    def take_reads(self) -> list[BlockRead]:
        """Return the blocks that the next step must read out. Call it when nothing more will be evicted for it."""
        reads = self.exporter.reads_for_peers()
        return reads + self._write_back.next_reads() if self._write_back else reads

    def note_use(self, chain: HashChain, num_tokens: int) -> None:
        """Tell the store that a request has used this prefix, which it would evict if it only ever hit here."""
        if self._write_back:
            self._write_back.note_use(chain, num_tokens)

    def stats(self) -> dict[str, int]:
        """Return KV transfer's part of the public status."""
        store = self._write_back.store if self._write_back else None
        return {
            "pulled_blocks": self.fetcher.num_from_peers,
            "restored_blocks": self.fetcher.num_from_store,
            "saved_blocks": store.num_saved if store else 0,
            "failed_loads": self.fetcher.num_failures,
            "failed_saves": store.num_failures if store else 0,
        }
