"""The CPU backend. Its kernels are a small C library, the *core*, which is built once for each instruction set."""

from shoal.kernels.cpu.backend import CpuOps
from shoal.kernels.cpu.core import Core, available_cores

__all__ = ["Core", "CpuOps", "available_cores"]
