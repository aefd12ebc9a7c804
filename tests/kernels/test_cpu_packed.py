"""A step of a few rows reads the packed copy of bfloat16 weights, and gets the bits that the plain weights give."""

import math

import pytest
import torch

from shoal.kernels import checks
from shoal.kernels.checks.lora import mixed_batch, random_lora
from shoal.kernels.checks.tools import nans, noise


@pytest.fixture
def ops(make_ops, threads):
    ops = make_ops(torch.bfloat16, threads)
    ops.packs_weights = True
    return ops


def multiply(ops, x, matrix):
    out = nans(ops, len(x), matrix.outputs, dtype=ops.activation_dtype)
    (ops.gated_linear if matrix.gated else ops.linear)(x.to(ops.activation_dtype), matrix, out)
    return out


def from_the_plain_weights(ops, x, matrix):
    """Multiply the rows in a step that is too large for the copy."""
    return multiply(ops, x.repeat(4, 1), matrix)[: len(x)]


def from_the_copy_alone(ops, x, matrix):
    """Multiply the rows while the plain weights are NaN."""
    plain = matrix.data.clone()
    matrix.data.fill_(math.nan)
    out = multiply(ops, x, matrix)
    matrix.data.copy_(plain)
    return out


@pytest.mark.parametrize("rows", [1, 2, 3])
@pytest.mark.parametrize("gated", [False, True])
def test_a_few_rows_read_only_the_copy(ops, gated, rows):
    for panels in (1, 2, 6, 9, 100):  # every number of streams, and a last task that lacks some
        weight = noise(ops, panels * ops.panel, 132, seed=panels, dtype=ops.dtype)
        weight[0, :2], weight[1, 1], weight[-1, -1], weight[5, 77] = 0, -1e-30, 1e-9, -300  # exceptions
        matrix, x = ops.pack(weight, weight[:, 9], gated=gated), noise(ops, rows, 132, seed=0)
        assert torch.equal(from_the_copy_alone(ops, x, matrix), from_the_plain_weights(ops, x, matrix)), panels


def test_an_exception_is_restored_wherever_it_lies(ops):
    """Panel i has an exception at the ith of its first weights, and one-hot rows read the weights back."""
    count = 4 * ops.panel
    weight = (1 + noise(ops, count, ops.panel, 4, seed=0).abs()).to(ops.dtype)
    weight.view(count, count).diagonal().copy_(torch.tensor([0, 1e-36, -1e-12]).repeat(count)[:count])
    matrix = ops.pack(weight := weight.flatten(0, 1))
    for x, column in zip(torch.eye(4), weight.T, strict=True):
        assert torch.equal(from_the_copy_alone(ops, x[None], matrix)[0].float(), column.float())


@pytest.mark.parametrize("scale", [1e-36, 1e-3, 1e30])
def test_weights_of_any_size_are_packed(ops, scale):
    matrix, x = ops.pack(scale * noise(ops, ops.panel, 64, seed=1)), noise(ops, 2, 64, seed=0)
    assert torch.equal(from_the_copy_alone(ops, x, matrix), from_the_plain_weights(ops, x, matrix))


@pytest.mark.parametrize(("kind", "rows"), [("sparse", 1), ("infinite", 1), ("nan", 1), ("sparse", 2), ("sparse", 3)])
def test_a_panel_with_too_many_exceptions_is_read_from_the_plain_weights(ops, kind, rows):
    weight, x = noise(ops, 2 * ops.panel, 64, seed=1), noise(ops, rows, 64, seed=0)
    weight[: ops.panel // 2, ::2] = {"sparse": 0, "infinite": math.inf, "nan": math.nan}[kind]
    matrix = ops.pack(weight)
    expected = from_the_plain_weights(ops, x, matrix)
    torch.testing.assert_close(multiply(ops, x, matrix), expected, rtol=0, atol=0, equal_nan=True)
    assert from_the_copy_alone(ops, x, matrix)[0, : ops.panel].isnan().all()


@pytest.mark.parametrize("gated", [False, True])
def test_the_copy_follows_weights_that_load_in_parts(ops, gated):
    rows, x = 6 * ops.panel, noise(ops, 2, 32, seed=0)
    matrix = ops.pack(noise(ops, rows, 32, seed=1), gated=gated)
    for first, end in ((ops.panel - 1, ops.panel + 1), (3, rows - 5), (rows - 1, rows)):
        ops.load_matrix(matrix, 50 * noise(ops, end - first, 32, seed=first), first_row=first)
        assert torch.equal(from_the_copy_alone(ops, x, matrix), from_the_plain_weights(ops, x, matrix))


def test_rows_with_adapters_read_the_copy(ops):
    matrix, x = ops.pack(noise(ops, 2 * ops.panel, 32, seed=1)), noise(ops, 6, 32, seed=0).to(ops.activation_dtype)
    lora, _ = random_lora(ops, matrix, [matrix.rows], [4, 8])
    expected, out = nans(ops, 6, matrix.rows, dtype=x.dtype), nans(ops, 6, matrix.rows, dtype=x.dtype)
    ops.lora_linear(x, matrix, lora, mixed_batch(ops, lora, 6, slice(None)), expected)
    assert not torch.equal(expected, multiply(ops, x, matrix))
    matrix.data.fill_(math.nan)
    for count in (1, 2, 3):
        for rows in (slice(index, index + count) for index in range(0, 6, count)):
            ops.lora_linear(x[rows], matrix, lora, mixed_batch(ops, lora, 6, rows), out[rows])
        assert torch.equal(out, expected)
        out.fill_(math.nan)


def test_the_checks_of_linear_layers_pass_with_packed_weights(ops):
    checks.check_linear(ops, rows=5, outputs=1100, inputs=76, biased=True)  # the last panel is padded
    checks.check_linear(ops, rows=5, outputs=37, inputs=26, biased=False)  # these inputs are not whole groups
