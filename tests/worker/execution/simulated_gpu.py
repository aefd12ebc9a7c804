"""A GPU simulated on the CPU, whose streams run as late as its events allow.

Inside `with SimulatedGpu() as gpu`, an op of `SimulatedOps` and any torch op on device memory is only queued on the
current stream. It runs when the host waits for a later event of that stream, or of a stream that waits for one. Until
then its output holds what it held before, so a missing wait gives wrong numbers every time. A graph is a list of such
work, bound to the tensors that it was captured with.

The tensors are ordinary CPU tensors. One counts as device memory from the first time that queued work touches it.
"""

import dataclasses
import sys
import threading
import weakref
from collections import deque
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from shoal.kernels.attention import AttentionBackend, AttentionPlan
from shoal.kernels.cpu import CpuOps, available_cores
from shoal.kernels.device import GpuRuntime
from shoal.kernels.gpu.graphs import GraphCapturer, graph_sizes
from shoal.kernels.ops import Ops
from shoal.worker.distributed.groups import ProcessGroup, ProcessGroups
from shoal.worker.distributed.parallel_config import ParallelConfig

aten = torch.ops.aten
# The ops for which the host waits on a GPU, spinning, in order to learn a value or a size.
_HOST_READS = {aten._local_scalar_dense, aten.bincount, aten.nonzero, aten._unique2, aten.masked_select, aten.equal}


class Wait(NamedTuple):
    """A line that waits for an event, and the thread that runs it."""

    file: str
    line: int
    thread: str


def tensors_in(value):
    """The tensors in nested tuples, lists, dicts and dataclasses."""
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            yield from tensors_in([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])


class PinnedMemory:
    """The part of a `GpuRuntime` that knows which host memory is pinned."""

    def __init__(self):
        self._pinned, self._registered = weakref.WeakSet(), {}

    def pin(self, tensor):
        self._pinned.add((pinned := tensor.clone()).untyped_storage())
        return pinned

    def register_host_memory(self, address, size):
        self._registered[address] = size
        return True

    def unregister_host_memory(self, address):
        del self._registered[address]

    def is_pinned(self, tensor):
        storage = tensor.untyped_storage()
        return storage in self._pinned or storage.data_ptr() in self._registered


@dataclasses.dataclass
class _Stream:
    is_late: bool
    work: deque = dataclasses.field(default_factory=deque)
    num_queued: int = 0
    num_run: int = 0


@dataclasses.dataclass
class _Event:
    gpu: "SimulatedGpu"
    stream: _Stream
    position: int

    def query(self):
        return self.stream.num_run >= self.position

    def synchronize(self):
        if self.gpu.takes_wait():
            self.gpu.run_until(self)


@dataclasses.dataclass
class _Graph:
    gpu: "SimulatedGpu"
    work: list

    def replay(self):
        self.gpu.num_replays += 1
        for each in self.work:
            self.gpu.queue(each)


