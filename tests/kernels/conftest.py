"""`ops` is the C core: each build, in each type, with one thread and with several."""

from functools import partial

import pytest
import torch

from shoal.kernels.cpu import CpuOps, available_cores
from tests.kernels.cpu_builds import RemoteOps, emulated_avx512, emulated_neon

NATIVE = {core.name: core for core in available_cores()}
EMULATED = [f"emulated-{name}" for name in ("neon", "avx512", "avx512bf16") if name not in NATIVE]


@pytest.fixture(scope="package", params=[*NATIVE, *EMULATED])
def build(request, tmp_path_factory):
    """The class of ops to use, and a core for it."""
    if request.param in NATIVE:
        yield CpuOps, NATIVE[request.param]
    elif request.param == "emulated-neon":
        with emulated_neon(tmp_path_factory.mktemp("neon")) as core:
            yield RemoteOps, core
    else:
        yield CpuOps, emulated_avx512(tmp_path_factory.mktemp("avx512"), bf16=request.param.endswith("bf16"))


@pytest.fixture
def make_ops(build):
    kind, core = build
    torch_threads = torch.get_num_threads()
    torch.set_num_threads(1)  # its threads would spin on the cores that the kernels need
    yield partial(kind, core)
    torch.set_num_threads(torch_threads)
    if kind is RemoteOps:
        core.clear()


@pytest.fixture(params=["float32", "bfloat16", "float16"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(params=[1, 3], ids=["1-thread", "3-threads"])
def threads(request):
    return request.param


@pytest.fixture
def ops(make_ops, dtype, threads):
    return make_ops(dtype, threads)
