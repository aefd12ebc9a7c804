"""Checks of loading new weights into a matrix in place."""

from itertools import pairwise

from torch import Tensor

from shoal.kernels.checks.tools import assert_equal, nans, noise, weights
from shoal.kernels.grouped import GroupWeight
from shoal.kernels.ops import Fp8Weight, Matrix, Ops
from shoal.kernels.types import AnyWeight


def _rows(weight: AnyWeight, part: slice) -> AnyWeight:
    if isinstance(weight, Fp8Weight):
        return Fp8Weight(weight.values[part], weight.scales[part], weight.scale_block)
    return weight.select_rows(part) if isinstance(weight, GroupWeight) else weight[part]


def _uneven_parts(rows: int) -> list[slice]:
    """Runs of rows that cover a matrix, last first. They start and end inside panels, and one spans gate and up."""
    edges = sorted({0, 1, 3, rows // 2 - 1, rows // 2 + 2, rows})
    return [slice(*pair) for pair in pairwise(edges)][::-1]


def check_load_matrix(ops: Ops, outputs: int, inputs: int, gated: bool, fp8_block: int = 0, kind: str = "") -> None:
    """A captured matmul, whose weights are then replaced part by part, has the bits of a newly packed matrix."""
    rows = outputs << gated
    (old, old_bias), (new, new_bias) = (
        (weights(ops, rows, inputs, seed, fp8_block, kind), noise(ops, rows, seed=seed + 2)) for seed in (1, 4)
    )
    x = noise(ops, 2, inputs, seed=0, dtype=ops.activation_dtype)
    out, expected = (nans(ops, 2, outputs, dtype=x.dtype) for _ in range(2))
    linear = ops.gated_linear if gated else ops.linear

    matrix = ops.pack(old, old_bias, gated=gated)
    replay = ops.capture(lambda: linear(x, matrix, out))
    for part in _uneven_parts(rows):
        ops.load_matrix(matrix, _rows(new, part), first_row=part.start)
        ops.load_bias(matrix, new_bias[part], first_row=part.start)
    replay()
    linear(x, ops.pack(new, new_bias, gated=gated), expected)
    assert_equal("matmul with reloaded weights", out, expected)


def check_load_stack(ops: Ops, outputs: int, inputs: int, fp8_block: int = 0) -> None:
    """Replacing the middle matrix of a stack changes that one alone."""
    first, old, last, new = (weights(ops, outputs, inputs, 2 * seed, fp8_block) for seed in range(4))
    x = noise(ops, 2, 3 * inputs, seed=9, dtype=ops.activation_dtype)

    def run(stack: Matrix) -> Tensor:
        out = nans(ops, 2, 3 * outputs, dtype=x.dtype)
        ops.head_linear(x, stack, out)
        return out

    stack = ops.stack([first, old, last])
    for part in _uneven_parts(outputs):
        ops.load_matrix(stack, _rows(new, part), first_row=part.start, index=1)
    assert_equal("stack with a reloaded matrix", run(stack), run(ops.stack([first, new, last])))
