"""A second copy of a bfloat16 matrix, packed without loss into 12 bits a weight, for steps of up to three rows.

Such a step is bound by reading the weights. Larger steps are bound by arithmetic, to which unpacking would add, so they
read the plain panels. src/packed.h has the format.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from shoal.kernels.cpu.memory import ALIGNMENT
from shoal.kernels.types import Matrix

_MAX_GROUP_DEPTH = 4  # the inputs that a group covers, in any build
_MAX_INPUTS = 1 << 17  # an exception has 24 bits for a weight's index in its panel
_WEIGHTS_PER_EXCEPTION = 512  # as in packed.h


@dataclass(frozen=True)
class PackedMatrix(Matrix):
    """A matrix with a packed copy. That is one of its `tensors`, so weight updates and sleep include it."""

    packed: Tensor = field(kw_only=True)  # [panels, packed_panel_bytes] uint8


def can_pack(matrix: Matrix) -> bool:
    """Whether the packed GEMV takes this matrix. A stack's matrices have other kernels."""
    fits = matrix.inputs % _MAX_GROUP_DEPTH == 0 and matrix.inputs <= _MAX_INPUTS
    return fits and matrix.data.dtype == torch.bfloat16 and matrix.count is None


def packed_panel_bytes(inputs: int, width: int) -> int:
    """The size of a packed panel: its table, its list of exceptions and its weights."""
    weights = inputs * width
    sizes = (ALIGNMENT, 4 * (weights // _WEIGHTS_PER_EXCEPTION + 1), weights * 3 // 2)
    return sum(size + -size % ALIGNMENT for size in sizes)
