"""The part of a backend that allocates weight matrices, writes them in place, and reads them back."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.kernels.grouped import GROUP_ALIGNMENT, INPUT_ALIGNMENT, GroupFormat, GroupWeight
from shoal.kernels.types import RANK_STEP, Activation, AnyWeight, Fp8Weight, Lora, Matrix


def _one_of(matrix: Matrix, index: int | None) -> Matrix:
    """A view of one matrix of a stack; or the matrix itself, if it is no stack and `index` is None."""
    if index not in ((None,) if matrix.count is None else range(matrix.count)):
        raise ValueError(f"index {index} does not fit a matrix that was allocated with count={matrix.count}")
    if index is None:
        return matrix
    views: dict[str, Any] = {name: tensor[index] for name, tensor in matrix.tensors.items()}
    return replace(matrix, count=None, **views)


class MatrixStorage:
    """Base class of `Ops`: a backend's memory for weights, and their layout in it."""

    device: torch.device
    dtype: torch.dtype
    keeps_fp8 = False  # FP8 weights stay 8-bit in memory, and are not dequantised as they load
    keeps_groups = False  # likewise, group-quantised weights keep their size

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Allocate something large and long-lived. The KV pool must come from here: kernels may read past its end."""
        return torch.empty(tuple(shape), dtype=dtype, device=self.device)

    def on_host(self) -> Self:
        """A copy of this backend that lays weights out in the same way, but in host memory. It only loads weights."""
        host = copy(self)
        host.device = torch.device("cpu")
        return host

    def allocate_matrix(
        self,
        rows: int,
        inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
        activation: Activation | None = None,
        fp8_block: int | None = None,
        group_format: GroupFormat | None = None,
        count: int | None = None,
        lookup_only: bool = False,
    ) -> Matrix:
        """Memory for [rows, inputs] weights, which `load_matrix` and `load_bias` fill.

        A gated matrix has the gate's rows above the up projection's, and its activation is silu unless one is given.
        `fp8_block` says that the weights will be `Fp8Weight`s with that block, which matters only if `keeps_fp8`.
        `group_format` says that they will be `GroupWeight`s of that format, which matters only if `keeps_groups`.
        `count` makes a stack of that many matrices: one for each expert, or for each head.
        `lookup_only` says that only `embed` will read it, so that it needs no packed copy.
        """
        stack = () if count is None else (count,)
        block = (fp8_block or 0) if self.keeps_fp8 else 0
        groups = group_format if self.keeps_groups else None
        outputs = rows // 2 if gated else rows
        width = inputs if groups is None else inputs * groups.bits // 8
        matrix = Matrix(
            self._allocate_weight(stack, outputs, width, gated, torch.uint8 if block or groups else self.dtype),
            self._allocate_bias(stack, outputs, gated) if bias else None,
            outputs,
            inputs,
            activation or ("silu" if gated else None),
            self._allocate_scales(stack, outputs, -(-inputs // block), gated, torch.float32) if block else None,
            block,
            gated,
            count,
        )
        return matrix if groups is None else self._with_groups(matrix, stack, groups)

    def _with_groups(self, matrix: Matrix, stack: tuple[int, ...], groups: GroupFormat) -> Matrix:
        if matrix.inputs % INPUT_ALIGNMENT or (groups.num_groups > 1 and groups.group_size % GROUP_ALIGNMENT):
            raise ValueError(f"the kernels cannot take {matrix.inputs} inputs in groups of {groups.group_size}")

        def per_row(depth: int, dtype: torch.dtype) -> Tensor:
            return self._allocate_scales(stack, matrix.outputs, depth, matrix.gated, dtype)

        def per_input() -> Tensor | None:
            return self.empty((*stack, matrix.inputs), torch.int32) if groups.has_group_ids else None

        return replace(
            matrix,
            group_format=groups,
            scales=per_row(groups.num_groups, torch.uint8 if groups.scale_dtype.itemsize == 1 else groups.scale_dtype),
            zeros=per_row(groups.num_groups, torch.uint8) if groups.has_zeros else None,
            row_scales=per_row(1, torch.float32) if groups.has_row_scales else None,
            input_order=per_input(),
            group_ids=per_input(),
        )

    def load_matrix(self, matrix: Matrix, weight: AnyWeight, *, first_row: int = 0, index: int | None = None) -> None:
        """Copy [n, inputs] weights, of any float type and device, to the matrix's rows from `first_row` on.

        No address changes, so captured steps compute with the new weights. `index` picks the matrix of a stack.
        All rows of a matrix must be given the same group ids.
        """
        shape = weight.shape
        if len(shape) != 2 or shape[1] != matrix.inputs or not 0 <= first_row <= matrix.rows - shape[0]:
            raise ValueError(
                f"{list(shape)} weights do not fit a [{matrix.rows}, {matrix.inputs}] matrix from row {first_row}"
            )
        own = _one_of(matrix, index)
        if own.scales is None:
            self._write_weight(own, own.data, weight if isinstance(weight, Tensor) else weight.dequantize(), first_row)
        elif own.group_format is not None:
            if not isinstance(weight, GroupWeight) or weight.format != own.group_format:
                raise ValueError(f"this matrix takes only weights of {own.group_format}")
            self._write_groups(own, weight, first_row)
        elif isinstance(weight, Fp8Weight) and weight.scale_block == own.scale_block:
            self._write_weight(own, own.data, weight.values.view(torch.uint8), first_row)
            self._write_scales(own, own.scales, weight.scales, first_row)
        else:
            raise ValueError(f"this matrix takes only FP8 weights with one scale for every {matrix.scale_block} inputs")

    def _write_groups(self, matrix: Matrix, weight: GroupWeight, first_row: int) -> None:
        if weight.group_ids is not None:
            assert matrix.input_order is not None and matrix.group_ids is not None
            group_ids, order = weight.group_ids.sort(stable=True)
            matrix.input_order.copy_(order), matrix.group_ids.copy_(group_ids)
            weight = weight.select_inputs(order)
        self._write_weight(matrix, matrix.data, weight.codes, first_row)
        for name in ("scales", "zeros", "row_scales"):
            if (destination := getattr(matrix, name)) is not None:
                values = getattr(weight, name).view(destination.dtype)
                self._write_scales(matrix, destination, values.reshape(len(values), -1), first_row)

    def load_bias(self, matrix: Matrix, bias: Tensor, *, first_row: int = 0, index: int | None = None) -> None:
        """Copy an [n] bias, of any float type and device, to the matrix's rows from `first_row` on."""
        if matrix.bias is None:
            raise ValueError("this matrix was allocated without a bias")
        if bias.ndim != 1 or not 0 <= first_row <= matrix.rows - len(bias):
            raise ValueError(f"a {list(bias.shape)} bias does not fit {matrix.rows} rows from row {first_row}")
        self._write_bias(matrix, matrix.bias if index is None else matrix.bias[index], bias.to(self.dtype), first_row)

    def read_matrix(self, matrix: Matrix, rows: Tensor, index: int | None = None) -> tuple[Tensor, Tensor | None]:
        """The [len(rows), inputs] weights of those rows, and their bias, whatever the layout.

        FP8 weights are rounded to the backend's dtype, as the kernels round them. Group-quantised ones are float32.
        """
        own = _one_of(matrix, index)
        weight = self._read_weight(own, rows)
        scales, zeros, row_scales = (
            None if x is None else self._read_scales(own, x, rows) for x in (own.scales, own.zeros, own.row_scales)
        )
        if scales is not None and (groups := own.group_format) is not None:
            codes, scales = weight[:, : own.inputs * groups.bits // 8], scales.view(groups.scale_dtype)
            row_scales = None if row_scales is None else row_scales[:, 0]
            held = GroupWeight(groups.code_type, codes, scales, groups.group_size, zeros, row_scales, own.group_ids)
            weight = held.dequantize() if own.input_order is None else held.dequantize()[:, own.input_order.argsort()]
        elif scales is not None:
            values, block = weight.view(torch.float8_e4m3fn)[:, : own.inputs], min(own.scale_block, own.inputs)
            weight = Fp8Weight(values, scales, block).dequantize().to(self.dtype)
        return weight[:, : own.inputs], None if own.bias is None else self._read_bias(own, own.bias, rows)

    def _allocate_like(
        self, weight: AnyWeight, bias: bool, gated: bool, activation: Activation | None, count: int | None
    ) -> Matrix:
        return self.allocate_matrix(
            weight.shape[0],
            weight.shape[1],
            bias=bias,
            gated=gated,
            activation=activation,
            fp8_block=weight.scale_block if isinstance(weight, Fp8Weight) else None,
            group_format=weight.format if isinstance(weight, GroupWeight) else None,
            count=count,
        )

    def pack(
        self,
        weight: AnyWeight,
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        activation: Activation | None = None,
    ) -> Matrix:
        """Allocate a matrix and load all of it."""
        matrix = self._allocate_like(weight, bias is not None, gated, activation, None)
        self.load_matrix(matrix, weight)
        if bias is not None:
            self.load_bias(matrix, bias)
        return matrix

    def stack(
        self,
        weights: Sequence[AnyWeight],
        biases: Sequence[Tensor] | Tensor | None = None,
        *,
        gated: bool = False,
        activation: Activation | None = None,
    ) -> Matrix:
        """Allocate a stack of matrices, all of one shape and quantisation, and load all of it."""
        stack = self._allocate_like(weights[0], biases is not None, gated, activation, len(weights))
        for index, weight in enumerate(weights):
            self.load_matrix(stack, weight, index=index)
            if biases is not None:
                self.load_bias(stack, biases[index], index=index)
        return stack

    def allocate_lora(self, matrix: Matrix, projection_rows: Sequence[int], slots: int, max_rank: int) -> Lora:
        """Empty slots for the adapters of a matrix that joins projections of so many rows each."""
        max_rank += -max_rank % RANK_STEP
        offsets = (max_rank * torch.arange(len(projection_rows))).repeat_interleave(torch.tensor(projection_rows))
        return Lora(
            self.allocate_matrix(len(projection_rows) * max_rank, matrix.inputs, count=slots),
            self.allocate_matrix(matrix.rows, max_rank, gated=matrix.gated, count=slots),
            self.empty((matrix.rows,), torch.int32).copy_(offsets),
            self.empty((slots,), torch.int32).zero_(),
        )

    def load_lora(self, lora: Lora, slot: int, weights: tuple[Tensor, Tensor] | None) -> None:
        """Put an adapter in a slot: A [projections, rank, inputs] and B [the matrix's rows, rank]. None empties it.

        No address changes, so captured steps compute with the new adapter.
        """
        lora.ranks[slot].fill_(0 if weights is None else weights[1].shape[1])
        if weights is not None:
            a, b = weights
            padding = lora.max_rank - b.shape[1]
            self.load_matrix(lora.a, F.pad(a, (0, 0, 0, padding)).flatten(0, 1), index=slot)
            self.load_matrix(lora.b, F.pad(b, (0, padding)), index=slot)

    # The layout is the one that `Matrix` describes, unless a backend overrides the methods below. Those that write
    # and read are given one matrix, never a stack. "Scales" are any `depth` values for each row, zero points included.

    def _allocate_weight(
        self, stack: tuple[int, ...], outputs: int, inputs: int, gated: bool, dtype: torch.dtype
    ) -> Tensor:
        return self.empty((*stack, outputs << gated, inputs), dtype)

    def _allocate_scales(
        self, stack: tuple[int, ...], outputs: int, depth: int, gated: bool, dtype: torch.dtype
    ) -> Tensor:
        return self.empty((*stack, depth, outputs << gated), dtype)

    def _allocate_bias(self, stack: tuple[int, ...], outputs: int, gated: bool) -> Tensor:
        return self.empty((*stack, outputs << gated), self.dtype)

    def _write_weight(self, matrix: Matrix, destination: Tensor, weight: Tensor, first_row: int) -> None:
        destination[first_row : first_row + len(weight)].copy_(weight)

    def _write_scales(self, matrix: Matrix, destination: Tensor, scales: Tensor, first_row: int) -> None:
        destination[:, first_row : first_row + len(scales)].copy_(scales.T)

    def _write_bias(self, matrix: Matrix, destination: Tensor, bias: Tensor, first_row: int) -> None:
        destination[first_row : first_row + len(bias)].copy_(bias)

    def _read_weight(self, matrix: Matrix, rows: Tensor) -> Tensor:
        return matrix.data[rows]

    def _read_scales(self, matrix: Matrix, scales: Tensor, rows: Tensor) -> Tensor:
        return scales[:, rows].T

    def _read_bias(self, matrix: Matrix, bias: Tensor, rows: Tensor) -> Tensor:
        return bias[rows]
