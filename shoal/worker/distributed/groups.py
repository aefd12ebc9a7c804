"""Collectives, through torch.distributed: NCCL for tensors on a GPU, and Gloo for all else."""

import hmac
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store

from shoal.worker.distributed.parallel_config import SINGLE_PROCESS, ParallelConfig

_FOR_EVER = timedelta(days=3650)  # an idle process waits in a receive. Hangs are the supervisor's to find
_SIGNATURE_BYTES = 32


class ProcessLostError(Exception):
    """Another process has gone, through no fault of this one."""


class RendezvousStore(Store):
    """Where processes find each other. torch's own store would open a port, and look names up in the DNS."""

    def __init__(self, post: Callable[[str, bytes], object], read: Callable[[str, bool], bytes | None]) -> None:
        super().__init__()
        self._post = post
        self._read = read  # told whether to wait

    def set(self, key: str, value: str | bytes) -> None:
        self._post(key, value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        return self._read(key, True) or b""

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._read(key, False) is not None for key in keys)


@dataclass(frozen=True)
class ProcessGroup:
    """Every process in it makes the same calls in the same order."""

    index: int = 0
    size: int = 1
    _host: Any = None
    _gpu: Any = None
    _secret: bytes = b""

    def _run(self, name: str, *arguments: Any) -> None:
        first = arguments[0][0] if isinstance(arguments[0], list) else arguments[0]
        try:
            getattr(self._gpu if first.is_cuda else self._host, name)(*arguments).wait()
        except RuntimeError as error:
            if first.is_cuda and not isinstance(error, dist.DistError):
                raise
            raise ProcessLostError(str(error)) from error

    def gather(self, x: Tensor) -> Tensor:
        """[size, *x.shape]"""
        if self.size == 1:
            return x[None]
        out = x.new_empty(self.size * x.numel())
        self._run("_allgather_base", out, x.flatten())
        return out.view(self.size, *x.shape)

    def sum(self, x: Tensor, *, in_order: bool) -> None:
        """In place. An all-reduce is faster, but its order depends on the tensor's size."""
        if not in_order:
            return self._run("allreduce", [x])
        first, *rest = self.gather(x)
        total = first.float()
        for part in rest:
            total += part
        x.copy_(total)

    def broadcast(self, x: Tensor) -> None:
        """From the first."""
        self._run("broadcast", [x])

    def exchange(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """So many of its rows go to each process, and so many come from each."""
        out = x.new_empty((sum(received), *x.shape[1:]))
        self._run("alltoall_base", out, x, received, sent)
        return out

    def send(self, message: object, to: int) -> None:
        """Signed, since anyone who can reach a node could have answered Gloo's port first."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        signed = torch.frombuffer(bytearray(hmac.digest(self._secret, data, "sha256") + data), dtype=torch.uint8)
        for part in (torch.tensor([len(signed)]), signed):
            self._run("send", [part], to, 0)

    def receive(self, sender: int) -> Any:
        self._run("recv", [length := torch.zeros(1, dtype=torch.int64)], sender, 0)
        self._run("recv", [signed := torch.empty(int(length), dtype=torch.uint8)], sender, 0)
        signature, data = signed.numpy().data[:_SIGNATURE_BYTES], signed.numpy().data[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, hmac.digest(self._secret, data, "sha256")):
            raise ProcessLostError("a message was not signed by a partner")
        return pickle.loads(data)


@dataclass(frozen=True)
class ProcessGroups:
    parallel: ParallelConfig = SINGLE_PROCESS
    tp: ProcessGroup = ProcessGroup()  # its rank's processes
    ep: ProcessGroup = ProcessGroup()  # the same shard of every rank that holds some of the experts
    wake_ranks: Callable[[int], object] = lambda _: None  # has the others call `Lockstep.call` with that number


NO_GROUPS = ProcessGroups()


def init_groups(
    parallel: ParallelConfig, board: Store, address: str, device: torch.device, secret: bytes
) -> tuple[ProcessGroup, ProcessGroup]:
    """Its shards and its ranks. It waits for them all, and listens on that address alone."""
    backends: Any = dist  # its stubs leave out the options
    wire = backends.ProcessGroupGloo.create_device(hostname=address)

    def join(name: str, index: int, size: int) -> ProcessGroup:
        if size == 1:
            return ProcessGroup()
        options, gpu = backends.ProcessGroupGloo._Options(), None
        options._devices, options._timeout, options._threads = [wire], _FOR_EVER, 1
        host = backends.ProcessGroupGloo(PrefixStore(f"{name}/host", board), index, size, options)
        if device.type == "cuda":
            options = backends.ProcessGroupNCCL.Options()
            options._timeout = _FOR_EVER
            gpu = backends.ProcessGroupNCCL(PrefixStore(f"{name}/gpu", board), index, size, options)
        return ProcessGroup(index, size, host, gpu, secret)

    shards = join(f"rank {parallel.ep_rank}", parallel.tp_rank, parallel.tp_size)
    return shards, join(f"shard {parallel.tp_rank}", parallel.ep_rank, parallel.ep_size)
