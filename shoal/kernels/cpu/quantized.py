"""The arguments that the C core takes for quantised weights."""

import torch
from torch import Tensor

from shoal.kernels.cpu.core import Argument
from shoal.kernels.cpu.launcher import TYPES, row_bytes
from shoal.kernels.cpu.memory import ALIGNMENT
from shoal.kernels.ops import Matrix

_CODES = (None, "e4m3", "int4", "int8", "e2m1")  # `Codes` in matrix.h
_SCALE_TYPES = TYPES | {torch.float8_e4m3fn: 3, torch.uint8: 4}
_MAX_SPAN, _SPAN_HEADER_BYTES, _STEP = 128, 20, 8  # as in spans.h


def quantization_fields(matrix: Matrix) -> tuple[Argument, ...]:
    """The last fields of `Linear` in matrix.h."""
    tensors = (matrix.scales, matrix.zeros, matrix.row_scales)
    if (groups := matrix.group_format) is not None:
        types = (_CODES.index(groups.code_type), _SCALE_TYPES[groups.scale_dtype])
        return (*types, groups.num_groups, groups.group_size, *tensors)
    if block := matrix.scale_block:
        return (_CODES.index("e4m3"), TYPES[torch.float32], -(-matrix.inputs // block), block, *tensors)
    return (0, 0, 0, 0, *tensors)


def span_bytes(matrix: Matrix) -> int:
    """The room that one row of the matrix's inputs needs as spans. It is 0 unless the matrix is group-quantised."""
    if (groups := matrix.group_format) is None:
        return 0
    count = groups.num_groups * -(-groups.group_size // _MAX_SPAN)
    shared = count * _STEP if groups.has_group_ids else 0  # a step that two spans share is in both
    size = (count + 1) * _SPAN_HEADER_BYTES + 2 * (matrix.inputs + shared)
    return size + -size % ALIGNMENT


def span_rows(buffer: Tensor, rows: int, matrix: Matrix) -> Tensor:
    """The start of a byte buffer, as rows of spans."""
    return buffer[: rows * span_bytes(matrix)].view(rows, span_bytes(matrix))


def quantize_fields(x: Tensor, matrix: Matrix, spans: Tensor) -> tuple[Argument, ...]:
    """The fields of `QuantizeInputs` in spans.h."""
    groups = matrix.group_format
    assert groups is not None
    sizes = (len(spans), matrix.inputs, groups.group_size, row_bytes(x), row_bytes(spans))
    return (x, matrix.input_order, matrix.group_ids, spans, TYPES[x.dtype], groups.bits, *sizes)
