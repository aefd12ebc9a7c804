"""Process groups and their collectives, through torch.distributed: NCCL for GPU tensors, and Gloo for all else."""

import hmac
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.worker.distributed import torch_internals
from shoal.worker.distributed.parallel_config import SINGLE_PROCESS, ParallelConfig
from shoal.worker.distributed.torch_internals import Store

_NO_TIMEOUT = timedelta(days=3650)  # an idle process waits in a receive, and the supervisor detects hangs
_SIGNATURE_BYTES = 32


class ProcessLostError(Exception):
    """A collective or a message failed because of another process in the group."""


def _as_bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value


class RendezvousStore(Store):
    """The key-value store through which processes exchange their addresses, built on two callbacks.

    torch's TCPStore would open a port and look names up in the DNS. `read(key, wait)` returns the key's value; if
    there is none yet, it waits for one or returns None. `swap(key, expected, value)` atomically sets the value if it
    is `expected`, and returns what it was; there too, None stands for no value. NCCL calls from threads of its own, so
    both must be thread-safe.
    """

    def __init__(
        self,
        read: Callable[[str, bool], bytes | None],
        swap: Callable[[str, bytes | None, bytes | None], bytes | None],
    ) -> None:
        super().__init__()
        self._read = read
        self._swap = swap

    def _update(self, key: str, change: Callable[[bytes | None], bytes | None]) -> bytes | None:
        """Atomically replace a key's value by `change(value)`, and return the old value."""
        expected = None
        while (found := self._swap(key, expected, change(expected))) != expected:
            expected = found
        return found

    def clone(self) -> "RendezvousStore":
        """A store for another thread. It is this one, since torch would not keep a new Python object alive."""
        return self

    def set(self, key: str, value: str | bytes) -> None:
        self._update(key, lambda _: _as_bytes(value))

    def add(self, key: str, value: int) -> int:
        """Add to a counter, which is stored in decimal and starts at 0. Returns the sum."""
        return int(self._update(key, lambda old: b"%d" % (int(old or 0) + value)) or 0) + value

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        """Set a key if it has the expected value, where a missing key has the empty one. Returns its value then."""
        expected, desired = _as_bytes(expected_value), _as_bytes(desired_value)
        old = self._update(key, lambda old: desired if (old or b"") == expected else old)
        return desired if (old or b"") == expected else expected if old is None else old

    def delete_key(self, key: str) -> bool:
        return self._update(key, lambda _: None) is not None

    deleteKey = delete_key  # the name under which torch's C++ looks for the override

    def get(self, key: str) -> bytes:
        return self._read(key, True) or b""

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._read(key, False) is not None for key in keys)


class _AllWork(list[Any]):
    """Operations that have been started together."""

    def wait(self) -> None:
        for work in self:
            work.wait()


