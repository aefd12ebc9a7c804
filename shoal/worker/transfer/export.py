"""Reads blocks out of this worker's cache, for a peer that pulls them or for the external store."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import count, takewhile

import numpy as np

from shoal.cache.kv_cache import KvCache
from shoal.cache.pool import DEVICE, HOST, Block
from shoal.cache.transfer import BlockRef
from shoal.worker.step import BlockBytes, BlockRead


class BlockExporter:
    """Turns requests for blocks into reads that a step executes, and delivers the bytes when the runner has them."""

    def __init__(self, cache: KvCache) -> None:
        self._cache = cache
        self._peer_requests: list[tuple[Sequence[BlockRef], Future[BlockBytes]]] = []
        self._receivers: dict[int, Callable[[BlockBytes], object]] = {}  # by the id of a read in progress
        self._read_ids = count()

    @property
    def is_busy(self) -> bool:
        return bool(self._peer_requests or self._receivers)

    def contains(self, refs: Sequence[BlockRef]) -> list[bool]:
        """Return, for each block, whether it is cached here. Only this method may be called from another thread."""
        return [self._cache.get_block(ref) is not None for ref in refs]

    def export(self, refs: Sequence[BlockRef], answer: Future[BlockBytes]) -> None:
        """Have the next step read these blocks of one group, up to the first that is not cached, into `answer`."""
        self._peer_requests.append((refs, answer))

    def reads_for_peers(self) -> list[BlockRead]:
        """Return the reads for all the `export` calls since the last step."""
        reads = []
        for refs, answer in self._peer_requests:
            if blocks := [block for block in takewhile(bool, map(self._cache.get_block, refs)) if block]:
                reads.append(self.read(refs[0][0], blocks, answer.set_result))
            else:
                answer.set_result(np.empty((0, 0), np.uint8))
        self._peer_requests.clear()
        return reads

    def read(self, group: int, blocks: list[Block], receiver: Callable[[BlockBytes], object]) -> BlockRead:
        """Return a read of these blocks, which the next step must execute. `receiver` will get their bytes."""
        locations = [(DEVICE, block.ids[DEVICE]) if block.on_device else (HOST, block.ids[HOST]) for block in blocks]
        read = BlockRead(next(self._read_ids), group, locations)
        self._receivers[read.id] = receiver
        return read

    def finish_read(self, read_id: int, blocks: BlockBytes) -> None:
        self._receivers.pop(read_id)(blocks)
