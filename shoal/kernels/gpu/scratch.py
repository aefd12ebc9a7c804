"""Splitting the scratch memory into the tensors that pass between an op's kernels."""

from collections.abc import Iterator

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


def row_chunks(scratch: Tensor, rows: int, *parts: tuple[int, torch.dtype]) -> Iterator[tuple[slice, list[Tensor]]]:
    """Cut so many rows into chunks that fit. Each comes with a [its rows, width] tensor for each (width, type)."""
    tensors = split_scratch(scratch, *parts) if parts else []
    size = len(tensors[0]) if parts else max(rows, 1)
    for first in range(0, rows, size):
        end = min(first + size, rows)
        yield slice(first, end), [tensor[: end - first] for tensor in tensors]
