"""Which backend runs on a device."""

import torch

from shoal.errors import ConfigError
from shoal.kernels import NO_CPU_KERNELS
from shoal.kernels.cpu import CpuOps, available_cores
from shoal.kernels.ops import Ops
from shoal.kernels.reference import ReferenceOps


def select_ops(device: torch.device, dtype: torch.dtype, exact: bool | None, threads: int) -> Ops:
    if device.type == "cuda":
        from shoal.kernels.gpu import TritonOps

        return TritonOps(device, dtype, exact=bool(exact))
    if cores := available_cores():
        ops = CpuOps(cores[0], dtype, threads)
        ops.exact = exact is not False  # it has no faster way, but is then free to work beside inexact ranks
        return ops
    if exact:
        raise ConfigError(f"exact mode needs tuned kernels, but {NO_CPU_KERNELS}, or leave --exact out")
    return ReferenceOps(device, dtype)
