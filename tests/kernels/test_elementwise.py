"""The in-place row ops, clamped SwiGLU and the experts' biases, on the CPU and in Triton, against the reference."""

import pytest
import torch

from shoal.kernels.checks.tools import assert_close, assert_equal, check_batch_invariance, integers, noise, weights
from shoal.kernels.reference import ReferenceOps
from shoal.kernels.types import SWIGLU_LIMIT
from tests.kernels.gpu_backend import each_dtype, triton_ops

ROWS, WIDTH, OWN = 9, 1100, slice(7, 1087)  # the op is given only its own columns


def check_row_ops(ops):
    reference, dtype = ReferenceOps(ops.device, ops.dtype), ops.activation_dtype
    x, addend = (noise(ops, ROWS, WIDTH, seed=seed, dtype=dtype) for seed in (0, 1))
    weight, factors = noise(ops, 36, seed=2), noise(ops, 5, seed=3)
    indices = integers(ops, [row * 3 % 5 for row in range(ROWS)])
    logits = 20 * noise(ops, ROWS, WIDTH, seed=4)
    logits[0, :3] = torch.tensor([1e30, -1e30, 0])
    cases = {
        "group_rms_norm": (x, lambda backend, y, rows: backend.group_rms_norm(y[:, OWN], weight, 0.01)),
        "scale": (x, lambda backend, y, rows: backend.scale(y[:, OWN], factors, indices[rows])),
        "scale by one factor": (logits[1:], lambda backend, y, rows: backend.scale(y, factors)),
        "add": (x, lambda backend, y, rows: backend.add(y, addend[rows])),
        "soft_cap": (logits, lambda backend, y, rows: backend.soft_cap(y, 30)),
    }
    for name, (before, op) in cases.items():

        def run(rows, backend=ops, before=before, op=op):
            op(backend, result := before[rows].clone(), rows)
            return result

        together = run(slice(None))
        assert not torch.equal(together, before)
        assert_close(name, together, run(slice(None), reference), before.dtype)
        check_batch_invariance(ops, name, run, together)
        if name in ("group_rms_norm", "scale"):
            together[:, OWN] = before[:, OWN]
            assert_equal(f"the columns beside those of {name}", together, before)


def check_clamped_experts_with_biases(ops):
    count, size, hidden_size = 3, 24, 40
    x = 2 * noise(ops, ROWS, hidden_size, seed=0, dtype=ops.dtype)
    ids = integers(ops, [sorted([row % count, (row + 1) % count]) for row in range(ROWS)])
    topk_weights = noise(ops, ROWS, 2, seed=1).sigmoid()
    gate_up_biases = SWIGLU_LIMIT * noise(ops, count, 2 * size, seed=2)
    assert gate_up_biases[:, :size].max() > SWIGLU_LIMIT and gate_up_biases[:, size:].min() < -SWIGLU_LIMIT

    def run(backend):
        clamped = {"gated": True, "activation": "clamped_swiglu"}
        gate_up = backend.allocate_matrix(2 * size, hidden_size, bias=True, count=count, **clamped)
        down = backend.allocate_matrix(hidden_size, size, bias=True, count=count)
        for index in range(count):
            for stack, bias in ((gate_up, gate_up_biases[index]), (down, 5 * noise(ops, hidden_size, seed=index))):
                backend.load_matrix(stack, weights(ops, stack.rows, stack.inputs, seed=index), index=index)
                backend.load_bias(stack, bias, index=index)
        inputs = x.to(backend.activation_dtype)
        backend.experts(inputs, ids, topk_weights, gate_up, down, out := torch.empty_like(inputs), add=False)
        return out

    assert_close("experts", run(ops), run(ReferenceOps(ops.device, ops.dtype)), ops.dtype)


@pytest.mark.parametrize("check", [check_row_ops, check_clamped_experts_with_biases])
def test_on_the_cpu(ops, check):
    check(ops)


@each_dtype
@pytest.mark.parametrize("check", [check_row_ops, check_clamped_experts_with_biases])
def test_in_triton(dtype, check):
    check(triton_ops(dtype))
