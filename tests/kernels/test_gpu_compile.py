"""What the compiler makes of TritonOps's own launches, for three GPUs. None needs to be present."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]  # the first test waits for all the compiling

# sm_80 has more, but its tiles also serve sm_86, sm_89 and sm_120.
SHARED_BYTES = {"sm_80": 99 << 10, "sm_90": 227 << 10, "gfx942": 64 << 10}
_FOUR_BIT = "bfloat16:exact:quantized:1,4096:nvfp4"
# Every target compiles every kernel and each of its own tiles. Heads of 80 to 128 share their tiles, so the
# targets divide those among them. float32 has the same tiles on both NVIDIA targets.
_EVERYWHERE = [
    "bfloat16:exact:attention:256x8",
    "bfloat16:fast:attention:256x8",
    "bfloat16:exact:matmul",
    "bfloat16:fast:matmul",
    "bfloat16:exact:rowwise",
    "float32:exact:sampling",
    "bfloat16:exact:latent:16",
    "bfloat16:exact:experts:1",
    "bfloat16:fast:delta",  # whose kernels include those of exact mode
    "bfloat16:fast:fused:fp8",
    "bfloat16:exact:attention:512x8",
    "bfloat16:fast:attention:512x8",
    "bfloat16:fast:quantized:256:128",  # FP8 activations; but sm_80 dequantises
    "bfloat16:fast:quantized:1:act-order",
    _FOUR_BIT,
    "bfloat16:fast:shift",
    "bfloat16:exact:lora",
]
_FLOAT32 = ["float32:exact:attention:64x1", "float32:exact:matmul", "float32:exact:lora"]
# They divide the variants of those kernels too.
_QUANTISED = {
    "sm_80": "bfloat16:fast:attention:128x4:nvfp4",
    "sm_90": "bfloat16:exact:attention:128x4:fp8:window",
    "gfx942": "bfloat16:fast:latent:16:fp8",
}
_OWN = {
    "sm_80": ["bfloat16:exact:attention:80x7:sinks", "bfloat16:fast:attention:96x3", "bfloat16:exact:heads", *_FLOAT32],
    "sm_90": [
        "bfloat16:exact:attention:128x4",
        "bfloat16:fast:attention:128x4:sinks",
        "bfloat16:fast:latent:128:decode",
    ],
    "gfx942": ["bfloat16:exact:attention:96x3:bias:cross", "bfloat16:fast:attention:80x7:sinks", *_FLOAT32],
}
_QUANTISED_WEIGHTS = {
    "sm_80": ["bfloat16:exact:experts:1:mxfp4"],
    "sm_90": ["bfloat16:fast:experts:1:128", "bfloat16:exact:quantized:256:128"],
    "gfx942": ["bfloat16:exact:experts:1:int8", "bfloat16:exact:quantized:256:128"],
}
CASES = {
    target: [*_EVERYWHERE, *_OWN[target], _QUANTISED[target], *_QUANTISED_WEIGHTS[target]] for target in SHARED_BYTES
}
MATRIX_KERNELS = {"_prefill", "_attend_splits", "prepare_chunks", "scan_chunks", "_matmul", "_grouped_matmul"}
MATRIX_KERNELS |= {"_lora_shrink", "_lora_expand"}
_PIPELINED = {"_prefill", "_attend_splits", "_matmul", "_grouped_matmul"}


@pytest.fixture(scope="module", params=SHARED_BYTES)
def target(request):
    return request.param


@pytest.fixture(scope="module")
def reports():
    cases = [f"{target}:{case}" for target in CASES for case in CASES[target]]
    compiler = subprocess.run(
        [sys.executable, "-m", "tests.kernels.gpu_compile", *cases],
        cwd=Path(__file__).parents[2],
        env={name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
        capture_output=True,
        text=True,
    )
    assert compiler.returncode == 0, compiler.stderr
    return [json.loads(line) for line in compiler.stdout.splitlines()]


@pytest.fixture
def kernels(target, reports):
    found = [report for report in reports if report["target"] == target]
    assert {report["case"] for report in found} == set(CASES[target])
    return found


def select(kernels, case, names=MATRIX_KERNELS):
    found = [kernel for kernel in kernels if kernel["case"].startswith(case) and kernel["kernel"] in names]
    assert found
    return found


def test_shared_memory_fits(target, kernels):
    assert [kernel for kernel in kernels if kernel["shared_bytes"] > SHARED_BYTES[target]] == []


def test_only_on_hopper_do_launches_overlap_and_each_kernel_waits_before_it_touches_memory(target, kernels):
    found = {(kernel.get("overlaps", False), kernel.get("waits_first", False)) for kernel in kernels}
    assert found == {(target == "sm_90",) * 2}


def test_nothing_spills_with_unquantised_blocks(target, kernels):
    assert [kernel for kernel in kernels if kernel["spilled_bytes"] and kernel["case"] != _QUANTISED[target]] == []


def test_quantised_blocks_spill_no_more_than_the_manual_says(target, kernels):
    assert max(kernel["spilled_bytes"] for kernel in select(kernels, _QUANTISED[target])) <= 64


def test_weights_blocks_and_logits_are_read_16_bytes_at_a_time(kernels):
    streaming = select(kernels, "", MATRIX_KERNELS | {"_add_rms_norm", "_add_layer_norm", "_sample", "_logsumexp"})
    assert [kernel for kernel in streaming if not kernel["wide_loads"]] == []


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_the_loads_of_unquantised_blocks_and_of_weights_are_pipelined(target, kernels):
    blocking = (kernel for kernel in select(kernels, "bfloat16", _PIPELINED) if not kernel["async_copies"])
    assert [kernel for kernel in blocking if kernel["case"] != _QUANTISED[target]] == []


def test_bfloat16_runs_on_matrix_units_without_stalls(target, kernels):
    for kernel in select(kernels, "bfloat16"):
        assert kernel["matrix_instructions"], kernel
        assert not kernel.get("serialised"), kernel
    for kernel in select(kernels, "bfloat16", {"_matmul", "_prefill"}):
        if target == "sm_90" and not re.search("exact:attention:256|attention:512|exact:latent", kernel["case"]):
            assert all(name.startswith("wgmma") for name in kernel["matrix_instructions"]), kernel


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_float32_is_never_rounded_for_a_matrix_unit(kernels):
    for kernel in select(kernels, "float32"):
        assert set(kernel["matrix_instructions"]) <= {"v_mfma_f32_16x16x4_f32"}, kernel


def test_exact_prefill_and_decode_compile_to_the_same_arithmetic(target, kernels):
    for case in (case for case in CASES[target] if "exact:attention" in case or "exact:latent" in case):
        prefill, *decodes = (kernel for kernel in select(kernels, case) if kernel["case"] == case)
        assert decodes
        for decode in decodes:  # of splits alone, and of groups
            assert prefill["sums"] == decode["sums"] != []
            assert prefill["matrix_instructions"] == decode["matrix_instructions"]


def test_fp8_weights_are_multiplied_in_fp8_where_the_gpu_can_but_never_in_exact_mode(target, kernels):
    for kernel in select(kernels, "bfloat16", {"_matmul", "_grouped_matmul"}):
        expected = target != "sm_80" and ":fast:" in kernel["case"] and kernel["case"].endswith(":128")
        assert {bool(re.search("e4m3|fp8", name)) for name in kernel["matrix_instructions"]} == {expected}, kernel


@pytest.mark.parametrize("case", ["bfloat16:exact:matmul", _FOUR_BIT])
def test_every_matmul_tile_sums_with_the_same_instruction(kernels, case):
    used = {name for kernel in select(kernels, case) for name in kernel["matrix_instructions"]}
    assert len({re.sub(r"m64n\d+", "m64", name) for name in used}) == 1  # a wgmma's width is free


def test_row_counts_and_table_sizes_cause_no_recompiles(kernels):
    variants = Counter((kernel["case"], kernel["kernel"]) for kernel in kernels)
    for (case, name), count in variants.items():
        most = {"_matmul": 4, "_grouped_matmul": 2}  # three tiles gated and one not; one of each
        most["_lora_expand"] = 2  # onto activations, and onto float32 sums
        most["_attend_splits"] = 2  # splits alone, and groups
        most["_gather"] = 2  # keys and values; and latents
        most["_update_rows"] = 4  # one for each of its uses: two ways to scale, to add, and to cap
        assert count <= most.get(name, 1), (case, name)
