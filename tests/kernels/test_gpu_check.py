"""benchmarks/gpu_check.py at toy sizes, so that it still works when a GPU is at hand."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.kernels.wrong_ops import with_wrong_scale

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
ON_A_BARE_HOST = """
import runpy, sys
sys.modules.update(dict.fromkeys(["ray", "pydantic", "msgspec", "grpc", "fastapi"]))  # importing them fails
runpy.run_path("gpu_check.py", run_name="__main__")
"""


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import gpu_check

    return gpu_check


@pytest.mark.slow
def test_it_passes_on_a_cpu_without_the_serving_libraries():
    command = [sys.executable, "-c", ON_A_BARE_HOST, "--device", "cpu"]
    result = subprocess.run(command, cwd=BENCHMARKS, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    for said in ("graphs off", "bit-equal", "decode attention", "TFLOP/s", "pinned copy", "tokens/s", "all passed"):
        assert said in result.stdout


@pytest.mark.slow
def test_a_slightly_wrong_attention_fails_the_worker_check(gpu_check):
    with pytest.raises(AssertionError, match="a logprob is off by"):
        gpu_check.check_worker(with_wrong_scale(torch.device("cpu"), 0.9), gpu_check.TOY, graphs=False)


def test_a_failed_section_is_named_and_the_rest_still_run(gpu_check, monkeypatch, capsys):
    sections = [("kernels, broken", lambda: 1 / 0), ("worker, sound", lambda: print("it ran"))]
    monkeypatch.setattr(gpu_check, "sections", lambda device: sections)
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--device", "cpu"])
    assert gpu_check.main() == 1
    printed = capsys.readouterr().out
    assert "it ran" in printed
    assert printed.endswith("FAILED: kernels, broken\n")
