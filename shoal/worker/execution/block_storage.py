"""The memory that holds KV blocks in the device and host tiers, and the copies between them and to other processes.

Copies run beside the steps, in three queues that each have a thread and a stream. A copy starts after the steps that
were launched before it, which may still use its blocks. What waits for its end differs:

    offload, onboard    the scheduler, which uses neither block until `finished_transfers` reports it
    read                nothing: a step gathers the device blocks into a temporary, and the queue downloads that
    write               the first step that uses one of its blocks, in `await_writes`
"""

import logging
import mmap
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Set
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from itertools import groupby
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from shoal.cache.copies import BlockCopy, TierTransfer
from shoal.cache.pool import DEVICE, HOST
from shoal.errors import ConfigError
from shoal.kernels.device import DeviceRuntime, Event, GpuRuntime, Stream
from shoal.kernels.ops import Ops
from shoal.worker.step import BlockBytes, BlockRead, BlockWrite, ReadReceiver

_log = logging.getLogger(__name__)
_MAX_READ_BYTES = 128 << 20  # of device memory, in the temporaries of one cache group's unfinished reads

_T = TypeVar("_T")


def max_read_bytes(block_bytes: int) -> int:
    """The device memory that a cache group's reads may take beside its pool."""
    return max(_MAX_READ_BYTES, block_bytes)


def _contiguous_runs(device_block_ids: Iterable[int], host_rows: Iterable[int]) -> list[tuple[slice, slice]]:
    """Pairs of blocks as (device, host) slices. Blocks that are adjacent on both sides go in one copy."""
    pairs = sorted(zip(device_block_ids, host_rows, strict=True))
    runs = []
    for _, group in groupby(enumerate(pairs), lambda item: (item[1][0] - item[0], item[1][1] - item[0])):
        run = [pair for _, pair in group]
        runs.append((slice(run[0][0], run[-1][0] + 1), slice(run[0][1], run[-1][1] + 1)))
    return runs


def _pinned_blocks(runtime: GpuRuntime, num_blocks: int, block_bytes: int) -> Tensor:
    """Allocate pinned host memory of the exact size. torch's own allocator would round it up to a power of two."""
    size = num_blocks * block_bytes
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    tensor = torch.frombuffer(memory, dtype=torch.uint8).view(num_blocks, block_bytes)
    if not runtime.register_host_memory(address := tensor.data_ptr(), size):
        raise ConfigError(f"{size} bytes of host memory could not be pinned: lower host_cache_size")
    weakref.finalize(tensor, lambda keep=memory: runtime.unregister_host_memory(address))  # type: ignore[misc]
    return tensor


class _CopyQueue:
    """A thread with a stream of its own. Neither exists before the first copy."""

    def __init__(self, runtime: DeviceRuntime, name: str) -> None:
        self.thread = ThreadPoolExecutor(1, name)
        self._runtime = runtime

    @cached_property
    def _stream(self) -> Stream:
        return self._runtime.new_stream()

    def submit(self, copy: Callable[[], _T]) -> Future[_T]:
        """Call `copy` on the thread. What it queues on the device runs after all that has been launched so far."""
        return self.thread.submit(self._run, self._runtime.record_event(), copy)

    def _run(self, launched: Event, copy: Callable[[], _T]) -> _T:
        with self._runtime.use_stream(self._stream), torch.inference_mode():
            self._runtime.wait_event(launched)
            return copy()


class _Read(NamedTuple):
    """A read that may not have ended."""

    delivered: Future[object]
    device_bytes: int  # of its temporary, which is freed when the read has been delivered


class _Write(NamedTuple):
    """A write that may not have ended."""

    block_ids: list[int]  # none, once a step has waited for it
    written: Future[Event]  # the future is done when the copies are queued, and the event when they have run
    source: BlockBytes | None  # kept until then on a GPU, which reads pinned memory in place


