"""The tiles of the attention kernels, for each GPU architecture and head size."""

from dataclasses import dataclass
from functools import cache

import torch

from shoal.errors import ConfigError
from shoal.kernels.gpu.tiles import GpuArch, Tile, power_of_two


@dataclass(frozen=True)
class _AttentionTiles:
    """The attention tiles for one architecture and head size."""

    prefill: Tile
    decode: Tile
    exact: Tile  # for both phases: the order of a sum along a tile's row depends on the tile's shape


# By the widest head that they serve. The pipeline spends half of its stages on the block table.
_ATTENTION_TILES = {
    (GpuArch.HOPPER, 128): _AttentionTiles(Tile(128, 64, 8, 5), Tile(16, 64, 4, 5), Tile(64, 64, 4, 5)),
    (GpuArch.HOPPER, 256): _AttentionTiles(Tile(128, 32, 8, 5), Tile(16, 32, 4, 5), Tile(32, 32, 8, 5)),
    (GpuArch.HOPPER, 512): _AttentionTiles(Tile(32, 32, 8, 5), Tile(16, 32, 8, 5), Tile(16, 32, 8, 5)),
    (GpuArch.AMPERE, 128): _AttentionTiles(Tile(128, 32, 8, 5), Tile(16, 64, 4, 5), Tile(32, 64, 4, 5)),
    (GpuArch.AMPERE, 256): _AttentionTiles(Tile(64, 32, 8, 3), Tile(16, 32, 4, 5), Tile(32, 32, 8, 5)),
    (GpuArch.AMPERE, 512): _AttentionTiles(Tile(32, 16, 8, 3), Tile(16, 16, 4, 3), Tile(16, 16, 4, 3)),
    (GpuArch.ROCM, 128): _AttentionTiles(Tile(128, 64, 4, 1), Tile(16, 64, 4, 1), Tile(64, 64, 4, 1)),
    (GpuArch.ROCM, 256): _AttentionTiles(Tile(64, 32, 4, 1), Tile(16, 32, 4, 1), Tile(64, 32, 4, 1)),
    (GpuArch.ROCM, 512): _AttentionTiles(Tile(32, 16, 4, 1), Tile(16, 16, 4, 1), Tile(16, 16, 4, 1)),
}
_FLOAT32_ATTENTION_TILE = Tile(16, 16, 4, 1, registers=255)
MAX_HEAD_DIM = 512


# For a latent_dim of 512. Sums for the 64 rows that Hopper's fast instruction needs would not fit the registers.
_LATENT_TILES = {
    GpuArch.HOPPER: _AttentionTiles(Tile(32, 32, 8, 5), Tile(16, 32, 4, 5), Tile(16, 32, 8, 5)),
    GpuArch.AMPERE: _AttentionTiles(Tile(32, 32, 8, 3), Tile(16, 32, 4, 3), Tile(16, 32, 8, 3)),
    GpuArch.ROCM: _AttentionTiles(Tile(32, 32, 4, 1), Tile(16, 32, 4, 1), Tile(16, 32, 4, 1)),
}
MAX_LATENT_DIM = 512


@cache
def attention_tile(arch: GpuArch, dtype: torch.dtype, head_dim: int, *, decode: bool, exact: bool) -> Tile:
    """The tile for attention over keys and values."""
    if head_dim > MAX_HEAD_DIM:
        raise ConfigError(f"The Triton kernels take heads of up to {MAX_HEAD_DIM} values, not {head_dim}.")
    if dtype == torch.float32:
        return _FLOAT32_ATTENTION_TILE
    tiles = _ATTENTION_TILES[arch, max(128, power_of_two(head_dim))]
    if exact:
        return tiles.exact
    return tiles.decode if decode else tiles.prefill


@cache
def latent_tile(arch: GpuArch, dtype: torch.dtype, latent_dim: int, heads: int, *, decode: bool, exact: bool) -> Tile:
    """The tile for latent attention (MLA)."""
    if latent_dim > MAX_LATENT_DIM:
        raise ConfigError(
            f"The Triton kernels take latents with a kv_lora_rank of up to {MAX_LATENT_DIM}, not {latent_dim}."
        )
    if dtype == torch.float32:
        return _FLOAT32_ATTENTION_TILE
    tiles = _LATENT_TILES[arch]
    if exact:
        return tiles.exact
    return tiles.decode if decode and heads <= tiles.decode.rows else tiles.prefill
