"""The memory that a worker may take on a GPU which it shares, such as with a trainer."""

from shoal._fields import format_size
from shoal.config import EngineConfig
from shoal.errors import ConfigError
from shoal.kernels.device import GpuRuntime

# An allowance for what a process holds outside torch's allocator: its CUDA context, its kernels and NCCL's buffers.
# The driver reports only the whole GPU's use, which the other processes change at any time.
CONTEXT_BYTES = 768 << 20


def share_of(total_bytes: int, config: EngineConfig) -> int:
    """The bytes of a GPU of this size that one process may allocate: all of them, unless `config` sets a share."""
    if (fraction := config.gpu_memory_share) is None:
        return total_bytes
    if (share := int(fraction * total_bytes)) <= CONTEXT_BYTES:
        raise ConfigError(
            f"{fraction:g} of this GPU's memory is {format_size(share)}, and a process needs "
            f"{format_size(CONTEXT_BYTES)} before it loads anything: raise gpu_memory_utilization"
        )
    return share - CONTEXT_BYTES


def available_memory(runtime: GpuRuntime, config: EngineConfig) -> int:
    """The bytes that this process may still allocate: what is left of its share, or what is free if that is less."""
    if config.gpu_memory_share is None:
        return runtime.free_memory()
    return min(runtime.free_memory(), share_of(runtime.total_memory(), config) - runtime.reserved_memory())