@dataclass(frozen=True)
class ProcessGroup:
    """A group of processes, all of which must call the same collectives in the same order.

    The default is a group of one, in which `gather`, `all_reduce` and `broadcast` communicate nothing.
    """

    rank: int = 0
    size: int = 1
    _gloo: Any = None
    _nccl: Any = None
    _secret: bytes = b""  # signs pickled messages

    def _run(self, x: Tensor, start: Callable[[Any], Any]) -> None:
        """Start an operation on the backend that serves x's device, and wait for it."""
        try:
            start(self._nccl if x.is_cuda else self._gloo).wait()
        except RuntimeError as error:
            if x.is_cuda and not isinstance(error, dist.DistError):
                raise
            raise ProcessLostError(str(error)) from error

    def all_gather(self, x: Tensor) -> Tensor:
        """All-gather: every process gets all processes' x, as [size, *x.shape]."""
        if self.size == 1:
            return x[None]
        out = x.new_empty(self.size * x.numel())
        self._run(x, lambda backend: torch_internals.all_gather_into_tensor(backend, out, x.flatten()))
        return out.view(self.size, *x.shape)

    def all_reduce(self, x: Tensor, *, in_rank_order: bool) -> None:
        """Replace x by its sum over all processes.

        The backend's all-reduce is faster, but its order of summation depends on the tensor's size. Exact mode needs
        `in_rank_order`, which gathers the terms and adds them in float32.
        """
        if self.size == 1:
            return
        if not in_rank_order:
            return self._run(x, lambda backend: backend.allreduce([x]))
        first, *rest = self.all_gather(x)
        total = first.float()
        for term in rest:
            total += term
        x.copy_(total)

    def broadcast(self, x: Tensor) -> None:
        """Replace x by rank 0's."""
        if self.size > 1:
            self._run(x, lambda backend: backend.broadcast([x]))

    def all_to_all(self, x: Tensor, send_sizes: Sequence[int], receive_sizes: Sequence[int]) -> Tensor:
        """Send `send_sizes[r]` of x's rows to each rank r in turn, and return the rows received, in rank order."""
        out = x.new_empty((sum(receive_sizes), *x.shape[1:]))
        self._run(x, lambda backend: backend.alltoall_base(out, x, receive_sizes, send_sizes))
        return out

    def send(self, message: object, *to: int) -> None:
        """Send a pickled object to those ranks at once. It is signed, since anyone could connect to Gloo's port."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        signed = torch.frombuffer(bytearray(hmac.digest(self._secret, data, "sha256") + data), dtype=torch.uint8)
        parts = torch.tensor([len(signed)]), signed
        self._run(signed, lambda backend: _AllWork([backend.send([part], rank, 0) for rank in to for part in parts]))

    def receive(self, sender: int) -> Any:
        """Wait for the next object that a rank sends. It is unpickled only if its signature is right."""
        length = torch.zeros(1, dtype=torch.int64)
        self._run(length, lambda backend: backend.recv([length], sender, 0))
        signed = torch.empty(int(length), dtype=torch.uint8)
        self._run(signed, lambda backend: backend.recv([signed], sender, 0))
        signature, data = signed.numpy().data[:_SIGNATURE_BYTES], signed.numpy().data[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, hmac.digest(self._secret, data, "sha256")):
            raise ProcessLostError("a message was not signed by a process of this group")
        return pickle.loads(data)


@dataclass(frozen=True)
class ProcessGroups:
    """One process's coordinates, and the two groups that it belongs to."""

    parallel: ParallelConfig = SINGLE_PROCESS
    tp: ProcessGroup = ProcessGroup()  # the shards of its worker
    ep: ProcessGroup = ProcessGroup()  # the shard with its tp_rank in every worker that holds some of the experts
    wake_workers: Callable[[int], object] = lambda _: (
        None
    )  # wakes those workers' `Lockstep` for the vote of that number


NO_GROUPS = ProcessGroups()


def init_groups(
    parallel: ParallelConfig, store: Store, address: str, device: torch.device, secret: bytes
) -> tuple[ProcessGroup, ProcessGroup]:
    """Join this process's TP group and EP group, listening on `address` alone. Blocks until all members have joined."""
    gloo_device = torch_internals.gloo_device(address)

    def join(name: str, rank: int, size: int) -> ProcessGroup:
        if size == 1:
            return ProcessGroup()
        gloo = torch_internals.gloo_backend(store, f"{name}/gloo", rank, size, _NO_TIMEOUT, gloo_device)
        on_gpu = device.type == "cuda"
        nccl = torch_internals.nccl_backend(store, f"{name}/nccl", rank, size, _NO_TIMEOUT) if on_gpu else None
        return ProcessGroup(rank, size, gloo, nccl, secret)

    tp = join(f"tp {parallel.ep_rank}", parallel.tp_rank, parallel.tp_size)
    return tp, join(f"ep {parallel.tp_rank}", parallel.ep_rank, parallel.ep_size)
