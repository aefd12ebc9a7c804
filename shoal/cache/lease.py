"""A lease: one running request's hold on the KV cache."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from shoal.cache.hashing import HashChain
from shoal.cache.pool import DEVICE, NO_BLOCK
from shoal.cache.runs import TokenRun
from shoal.request import EvictionHint, KvCacheRetention

if TYPE_CHECKING:
    from shoal.cache.block_table import BlockTable


@dataclass(slots=True)
class Lease:
    """A request's block tables, one for each cache group, from its admission until it ends or is preempted.

    The blocks in them cannot be evicted. A preempted request gets a new lease when it is admitted again.
    """

    chain: HashChain
    num_prompt_tokens: int
    retention: KvCacheRetention | None
    tables: list["BlockTable"]
    eviction_hint: EvictionHint | None = None
    is_onboarded: bool = False  # every matched block is on the device, so the request can start to compute
    num_allocated_tokens: int = 0  # the request can compute up to this position without more blocks
    next_commit_at: int = 0  # with fewer computed tokens than this, there is nothing new to commit
    moved_runs: list[TokenRun] = field(default_factory=list)  # not yet reached; their KV is copied, not computed
    table_updates: list[tuple[int, int, int]] = field(default_factory=list)  # (group, block index, id) for the runner

    @property
    def onboarding_failed(self) -> bool:
        """Whether a matched block was lost on its way to the device. The request then needs a new match and lease."""
        return not self.is_onboarded and any(
            not block.hash and block.ids[DEVICE] == NO_BLOCK for table in self.tables for block in table.referenced()
        )

    def skip_moved_runs(self, position: int) -> int:
        """Return the first position from this one on that must be computed, and forget the runs that it passes."""
        while self.moved_runs and self.moved_runs[0].start == position:
            position = self.moved_runs.pop(0).end
        return position
