"""The reference ops on another backend's matrices, which are never copied whole."""

import torch
from torch import Tensor

from shoal.kernels.ops import Lora, LoraBatch, Matrix, Ops
from shoal.kernels.reference import ReferenceOps, activate, lora_terms

_CHUNK_VALUES = 1 << 22  # of a matrix, that are held in float64 at once


class ChunkedReference(ReferenceOps):
    """The reference ops, for matrices that `owner` allocated and loaded.

    It reads a matrix in chunks of rows, so that the largest one costs only tens of megabytes. It multiplies in float64,
    which shares no kernel with the backend's own calls to the vendor's library, and never drops to TF32.
    """

    def __init__(self, owner: Ops) -> None:
        super().__init__(owner.device, owner.dtype)
        self._owner = owner
        self.activation_dtype = owner.activation_dtype

    def _read(self, matrix: Matrix, outputs: Tensor, index: int | None = None) -> Matrix:
        """The rows that give those outputs, as a row-major float64 matrix. `index` picks the matrix of a stack."""
        rows = torch.cat((outputs, outputs + matrix.outputs)) if matrix.gated else outputs
        weight, bias = self._owner.read_matrix(matrix, rows, index)
        bias = None if bias is None else bias.double()
        return Matrix(weight.double(), bias, len(weight) >> matrix.gated, matrix.inputs, matrix.activation)

    def _multiply(self, x: Tensor, matrix: Matrix, out: Tensor, index: int | None = None) -> None:
        multiply = super().gated_linear if matrix.gated else super().linear
        x, size = x.double(), max(_CHUNK_VALUES // (matrix.inputs << matrix.gated), 1)
        chunks = torch.arange(matrix.outputs, device=self.device).split(size)
        for outputs, part in zip(chunks, out.split(size, dim=1), strict=True):
            multiply(x, self._read(matrix, outputs, index), part)

    def embed(self, tokens: Tensor, table: Matrix, out: Tensor, scale: float = 1.0) -> None:
        super().embed(torch.arange(len(tokens), device=self.device), self._read(table, tokens.long()), out, scale)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        self._multiply(x, matrix, out)

    def gated_linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        self._multiply(x, matrix, out)

    def lora_linear(self, x: Tensor, matrix: Matrix, lora: Lora, batch: LoraBatch, out: Tensor) -> None:
        x, slots, size = x.double(), batch.row_slots(), max(_CHUNK_VALUES // matrix.inputs, 1)
        chunks = (
            self._owner.read_matrix(matrix, rows) for rows in torch.arange(matrix.rows, device=self.device).split(size)
        )
        sums = torch.cat([x @ weight.double().T + (0 if bias is None else bias) for weight, bias in chunks], dim=1)
        for slot in lora.ranks.nonzero().flatten().tolist():
            a, b = (
                self._owner.read_matrix(stack, torch.arange(stack.rows, device=self.device), slot)[0].double()
                for stack in (lora.a, lora.b)
            )
            sums[slots == slot] += lora_terms(x[slots == slot], a, b, lora.offsets)
        out.copy_(activate(matrix, sums))

    def head_linear(self, x: Tensor, stack: Matrix, out: Tensor) -> None:
        heads = len(stack.data)
        for head, (own, result) in enumerate(zip(x.chunk(heads, dim=1), out.chunk(heads, dim=1), strict=True)):
            self._multiply(own[:, : stack.inputs], stack, result[:, : stack.outputs], head)
            result[:, stack.outputs :] = own[:, stack.inputs :]

    def experts(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        gate_up: Matrix,
        down: Matrix,
        out: Tensor,
        *,
        add: bool,
    ) -> None:
        total = out.float() if add else torch.zeros_like(out, dtype=torch.float32)
        for expert in topk_ids[topk_ids >= 0].unique().tolist():
            rows, ks = (topk_ids == expert).nonzero(as_tuple=True)
            hidden, update = x.new_empty(len(rows), gate_up.outputs), total.new_empty(len(rows), down.outputs)
            self._multiply(x[rows], gate_up, hidden, expert)
            self._multiply(hidden, down, update, expert)
            total[rows] += update * topk_weights[rows, ks, None]
        out.copy_(total)
