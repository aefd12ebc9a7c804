"""The memory plan: how large a worker's KV pools are, and which setting limits them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shoal._fields import format_size
from shoal.cache.group import GroupPlan
from shoal.cache.specs import CrossAttention, Recurrent, SlidingWindow


class DraftPlan(NamedTuple):
    """The draft model's part of a memory plan."""

    weight_bytes: int
    pool: GroupPlan
    block_bytes: int


@dataclass(frozen=True)
class MemoryPlan:
    """One shard's use of memory. As a string, it is the line that `shoal plan` prints."""

    weight_bytes: int
    free_bytes: int  # after the weights and the activations, but before a packed copy
    tokens_per_block: int
    groups: list[GroupPlan]  # the number of blocks of each cache group
    block_bytes: list[int]  # the size of a block of each cache group
    limited_by: str  # the name of the setting that caps the device pools
    max_model_len: int  # the longest request that the pools can serve
    max_num_seqs: int  # the most requests that the pools can run at once
    packable_bytes: int = 0  # the weights, the draft model's too, that get a packed copy if there is room for one
    lowered: tuple[tuple[str, int, int], ...] = ()  # each default that did not fit: its name, and its old and new value
    note: str | None = None  # on the model's implementation, if that is not Shoal's own
    draft: DraftPlan | None = None  # its weights and its pool are in none of the above

    @property
    def device_bytes(self) -> int:
        return sum(group.num_device_blocks * size for group, size in zip(self.groups, self.block_bytes, strict=True))

    @property
    def host_bytes(self) -> int:
        return sum(group.num_host_blocks * size for group, size in zip(self.groups, self.block_bytes, strict=True))

    @property
    def has_room_for_packed_weights(self) -> bool:
        """Whether the memory that the KV pool leaves is at least three times the weights' size.

        That holds the packed copy, and a second set of weights with its own: a staged update's, or a rolling upgrade's.
        """
        weight_bytes = self.weight_bytes + (self.draft.weight_bytes if self.draft else 0)
        return 3 * weight_bytes <= self.free_bytes - self.device_bytes

    @property
    def packed_bytes(self) -> int:
        """The size of a CPU worker's 12-bit copy of its weights, without the kernels' padding; 0 if it keeps none."""
        return self.packable_bytes * 3 // 4 if self.has_room_for_packed_weights else 0

    def _describe_pools(self, num_blocks: Sequence[int]) -> str:
        parts = []
        for group, count, size in zip(self.groups, num_blocks, self.block_bytes, strict=True):
            tokens = f"{count * self.tokens_per_block:,} tokens"
            if isinstance(group.spec, Recurrent):
                holds = f"{count:,} states"
            elif isinstance(group.spec, SlidingWindow):
                holds = f"{tokens} in windows of {group.spec.window_size:,}"
            else:
                holds = f"{tokens} of input" if isinstance(group.spec, CrossAttention) else tokens
            parts.append(f"{format_size(count * size)} = {holds}")
        return " + ".join(parts)

    def _describe_draft(self) -> str:
        if not self.draft:
            return ""
        weight_bytes, (_, count, _), block_bytes = self.draft
        pool = f"{format_size(count * block_bytes)} = {count * self.tokens_per_block:,} tokens"
        return f"; draft model {format_size(weight_bytes)}, with a KV pool of {pool}"

    def __str__(self) -> str:
        device = [group.num_device_blocks for group in self.groups]
        host = [group.num_host_blocks for group in self.groups]
        lowered = ", ".join(f"{name} from {old:,} to {new:,}" for name, old, new in self.lowered)
        packed = f" + {format_size(self.packed_bytes)} for packed_weights" if self.packed_bytes else ""
        free = format_size(self.free_bytes - self.packed_bytes)
        return (
            f"weights {format_size(self.weight_bytes)}{packed}; {free} free; "
            f"KV pool {self._describe_pools(device)} (set by {self.limited_by})"
            f"{f'; host pool {self._describe_pools(host)}' if any(host) else ''}; "
            f"longest request {self.max_model_len:,} tokens{self._describe_draft()}"
            f"{f'; lowered to fit: {lowered}' if lowered else ''}"
            f"{f'; {self.note}' if self.note else ''}"
        )
