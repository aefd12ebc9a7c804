"""The block table of linear-attention layers, whose one block is a recurrent state."""

from bisect import insort

from shoal.cache.block_table import UNLIMITED, BlockTable
from shoal.cache.group import CacheGroup
from shoal.cache.lease import Lease
from shoal.cache.pool import Block


class RecurrentStateTable(BlockTable):
    """A request's live state, at block index 0, and the snapshots of it that prefix caching keeps.

    Every token overwrites the live state, so it cannot be shared. Instead a step is made to end at each requested
    position, and the state is copied to a snapshot before the next step.
    """

    def __init__(self, group: CacheGroup, matched_snapshot: Block | None) -> None:
        super().__init__(group, {}, 0, matched_snapshot)
        self.snapshot_requests: list[int] = []  # positions, ascending
        # By position. Each is committed once its step is known to have given no NaN.
        self.uncommitted_snapshots: dict[int, Block] = {}
        self._state_before_draft: Block | None = None

    def referenced(self) -> list[Block]:
        backup = [self._state_before_draft] if self._state_before_draft else []
        return [*super().referenced(), *self.uncommitted_snapshots.values(), *backup]

    def _num_new_blocks(self, num_tokens: int) -> int:
        return 1 - self._next_index

    def acquire(self, lease: Lease) -> None:
        super().acquire(lease)
        if self._partial_hit:
            self._apply_retention(lease, self._partial_hit.block_index, self._partial_hit)

    def request_snapshot(self, lease: Lease, position: int) -> None:
        """Ask for a snapshot at a position that no scheduled step has passed."""
        if position not in self.snapshot_requests:
            insort(self.snapshot_requests, position)
            lease.num_allocated_tokens = min(lease.num_allocated_tokens, position)

    def allocate(self, lease: Lease, num_scheduled_tokens: int, num_tokens: int) -> int:
        self._append_blocks_for(lease, num_tokens)
        if not self.blocks:
            return 0
        requests = self.snapshot_requests
        if requests and requests[0] == num_scheduled_tokens:
            if self.group.reserve(1):
                self.uncommitted_snapshots[num_scheduled_tokens] = self._copy_of_state()
                lease.next_commit_at = 0
            elif self.group.num_available:
                return num_scheduled_tokens  # wait: an offload is about to free a block
            del requests[0]
        return requests[0] if requests else UNLIMITED

    def commit(self, lease: Lease, num_computed_tokens: int) -> None:
        for position in list(self.uncommitted_snapshots):
            if position <= num_computed_tokens:
                self._commit_snapshot(lease, position, self.uncommitted_snapshots[position])
                self.group.release(self.uncommitted_snapshots.pop(position))
            else:
                lease.next_commit_at = 0  # try again after the next step

    def commit_last(self, lease: Lease, num_computed_tokens: int, num_scheduled_tokens: int) -> None:
        """Commit the live state itself as a snapshot, unless a step in flight is still changing it."""
        self.commit(lease, num_computed_tokens)
        can_be_hit = self.group.config.enable_partial_reuse or not num_computed_tokens % self._block_size
        if num_computed_tokens == num_scheduled_tokens > 0 and self.blocks and can_be_hit:
            self._commit_snapshot(lease, num_computed_tokens, self.blocks[0])

    def prepare_draft(self) -> bool:
        if self.group.reserve(1):
            self._state_before_draft = self._copy_of_state()
        return self._state_before_draft is not None

    def resolve_draft(self, lease: Lease, all_accepted: bool) -> bool:
        unused, self._state_before_draft = self._state_before_draft, None
        assert unused
        if not all_accepted:
            backup, unused = unused, self.blocks[0]
            self._set_block(lease, 0, backup)
        self.group.release(unused)
        return all_accepted

    def _copy_of_state(self) -> Block:
        self._copy(self.blocks[0], block := self._new_block())
        return block

    def _commit_snapshot(self, lease: Lease, position: int, block: Block) -> None:
        if (block_hash := lease.chain.hash_ending_at(position)) not in self.group.tree.blocks:
            self._apply_retention(lease, (position - 1) // self._block_size, block)
            self.group.tree.add(block, block_hash, lease.chain, position)
