"""The memory operations that the cache asks of the model runner. The cache itself only moves block ids."""

from typing import NamedTuple


class BlockCopy(NamedTuple):
    """A copy of one device block to another, made before the step computes."""

    group: int
    source: int
    destination: int


class TokenMove(NamedTuple):
    """A copy of single tokens' KV on the device, whose keys are then rotated on by `distance` positions.

    A token's address is block id * tokens_per_block + its offset in the block.
    """

    group: int
    sources: list[int]
    destinations: list[int]
    distance: int


class TierTransfer(NamedTuple):
    """A batch of block copies between the device and the host. It runs beside the steps, and may end at any time."""

    id: int
    group: int
    destination: int  # HOST to offload, DEVICE to onboard
    device_block_ids: list[int]
    host_block_ids: list[int]
