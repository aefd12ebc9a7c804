"""Reads blocks out of this worker's cache, for a peer that pulls them or for the external store."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import count, takewhile
from typing import NamedTuple

import numpy as np

from shoal.cache.group import Retention
from shoal.cache.kv_cache import KvCache
from shoal.cache.pool import DEVICE, HOST, Block
from shoal.cache.transfer import BlockRef
from shoal.worker.step import BlockBytes, BlockRead


class ExportedBlocks(NamedTuple):
    """The answer to a peer that pulls blocks."""

    blocks: BlockBytes
    retentions: list[Retention]  # one for each block


NO_BLOCKS = ExportedBlocks(np.empty((0, 0), np.uint8), [])


class BlockExporter:
    """Turns requests for blocks into reads that a step executes, and delivers the bytes when the runner has them."""

    def __init__(self, cache: KvCache) -> None:
        self._cache = cache
        self._peer_requests: list[tuple[Sequence[BlockRef], Future[ExportedBlocks]]] = []
        self._receivers: dict[int, Callable[[BlockBytes], object]] = {}  # by the id of a read in progress
        self._read_ids = count()

    @property
    def is_busy(self) -> bool:
        return bool(self._peer_requests or self._receivers)

    def contains(self, refs: Sequence[BlockRef]) -> list[bool]:
        """Return, for each block, whether it is cached here. Any thread may call this."""
        return [self._cache.get_block(ref) is not None for ref in refs]

    def export(self, refs: Sequence[BlockRef], answer: Future[ExportedBlocks]) -> None:
        """Have the next step read these blocks of one group, up to the first that is not cached, into `answer`."""
        self._peer_requests.append((refs, answer))

    def reads_for_peers(self) -> list[BlockRead]:
        """Return the reads for all the `export` calls since the last step."""
        reads = []
        for refs, answer in self._peer_requests:
            if blocks := [block for block in takewhile(bool, map(self._cache.get_block, refs)) if block]:
                group = self._cache.groups[refs[0][0]]
                reads.append(self.read(group.id, blocks, partial(_answer, answer, list(map(group.retention, blocks)))))
            else:
                answer.set_result(NO_BLOCKS)
        self._peer_requests.clear()
        return reads

    def read(self, group: int, blocks: list[Block], receiver: Callable[[BlockBytes], object]) -> BlockRead:
        """Return a read of these blocks, which the next step must execute. Any thread may then call `receiver`."""
        locations = [(DEVICE, block.ids[DEVICE]) if block.on_device else (HOST, block.ids[HOST]) for block in blocks]
        read = BlockRead(next(self._read_ids), group, locations)
        self._receivers[read.id] = receiver
        return read

    def finish_read(self, read_id: int, blocks: BlockBytes) -> None:
        """Pass a read's blocks to its receiver. Any thread may call this."""
        self._receivers.pop(read_id)(blocks)


def _answer(answer: Future[ExportedBlocks], retentions: list[Retention], blocks: BlockBytes) -> None:
    answer.set_result(ExportedBlocks(blocks, retentions))
