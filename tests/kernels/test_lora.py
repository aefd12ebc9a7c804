"""`Ops.lora_linear` on every build of the C core, in Triton, and on the reference."""

import pytest
import torch

from shoal.kernels.checks.lora import check_lora_linear, mixed_batch, random_lora
from shoal.kernels.checks.tools import assert_equal, nans, noise, weights
from shoal.kernels.reference import ReferenceOps
from shoal.worker.startup_check import lora as startup_check
from shoal.worker.startup_check.reference import ChunkedReference
from tests.kernels.gpu_backend import DEVICE, each_mode, triton_ops

# (rows, the projections' sizes, inputs, the two adapters' ranks, gated, activation, FP8 block, kind of groups)
UNQUANTIZED = {
    "qkv": (53, [70, 3, 2, 21], 41, [19, 3]),  # one vector spans three projections, and a pair of inputs is cut
    "gated": (9, [44, 44], 32, [4, 16], True),
    "one-projection-gated": (5, [48], 32, [4, 16], True, "clamped_swiglu"),
    "activation": (3, [150], 24, [8, 1], False, "gelu_erf"),
}
QUANTIZED = {
    "fp8": (9, [40, 40], 64, [4, 16], True, None, 32),
    "fp8-by-row": (5, [32, 16], 64, [4, 16], False, None, 64),
    "awq": (9, [40, 40], 64, [4, 16], True, None, 0, "awq"),
    "act-order": (5, [32, 16], 64, [4, 16], False, None, 0, "act-order"),
}
CASES = UNQUANTIZED | QUANTIZED


def test_on_the_cpu(make_ops, dtype):
    ops = make_ops(dtype, 3)
    for case in CASES.values():
        check_lora_linear(ops, *case)


@each_mode
@pytest.mark.parametrize("case", CASES)
def test_in_triton(case, exact):
    rows, *sizes = CASES[case]
    check_lora_linear(triton_ops(exact=exact), min(rows, 34 if exact else 9), *sizes)


def test_in_triton_in_float32():
    check_lora_linear(triton_ops(torch.float32), *CASES["gated"])


@each_mode
def test_in_triton_with_rows_in_several_chunks_of_scratch_memory(exact):
    check_lora_linear(triton_ops(exact=exact, scratch_bytes=1024), *CASES["gated"])


def test_in_triton_with_the_inputs_split_among_programs():
    ops = triton_ops(exact=False)
    assert ops.matmuls._splits(5, ops.pack(weights(ops, 32, 1024, 0, kind="awq"))) == 2
    check_lora_linear(ops, 5, [16, 16], 1024, [4, 16], True, None, 0, "awq")


@pytest.mark.parametrize("fp8_block", [0, 32])
def test_the_fast_triton_kernels_pass_the_startup_check(fp8_block):
    ops = triton_ops(exact=False)
    matrix, x = ops.pack(weights(ops, 64, 64, 0, fp8_block), gated=True), nans(ops, 1, 64, dtype=ops.dtype)
    lora = ops.allocate_lora(matrix, [32, 32], 8, 16)
    startup_check.check_lora_linear(ops, ChunkedReference(ops), x, matrix, lora, None, x[:, :32])


def test_on_the_reference():
    for case in UNQUANTIZED.values():
        check_lora_linear(ReferenceOps(DEVICE, torch.float32), *case)


def test_a_recorded_step_reads_the_slots_of_its_replay(make_ops):
    ops = make_ops(torch.float32, 2)
    matrix, x = ops.pack(weights(ops, 40, 32, 0)), noise(ops, 6, 32, seed=1)
    lora, adapters = random_lora(ops, matrix, [24, 16], [4, 8])
    batch, replayed, eager = mixed_batch(ops, lora, 6, slice(None)), nans(ops, 6, 40), nans(ops, 6, 40)
    replay = ops.capture(lambda: ops.lora_linear(x, matrix, lora, batch, replayed))
    replay()
    before = replayed.clone()
    ops.load_lora(lora, 0, adapters[1])
    batch.request_slots[0] = 1
    replay()
    ops.lora_linear(x, matrix, lora, batch, eager)
    assert_equal("the replay", replayed, eager)
    assert (replayed != before).any(1).tolist() == [False, True, True, False, False, False]
