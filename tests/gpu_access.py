"""On a host with a GPU, the tests of the GPU kernels use it, and it is hidden from all the others.

Those would otherwise choose it by default: their Ray would count it, and `shoal plan` would measure it.
"""

import os
from importlib import import_module
from pathlib import Path

VISIBLE_GPUS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, WSL
_KERNEL_TESTS = Path(__file__).with_name("kernels")


def open_gpu():
    """Returns whether torch can use a GPU. If so, this process keeps it whatever its environment says later."""
    if not (any(map(os.path.exists, _DEVICE_FILES)) and (cuda := import_module("torch").cuda).is_available()):
        return False
    cuda.init()
    return cuda.device_count() > 0  # torch remembers the count from here on


def uses_gpu(item):
    """Whether a test is one of the kernels', is marked `gpu`, or is in a module that imports `triton_ops`."""
    is_marked = item.get_closest_marker("gpu") is not None
    return is_marked or _KERNEL_TESTS in item.path.parents or hasattr(getattr(item, "module", None), "triton_ops")


class GpuAccess:
    """Shows or hides the GPUs: to Ray and to child processes by the environment, and to this process through torch."""

    def __init__(self, has_gpu):
        self._has_gpu = has_gpu
        self._original = {name: os.environ[name] for name in VISIBLE_GPUS if name in os.environ}

    def allow(self, is_allowed):
        for name in VISIBLE_GPUS:
            os.environ.pop(name, None)
        os.environ.update(self._original if is_allowed else dict.fromkeys(VISIBLE_GPUS, ""))
        if self._has_gpu:
            import_module("torch").cuda.is_available = lambda: is_allowed
