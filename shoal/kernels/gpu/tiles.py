"""What the kernels need to know about a GPU, and the tiles and compiler options with which they are launched."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal

import torch
import triton

from shoal.errors import ConfigError
from shoal.kernels.gpu import pdl


class GpuArch(Enum):
    """The GPU architectures that have their own tiles."""

    HOPPER = "hopper"  # 227 KiB of shared memory; its fast matrix instruction needs 64 rows
    AMPERE = "ampere"  # and every other NVIDIA GPU since: tiles fit the least of them, 99 KiB
    ROCM = "rocm"  # 64 KiB


@dataclass(frozen=True)
class GpuInfo:
    """What the choice of tiles and grids needs to know about a GPU."""

    arch: GpuArch
    num_sms: int  # streaming multiprocessors, or on AMD compute units
    fp8: Literal["e4m3", "fnuz"] | None = None  # the variant of E4M3 that its matrix units multiply, if they do
    has_scaled_mm: bool = False  # torch's FP8 matmul takes row-wise scales on it

    @staticmethod
    def of(device: torch.device) -> "GpuInfo":
        """Describe a device, or raise ConfigError if the Triton kernels cannot run on it."""
        if device.type != "cuda":
            if not triton.knobs.runtime.interpret:
                raise ConfigError(f"The Triton kernels need a GPU, or TRITON_INTERPRET=1 to run on {device}.")
            return GpuInfo(GpuArch.HOPPER, 2, "e4m3", True)  # few SMs: the interpreter runs programs one by one
        properties = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            is_mi300 = properties.gcnArchName.startswith("gfx942")
            return GpuInfo(GpuArch.ROCM, properties.multi_processor_count, "fnuz" if is_mi300 else None)
        if properties.major < 8:
            raise ConfigError(
                f"The Triton kernels need compute capability 8.0 or later (A100, RTX 30, L4, H100), "
                f"and {properties.name} has {properties.major}.{properties.minor}."
            )
        arch = GpuArch.HOPPER if properties.major == 9 else GpuArch.AMPERE
        capability = properties.major, properties.minor
        # On Blackwell some builds of torch have no kernel for row-wise scales.
        fp8, has_scaled_mm = capability >= (8, 9), capability in ((8, 9), (9, 0))
        return GpuInfo(arch, properties.multi_processor_count, "e4m3" if fp8 else None, has_scaled_mm)


def options(warps: int) -> dict[str, int]:
    """The compiler options that every launch has."""
    # Left free, the compiler would choose for each kernel which multiplies to fuse with an add.
    return {"num_warps": warps, "enable_fp_fusion": False, **pdl.launch_options()}


@dataclass(frozen=True)
class Tile:
    """The part of an op that one Triton program computes, and the options with which it is compiled."""

    rows: int
    columns: int  # of a matmul's output, or keys in attention
    warps: int
    stages: int
    registers: int = 0  # that a thread may use. Left to itself, NVIDIA's assembler spills a few to fit one more program
    depth: int = 0  # the inputs in one step of a matmul's loop, if not those of `matmul_depth`

    def options(self, arch: GpuArch) -> dict[str, int]:
        # AMD's compiler would pick a matrix instruction to suit the tile, and each sums in its own order.
        limit = {"maxnreg": self.registers} if self.registers else {}
        own = {"matrix_instr_nonkdim": 16} if arch is GpuArch.ROCM else limit
        return {**options(self.warps), "num_stages": self.stages, **own}


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
