"""Tile shapes and compiler options for each family of GPUs. Nothing is tuned at run time."""

from dataclasses import dataclass
from enum import Enum
from functools import cache

import torch
import triton

from shoal.errors import ConfigError


class Family(Enum):
    HOPPER = "hopper"  # 227 KiB of shared memory; its fast matrix instruction needs 64 rows
    AMPERE = "ampere"  # and every other NVIDIA GPU since: tiles fit the least of them, 99 KiB
    ROCM = "rocm"  # 64 KiB


@dataclass(frozen=True)
class Chip:
    family: Family
    processors: int

    @staticmethod
    def of(device: torch.device) -> "Chip":
        if device.type != "cuda":
            if not triton.knobs.runtime.interpret:
                raise ConfigError(f"The Triton kernels need a GPU, or TRITON_INTERPRET=1 to run on {device}.")
            return Chip(Family.HOPPER, processors=2)  # the interpreter runs programs one by one
        properties = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            return Chip(Family.ROCM, properties.multi_processor_count)
        if properties.major < 8:
            raise ConfigError(
                f"The Triton kernels need compute capability 8.0 or later (A100, RTX 30, L4, H100), "
                f"and {properties.name} has {properties.major}.{properties.minor}."
            )
        family = Family.HOPPER if properties.major == 9 else Family.AMPERE
        return Chip(family, properties.multi_processor_count)


def options(warps: int) -> dict[str, int]:
    # Left free, the compiler would choose for each kernel which multiplies to fuse with an add.
    return {"num_warps": warps, "enable_fp_fusion": False}


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int  # of a matmul's output, or keys in attention
    warps: int
    stages: int
    registers: int = 0  # that a thread may use. Left to itself, NVIDIA's assembler spills a few to fit one more program

    def options(self, family: Family) -> dict[str, int]:
        # AMD's compiler would pick a matrix instruction to suit the tile, and each sums in its own order.
        limit = {"maxnreg": self.registers} if self.registers else {}
        own = {"matrix_instr_nonkdim": 16} if family is Family.ROCM else limit
        return {**options(self.warps), "num_stages": self.stages, **own}


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


# Largest first. A family's tiles all compile to one matrix instruction, so the choice changes no bits.
_MATMUL_TILES = {
    Family.HOPPER: (Tile(128, 256, 8, 4), Tile(64, 128, 4, 4), Tile(64, 32, 4, 8)),
    Family.AMPERE: (Tile(128, 128, 8, 4), Tile(64, 128, 4, 4), Tile(16, 32, 2, 8)),
    Family.ROCM: (Tile(128, 128, 8, 2), Tile(64, 64, 4, 2), Tile(16, 32, 2, 2)),
}
_FLOAT32_MATMUL_TILE = Tile(32, 64, 4, 2)


def matmul_depth(dtype: torch.dtype) -> int:
    """How many inputs one step of a matmul sums. It never depends on the row count."""
    return 32 if dtype == torch.float32 else 64


def matmul_tile(chip: Chip, dtype: torch.dtype, rows: int, columns: int, *, matrices: int, scaled: bool) -> Tile:
    """The largest tile that is not mostly padding and still gives most processors some work."""
    if dtype == torch.float32:
        return _FLOAT32_MATMUL_TILE
    *larger, smallest = _MATMUL_TILES[chip.family]
    for tile in larger:
        programs = matrices * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
        if tile.rows <= max(power_of_two(rows), smallest.rows) and 4 * programs >= 3 * chip.processors:
            return tile
    return smallest


@dataclass(frozen=True)
class _AttentionTiles:
    prefill: Tile
    decode: Tile
    exact: Tile  # for both phases: the order of a sum along a tile's row depends on the tile's shape


# By the widest head that they serve. The pipeline spends half of its stages on the block table.
_ATTENTION_TILES = {
    (Family.HOPPER, 128): _AttentionTiles(Tile(128, 64, 8, 5), Tile(16, 64, 4, 5), Tile(64, 64, 4, 5)),
    (Family.HOPPER, 256): _AttentionTiles(Tile(128, 32, 8, 5), Tile(16, 32, 4, 5), Tile(32, 32, 8, 5)),
    (Family.AMPERE, 128): _AttentionTiles(Tile(128, 32, 8, 5), Tile(16, 64, 4, 5), Tile(32, 64, 4, 5)),
    (Family.AMPERE, 256): _AttentionTiles(Tile(64, 32, 8, 3), Tile(16, 32, 4, 5), Tile(32, 32, 8, 5)),
    (Family.ROCM, 128): _AttentionTiles(Tile(128, 64, 4, 1), Tile(16, 64, 4, 1), Tile(64, 64, 4, 1)),
    (Family.ROCM, 256): _AttentionTiles(Tile(64, 32, 4, 1), Tile(16, 32, 4, 1), Tile(64, 32, 4, 1)),
}
_FLOAT32_ATTENTION_TILE = Tile(16, 16, 4, 1, registers=255)
WIDEST_HEAD = 256


# For a rank of 512. The sums of the 64 rows that Hopper's fast instruction needs would not fit the registers.
_LATENT_TILES = {
    Family.HOPPER: _AttentionTiles(Tile(32, 32, 8, 5), Tile(16, 32, 4, 5), Tile(16, 32, 8, 5)),
    Family.AMPERE: _AttentionTiles(Tile(32, 32, 8, 3), Tile(16, 32, 4, 3), Tile(16, 32, 8, 3)),
    Family.ROCM: _AttentionTiles(Tile(32, 32, 4, 1), Tile(16, 32, 4, 1), Tile(16, 32, 4, 1)),
}
WIDEST_RANK = 512


@cache
def attention_tile(
    family: Family, dtype: torch.dtype, head_dim: int, encoded: bool, *, decode: bool, exact: bool
) -> Tile:
    if head_dim > WIDEST_HEAD:
        raise ConfigError(f"The Triton kernels take heads of up to {WIDEST_HEAD} values, not {head_dim}.")
    if dtype == torch.float32:
        return _FLOAT32_ATTENTION_TILE
    tiles = _ATTENTION_TILES[family, max(128, power_of_two(head_dim))]
    if exact:
        return tiles.exact
    return tiles.decode if decode else tiles.prefill


@cache
def latent_tile(
    family: Family, dtype: torch.dtype, rank: int, heads: int, encoded: bool, *, decode: bool, exact: bool
) -> Tile:
    if rank > WIDEST_RANK:
        raise ConfigError(f"The Triton kernels take latents of a rank up to {WIDEST_RANK}, not {rank}.")
    if dtype == torch.float32:
        return _FLOAT32_ATTENTION_TILE
    tiles = _LATENT_TILES[family]
    if exact:
        return tiles.exact
    return tiles.decode if decode and heads <= tiles.decode.rows else tiles.prefill
