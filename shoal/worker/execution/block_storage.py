"""The memory that holds KV blocks in the device and host tiers, and the copies between the two."""

import logging
import mmap
import weakref
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from shoal.cache.copies import BlockCopy, TierTransfer
from shoal.cache.pool import DEVICE, HOST
from shoal.errors import ConfigError
from shoal.kernels.ops import Ops
from shoal.worker.execution.staging import upload
from shoal.worker.step import BlockBytes, BlockRead, BlockWrite

_log = logging.getLogger(__name__)


def _contiguous_runs(transfer: TierTransfer) -> list[tuple[slice, slice]]:
    """A transfer as (device, host) slices of block ids. Blocks that are adjacent in both tiers go in one copy."""
    pairs = sorted(zip(transfer.device_block_ids, transfer.host_block_ids, strict=True))
    runs = []
    for _, group in groupby(enumerate(pairs), lambda item: (item[1][0] - item[0], item[1][1] - item[0])):
        run = [pair for _, pair in group]
        runs.append((slice(run[0][0], run[-1][0] + 1), slice(run[0][1], run[-1][1] + 1)))
    return runs


def _pinned(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocate pinned host memory of the exact size. torch's own allocator would round it up to a power of two."""
    size = torch.Size(shape).numel() * dtype.itemsize
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    tensor = torch.frombuffer(memory, dtype=dtype).view(shape)
    runtime = torch.cuda.cudart()
    if int(runtime.cudaHostRegister(tensor.data_ptr(), size, 0)):
        raise ConfigError(f"{size} bytes of host memory could not be pinned: lower host_cache_size")
    address = tensor.data_ptr()
    weakref.finalize(tensor, lambda keep=memory: runtime.cudaHostUnregister(address))  # type: ignore[misc]
    return tensor


class BlockStorage:
    """One cache group's blocks, as [num_blocks, block_bytes] bytes in each tier, indexed by block id."""

    def __init__(self, ops: Ops, block_bytes: int, num_device_blocks: int, num_host_blocks: int) -> None:
        self.device_blocks = ops.empty((num_device_blocks, block_bytes), torch.uint8)
        on_gpu = ops.device.type == "cuda"
        allocate = _pinned if on_gpu and num_host_blocks else ops.empty
        self._host = allocate((num_host_blocks, block_bytes), torch.uint8)
        # Transfers overlap with the steps: they run in a thread, and on a GPU also on a stream of their own.
        self._stream = torch.cuda.Stream(ops.device) if on_gpu else None
        self._thread = ThreadPoolExecutor(1, "shoal-transfers")
        self._transfers: deque[tuple[int, Future[None]]] = deque()
        self._reads: deque[tuple[int, Future[BlockBytes]]] = deque()

    def write(self, write: BlockWrite) -> None:
        """Write blocks that came from a peer or a store into the device tier."""
        device = self.device_blocks.device
        # As 8-byte words, because torch scatters one element at a time.
        blocks = upload(write.blocks, np.uint8, device).view(torch.int64)
        self.device_blocks.view(torch.int64).index_copy_(0, upload(write.block_ids, np.int64, device), blocks)

    def read(self, read: BlockRead) -> None:
        """Start reading blocks for a peer or a store; `finished_reads` returns them.

        Device blocks are copied at once, in step order. Host blocks are copied after the transfers started so far.
        """
        block_ids = [block_id for tier, block_id in read.locations if tier == DEVICE]
        copied = self.device_blocks.index_select(0, upload(block_ids, np.int64, self.device_blocks.device))
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream())
        self._reads.append((read.id, self._thread.submit(self._collect, read, copied)))

    def _collect(self, read: BlockRead, copied: Tensor) -> BlockBytes:
        """Bring a read's device blocks to the host, and put its host blocks in their places among them."""
        with torch.cuda.stream(self._stream):
            blocks = copied.cpu().numpy()
        if len(blocks) == len(read.locations):
            return blocks
        rows = iter(blocks)
        return np.stack([next(rows) if tier == DEVICE else self._host[i].numpy() for tier, i in read.locations])

    def finished_reads(self) -> list[tuple[int, BlockBytes]]:
        """The id and the blocks of each read that has finished since the last call."""
        finished = []
        while self._reads and self._reads[0][1].done():
            read_id, future = self._reads.popleft()
            finished.append((read_id, future.result()))
        return finished

    def copy(self, copy: BlockCopy) -> None:
        self.device_blocks[copy.destination] = self.device_blocks[copy.source]

    def start_transfer(self, transfer: TierTransfer) -> None:
        """Start an offload or an onboard. It runs after all launched steps, which may still use its blocks."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream())
        self._transfers.append((transfer.id, self._thread.submit(self._run_transfer, transfer)))

    def _run_transfer(self, transfer: TierTransfer) -> None:
        with torch.cuda.stream(self._stream), torch.inference_mode():
            try:
                for device, host in _contiguous_runs(transfer):
                    if transfer.destination == HOST:
                        self._host[host].copy_(self.device_blocks[device], non_blocking=True)
                    else:
                        self.device_blocks[device].copy_(self._host[host], non_blocking=True)
            finally:
                if self._stream is not None:
                    self._stream.synchronize()

    def finished_transfers(self) -> list[tuple[int, bool]]:
        """The id and the success of each offload or onboard that has finished since the last call."""
        finished = []
        while self._transfers and self._transfers[0][1].done():
            transfer_id, future = self._transfers.popleft()
            if error := future.exception():
                _log.warning("a block transfer failed, so its blocks will be recomputed: %s", error)
            finished.append((transfer_id, error is None))
        return finished
