"""The CPU backend: a small C core, built for each instruction set and chosen where it runs."""

from shoal.kernels.cpu.backend import CpuOps
from shoal.kernels.cpu.core import Core, available_cores

__all__ = ["Core", "CpuOps", "available_cores"]
