"""The base of all block tables. `attention_tables.py` and `state_table.py` have one subclass for each cache spec."""

import sys
from abc import ABC, abstractmethod

from shoal.cache.copies import BlockCopy
from shoal.cache.group import CacheGroup
from shoal.cache.hashing import HashChain
from shoal.cache.lease import Lease
from shoal.cache.pool import DEVICE, NO_BLOCK, Block

UNLIMITED = sys.maxsize


class BlockTable(ABC):
    """One request's blocks in one cache group.

        match -> acquire -> onboard -> make_private_copies -> (allocate -> commit)* -> commit_last -> release

    A prefix match creates the table. Until `acquire` it references nothing, and is valid only until the cache next
    changes. If the match ends inside a block, `partial_hit` is the cached block (or state snapshot) that the next
    block starts from: the table copies it or, with `takes_over`, writes on in that very block.
    """

    def __init__(
        self,
        group: CacheGroup,
        blocks: dict[int, Block],
        next_index: int,
        partial_hit: Block | None = None,
        takes_over: bool = False,
    ) -> None:
        self.group = group
        self.blocks = blocks  # by block index; a sliding window leaves gaps
        self._next_index = next_index  # of the first block that is not yet allocated
        self._partial_hit = partial_hit  # referenced until it has been copied
        self._takes_over = takes_over
        self._block_size = group.config.tokens_per_block

    def referenced(self) -> list[Block]:
        """Return every block that the table references, ancestors first."""
        return [*self.blocks.values(), *([self._partial_hit] if self._partial_hit else [])]

    @abstractmethod
    def _num_new_blocks(self, num_tokens: int) -> int:
        """Return the most newly allocated blocks that it holds at once on the way to `num_tokens`."""

    def num_blocks_to_admit(self, num_tokens: int) -> int:
        """Return the available device blocks that acquiring this table and reaching `num_tokens` would use up."""
        new = self._num_new_blocks(num_tokens)
        if self._partial_hit and not self._takes_over:
            new = max(new, 1 + (not self._partial_hit.referenced_on_device))
        return new + sum(not block.referenced_on_device for block in self.blocks.values())

    def num_blocks_to_grow(self, lease: Lease, num_tokens: int) -> int:
        """Return the device blocks that an acquired table still needs in order to reach `num_tokens`."""
        new = max(0, self._num_new_blocks(num_tokens))
        if lease.is_onboarded:
            return new
        if self._partial_hit:  # the block and its copy are referenced together, but only for a moment
            new = max(1, new - (self._partial_hit.ref_count == 1))
        return new + len({block for block in self.referenced() if block.ids[DEVICE] == NO_BLOCK})

    def acquire(self, lease: Lease) -> None:
        """Take a reference to each matched block."""
        for index, block in self.blocks.items():
            self.group.acquire(block)
            block.hits += 1
            self._apply_retention(lease, index, block)
        if self._partial_hit and self._takes_over:
            self.group.take_over(self._partial_hit)
            self.blocks[self._next_index], self._partial_hit = self._partial_hit, None
            self._next_index += 1
        elif self._partial_hit:
            self.group.acquire(self._partial_hit)
            self._partial_hit.hits += 1
        self.group.counters.alloc_total_blocks += len(self.blocks)

    def onboard(self) -> bool:
        """Start to onboard as many host-only blocks as there is room for. Return whether all are on the device."""
        blocks = self.referenced()
        absent = list(dict.fromkeys(block for block in blocks if block.ids[DEVICE] == NO_BLOCK))
        for block in absent[: self.group.reserve(len(absent))]:
            self.group.onboard(block)
        return all(block.on_device for block in blocks)

    def make_private_copies(self, lease: Lease) -> bool:
        """Copy the cached data that the request will write beside, if there is room. Return whether that is done."""
        if (source := self._partial_hit) and self.group.reserve(1):
            self._copy(source, self._append_block(lease))
            self.group.release(source)
            self._partial_hit = None
        return self._partial_hit is None

    @abstractmethod
    def allocate(self, lease: Lease, num_scheduled_tokens: int, num_tokens: int) -> int:
        """Allocate towards `num_tokens`, as far as blocks are free now. Return the position that it can compute to."""

    @abstractmethod
    def commit(self, lease: Lease, num_computed_tokens: int) -> None:
        """Add the newly completed blocks to the prefix tree, where other requests can hit them."""

    def commit_last(self, lease: Lease, num_computed_tokens: int, num_scheduled_tokens: int) -> None:  # noqa: B027
        """Commit the block that the request was still writing, now that it stops."""

    def prepare_draft(self) -> bool:
        """Prepare for a step that verifies draft tokens, and may be undone. Return False if there is no room to."""
        return True

    def resolve_draft(self, lease: Lease, all_accepted: bool) -> bool:
        """Keep or roll back a step that verified draft tokens. Return False if the whole step was rolled back.

        Attention needs no rollback: the KV of rejected tokens is overwritten by the next step.
        """
        return True

    def release(self) -> None:
        """Drop all references, last block first, so that a sequence's tail is evicted before its head."""
        for block in reversed(self.referenced()):
            self.group.release(block)

    def _new_block(self) -> Block:
        self.group.counters.alloc_total_blocks += 1
        self.group.counters.alloc_new_blocks += 1
        return self.group.allocate()

    def _set_block(self, lease: Lease, index: int, block: Block) -> None:
        self.blocks[index] = block
        lease.table_updates.append((self.group.id, index, block.ids[DEVICE]))

    def _append_block(self, lease: Lease) -> Block:
        self._set_block(lease, self._next_index, block := self._new_block())
        self._next_index += 1
        return block

    def _append_blocks_for(self, lease: Lease, num_tokens: int) -> None:
        if (new := self._num_new_blocks(num_tokens)) > 0:
            for _ in range(self.group.reserve(new)):
                self._append_block(lease)

    def _copy(self, source: Block, destination: Block) -> None:
        self.group.pending_copies.append(BlockCopy(self.group.id, source.ids[DEVICE], destination.ids[DEVICE]))

    def _apply_retention(self, lease: Lease, index: int, block: Block) -> None:
        """Give a referenced block the lease's retention priority and frequency class."""
        # The router may follow only a sample of the blocks, so a hit here counts too.
        hint = lease.eviction_hint
        block.frequency_class = max(hint.frequency_class(index * self._block_size), block.hits > 0) if hint else 0
        if lease.retention and (wanted := lease.retention.at(index * self._block_size, lease.num_prompt_tokens)):
            priority, block.duration_ms = wanted
            self.group.tree.set_priority(block, priority)

    def _commit_block(self, lease: Lease, block_hash: bytes, chain: HashChain, end: int) -> bool:
        """Commit the block that ends at position `end`.

        Return False, having done nothing, if an equal block is being onboarded: that copy may yet fail.
        """
        group, index = self.group, (end - 1) // self._block_size
        block, cached = self.blocks[index], group.tree.blocks.get(block_hash)
        if cached is None:
            self._apply_retention(lease, index, block)
            group.tree.add(block, block_hash, chain, end)
            return True
        if cached.copying_to == DEVICE:
            return False
        # Another request computed the same block first. Switch to that one, and free the duplicate.
        group.acquire(cached)
        self._apply_retention(lease, index, cached)
        if not cached.on_device:
            group.onboard_from_duplicate(cached, block)
        group.release(block)
        self._set_block(lease, index, cached)
        return True
