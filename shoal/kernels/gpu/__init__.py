"""The ops as Triton kernels, for NVIDIA and AMD GPUs. docs/gpu.md explains how they work."""

from shoal.kernels.gpu.backend import TritonOps

__all__ = ["TritonOps"]
