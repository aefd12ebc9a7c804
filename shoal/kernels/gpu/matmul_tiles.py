"""The tiles of the Triton matmuls: the defaults for each GPU architecture, and the table that tuning fills.

A tile's rows, columns, warps and stages change no bits, and follow the number of rows in the batch. A matmul's *depth*,
the inputs that one step of its loop sums, depends only on the matrix. But Hopper's matrix units add 16 inputs at a time
to one accumulator whatever the depth is, so there tuning also tries deeper tiles, and tests that the bits are the same.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from shoal.kernels.gpu.tiles import GpuArch, GpuInfo, Tile, ceil_div, power_of_two
from shoal.kernels.grouped import GroupFormat
from shoal.kernels.ops import Matrix

# The loops of matmul_loops.py. "plain" also serves FP8 weights that are dequantised.
Loop = Literal["plain", "fp8", "groups"]

MIN_FP8_DEPTH = 32  # of the matrix units' FP8 instructions
_FIRST_BUCKET_ROWS = 16
VENDOR = Tile(0, 0, 0, 0)  # stands for torch's matmul, with which the tiles compete outside exact mode


@dataclass(frozen=True)
class _Tiles:
    """The tiles for one architecture and loop. They are sized for one matrix instruction, and so one order of sums."""

    defaults: tuple[Tile, ...]  # largest first
    others: tuple[Tile, ...]  # which only tuning chooses. They need not fit every GPU of the architecture


_TILES: dict[tuple[GpuArch, Loop], _Tiles] = {
    (GpuArch.HOPPER, "plain"): _Tiles(
        (Tile(128, 256, 8, 4), Tile(64, 128, 4, 4), Tile(64, 32, 4, 8)),
        (
            *(Tile(128, 128, 8, 4), Tile(128, 128, 4, 3), Tile(128, 64, 4, 5), Tile(64, 64, 4, 4, depth=128)),
            *(Tile(64, 32, 4, 6, depth=128), Tile(32, 64, 4, 4, depth=128), Tile(16, 64, 4, 4, depth=128)),
            *(Tile(16, 32, 4, 4, depth=256), Tile(16, 16, 2, 5, depth=256)),
        ),
    ),
    (GpuArch.AMPERE, "plain"): _Tiles(
        (Tile(128, 128, 8, 4), Tile(64, 128, 4, 4), Tile(16, 32, 2, 8)),
        (Tile(128, 256, 8, 3), Tile(64, 64, 4, 5), Tile(32, 64, 4, 6), Tile(16, 64, 4, 6)),
    ),
    (GpuArch.ROCM, "plain"): _Tiles(
        (Tile(128, 128, 8, 2), Tile(64, 64, 4, 2), Tile(16, 32, 2, 2)),
        (Tile(256, 128, 8, 2), Tile(128, 64, 4, 2), Tile(32, 64, 4, 2), Tile(16, 64, 4, 2)),
    ),
    # This loop has two accumulators, so its largest tile is smaller.
    (GpuArch.HOPPER, "fp8"): _Tiles(
        (Tile(128, 128, 8, 4), Tile(64, 128, 4, 4), Tile(64, 32, 4, 8)), (Tile(64, 64, 4, 6), Tile(64, 16, 4, 8))
    ),
    (GpuArch.AMPERE, "fp8"): _Tiles(
        (Tile(128, 128, 8, 3), Tile(64, 64, 4, 4), Tile(16, 32, 2, 6)), (Tile(32, 64, 4, 4), Tile(16, 64, 4, 5))
    ),
    (GpuArch.ROCM, "fp8"): _Tiles(
        (Tile(128, 128, 8, 2), Tile(64, 64, 4, 2), Tile(16, 32, 2, 2)), (Tile(32, 64, 4, 2), Tile(16, 64, 4, 2))
    ),
    # This loop multiplies the transposes, so on Hopper it is the columns that must be 64 or more.
    (GpuArch.HOPPER, "groups"): _Tiles(
        (Tile(128, 128, 8, 3), Tile(64, 64, 4, 4), Tile(16, 64, 4, 4)),
        (Tile(256, 128, 8, 3), Tile(128, 64, 4, 3), Tile(32, 64, 4, 4), Tile(16, 128, 8, 4)),
    ),
    (GpuArch.AMPERE, "groups"): _Tiles(
        (Tile(64, 128, 8, 3), Tile(32, 64, 4, 3), Tile(16, 64, 4, 4)),
        (Tile(128, 128, 8, 3), Tile(64, 64, 4, 3), Tile(16, 32, 2, 4)),
    ),
    (GpuArch.ROCM, "groups"): _Tiles(
        (Tile(64, 128, 8, 2), Tile(32, 64, 4, 2), Tile(16, 64, 4, 2)), (Tile(128, 128, 8, 1), Tile(16, 32, 2, 2))
    ),
}
_FLOAT32_TILES = _Tiles((Tile(32, 64, 4, 2),), ())


def matmul_depth(matrix: Matrix, loop: Loop, dtype: torch.dtype) -> int:
    """How many inputs one step of a matmul sums. It never depends on the row count."""
    if dtype == torch.float32:
        return 32
    if loop == "fp8" and matrix.scale_block < matrix.inputs:
        return math.gcd(matrix.scale_block, 128)  # a step must stay within one scale block
    return 64 if loop == "plain" else 128


@dataclass(frozen=True)
class MatmulShape:
    """All that decides which tile is fastest for a matmul, apart from the GPU and the number of rows."""

    loop: Loop
    dtype: torch.dtype
    out_dtype: torch.dtype
    columns: int  # the matrix's rows: gate and up together
    inputs: int
    count: int  # of the matrices in a stack, or 1
    top_k: int  # the experts that a row takes; 0 if it takes every matrix
    width: int  # of a row of the op's input
    quantization: GroupFormat | int  # for FP8 weights, the scale block
    epilogue: tuple[bool, bool, str | None]  # gated, bias and activation
    may_use_vendor: bool

    @staticmethod
    def of(
        matrix: Matrix, loop: Loop, x: Tensor, out: Tensor, top_k: int = 0, *, may_use_vendor: bool = False
    ) -> "MatmulShape":
        sizes = matrix.rows, matrix.inputs, matrix.count or 1, top_k, x.shape[1]
        epilogue = matrix.gated, matrix.bias is not None, matrix.activation
        quantization = matrix.group_format or matrix.scale_block
        return MatmulShape(loop, x.dtype, out.dtype, *sizes, quantization, epilogue, may_use_vendor)

    def spread(self, rows: int) -> tuple[int, int]:
        """How many matrices a batch of so many rows keeps busy, and how many rows each of them gets on average."""
        if not self.top_k:
            return self.count, rows
        busy = min(rows * self.top_k, self.count)
        return busy, ceil_div(rows * self.top_k, busy)

    @property
    def _first_bucket_rows(self) -> int:
        """Fewer for experts, since each further row keeps more of them busy."""
        return max(_FIRST_BUCKET_ROWS // power_of_two(self.top_k or 1), 1)

    def bucket_of(self, rows: int) -> int:
        """The index of a row count's bucket. Each bucket takes up to twice the rows of the last."""
        return ((rows - 1) // self._first_bucket_rows).bit_length()

    def bucket_sizes(self, max_rows: int) -> list[int]:
        """The most rows of each bucket, up to `max_rows`."""
        return [min(self._first_bucket_rows << bucket, max_rows) for bucket in range(self.bucket_of(max_rows) + 1)]


@dataclass
class MatmulUse:
    """How a model uses one shape."""

    max_rows: int
    layers: dict[int, tuple[Matrix, ...]]  # by a matrix's id, all matrices of the op: one, or gate_up and down


class TileTable:
    """Chooses each matmul's tile: the tuned one if there is one, and otherwise a default. It never measures."""

    def __init__(self, gpu: GpuInfo) -> None:
        self.gpu = gpu
        self.tuned: dict[MatmulShape, list[Tile]] = {}  # for each bucket. The last serves all larger batches too
        self.uses: dict[MatmulShape, MatmulUse] | None = None  # while this is set, `choose` notes its callers here

    def choose(self, shape: MatmulShape, rows: int, matrices: tuple[Matrix, ...]) -> Tile:
        if self.uses is not None:
            use = self.uses.setdefault(shape, MatmulUse(rows, {}))
            use.max_rows, use.layers[id(matrices[0])] = max(use.max_rows, rows), matrices
        if tuned := self.tuned.get(shape):
            return tuned[min(shape.bucket_of(rows), len(tuned) - 1)]
        return self.default(shape, rows)

    def _tiles(self, shape: MatmulShape) -> _Tiles:
        return _FLOAT32_TILES if shape.dtype == torch.float32 else _TILES[self.gpu.arch, shape.loop]

    def smallest(self, shape: MatmulShape) -> Tile:
        return self._tiles(shape).defaults[-1]

    def default(self, shape: MatmulShape, rows: int) -> Tile:
        """The largest default tile that is not mostly padding and still gives most SMs some work."""
        if shape.may_use_vendor:
            return VENDOR
        (matrices, rows), (*larger, smallest) = shape.spread(rows), self._tiles(shape).defaults
        for tile in larger:
            programs = matrices * ceil_div(rows, tile.rows) * ceil_div(shape.columns, tile.columns)
            if tile.rows <= max(power_of_two(rows), smallest.rows) and 4 * programs >= 3 * self.gpu.num_sms:
                return tile
        return smallest

    def candidates(self, shape: MatmulShape, rows: int) -> list[Tile]:
        """The tiles that are worth timing for so many rows, with the default first."""
        tiles, own_rows = self._tiles(shape), power_of_two(shape.spread(rows)[1])
        least, most = min(own_rows // 4, 64), max(own_rows, self.smallest(shape).rows)
        fitting = (tile for tile in (*tiles.defaults, *tiles.others) if least <= tile.rows <= most)
        return list(dict.fromkeys((self.default(shape, rows), *fitting)))
