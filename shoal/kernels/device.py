"""The device runtime: streams, events, pinned memory, graphs and free memory, behind one small interface.

The worker queues and orders its work only through this interface, so it runs the same lines on every device.
`CudaRuntime` has nothing but calls to torch, and the tests put a simulated GPU in its place.

Work on one stream runs in order, at some time after it was queued. Nothing but an event orders it against another
stream (`wait_event`) or against the host (`Event.synchronize`). Each thread has its own current stream.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from shoal.kernels.host_buffers import HostBuffers

Stream = Any  # each runtime's own type


class Event(Protocol):
    """A point in a stream, which has passed once all the work before it has run."""

    def query(self) -> bool:
        """Return whether it has passed."""

    def synchronize(self) -> None:
        """Sleep until it has passed."""


class Graph(Protocol):
    """Captured work, which holds the addresses of its tensors and does not keep them alive."""

    def replay(self) -> None:
        """Queue the work on the current stream."""


class _PassedEvent:
    """The event of a device that runs work as it is queued."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


PASSED_EVENT: Event = _PassedEvent()


class DeviceRuntime:
    """The runtime of a CPU, where work runs as it is queued and all memory is the host's. A GPU's overrides it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.host_buffers = HostBuffers()

    def upload(self, values: npt.ArrayLike, dtype: type[np.number[Any]]) -> Tensor:
        """Queue a copy of the values to the device. On a CPU the tensor may share the array's memory."""
        return torch.from_numpy(np.ascontiguousarray(values, dtype))

    def download(self, tensor: Tensor) -> Tensor:
        """Queue a copy to the host, on a GPU to pinned memory. It is valid once a later event has passed."""
        return tensor.clone()

    def pin(self, tensor: Tensor) -> Tensor:
        """Return a host tensor's values in pinned memory, which is not reused before queued copies have read it."""
        return tensor

    def host_buffer(self, *shape: int) -> npt.NDArray[np.uint8]:
        """Return uninitialised bytes, which `pin` need not copy. Keep them until queued copies have read them."""
        return self.host_buffers.empty(shape)

    def new_stream(self) -> Stream:
        return None

    def use_stream(self, stream: Stream) -> AbstractContextManager[object]:
        """Make the stream this thread's current one."""
        return nullcontext()

    def record_event(self) -> Event:
        """Return an event after all that is queued on the current stream."""
        return PASSED_EVENT

    def wait_event(self, event: Event) -> None:
        """Hold the current stream's later work back until the event has passed. The host does not wait."""


class GpuRuntime(DeviceRuntime, ABC):
    """The runtime of a device that has its own memory, runs behind the host, and captures graphs."""

    def upload(self, values: npt.ArrayLike, dtype: type[np.number[Any]]) -> Tensor:
        # A copy from pageable memory would wait for the steps in flight.
        return self.to_device(self.pin(super().upload(values, dtype)))

    @abstractmethod
    def to_device(self, pinned: Tensor) -> Tensor:
        """Queue a copy of a pinned tensor to the device."""

    @abstractmethod
    def register_host_memory(self, address: int, size: int) -> bool:
        """Pin memory that the caller has allocated. Return whether that succeeded."""

    @abstractmethod
    def unregister_host_memory(self, address: int) -> None: ...

    @abstractmethod
    def capture(self, run: Callable[[], None], stream: Stream, share_pool_with: Graph | None) -> Graph:
        """Record the work that `run` queues, without running it. What `run` allocates comes from the graph's pool."""

    @abstractmethod
    def empty_cache(self) -> None:
        """Give back the memory that the allocator has kept from freed tensors."""

    @abstractmethod
    def free_memory(self) -> int:
        """The bytes that no process has taken. Memory that the allocator keeps is not free."""

    @abstractmethod
    def total_memory(self) -> int: ...

    @abstractmethod
    def reserved_memory(self) -> int:
        """The bytes that this process's allocator holds, in tensors or kept for reuse."""


class CudaRuntime(GpuRuntime):
    """The runtime of one NVIDIA or AMD GPU, through torch.cuda."""

    def __init__(self, device: torch.device) -> None:
        # With its index, because a new thread starts on GPU 0.
        super().__init__(torch.device("cuda", torch.cuda.current_device()) if device.index is None else device)

    def to_device(self, pinned: Tensor) -> Tensor:
        return pinned.to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        return tensor.to("cpu", non_blocking=True)

    def pin(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory()

    def host_buffer(self, *shape: int) -> npt.NDArray[np.uint8]:
        with torch.cuda.device(self.device):  # a new thread would otherwise open a context on the first GPU
            return torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()

    def new_stream(self) -> Stream:
        return torch.cuda.Stream(self.device)

    def use_stream(self, stream: Stream) -> AbstractContextManager[object]:
        return torch.cuda.stream(stream)

    def record_event(self) -> Event:
        # A wait for any other kind of event spins, and the watchdog would take a hung GPU for a busy worker.
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def wait_event(self, event: Any) -> None:
        torch.cuda.current_stream(self.device).wait_event(event)

    def register_host_memory(self, address: int, size: int) -> bool:
        return not int(torch.cuda.cudart().cudaHostRegister(address, size, 0))

    def unregister_host_memory(self, address: int) -> None:
        torch.cuda.cudart().cudaHostUnregister(address)

    def capture(self, run: Callable[[], None], stream: Stream, share_pool_with: Any) -> Graph:
        graph, pool = torch.cuda.CUDAGraph(), share_pool_with and share_pool_with.pool()
        # In the default mode, a CUDA call from any other thread would spoil the capture.
        with torch.cuda.device(self.device), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            run()
        return graph

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def total_memory(self) -> int:
        return torch.cuda.mem_get_info(self.device)[1]

    def reserved_memory(self) -> int:
        return torch.cuda.memory_reserved(self.device)


def runtime_for(device: torch.device) -> DeviceRuntime:
    return CudaRuntime(device) if device.type == "cuda" else DeviceRuntime(device)
