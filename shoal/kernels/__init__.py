"""The kernels: one op interface, implemented in PyTorch (the reference), in C for CPUs and in Triton for GPUs.

Only `mla_decode` is public. It loads on first use, so that importing this package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shoal.kernels.mla import mla_decode

__all__ = ["mla_decode"]

NO_CPU_KERNELS = (
    "the CPU kernels are not built for this processor. Install Shoal with a C compiler present, "
    "on x86-64 with AVX2 or on 64-bit Arm"
)


def __getattr__(name: str) -> object:
    if name != "mla_decode":
        raise AttributeError(f"module 'shoal.kernels' has no attribute {name!r}")
    return import_module("shoal.kernels.mla").mla_decode
