"""Fixtures for the CPU kernels. `ops` takes each build of the C core, in each type, with one thread and with three."""

from functools import partial

import pytest
import torch

from shoal.kernels.cpu import CpuOps, available_cores
from tests.kernels.cpu_builds import RemoteCore, emulated_avx512, emulated_neon

NATIVE = {core.name: core for core in available_cores()}
EMULATED = [
    pytest.param(f"emulated-{name}", marks=pytest.mark.slow)
    for name in ("neon", "avx512", "avx512bf16")
    if name not in NATIVE
]


@pytest.fixture(scope="package", params=[*NATIVE, *EMULATED])
def core(request, tmp_path_factory):
    """A build of the C core: each that this processor runs, then the others under emulation."""
    if request.param in NATIVE:
        yield NATIVE[request.param]
    elif request.param == "emulated-neon":
        with emulated_neon(tmp_path_factory.mktemp("neon")) as remote:
            yield remote
    else:
        yield emulated_avx512(tmp_path_factory.mktemp("avx512"), bf16=request.param.endswith("bf16"))


@pytest.fixture
def make_ops(core):
    """`CpuOps` on that core, given a type and a number of threads."""
    remote = isinstance(core, RemoteCore)
    torch_threads = torch.get_num_threads()
    torch.set_num_threads(1)  # its threads would spin on the cores that the kernels need
    yield partial(CpuOps, core, allocate=core.allocate if remote else None)
    torch.set_num_threads(torch_threads)
    if remote:
        core.clear()


@pytest.fixture(params=["float32", "bfloat16", "float16"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(params=[pytest.param(1, marks=pytest.mark.slow), 3], ids=["1-thread", "3-threads"])
def threads(request):
    return request.param


@pytest.fixture
def ops(make_ops, dtype, threads):
    return make_ops(dtype, threads)
