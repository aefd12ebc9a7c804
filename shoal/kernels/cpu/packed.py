"""A second copy of a bfloat16 matrix, packed without loss into 12 bits a weight, for steps of one row.

Such a step is bound by reading the weights. Larger steps are bound by arithmetic, to which unpacking would add, so they
read the plain panels. src/packed_gemv.h has the format.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from shoal.kernels.cpu.memory import ALIGNMENT
from shoal.kernels.types import Matrix

_MAX_GROUP_DEPTH = 4  # the inputs that a group covers, in any build


@dataclass(frozen=True)
class PackedMatrix(Matrix):
    """A matrix with a packed copy. That is one of its `tensors`, so weight updates and sleep include it."""

    packed: Tensor = field(kw_only=True)  # [panels, packed_panel_bytes] uint8


def can_pack(matrix: Matrix) -> bool:
    """Whether the packed GEMV takes this matrix. A stack's matrices have other kernels."""
    return matrix.data.dtype == torch.bfloat16 and matrix.count is None and matrix.inputs % _MAX_GROUP_DEPTH == 0


def packed_panel_bytes(inputs: int, width: int) -> int:
    """The size of a packed panel: a table, a flag for each pair of inputs at most, and the weights."""
    flags, weights = -(-inputs // (2 * 8)), inputs * width * 3 // 2
    return sum(size + -size % ALIGNMENT for size in (ALIGNMENT, flags, weights))
