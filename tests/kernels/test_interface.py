"""What every backend promises of attention plans, and of loading weights in place."""

from dataclasses import replace

import pytest
import torch

from shoal.kernels import checks
from shoal.kernels.checks import AttentionCase, AttentionLayer
from shoal.kernels.cpu import CpuOps, available_cores
from shoal.kernels.ops import SEGMENT
from shoal.kernels.reference import ReferenceOps
from shoal.kernels.select import select_ops
from tests.kernels.gpu_backend import DEVICE, triton_ops
from tests.kernels.layer_cases import LATENT, WINDOWED

FULL = AttentionCase(16, 2, 1)
CROSS = AttentionCase(16, 1, 1, rotary_dim=0, cross=True)


@pytest.fixture(params=["reference", "cpu", "triton"])
def backend(request):
    if request.param == "cpu":
        return CpuOps(available_cores()[0], torch.float16, 2)
    return triton_ops() if request.param == "triton" else ReferenceOps(DEVICE, torch.float16)


def test_the_plans_of_several_cache_groups_are_in_use_together(backend):
    # The first sequence has one split in a window and two otherwise, so no group could use another's splits.
    checks.check_plans(backend, [replace(WINDOWED, sinks=0), FULL], [(SEGMENT + 20, 1), (3, 1)])


@pytest.mark.slow
def test_plans_for_cross_attention_and_latents_in_a_mixed_step(backend):
    checks.check_plans(backend, [FULL, CROSS, LATENT], [(9, 1), (3, 4)])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda cache: replace(cache, window=4), "window"),
        (lambda cache: replace(cache, block_table=cache.block_table.clone()), "block_table_address"),
        (lambda cache: replace(cache, lengths=cache.block_table[:, 0]), "lengths_address"),
    ],
    ids=["window", "block-table", "lengths"],
)
def test_the_plan_of_another_cache_group_is_refused(backend, change, named):
    layer = AttentionLayer(backend, FULL, [1])
    qkv, batch = layer.store([(0, 0, 1)])
    with pytest.raises(ValueError, match=f"made for a layer with another {named}$"):
        layer.attend(layer.plan(batch, layer.kv_cache), qkv, change(layer.kv_cache), qkv[:, :32].clone())


def test_a_plan_for_another_number_of_heads_is_refused(backend):
    layer = AttentionLayer(backend, LATENT, [1])
    queries, batch = layer.store([(0, 0, 1)])
    plan = backend.attention_backend.plan(batch, layer.kv_cache, num_heads=1, value_dim=layer.value_dim)
    with pytest.raises(ValueError, match="another num_heads"):
        layer.attend(plan, queries, layer.kv_cache, queries[:, : layer.out_width].clone())


@pytest.mark.parametrize("fp8_block", [0, 16], ids=["16-bit", "fp8"])
def test_new_weights_load_in_place(backend, fp8_block):
    for gated in (False, True):
        checks.check_load_matrix(backend, 37, 40, gated, fp8_block)
    checks.check_load_stack(backend, 21, 40, fp8_block)


def test_a_matrix_does_not_alias_the_tensor_that_it_was_packed_from(backend):
    weight = torch.ones(8, 16, dtype=backend.dtype, device=backend.device)
    backend.load_matrix(backend.pack(weight), torch.zeros(8, 16))
    assert (weight == 1).all()


def test_weights_that_do_not_fit_are_refused(backend):
    matrix, stack = backend.allocate_matrix(8, 16, bias=True, gated=True), backend.allocate_matrix(8, 16, count=2)
    for shape, first_row in (((8, 15), 0), ((9, 16), 0), ((2, 16), 7), ((2, 16), -1), ((16,), 0)):
        with pytest.raises(ValueError, match=r"do not fit a \[8, 16\] matrix"):
            backend.load_matrix(matrix, torch.zeros(shape), first_row=first_row)
    for target, index in ((matrix, 0), (stack, None), (stack, 2), (stack, -1)):
        with pytest.raises(ValueError, match=f"index {index} does not fit"):
            backend.load_matrix(target, torch.zeros(8, 16), index=index)
    with pytest.raises(ValueError, match="does not fit 8 rows from row 5"):
        backend.load_bias(matrix, torch.zeros(4), first_row=5)
    with pytest.raises(ValueError, match="without a bias"):
        backend.load_bias(stack, torch.zeros(8))


def test_an_fp8_matrix_takes_only_fp8_weights_with_its_own_scale_block():
    ops = triton_ops()
    matrix = ops.allocate_matrix(8, 32, fp8_block=16)
    for fp8_block in (0, 32):
        with pytest.raises(ValueError, match="one scale for every 16 inputs"):
            ops.load_matrix(matrix, checks.weights(ops, 8, 32, 0, fp8_block))


@pytest.mark.parametrize(("asked", "reported"), [(None, True), (True, True), (False, False)])
def test_the_cpu_backend_is_exact_unless_asked_not_to_be(asked, reported):
    assert select_ops(torch.device("cpu"), torch.float32, asked, 1).exact is reported
