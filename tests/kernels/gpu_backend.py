"""TritonOps on the GPU if there is one, and otherwise in Triton's interpreter."""

import dataclasses

import pytest
import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["float32", "float16"])
each_mode = pytest.mark.parametrize("exact", [True, False], ids=["exact", "fast"])


def triton_ops(dtype=torch.float16, *, exact=True, **settings):
    pytest.importorskip("triton")
    from triton.runtime.interpreter import interpreter_builder as builder

    from shoal.kernels.gpu import TritonOps

    # A quarter of the interpreter's time goes on overflow tests whose results it reads in debug mode only.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    return TritonOps(DEVICE, dtype, exact=exact, **settings)
