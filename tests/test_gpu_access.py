"""The suite itself, on a simulated host with a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu_access import VISIBLE_GPUS

ROOT = Path(__file__).parents[1]

SIMULATED_HOST = """
import torch
from ray._private.accelerators import NvidiaGPUAcceleratorManager

import tests.gpu_access

NvidiaGPUAcceleratorManager.get_current_node_num_accelerators = staticmethod(lambda: 2)
torch.cuda.is_available = tests.gpu_access.open_gpu = lambda: True

from tests.conftest import pytest_addoption, pytest_configure, pytest_runtest_setup, shared_ray
"""

TESTS = """
import os

import pytest
import ray
import torch
from ray._private.resource_and_label_spec import ResourceAndLabelSpec


def test_on_the_cpu(shared_ray):
    assert "GPU" not in ray.cluster_resources() and not torch.cuda.is_available()
    assert os.popen("echo [${CUDA_VISIBLE_DEVICES-unset}]").read() == "[]\\n"


@pytest.mark.gpu
def test_on_the_gpu():
    assert ResourceAndLabelSpec().resolve(is_head=True, node_ip_address="127.0.0.1").num_gpus == 2
    assert torch.cuda.is_available() and "TRITON_INTERPRET" not in os.environ
"""


@pytest.mark.slow
def test_only_the_gpu_tests_see_the_gpu(tmp_path):
    (tmp_path / "conftest.py").write_text(SIMULATED_HOST)
    (tmp_path / "test_both.py").write_text(TESTS)
    env = {name: value for name, value in os.environ.items() if name not in (*VISIBLE_GPUS, "TRITON_INTERPRET")}
    result = subprocess.run([sys.executable, "-m", "pytest", tmp_path], cwd=ROOT, env=env, capture_output=True)
    assert b" 2 passed" in result.stdout, result.stdout.decode()
