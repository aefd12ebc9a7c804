"""The CPU kernels for quantised weights, on every build of the C core."""

import math
from dataclasses import replace

import pytest
import torch

from shoal.kernels.checks.groups import KINDS, group_weight
from shoal.kernels.checks.tools import assert_close, check_batch_invariance, nans, noise, weights
from shoal.kernels.ops import Fp8Weight
from shoal.kernels.reference import ReferenceOps

REFERENCE = ReferenceOps(torch.device("cpu"), torch.float32)


def multiply(ops, x, matrix):
    out = nans(ops, len(x), matrix.outputs, dtype=x.dtype)
    (ops.gated_linear if matrix.gated else ops.linear)(x, matrix, out)
    return out


def precision(ops):
    """Inputs are rounded to 16-bit integers, which is finer than float16."""
    return torch.float16 if ops.activation_dtype == torch.float32 else ops.activation_dtype


@pytest.mark.parametrize("kind", KINDS)
def test_group_quantised_linear(make_ops, kind):
    ops = make_ops(torch.bfloat16, 3)
    # More rows than one task takes; a short last group and span; then every height of tile.
    for rows, outputs, inputs, gated in [(101, 38, 328, False), *((n, 6, 8 * n, n % 2 == 0) for n in range(1, 7))]:
        weight, bias = group_weight(kind, outputs, inputs), noise(ops, outputs, seed=1).bfloat16()
        x, matrix = noise(ops, rows, inputs, seed=2, dtype=ops.activation_dtype), ops.pack(weight, bias, gated=gated)
        assert matrix.data.dtype == torch.uint8
        assert torch.equal(ops.read_matrix(matrix, torch.arange(outputs))[0], weight.dequantize())
        out = multiply(ops, x, matrix)
        expected = multiply(REFERENCE, x.float(), REFERENCE.pack(weight, bias, gated=gated))
        assert_close(kind, out, expected, precision(ops))
        if rows > 100:
            check_batch_invariance(ops, kind, lambda part, x=x, matrix=matrix: multiply(ops, x[part], matrix), out)


@pytest.mark.parametrize("kind", KINDS)
def test_group_quantised_experts(make_ops, kind):
    ops, rows, width, size = make_ops(torch.bfloat16, 3), 19, 96, 72
    gate_up, down = (
        [group_weight(kind, *shape, seed=seed) for seed in range(5)] for shape in ((2 * size, width), (width, size))
    )
    biases = [noise(ops, 5, outputs, seed=outputs).bfloat16() for outputs in (2 * size, width)]
    ids = noise(ops, rows, 5, seed=1).topk(2).indices.sort().values.int()
    x, shares = noise(ops, rows, width, seed=2, dtype=ops.activation_dtype), noise(ops, rows, 2, seed=3)

    def run(ops, x, part=slice(None)):
        stacks, out = (ops.stack(gate_up, biases[0], gated=True), ops.stack(down, biases[1])), torch.empty_like(x[part])
        ops.experts(x[part], ids[part], shares[part], *stacks, out, add=False)
        return out

    assert_close(kind, run(ops, x), run(REFERENCE, x.float()), precision(ops))
    check_batch_invariance(ops, kind, lambda part: run(ops, x, part), run(ops, x))


def test_integer_sums_do_not_overflow(make_ops):
    ops, weight = make_ops(torch.float32, 1), group_weight("int8-by-row", 4, 4096)
    weight = replace(weight, codes=torch.full_like(weight.codes, 255))
    x = torch.tensor([[3.0], [-1e-20], [0.0]]).expand(3, 4096).contiguous()
    torch.testing.assert_close(multiply(ops, x, ops.pack(weight)), x @ weight.dequantize().T, rtol=1e-4, atol=0)


@pytest.mark.parametrize("kind", ["w4a16", "act-order"])
def test_an_input_that_is_not_finite_spoils_its_own_row_only(make_ops, kind):
    ops = make_ops(torch.float32, 1)
    x = noise(ops, 3, 64, seed=0)
    x[0, 5], x[1, 40] = math.nan, math.inf
    assert multiply(ops, x, ops.pack(group_weight(kind, 8, 64))).isfinite().sum(1).tolist() == [0, 0, 8]


def test_fp8_weights_give_the_bits_of_their_dequantised_form(make_ops, dtype):
    ops = make_ops(dtype, 3)
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    scales = 1 + torch.arange(256)[:, None] / 256  # many products are ties
    every_code = Fp8Weight(codes[~codes.float().isnan()].expand(256, -1), scales, 254)
    cases = [(every_code, torch.eye(254))]
    for inputs, block in ((600, 48), (275, 275)):  # several chunks, which cut blocks; and an odd number of inputs
        cases += [(weights(ops, 38, inputs, 0, block), noise(ops, n, inputs, seed=1)) for n in (1, 2, 3, 5, 14)]
    for weight, x in cases:
        bias, x = noise(ops, weight.shape[0], seed=2), x.to(ops.activation_dtype)
        kept, dequantized = ops.pack(weight, bias), ops.pack(weight.dequantize(), bias)
        assert kept.data.dtype == torch.uint8
        assert torch.equal(multiply(ops, x, kept), multiply(ops, x, dequantized))


def test_an_fp8_weight_that_is_nan_stays_so(make_ops):
    ops = make_ops(torch.float32, 1)
    weight = weights(ops, 4, 32, 0, 16)
    weight.values[2, 7] = math.nan
    assert multiply(ops, torch.ones(1, 32), ops.pack(weight)).isnan().tolist() == [[False, False, True, False]]
