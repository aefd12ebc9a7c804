"""Launching ops on the C core, and spelling out the arguments that several ops have in common."""

from collections.abc import Callable
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from shoal.kernels.cpu.core import Argument, Core, Opcode, Program
from shoal.kernels.cpu.memory import ALIGNMENT
from shoal.kernels.ops import ForwardBatch, PagedKvCache

TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # `Type` in simd.h
_ENCODINGS = ("auto", "fp8", "nvfp4")  # `Encoding` in encoding.h


class Launcher:
    """Runs each op on a build of the C core at once or, during `capture`, appends it to a program."""

    def __init__(self, core: Core, threads: int, allocate: Callable[[int], Tensor]) -> None:
        self.core = core
        self.threads = threads
        self._allocate = allocate
        self._capturing: Program | None = None
        self._scratch = torch.empty(0, dtype=torch.uint8)

    def launch(self, opcode: Opcode, *arguments: Argument) -> None:
        """The arguments are the fields of the op's struct in src/, in order. Those left out at the end are 0."""
        program = self._capturing or Program()
        program.append(opcode, *arguments)
        if self._capturing is None:
            self.core.run(program, self.threads)

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        """Collect the ops that `run` launches, without running them. The result runs them in one call to the core."""
        program = self._capturing = Program()
        try:
            run()
        finally:
            self._capturing = None
        return lambda: self.core.run(program, self.threads)

    def scratch(self, *sizes: int) -> list[Tensor]:
        """A byte buffer of each size, for one op. All ops get the same memory, since they never overlap in time."""
        edges = [0, *accumulate(size + -size % ALIGNMENT for size in sizes)]
        if edges[-1] > len(self._scratch):  # captured programs keep the old buffer alive, so doubling bounds the total
            self._scratch = self._allocate(max(edges[-1], 2 * len(self._scratch)))
        return [self._scratch[start:end] for start, end in pairwise(edges)]


def row_bytes(x: Tensor) -> int:
    """The stride of the first axis, in bytes."""
    return x.stride(0) * x.itemsize


def batch_fields(batch: ForwardBatch, rows: int) -> tuple[Argument, ...]:
    """The fields of `Batch` in kv_cache.h."""
    return batch.positions, batch.req_indices, rows


def kv_cache_fields(kv_cache: PagedKvCache, dtype: torch.dtype) -> tuple[Argument, ...]:
    """The fields of `KvCache` in kv_cache.h. `dtype` is the weights' type."""
    data, table = kv_cache.data, kv_cache.block_table
    _, halves, kv_heads, tokens_per_block, width = data.shape
    types = (TYPES[dtype], _ENCODINGS.index(kv_cache.encoding))
    sizes = (halves, kv_heads, kv_cache.head_dim, tokens_per_block)
    strides = (width * data.itemsize, row_bytes(data), table.stride(0))
    scales = (1.0, 1.0) if kv_cache.encoding == "auto" else map(float, kv_cache.scales)
    return (data, table, *types, *sizes, *strides, *scales)
