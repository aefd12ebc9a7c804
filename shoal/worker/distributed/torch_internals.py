"""Every use of torch's private API, so that a torch upgrade has one module to check.

`init_process_group` would open a TCP store and keep global state, so the backends are constructed directly.
"""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

__all__ = ["Store", "TCPStore", "all_gather_into_tensor", "gloo_backend", "gloo_device", "nccl_backend"]

_untyped: Any = dist  # its stubs leave out the backends' options


def gloo_device(address: str) -> Any:
    """A Gloo transport that listens on that address alone."""
    return _untyped.ProcessGroupGloo.create_device(hostname=address)


def gloo_backend(store: Store, prefix: str, rank: int, size: int, timeout: timedelta, device: Any) -> Any:
    """Join the Gloo group whose keys in the store have that prefix. Blocks until all of its processes have."""
    options = _untyped.ProcessGroupGloo._Options()
    options._devices, options._timeout, options._threads = [device], timeout, 1
    return _untyped.ProcessGroupGloo(PrefixStore(prefix, store), rank, size, options)


def nccl_backend(store: Store, prefix: str, rank: int, size: int, timeout: timedelta) -> Any:
    """Join the NCCL group whose keys in the store have that prefix."""
    options = _untyped.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return _untyped.ProcessGroupNCCL(PrefixStore(prefix, store), rank, size, options)


def all_gather_into_tensor(backend: Any, out: Tensor, x: Tensor) -> Any:
    """Start an all-gather of flat tensors, and return its `Work`."""
    return backend._allgather_base(out, x)
