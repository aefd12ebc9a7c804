"""Choosing the backend for a device."""

import torch

from shoal.errors import ConfigError
from shoal.kernels import NO_CPU_KERNELS
from shoal.kernels.cpu import CpuOps, available_cores
from shoal.kernels.ops import Ops
from shoal.kernels.reference import ReferenceOps


def keeps_quantized_weights(device_type: str, kernels: str = "auto") -> bool:
    """Whether the backend that `select_ops` chooses holds quantised weights at their size. The reference does not."""
    return kernels != "reference" and (device_type == "cuda" or bool(available_cores()))


def select_ops(
    device: torch.device, dtype: torch.dtype, exact: bool | None, threads: int, kernels: str = "auto"
) -> Ops:
    """The fastest backend that runs there, unless `kernels` is "reference".

    `exact=None` means exact on the CPU kernels, and not exact elsewhere.
    """
    if kernels == "reference":
        return ReferenceOps(device, dtype)
    if device.type == "cuda":
        from shoal.kernels.gpu import TritonOps

        return TritonOps(device, dtype, exact=bool(exact))
    if cores := available_cores():
        # The CPU kernels are always batch-invariant. Reporting them as inexact lets them work beside inexact workers.
        return CpuOps(cores[0], dtype, threads, exact=exact is not False)
    if exact:
        raise ConfigError(f"exact mode needs tuned kernels, but {NO_CPU_KERNELS}, or leave --exact out")
    return ReferenceOps(device, dtype)
