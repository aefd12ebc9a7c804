"""The process group over which a trainer broadcasts weights. The trainer is rank 0, and hosts the group's store."""

import socket
from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import Tensor

from shoal.worker.distributed import torch_internals
from shoal.worker.distributed.torch_internals import TCPStore


def local_address(peer: str) -> str:
    """The address by which this machine reaches a peer. Connecting a UDP socket sends nothing."""
    family, kind, _, _, address = socket.getaddrinfo(peer, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def host_store(address: str, timeout: float) -> TCPStore:
    """A store on a free port of that address. Left to itself, torch would listen on every interface."""
    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port, wait = listener.getsockname()[1], timedelta(seconds=timeout)
    return TCPStore(address, port, None, True, wait, wait_for_workers=False, master_listen_fd=listener.detach())


def join_store(address: str, port: int, timeout: float) -> TCPStore:
    return TCPStore(address, port, timeout=timedelta(seconds=timeout))


def device_for(backend: str) -> torch.device:
    """The device whose tensors a backend sends: for NCCL, the calling thread's current GPU."""
    return torch.device("cuda", torch.cuda.current_device()) if backend == "nccl" else torch.device("cpu")


class BroadcastGroup:
    """One process's membership. The constructor and `broadcast` block, and raise RuntimeError if a member is lost."""

    def __init__(self, store: TCPStore, rank: int, size: int, device: torch.device, timeout: float) -> None:
        wait = timedelta(seconds=timeout)
        self.device = device
        self._store = store
        if device.type == "cuda":
            self._backend = torch_internals.nccl_backend(store, "weights", rank, size, wait)
        else:
            transport = torch_internals.gloo_device(local_address(store.host))
            self._backend = torch_internals.gloo_backend(store, "weights", rank, size, wait, transport)

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor, which is [nbytes] uint8 on `device`, by rank 0's. An empty one is skipped."""
        for data in filter(len, tensors):
            self._backend.broadcast([data]).wait()