class BlockStorage:
    """One cache group's blocks, as [num_blocks, block_bytes] bytes in each tier, indexed by block id."""

    def __init__(self, ops: Ops, block_bytes: int, num_device_blocks: int, num_host_blocks: int) -> None:
        self.device_blocks = ops.empty((num_device_blocks, block_bytes), torch.uint8)
        self.pending_writes: list[_Write] = []
        self._runtime = runtime = ops.runtime
        if isinstance(runtime, GpuRuntime) and num_host_blocks:
            self._host = _pinned_blocks(runtime, num_host_blocks, block_bytes)
        else:
            self._host = ops.empty((num_host_blocks, block_bytes), torch.uint8)
        self._transfer_queue = _CopyQueue(runtime, "shoal-transfers")
        self._read_queue = _CopyQueue(runtime, "shoal-block-reads")
        self._write_queue = _CopyQueue(runtime, "shoal-block-writes")
        self._transfers: deque[tuple[int, Future[None]]] = deque()
        self._reads: deque[_Read] = deque()

    def releasable_tensors(self) -> list[Tensor]:
        """The pools whose memory a sleeping worker gives back. A GPU's host tier stays pinned."""
        return [self.device_blocks] if isinstance(self._runtime, GpuRuntime) else [self.device_blocks, self._host]

    def write(self, write: BlockWrite) -> None:
        """Start writing blocks from a peer or a store into the device tier. Call `await_writes` before using them."""
        written = self._write_queue.submit(partial(self._upload, write))
        source = write.blocks if isinstance(self._runtime, GpuRuntime) else None
        self.pending_writes.append(_Write(write.block_ids[:], written, source))

    def _upload(self, write: BlockWrite) -> Event:
        blocks = self._runtime.pin(torch.from_numpy(np.ascontiguousarray(write.blocks)))
        for device, rows in _contiguous_runs(write.block_ids, range(len(blocks))):
            self.device_blocks[device].copy_(blocks[rows], non_blocking=True)
        return self._runtime.record_event()

    def await_writes(self, block_ids: Set[int]) -> None:
        """Order what is launched from here on after the writes to these device blocks. Other writes hold up nothing."""
        still_pending = []
        for write in self.pending_writes:
            if not block_ids.isdisjoint(write.block_ids):
                self._runtime.wait_event(write.written.result())
                write.block_ids.clear()
            if not (write.written.done() and write.written.result().query()):
                still_pending.append(write)
        self.pending_writes = still_pending

    def read(self, read: BlockRead, receiver: ReadReceiver) -> None:
        """Start reading blocks for a peer or a store. The read queue's thread gives them to `receiver`.

        Device blocks are copied at once, in step order. Host blocks are copied after the transfers started so far.
        """
        device_ids, host_ids = ([i for tier, i in read.locations if tier == each] for each in (DEVICE, HOST))
        self._make_room_to_read(device_bytes := len(device_ids) * self.device_blocks.shape[1])
        gathered = self._gather(device_ids)
        from_host = self._transfer_queue.thread.submit(lambda: self._host.numpy()[host_ids]) if host_ids else None
        delivered = self._read_queue.submit(lambda: receiver(read.id, self._download(read, gathered, from_host)))
        self._reads.append(_Read(delivered, device_bytes))

    def _gather(self, device_ids: list[int]) -> Tensor:
        indices = self._runtime.upload(device_ids, np.int64)
        if isinstance(self._runtime, GpuRuntime):
            return self.device_blocks.index_select(0, indices)
        out = self._runtime.host_buffer(len(device_ids), self.device_blocks.shape[1])
        return torch.index_select(self.device_blocks, 0, indices, out=torch.from_numpy(out))

    def _make_room_to_read(self, device_bytes: int) -> None:
        """Wait for the oldest reads, until the others and this one fit the memory that the plan leaves for reads."""
        for read in reversed(self._reads):
            device_bytes += read.device_bytes
            if device_bytes > _MAX_READ_BYTES:
                read.delivered.result()  # reads end in order
                return

    def _download(self, read: BlockRead, gathered: Tensor, from_host: Future[BlockBytes] | None) -> BlockBytes:
        """Bring a read's device blocks to the host, and put its host blocks in their places among them."""
        blocks = self._runtime.download(gathered) if isinstance(self._runtime, GpuRuntime) else gathered
        self._runtime.record_event().synchronize()
        if from_host is None:
            return blocks.numpy()
        if not len(blocks):
            return from_host.result()
        rows = {DEVICE: iter(blocks.numpy()), HOST: iter(from_host.result())}
        return np.stack([next(rows[tier]) for tier, _ in read.locations])

    def check_reads(self) -> None:
        """Forget the reads that have ended, and raise the error of any that failed."""
        while self._reads and self._reads[0].delivered.done():
            self._reads.popleft().delivered.result()

    def copy(self, copy: BlockCopy) -> None:
        self.device_blocks[copy.destination] = self.device_blocks[copy.source]

    def start_transfer(self, transfer: TierTransfer) -> None:
        """Start an offload or an onboard; `finished_transfers` reports its end."""
        self._transfers.append((transfer.id, self._transfer_queue.submit(partial(self._run_transfer, transfer))))

    def _run_transfer(self, transfer: TierTransfer) -> None:
        try:
            for device, host in _contiguous_runs(transfer.device_block_ids, transfer.host_block_ids):
                if transfer.destination == HOST:
                    self._host[host].copy_(self.device_blocks[device], non_blocking=True)
                else:
                    self.device_blocks[device].copy_(self._host[host], non_blocking=True)
        finally:
            self._runtime.record_event().synchronize()

    def finished_transfers(self) -> list[tuple[int, bool]]:
        """The id and the success of each offload or onboard that has finished since the last call."""
        finished = []
        while self._transfers and self._transfers[0][1].done():
            transfer_id, future = self._transfers.popleft()
            if error := future.exception():
                _log.warning("a block transfer failed, so its blocks will be recomputed: %s", error)
            finished.append((transfer_id, error is None))
        return finished
