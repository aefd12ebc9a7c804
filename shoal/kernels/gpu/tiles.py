"""Tile shapes and compiler options for each GPU architecture. Nothing is tuned at run time."""

from dataclasses import dataclass
from enum import Enum

import torch
import triton

from shoal.errors import ConfigError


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

    @staticmethod
    def of(device: torch.device) -> "GpuInfo":
        """Describe a device, or raise ConfigError if the Triton kernels cannot run on it."""
        if device.type != "cuda":
            if not triton.knobs.runtime.interpret:
                raise ConfigError(f"The Triton kernels need a GPU, or TRITON_INTERPRET=1 to run on {device}.")
            return GpuInfo(GpuArch.HOPPER, num_sms=2)  # the interpreter runs programs one by one
        properties = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            return GpuInfo(GpuArch.ROCM, properties.multi_processor_count)
        if properties.major < 8:
            raise ConfigError(
                f"The Triton kernels need compute capability 8.0 or later (A100, RTX 30, L4, H100), "
                f"and {properties.name} has {properties.major}.{properties.minor}."
            )
        arch = GpuArch.HOPPER if properties.major == 9 else GpuArch.AMPERE
        return GpuInfo(arch, properties.multi_processor_count)


def options(warps: int) -> dict[str, int]:
    """The compiler options that every launch has."""
    # Left free, the compiler would choose for each kernel which multiplies to fuse with an add.
    return {"num_warps": warps, "enable_fp_fusion": False}


@dataclass(frozen=True)
class Tile:
    """The part of an op that one Triton program computes, and the options with which it is compiled."""

    rows: int
    columns: int  # of a matmul's output, or keys in attention
    warps: int
    stages: int
    registers: int = 0  # that a thread may use. Left to itself, NVIDIA's assembler spills a few to fit one more program

    def options(self, arch: GpuArch) -> dict[str, int]:
        # AMD's compiler would pick a matrix instruction to suit the tile, and each sums in its own order.
        limit = {"maxnreg": self.registers} if self.registers else {}
        own = {"matrix_instr_nonkdim": 16} if arch is GpuArch.ROCM else limit
        return {**options(self.warps), "num_stages": self.stages, **own}


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


# Largest first. An architecture's tiles all compile to one matrix instruction, so the choice changes no bits.
_MATMUL_TILES = {
    GpuArch.HOPPER: (Tile(128, 256, 8, 4), Tile(64, 128, 4, 4), Tile(64, 32, 4, 8)),
    GpuArch.AMPERE: (Tile(128, 128, 8, 4), Tile(64, 128, 4, 4), Tile(16, 32, 2, 8)),
    GpuArch.ROCM: (Tile(128, 128, 8, 2), Tile(64, 64, 4, 2), Tile(16, 32, 2, 2)),
}
_FLOAT32_MATMUL_TILE = Tile(32, 64, 4, 2)


def matmul_depth(dtype: torch.dtype) -> int:
    """How many inputs one step of a matmul sums. It never depends on the row count."""
    return 32 if dtype == torch.float32 else 64


def matmul_tile(gpu: GpuInfo, dtype: torch.dtype, rows: int, columns: int, *, matrices: int) -> Tile:
    """The largest tile that is not mostly padding and still gives most SMs some work."""
    if dtype == torch.float32:
        return _FLOAT32_MATMUL_TILE
    *larger, smallest = _MATMUL_TILES[gpu.arch]
    for tile in larger:
        programs = matrices * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
        if tile.rows <= max(power_of_two(rows), smallest.rows) and 4 * programs >= 3 * gpu.num_sms:
            return tile
    return smallest
