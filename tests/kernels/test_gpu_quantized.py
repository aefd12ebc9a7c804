"""The Triton matmuls on FP8 and group-quantised weights. Exact mode also compares bits: see gpu_backend.py."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from shoal.kernels import checks
from shoal.kernels.checks.groups import KINDS, group_weight
from shoal.kernels.checks.tools import nans, round_to_fp8
from shoal.kernels.ops import Fp8Weight
from tests.kernels.gpu_backend import DEVICE, count_launches, each_mode, triton_ops

pytest.importorskip("triton")

from shoal.kernels.gpu.tiles import GpuArch, GpuInfo

A100 = GpuInfo(GpuArch.AMPERE, 2)
H100 = GpuInfo(GpuArch.HOPPER, 2, "e4m3", has_scaled_mm=True)
B200 = GpuInfo(GpuArch.AMPERE, 2, "e4m3")
MI300 = GpuInfo(GpuArch.ROCM, 2, "fnuz")

as_another_gpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="only the interpreter can stand for any GPU")


def multiply(ops, x, matrix, dtype=None):
    out = nans(ops, len(x), matrix.outputs, dtype=dtype or x.dtype)
    ops.linear(x, matrix, out)
    return out


@as_another_gpu
@pytest.mark.parametrize(
    ("gpu", "block", "inputs"), [(H100, 160, 160), (H100, 128, 200), (H100, 96, 200), (B200, 72, 72), (MI300, 64, 128)]
)
def test_fp8_activations(gpu, block, inputs):
    ops = triton_ops(torch.bfloat16 if block == 160 else torch.float16, exact=False, gpu=gpu)  # the first is torch's
    assert ops.quantizes_activations(ops.allocate_matrix(16, inputs, fp8_block=block))
    checks.check_linear(ops, 5, 16, inputs, True, "gelu", block)


@as_another_gpu
@pytest.mark.parametrize(
    ("settings", "block", "out_dtype", "expected"),
    [
        ({"gpu": H100, "dtype": torch.bfloat16}, 64, None, ["_quantize_rows"]),  # and then torch
        ({"gpu": H100, "dtype": torch.float16}, 64, None, ["_quantize_rows", "_matmul"]),
        ({"gpu": H100, "dtype": torch.bfloat16}, 32, None, ["_quantize_rows", "_matmul"]),
        ({"gpu": B200, "dtype": torch.bfloat16}, 64, None, ["_quantize_rows", "_matmul"]),
        ({"gpu": H100}, 16, None, ["_matmul"]),
        ({"gpu": H100}, 64, torch.float32, ["_matmul"]),
        ({"gpu": H100, "exact": True}, 64, None, ["_matmul"]),
        ({"gpu": A100}, 64, None, ["_matmul"]),
    ],
)
def test_which_matmul_takes_fp8_weights(settings, block, out_dtype, expected, monkeypatch):
    ops = triton_ops(**{"exact": False} | settings)
    launches = count_launches(monkeypatch)
    multiply(ops, nans(ops, 2, 64, dtype=ops.dtype), ops.pack(checks.weights(ops, 16, 64, 0, block)), out_dtype)
    assert launches == expected


def test_a_gpu_without_fp8_dequantises():
    checks.check_linear(triton_ops(exact=False, gpu=replace(GpuInfo.of(DEVICE), fp8=None)), 3, 20, 200, True, None, 128)


@as_another_gpu
@pytest.mark.parametrize(
    ("properties", "fp8", "has_scaled_mm"),
    [
        ({"major": 8, "minor": 6}, None, False),
        ({"major": 8, "minor": 9}, "e4m3", True),
        ({"major": 9, "minor": 0}, "e4m3", True),
        ({"major": 12, "minor": 0}, "e4m3", False),
        ({"gcnArchName": "gfx90a:sramecc+:xnack-"}, None, False),
        ({"gcnArchName": "gfx942:sramecc+:xnack-"}, "fnuz", False),
    ],
)
def test_which_gpus_multiply_in_fp8(properties, fp8, has_scaled_mm, monkeypatch):
    card = SimpleNamespace(multi_processor_count=1, **properties)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.version, "hip", "7" if "gcnArchName" in properties else None)
    gpu = GpuInfo.of(torch.device("cuda"))
    assert (gpu.fp8, gpu.has_scaled_mm) == (fp8, has_scaled_mm)


@as_another_gpu
@pytest.mark.parametrize(("gpu", "block", "inputs"), [(H100, 128, 2200), (H100, 2200, 2200), (MI300, 96, 200)])
def test_activations_are_quantised_by_row_and_block(gpu, block, inputs):
    from shoal.kernels.gpu.matmul_inputs import input_buffers, prepare_inputs

    ops = triton_ops(exact=False, gpu=gpu)
    matrix, x = ops.allocate_matrix(16, inputs, fp8_block=block), checks.noise(ops, 5, inputs, seed=0)
    x[1], x[2, :3], x[3, -1], x[4, 0] = 0, torch.tensor([6e4, -1e-6, -0.0]), math.nan, math.inf
    buffers = [ops.empty((5, width), dtype) for width, dtype in input_buffers(matrix, "fp8", x.dtype)]
    codes, scales = prepare_inputs(gpu, x, matrix, "fp8", buffers)
    rounded = Fp8Weight(codes.view(torch.float8_e4m3fn), scales, block).dequantize()
    torch.testing.assert_close(rounded[:3], round_to_fp8(x[:3], block), rtol=1e-6, atol=0)
    assert scales[3, -1].isnan() and scales[4, 0].isinf()
    assert (codes == 0x80).any() == (gpu is H100)


@as_another_gpu
def test_weights_of_minus_zero_are_not_nan_to_an_mi300():
    weight = Fp8Weight(torch.full((4, 32), -0.0).to(torch.float8_e4m3fn), torch.ones(4, 1), 32)
    assert (triton_ops(exact=False, gpu=H100).pack(weight).data == 0x80).all()
    assert not triton_ops(exact=False, gpu=MI300).pack(weight).data.any()


@pytest.mark.parametrize("block", [32, 64], ids=["by-block", "by-row"])
def test_a_padding_row_of_nan_spoils_no_other(block):
    ops = triton_ops(exact=False)
    matrix, x = ops.pack(checks.weights(ops, 16, 64, 0, block)), checks.noise(ops, 3, 64, seed=1, dtype=ops.dtype)
    expected, x[2] = multiply(ops, x, matrix), math.nan
    out = multiply(ops, x, matrix)
    assert torch.equal(out[:2], expected[:2]) and out[2].isnan().all()


@as_another_gpu
@pytest.mark.parametrize("scratch_bytes", [1 << 20, 1600], ids=["at-once", "in-chunks"])
def test_fp8_experts_round_the_inputs_of_both_matmuls(scratch_bytes):
    ops = triton_ops(exact=False, scratch_bytes=scratch_bytes)
    gate_ups, downs = ([checks.weights(ops, rows, 64, 2 * i + rows, 32) for i in range(3)] for rows in (128, 64))
    x, ids = checks.noise(ops, 2, 64, seed=0, dtype=ops.dtype), checks.integers(ops, [0, 2, 1, 2]).view(2, 2)
    out, expected = torch.empty_like(x), torch.zeros(2, 64)
    ops.experts(x, ids, torch.ones(2, 2), ops.stack(gate_ups, gated=True), ops.stack(downs), out, add=False)
    for row, expert in ((0, 0), (0, 2), (1, 1), (1, 2)):
        gate, up = (round_to_fp8(x[row, None].float(), 32) @ gate_ups[expert].dequantize().T).chunk(2, dim=1)
        hidden = (gate * gate.sigmoid() * up).to(x.dtype).float()
        expected[row] += round_to_fp8(hidden, 32)[0] @ downs[expert].dequantize().T
    checks.assert_close("experts", out, expected, ops.dtype)


def test_fp8_matmuls_larger_than_the_scratch_memory_run_in_chunks():
    for block in (32, 64):
        ops = triton_ops(torch.bfloat16 if block == 64 else torch.float16, exact=False, scratch_bytes=480)
        checks.check_linear(ops, 5, 16, 64, True, None, block)


@pytest.mark.parametrize("kind", KINDS)
def test_group_quantised_weights_keep_their_size_and_every_bit(kind):
    """Multiplying the identity gives each weight back. In float32 that leaves only the rounding of one product."""
    ops, weight = triton_ops(torch.float32), group_weight(kind, 10, 96 if kind == "act-order" else 72)
    matrix = ops.pack(weight)
    held = (getattr(matrix, name) for name in ("data", "scales", "zeros", "row_scales", "input_order", "group_ids"))
    assert sum(x.nbytes for x in held if x is not None) == weight.format.nbytes(*weight.shape)
    out = multiply(ops, torch.eye(matrix.inputs, device=DEVICE), matrix).T.cpu()
    expected = weight.dequantize()
    torch.testing.assert_close(out, expected, rtol=1e-6, atol=1e-6 * expected.abs().max().item())


@pytest.mark.parametrize(
    "kind", [kind if kind in ("awq", "nvfp4") else pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS]
)
def test_group_quantised_linear_layers_in_exact_mode(kind):
    checks.check_linear(triton_ops(), 5, 12, 288 if kind == "act-order" else 264, True, None, 0, kind)


def test_groups_that_do_not_divide_a_step():
    ops, weight = triton_ops(), replace(group_weight("awq", 8, 512), group_size=48)
    weight = replace(weight, codes=weight.codes[:, :96])
    x = checks.noise(ops, 2, 192, seed=0, dtype=ops.dtype)
    expected = x.float() @ weight.dequantize().to(DEVICE).T
    checks.assert_close("groups of 48", multiply(ops, x, ops.pack(weight)), expected, ops.dtype)


@pytest.mark.slow
def test_a_group_quantised_row_is_the_same_in_each_tile():
    checks.check_linear(triton_ops(), 140, 40, 128, True, None, 0, "awq")


@pytest.mark.parametrize("kind", ["nvfp4", pytest.param("act-order", marks=pytest.mark.slow)])
def test_a_few_rows_split_their_inputs_outside_exact_mode(kind, monkeypatch):
    gpu = replace(GpuInfo.of(DEVICE), num_sms=100)
    ops = triton_ops(exact=False, gpu=gpu)
    checks.check_linear(ops, 2, 8, 1056, True, "gelu", 0, kind)
    launches = count_launches(monkeypatch)
    for backend, rows, is_split in ((ops, 64, True), (ops, 65, False), (triton_ops(gpu=gpu), 1, False)):
        multiply(backend, nans(ops, rows, 1056, dtype=ops.dtype), backend.pack(group_weight(kind, 8, 1056)))
        assert (launches[-1] == "_finish_rows") == is_split


@pytest.mark.parametrize(
    ("kind", "activation"),
    [
        ("mxfp4", "clamped_swiglu"),
        *(pytest.param(kind, None, marks=pytest.mark.slow) for kind in ("awq", "nvfp4", "act-order-shard")),
    ],
)
def test_group_quantised_experts_in_exact_mode(kind, activation):
    checks.check_experts(triton_ops(), 3, 3, 2, 64, 32, 0, kind, activation)


@each_mode
@pytest.mark.parametrize(("block", "kind"), [(0, ""), (32, ""), (64, ""), (0, "awq")])
def test_the_output_may_be_some_columns_of_a_wider_tensor(exact, block, kind):
    checks.check_strided_output(triton_ops(exact=exact), 3, 16, 64, block, kind)


@pytest.mark.slow
def test_the_toy_checks_of_quantised_weights_pass_in_bfloat16(capsys):
    checks.check_quantized(triton_ops(torch.bfloat16, exact=False), toy=True)
    assert capsys.readouterr().out.count(": ok") == 11
