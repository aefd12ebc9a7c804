"""TritonOps on the GPU if there is one, and otherwise in Triton's interpreter.

The interpreter computes `tl.dot` in float64 (see gpu/dot.py). So there, a test that compares bits checks the order of
everything but the matrix products. For those, test_gpu_compile.py checks that the instructions are the same.
"""

import dataclasses
from functools import cache

import pytest
import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["float32", "float16"])
each_mode = pytest.mark.parametrize("exact", [True, False], ids=["exact", "fast"])


@cache
def _speed_up_interpreter():
    from triton.runtime import interpreter

    # A quarter of its time goes on overflow tests whose results it reads in debug mode only.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # Half of the rest goes on patching the language again at each call of a device function. A launch has patched
    # what this project's functions use; Triton's own use another module, whose patches outlast the launch.
    call, patched = interpreter.InterpretedFunction.__call__, set()

    def call_as_patched(function, *arguments, **keywords):
        if function not in patched:
            patched.add(function)
            return call(function, *arguments, **keywords)
        return function.rewrite()(*arguments, **keywords)

    interpreter.InterpretedFunction.__call__ = call_as_patched


def attend(ops, qkv, batch, kv_cache, out, bias=None):
    """Plan and run one layer's attention."""
    plan = ops.attention_backend.plan(batch, kv_cache, num_heads=out.shape[1] // kv_cache.head_dim)
    ops.attention_backend.run(plan, qkv, kv_cache, out, scale=0.1, bias=bias)


def count_launches(monkeypatch):
    """Replace every Triton launch by an entry, the kernel's name, in the list that this returns."""
    from triton.runtime.jit import KernelInterface

    launches = []
    monkeypatch.setattr(
        KernelInterface, "__getitem__", lambda kernel, _: lambda *_, **__: launches.append(kernel.fn.__name__)
    )
    return launches


def triton_ops(dtype=torch.float16, *, exact=True, **settings):
    pytest.importorskip("triton")
    from shoal.kernels.gpu import TritonOps

    _speed_up_interpreter()
    return TritonOps(DEVICE, dtype, exact=exact, **settings)
