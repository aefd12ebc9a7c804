"""Splitting the scratch memory into the tensors that pass between an op's kernels."""

import torch
from torch import Tensor

from shoal.errors import ConfigError

_ALIGNMENT = 64


def split_scratch(scratch: Tensor, *parts: tuple[int, torch.dtype]) -> list[Tensor]:
    """A [rows, width] tensor for each (width, type), with as many rows as fit. A larger step must run in chunks."""
    row_bytes = sum(width * dtype.itemsize for width, dtype in parts)
    rows = (scratch.shape[0] - _ALIGNMENT * len(parts)) // row_bytes
    if rows < 1:
        raise ConfigError(f"One row needs {row_bytes:,} bytes of scratch memory, and there are {len(scratch):,}.")
    tensors, start = [], 0
    for width, dtype in parts:
        size = rows * width * dtype.itemsize
        tensors.append(scratch[start : start + size].view(dtype).view(rows, width))
        start += size + -size % _ALIGNMENT
    return tensors
