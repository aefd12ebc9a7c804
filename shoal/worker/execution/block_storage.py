"""The memory behind the cache's slots, and the copies between them."""

import logging
import mmap
import weakref
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from shoal.cache.kv_cache import Transfer
from shoal.cache.lease import BlockCopy
from shoal.cache.pool import DEVICE, HOST
from shoal.errors import ConfigError
from shoal.kernels.ops import Ops
from shoal.worker.execution.staging import upload
from shoal.worker.step import BlockBytes, BlockRead, BlockWrite

_log = logging.getLogger(__name__)


def _runs(transfer: Transfer) -> list[tuple[slice, slice]]:
    """(device, host) slices: blocks that are neighbours in both tiers go as one copy."""
    pairs = sorted(zip(transfer.device_block_ids, transfer.host_block_ids, strict=True))
    runs = []
    for _, group in groupby(enumerate(pairs), lambda item: (item[1][0] - item[0], item[1][1] - item[0])):
        run = [pair for _, pair in group]
        runs.append((slice(run[0][0], run[-1][0] + 1), slice(run[0][1], run[-1][1] + 1)))
    return runs


def _pinned(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """torch's own pinned allocator would round the size up to a power of two."""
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
    """One group's pools, as bytes."""

    def __init__(self, ops: Ops, block_bytes: int, device_slots: int, host_slots: int) -> None:
        self.device = ops.empty((device_slots, block_bytes), torch.uint8)
        on_gpu = ops.device.type == "cuda"
        allocate = _pinned if on_gpu and host_slots else ops.empty
        self._host = allocate((host_slots, block_bytes), torch.uint8)
        # Transfers run beside the compute: on a stream of their own, or on a CPU in a thread.
        self._stream = torch.cuda.Stream(ops.device) if on_gpu else None
        self._thread = ThreadPoolExecutor(1, "shoal-transfers")
        self._started: deque[tuple[int, Future[None]]] = deque()
        self._reading: deque[tuple[int, Future[BlockBytes]]] = deque()

    def write(self, write: BlockWrite) -> None:
        device = self.device.device
        # As words, since torch scatters one element at a time.
        blocks = upload(write.blocks, np.uint8, device).view(torch.int64)
        self.device.view(torch.int64).index_copy_(0, upload(write.block_ids, np.int64, device), blocks)

    def read(self, read: BlockRead) -> None:
        """The device's blocks are copied in step order, and the host's in the order of transfers."""
        slots = upload([slot for tier, slot in read.locations if tier == DEVICE], np.int64, self.device.device)
        copied = self.device.index_select(0, slots)
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream())
        self._reading.append((read.id, self._thread.submit(self._collect, read, copied)))

    def _collect(self, read: BlockRead, copied: Tensor) -> BlockBytes:
        with torch.cuda.stream(self._stream):
            blocks = copied.cpu().numpy()
        if len(blocks) == len(read.locations):
            return blocks
        rows = iter(blocks)
        return np.stack([next(rows) if tier == DEVICE else self._host[slot].numpy() for tier, slot in read.locations])

    def finished_reads(self) -> list[tuple[int, BlockBytes]]:
        ended = []
        while self._reading and self._reading[0][1].done():
            read_id, future = self._reading.popleft()
            ended.append((read_id, future.result()))
        return ended

    def copy(self, copy: BlockCopy) -> None:
        self.device[copy.destination] = self.device[copy.source]

    def start(self, transfer: Transfer) -> None:
        """It follows all that has been launched so far, which may still use the slots."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream())
        self._started.append((transfer.id, self._thread.submit(self._move, transfer)))

    def _move(self, transfer: Transfer) -> None:
        with torch.cuda.stream(self._stream), torch.inference_mode():
            try:
                for device, host in _runs(transfer):
                    if transfer.destination == HOST:
                        self._host[host].copy_(self.device[device], non_blocking=True)
                    else:
                        self.device[device].copy_(self._host[host], non_blocking=True)
            finally:
                if self._stream is not None:
                    self._stream.synchronize()

    def finished(self) -> list[tuple[int, bool]]:
        ended = []
        while self._started and self._started[0][1].done():
            transfer_id, future = self._started.popleft()
            if error := future.exception():
                _log.warning("a block transfer failed, so its blocks will be recomputed: %s", error)
            ended.append((transfer_id, error is None))
        return ended
