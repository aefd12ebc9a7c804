"""Which GPUs a worker process sees: its own first, and then those of its worker group on the same node.

Device 0 is every thread's current device unless it chooses another, so no thread has to select the GPU. The others
must be visible for NCCL to copy to them directly. NCCL tells GPUs apart by their bus ids, and not by their order.
"""

import os
from collections.abc import Iterable
from typing import NamedTuple

import ray

# ROCm reads both. Their ids index ROCR_VISIBLE_DEVICES, as Ray's do, so that one stays as it is.
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


class AssignedGpu(NamedTuple):
    """The GPU that Ray has reserved for an actor."""

    node_id: str
    gpu_id: str  # an index or a UUID. If Ray was started with only some GPUs visible, it is an item of that list


def assigned_gpu() -> AssignedGpu:
    """This actor's GPU. Ray knows it even where RAY_EXPERIMENTAL_NOSET_* keeps it from setting the variables."""
    context = ray.get_runtime_context()
    (gpu_id,) = context.get_accelerator_ids()["GPU"]
    return AssignedGpu(context.get_node_id(), gpu_id)


def set_visible_gpus(own: AssignedGpu, group: Iterable[AssignedGpu] = ()) -> None:
    """Make `own` device 0 of this process. The driver reads the variables once, so nothing may have called it yet."""
    gpu_ids = dict.fromkeys(gpu.gpu_id for gpu in (own, *group) if gpu.node_id == own.node_id)
    os.environ.update(dict.fromkeys(_VARIABLES, ",".join(gpu_ids)))
