"""One shard's weights and KV pool while it serves: replacing the weights in place, and sleeping.

    update    staged on the host --commit--> the device's tensors, at the same addresses
    level 1   the device's tensors --> the host --wake_up--> the device's tensors
    level 2   the device's tensors are released; `wake_up` allocates them, and an update fills them

No step may be in flight during any of these.
"""

import ctypes
import mmap
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from shoal.errors import EngineError
from shoal.kernels.cpu.memory import ALIGNMENT
from shoal.kernels.device import DeviceRuntime, GpuRuntime
from shoal.training import KV_CACHE, SLEEP_TAGS, WEIGHTS


def _discard_pages(tensors: Sequence[Tensor]) -> None:
    """Give the operating system the whole pages under these host tensors, whose values are lost.

    Neighbours in one arena are taken together, since a huge page is only freed as a whole.
    """
    spans: list[list[int]] = []  # [arena, start, end]
    for tensor in sorted(tensors, key=Tensor.data_ptr):
        arena, start = tensor.untyped_storage().data_ptr(), tensor.data_ptr()
        if spans and spans[-1][0] == arena and start - spans[-1][2] < ALIGNMENT:
            spans[-1][2] = start + tensor.nbytes
        else:
            spans.append([arena, start, start + tensor.nbytes])
    madvise = ctypes.CDLL(None).madvise
    for _, start, end in spans:
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if start < end:
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


class _Releasable:
    """Tensors whose memory can be given back and taken again. Their views stay valid, but their addresses may not."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        self.is_released = False
        storages = dict.fromkeys(tensor.untyped_storage() for tensor in tensors)
        self._sizes = {storage: storage.nbytes() for storage in storages if storage.resizable()}

    def release(self) -> None:
        self.is_released = True
        _discard_pages([tensor for tensor in self.tensors if tensor.untyped_storage() not in self._sizes])
        for storage in self._sizes:
            storage.resize_(0)

    def allocate(self) -> None:
        for storage, size in self._sizes.items() if self.is_released else ():
            storage.resize_(size)
        self.is_released = False


class ResidentMemory:
    """The weights and the KV pool of one `ModelRunner`."""

    def __init__(self, weights: Sequence[Tensor], pools: Sequence[Tensor], runtime: DeviceRuntime) -> None:
        self.staged: Sequence[Tensor] | None = None  # an update's weights, on the host. Any thread may set it
        self._parts = {WEIGHTS: _Releasable(weights), KV_CACHE: _Releasable(pools)}
        self._runtime = runtime
        self._on_host: Sequence[Tensor] | None = None  # the weights, while the device has no memory for them

    def commit(self) -> None:
        """Make the staged weights the model's. While the weights are asleep, they stay on the host."""
        assert self.staged is not None
        self._on_host = self.staged
        self._upload()

    def sleep(self, level: int) -> None:
        """Release the KV pool, and the device's copy of the weights. On a CPU, level 1 has no weights to move."""
        weights, runtime = self._parts[WEIGHTS], self._runtime
        on_gpu = isinstance(runtime, GpuRuntime)
        if level == 2:
            self._on_host = None
        elif on_gpu and not weights.is_released:
            # Pageable memory, since torch would keep pinned memory for good, rounded up to a power of two.
            self._on_host = [torch.empty_like(x, device="cpu").copy_(x) for x in weights.tensors]
        runtime.record_event().synchronize()
        self._parts[KV_CACHE].release()
        if level == 2 or on_gpu:
            weights.release()
        if isinstance(runtime, GpuRuntime):
            runtime.empty_cache()

    def wake_up(self, tags: Collection[str]) -> None:
        """Take back the memory of these parts. After an EngineError, the call can be repeated."""
        for tag in filter(tags.__contains__, SLEEP_TAGS):
            try:
                self._parts[tag].allocate()
            except torch.OutOfMemoryError:
                raise EngineError(f"the GPU has no room for the {tag}: free the trainer's memory first") from None
        self._upload()

    def _upload(self) -> None:
        weights = self._parts[WEIGHTS]
        if self._on_host is not None and not weights.is_released:
            for destination, source in zip(weights.tensors, self._on_host, strict=True):
                destination.copy_(source)
            self._on_host = None
