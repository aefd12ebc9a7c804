"""The Triton ops other than attention and sampling. Exact mode also compares bits: see gpu_backend.py."""

from unittest.mock import Mock

import pytest
import torch

from shoal.kernels import checks
from shoal.kernels.device import DeviceRuntime, GpuRuntime
from tests.kernels.gpu_backend import DEVICE, each_dtype, triton_ops
from tests.kernels.wrong_ops import with_wrong_scale


@pytest.mark.slow
def test_the_toy_checks_pass_in_bfloat16(capsys):
    checks.check_kernels(triton_ops(torch.bfloat16), toy=True)
    lines = capsys.readouterr().out.splitlines()
    assert any(line.startswith("exact_attention") for line in lines)
    assert all(line.endswith(": ok") for line in lines)


def test_the_checks_catch_an_attention_that_is_slightly_wrong():
    with pytest.raises(AssertionError, match="mixed step"):
        checks.check_kernels(with_wrong_scale(DEVICE, 0.95), toy=True)


@each_dtype
def test_embed(dtype):
    checks.check_embed(triton_ops(dtype), vocab_size=40, width=1100)


@each_dtype
@pytest.mark.parametrize("width", [64, 1100])
def test_add_rms_norm(dtype, width):
    checks.check_norm(triton_ops(dtype), rows=5, width=width)


@pytest.mark.parametrize(("dtype", "exact"), [(torch.float32, True), (torch.float16, False)], ids=str)
@pytest.mark.parametrize(("outputs", "inputs", "biased"), [(32, 128, False), (37, 75, True)])
def test_linear(dtype, exact, outputs, inputs, biased):
    checks.check_linear(triton_ops(dtype, exact=exact), 35, outputs, inputs, biased)


@pytest.mark.slow
def test_a_row_is_the_same_in_the_largest_and_the_smallest_tile():
    """In the interpreter this checks only the tiles' indexing, since the products there are float64."""
    # Over a thousand rows take the largest tile, and a second band of them; one row takes the smallest.
    checks.check_linear(triton_ops(), rows=1100, outputs=16, inputs=72, biased=True)


def test_a_gated_matmul_larger_than_the_scratch_memory_runs_in_chunks():
    checks.check_linear(triton_ops(exact=False, scratch_bytes=1024), 11, outputs=64, inputs=32, biased=True)


@pytest.mark.parametrize("max_rows", [1, 3, 8, 100, 256, 1000])
def test_capture_sizes_ascend_to_the_limit_and_waste_little(max_rows):
    sizes = list(triton_ops(runtime=Mock(GpuRuntime)).capture_sizes(max_rows))
    assert sizes == sorted(set(sizes))
    assert sizes[-1] == max_rows
    for rows in range(1, max_rows + 1):
        assert min(size for size in sizes if size >= rows) <= max(rows + 7, 1.25 * rows)


def test_the_interpreter_has_nothing_to_capture():
    assert not triton_ops(runtime=DeviceRuntime(torch.device("cpu"))).capture_sizes(256)