class _QueueTorchOps(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        gpu, kwargs = self._gpu, kwargs or {}
        inputs = list(tensors_in((args, kwargs)))
        if op.is_view or op.overloadpacket == aten._unsafe_view or not any(map(gpu.holds, inputs)):
            return op(*args, **kwargs)
        if gpu.runs_at_once:
            for tensor in tensors_in((inputs, result := op(*args, **kwargs))):
                gpu.adopt(tensor)
            return result
        assert op.overloadpacket not in _HOST_READS, f"{op} makes the host spin until the GPU has caught up"
        if op._schema.is_mutable:
            gpu.queue(partial(op, *args, **kwargs), inputs)
            return kwargs.get("out", args[0])
        zeros, zero_kwargs = tree_map_only(torch.Tensor, torch.zeros_like, (args, kwargs))
        shaped = (
            op(*zeros, **zero_kwargs)
            if op != aten.repeat_interleave.Tensor
            else torch.empty(kwargs["output_size"], dtype=args[0].dtype)
        )
        outputs = [each.fill_(torch.nan if each.is_floating_point() else 0) for each in tensors_in(shaped)]

        def compute():
            for output, value in zip(outputs, tensors_in(op(*args, **kwargs)), strict=True):
                output.copy_(value)

        gpu.queue(compute, inputs + outputs)
        return shaped


class _ThreadState(threading.local):
    stream = None  # None for the default stream
    captured = None  # the work so far, during a capture
    queues_torch_ops = False


class SimulatedGpu(PinnedMemory, GpuRuntime):
    """The runtime. With `early_side_streams` only the default stream is late, and the others overtake it if they may.

    `waits` collects every `Wait` that is reached, and the one that equals `dropped_wait` does nothing. With
    `blocking`, all work runs as it is queued, outside a capture, so the host may read values: the start-up check does.
    """

    def __init__(self, *, early_side_streams=False, dropped_wait=None, blocking=False):
        PinnedMemory.__init__(self)
        GpuRuntime.__init__(self, torch.device("cpu"))
        self.waits, self.num_replays = set(), 0
        self._early_side_streams, self._dropped_wait, self._blocking = (
            early_side_streams or blocking,
            dropped_wait,
            blocking,
        )
        self._default_stream, self._thread, self._lock = (
            _Stream(is_late=not blocking),
            _ThreadState(),
            threading.RLock(),
        )
        self._device_memory = weakref.WeakSet()

    def __enter__(self):
        self._entered = self.use_stream(None)
        self._entered.__enter__()
        return self

    def __exit__(self, *error):
        self._entered.__exit__(*error)

    @property
    def runs_at_once(self):
        return self._blocking and self._thread.captured is None

    def holds(self, tensor):
        return tensor.untyped_storage() in self._device_memory

    def adopt(self, tensor):
        """Count a tensor as device memory, unless it is pinned."""
        if not self.is_pinned(tensor):
            self._device_memory.add(tensor.untyped_storage())
        return tensor

    def queue(self, work, tensors=()):
        for tensor in tensors:
            self.adopt(tensor)
        if self._thread.captured is not None:
            return self._thread.captured.append(work)
        with self._lock:
            stream = self._thread.stream or self._default_stream
            stream.work.append(work)
            stream.num_queued += 1
        if not stream.is_late:
            self.run_until(self.record_event())

    def run_until(self, event):
        with self._lock, _disable_current_modes(), torch.inference_mode():
            while not event.query():
                event.stream.work.popleft()()
                event.stream.num_run += 1

    def takes_wait(self):
        """Note the wait that the caller's caller is making, and return whether it is to be carried out."""
        assert self._thread.captured is None, "a capture cannot wait"
        frame = sys._getframe(2)
        wait = Wait(frame.f_code.co_filename, frame.f_lineno, threading.current_thread().name)
        self.waits.add(wait)
        return wait != self._dropped_wait

    def to_device(self, pinned):
        assert self.is_pinned(pinned)
        return self.adopt(torch.zeros_like(pinned)).copy_(pinned)

    def download(self, tensor):
        pinned = self.pin(torch.full(tensor.shape, 99, dtype=tensor.dtype))
        self.queue(partial(pinned.copy_, tensor), [tensor])
        return pinned

    def new_stream(self):
        return _Stream(is_late=not self._early_side_streams)

    @contextmanager
    def use_stream(self, stream):
        state = self._thread
        before = state.stream, state.queues_torch_ops
        with nullcontext() if state.queues_torch_ops else _QueueTorchOps(self):
            state.stream, state.queues_torch_ops = stream, True
            try:
                yield
            finally:
                state.stream, state.queues_torch_ops = before

    def record_event(self):
        stream = self._thread.stream or self._default_stream
        return _Event(self, stream, stream.num_queued)

    def wait_event(self, event):
        if self.takes_wait():
            self.queue(partial(self.run_until, event))

    def capture(self, run, stream, share_pool_with):
        self._thread.captured = work = []
        try:
            run()
        finally:
            self._thread.captured = None
        return _Graph(self, work)

    def empty_cache(self):
        pass

    def free_memory(self):
        return 16 << 30

    total_memory = free_memory

    def reserved_memory(self):
        return 0


class _QueuedAttention(AttentionBackend):
    def __init__(self, gpu, backend):
        self._gpu, self._backend = gpu, backend

    def _plan(self, batch, kv_cache, key):
        return AttentionPlan(batch, key)

    def _run(self, *arguments):
        self._gpu.queue(partial(self._plan_and_run, *arguments), tensors_in(arguments))

    def _plan_and_run(self, plan, queries, kv_cache, *arguments):
        """The CPU's plan reads the batch and the block table, which hold this step's values only once it runs."""
        self._backend._run(self._backend._plan(plan.batch, kv_cache, plan.key), queries, kv_cache, *arguments)


def _queued(name):
    def op(self, *args, **kwargs):
        self.runtime.queue(partial(getattr(self._kernels, name), *args, **kwargs), tensors_in((args, kwargs)))

    return op


class SimulatedOps(type("QueuedOps", (Ops,), {name: _queued(name) for name in Ops.__abstractmethods__})):
    """The CPU's exact kernels, queued and captured as a GPU's are. So they must give the bits of a CPU worker."""

    name, exact = "simulated", True

    def __init__(self, gpu, dtype=torch.float32):
        super().__init__(gpu.device, dtype, gpu)
        self._kernels = kernels = CpuOps(available_cores()[0], dtype, 1, allocate=_padded_zeros)
        self._graphs = GraphCapturer(gpu)
        self.activation_dtype = kernels.activation_dtype
        self.attention_backend = _QueuedAttention(gpu, kernels.attention_backend)
        self.allocate_matrix, self.load_matrix = kernels.allocate_matrix, kernels.load_matrix
        self.load_bias, self.read_matrix = kernels.load_bias, kernels.read_matrix

    def empty(self, shape, dtype):
        return self.runtime.adopt(self._kernels.empty(shape, dtype))

    def experts(self, x, topk_ids, topk_weights, *arguments, add):
        """The CPU's kernel cannot skip a pair, so it gets one of weight zero."""
        super().experts(x, topk_ids.clamp(min=0), topk_weights.masked_fill(topk_ids < 0, 0), *arguments, add=add)

    def capture_sizes(self, max_rows):
        return graph_sizes(max_rows)

    def capture(self, run):
        return self._graphs.capture(run, owner=self)


def _padded_zeros(size):
    return torch.zeros(size + 1024, dtype=torch.uint8)[:size]


@dataclasses.dataclass(frozen=True)
class SimulatedGroup(ProcessGroup):
    """A Gloo group whose collectives on device memory are queued, and captured, as NCCL's are."""

    gpu: SimulatedGpu | None = None

    def _run(self, x, start):
        if self.gpu.holds(x):
            return self.gpu.queue(partial(super()._run, x, start))
        self.gpu.run_until(self.gpu.record_event())  # another process may be waiting for a queued collective
        super()._run(x, start)


class _EchoGroup(ProcessGroup):
    """A group of two without a second process: what is sent to it comes back."""

    def all_gather(self, x):
        return torch.stack((x, x))

    def all_to_all(self, x, send_sizes, receive_sizes):
        assert sum(send_sizes) == sum(receive_sizes) == len(x)
        return x.clone()


EXPERT_PARALLEL = ProcessGroups(ParallelConfig(ep_size=2), ep=_EchoGroup(size=2))
