"""Linear layers: which matmul serves each, and how it uses the scratch memory.

    weights           in exact mode              otherwise
    unquantised       Triton                     torch's matmul, or Triton where tuning finds that faster
    FP8               Triton, dequantising       FP8 activations: torch's scaled matmul, or Triton for block scales
    group-quantised   Triton, dequantising       the same, with the inputs split among programs for a few rows

Logits, float32 models, `head_linear`, and FP8 weights on a GPU that cannot multiply them, always take the left column.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from shoal.kernels.gpu.matmul import finish_rows, ordered_matmul
from shoal.kernels.gpu.matmul_inputs import MatmulInputs, input_buffers, prepare_inputs
from shoal.kernels.gpu.matmul_tiles import MIN_FP8_DEPTH, VENDOR, Loop, MatmulShape, TileTable
from shoal.kernels.gpu.scratch import row_chunks
from shoal.kernels.gpu.tiles import GpuInfo, Tile, ceil_div
from shoal.kernels.ops import Matrix

_SCALED_MM_ALIGNMENT = 16  # of both of the matrix's sizes
_MAX_SPLIT_ROWS = 64
_MIN_SPLIT_INPUTS = 512
_MAX_SPLITS = 8
_SPLIT_COLUMNS = 64  # a typical tile's. The split must not depend on the real tile, or tiles would differ in their bits

AddTerms = Callable[[slice, Tensor], None]  # adds to the sums of those rows, in place


class Matmuls:
    """A backend's matmuls: its linear layers, and what `moe.experts` shares with them."""

    def __init__(self, gpu: GpuInfo, dtype: torch.dtype, scratch: Tensor, *, exact: bool) -> None:
        self.gpu = gpu
        self.scratch = scratch
        self.tiles = TileTable(gpu)
        # torch's float32 matmul drops to TF32 at a process-wide switch.
        self._may_round = not exact and dtype != torch.float32
        self.multiplies_in_fp8 = self._may_round and gpu.fp8 is not None
        # Without a bias, torch's CUTLASS kernel for row-wise scales writes bfloat16 even into a float16 tensor.
        self._has_scaled_mm = gpu.has_scaled_mm and dtype == torch.bfloat16

    def loop(self, matrix: Matrix, *, fast: bool = True) -> Loop:
        """The inner loop for this matrix. Without `fast` it is the one of exact mode."""
        if matrix.group_format is not None:
            return "groups"
        block = matrix.scale_block
        fits = block > 0 and (block % MIN_FP8_DEPTH == 0 or block >= matrix.inputs)
        return "fp8" if fast and fits and self.multiplies_in_fp8 else "plain"

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, add_terms: AddTerms | None = None) -> None:
        """`Ops.linear`, `gated_linear` or `head_linear`, whichever takes this matrix.

        `add_terms` gets the sums before their activation. The rows that it leaves alone keep their bits.
        """
        # Only some builds of torch can write float32 logits from 16-bit inputs.
        fast = self._may_round and out.dtype != torch.float32 and matrix.count is None
        loop = self.loop(matrix, fast=fast)
        if loop == "fp8" and self._suits_scaled_mm(matrix):
            tile = VENDOR
        else:
            shape = MatmulShape.of(matrix, loop, x, out, may_use_vendor=fast and matrix.scales is None)
            tile = self.tiles.choose(shape, len(x), (matrix,))
        if tile == VENDOR:
            self._by_torch(x, matrix, loop, out, add_terms)
        else:
            splits = self._splits(len(x), matrix) if fast and loop == "groups" else 1
            self._by_triton(x, matrix, loop, tile, out, splits, add_terms)

    def _suits_scaled_mm(self, matrix: Matrix) -> bool:
        is_aligned = matrix.rows % _SCALED_MM_ALIGNMENT == matrix.inputs % _SCALED_MM_ALIGNMENT == 0
        return self._has_scaled_mm and matrix.scale_block >= matrix.inputs and is_aligned

    def _splits(self, rows: int, matrix: Matrix) -> int:
        """Among how many programs to divide the inputs (split-K), so that each SM has four programs dequantising."""
        wanted = 4 * self.gpu.num_sms // ceil_div(matrix.rows, _SPLIT_COLUMNS) if rows <= _MAX_SPLIT_ROWS else 1
        return max(min(wanted, matrix.inputs // _MIN_SPLIT_INPUTS, _MAX_SPLITS), 1)

    def _by_torch(self, x: Tensor, matrix: Matrix, loop: Loop, out: Tensor, add_terms: AddTerms | None) -> None:
        """torch's matmul, then the activation. The product goes straight to `out` if that has its shape and strides."""
        is_direct = out.stride(0) == matrix.rows and not matrix.gated
        needs = input_buffers(matrix, loop, x.dtype) + [(matrix.rows, x.dtype)] * (not is_direct)
        for rows, buffers in row_chunks(self.scratch, len(x), *needs):
            sums = out[rows] if is_direct else buffers.pop()
            _torch_matmul(prepare_inputs(self.gpu, x[rows], matrix, loop, buffers), matrix, sums)
            if add_terms:
                add_terms(rows, sums)
            if matrix.activation is not None or not is_direct:
                finish_rows(sums, matrix, None, out[rows])

    def _by_triton(
        self, x: Tensor, matrix: Matrix, loop: Loop, tile: Tile, out: Tensor, splits: int, add_terms: AddTerms | None
    ) -> None:
        is_direct = splits == 1 and (add_terms is None or matrix.activation is None)
        needs = input_buffers(matrix, loop, x.dtype) + [(splits * matrix.rows, torch.float32)] * (not is_direct)
        for rows, buffers in row_chunks(self.scratch, len(x), *needs):
            sums = out[rows] if is_direct else buffers.pop()
            inputs = prepare_inputs(self.gpu, x[rows], matrix, loop, buffers)
            ordered_matmul(self.gpu, inputs, matrix if is_direct else _bare(matrix), loop, tile, sums, splits)
            if add_terms:
                add_terms(rows, sums)
            if not is_direct:
                finish_rows(sums, matrix, matrix.bias, out[rows])


def _bare(matrix: Matrix) -> Matrix:
    """The matrix without its bias and activation."""
    return replace(matrix, bias=None, outputs=matrix.rows, activation=None, gated=False)


def _torch_matmul(x: MatmulInputs, matrix: Matrix, out: Tensor) -> None:
    if x.scales is not None:
        assert matrix.scales is not None
        left, right = x.values.view(torch.float8_e4m3fn), matrix.data.view(torch.float8_e4m3fn)
        torch._scaled_mm(left, right.T, x.scales, matrix.scales, matrix.bias, out_dtype=out.dtype, out=out)
    elif matrix.bias is None:
        torch.mm(x.values, matrix.data.T, out=out)
    else:
        torch.addmm(matrix.bias, x.values, matrix.data.T, out=out)
