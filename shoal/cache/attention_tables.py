"""The block tables of attention layers: full, sliding-window and cross-attention."""

from operator import attrgetter

from shoal.cache.block_table import UNLIMITED, BlockTable
from shoal.cache.copies import TokenMove
from shoal.cache.group import CacheGroup
from shoal.cache.hashing import TOKEN_BYTES, HashChain
from shoal.cache.lease import Lease
from shoal.cache.pool import DEVICE, Block
from shoal.cache.runs import TokenRun
from shoal.cache.specs import SlidingWindow


class FullAttentionTable(BlockTable):
    """A block table with one block for every `tokens_per_block` positions of the sequence."""

    def __init__(
        self, group: CacheGroup, blocks: dict[int, Block], next_index: int, partial_hit: Block | None, takes_over: bool
    ) -> None:
        super().__init__(group, blocks, next_index, partial_hit, takes_over)
        self._num_committed = next_index
        self._runs_to_move: list[TokenRun] = []
        self._run_sources: list[Block] = []  # referenced until those runs have been copied

    def referenced(self) -> list[Block]:
        return [*super().referenced(), *self._run_sources]

    def _num_new_blocks(self, num_tokens: int) -> int:
        end = max(num_tokens, self._runs_to_move[-1].end if self._runs_to_move else 0)
        return -(-end // self._block_size) - self._next_index

    def set_runs_to_move(self, runs: list[TokenRun]) -> None:
        """Replace the cached runs that are to be copied into this table, and reference their blocks.

        Their ancestors are referenced too. Those could not be evicted anyway, and must not count as available.
        """
        for block in reversed(self._run_sources):
            self.group.release(block)
        sources: dict[Block, None] = {}
        for run in runs:
            ancestor: Block | None = run.blocks[-1]
            while ancestor and ancestor not in sources:
                sources[ancestor] = None
                ancestor = self.group.tree.blocks.get(ancestor.parent_hash)
        self._runs_to_move, self._run_sources = runs, sorted(sources, key=attrgetter("block_index"))
        for block in self._run_sources:
            self.group.acquire(block)

    def make_private_copies(self, lease: Lease) -> bool:
        if not super().make_private_copies(lease):
            return False
        if self._runs_to_move:
            self._append_blocks_for(lease, 0)  # as far as the last run's end
            if self._num_new_blocks(0) > 0:
                return False
            for start, end, distance, blocks in self._runs_to_move:
                by_index = {block.block_index: block for block in blocks}
                sources = self._token_addresses(by_index, start - distance, end - distance)
                destinations = self._token_addresses(self.blocks, start, end)
                self.group.pending_copies.append(TokenMove(self.group.id, sources, destinations, distance))
            self.set_runs_to_move([])
        return True

    def _token_addresses(self, blocks: dict[int, Block], start: int, end: int) -> list[int]:
        size = self._block_size
        return [blocks[position // size].ids[DEVICE] * size + position % size for position in range(start, end)]

    def allocate(self, lease: Lease, num_scheduled_tokens: int, num_tokens: int) -> int:
        self._append_blocks_for(lease, num_tokens)
        return min(self._next_index * self._block_size, lease.moved_runs[0].start if lease.moved_runs else UNLIMITED)

    def commit(self, lease: Lease, num_computed_tokens: int) -> None:
        if not self.group.config.enable_block_reuse:
            return
        for block_hash in lease.chain.hashes()[self._num_committed : num_computed_tokens // self._block_size]:
            end = (self._num_committed + 1) * self._block_size
            if not self._commit_block(lease, block_hash, lease.chain, end) and self.group.spec.needs_ancestors:
                lease.next_commit_at = 0  # try again after the next step
                return
            self._num_committed += 1

    def commit_last(self, lease: Lease, num_computed_tokens: int, num_scheduled_tokens: int) -> None:
        """Commit the partly filled last block, unless a cached block already starts with all of its tokens."""
        index, chain, tree = self._num_committed, lease.chain, self.group.tree
        if self.group.config.enable_partial_reuse and index == num_computed_tokens // self._block_size:
            tokens = chain.block_tokens(index, num_computed_tokens)
            if tree.closest_child(chain.parent_hash(index), tokens)[1] * TOKEN_BYTES < len(tokens):
                self._apply_retention(lease, index, self.blocks[index])
                tree.add(self.blocks[index], chain.hash_ending_at(num_computed_tokens), chain, num_computed_tokens)


class SlidingWindowTable(FullAttentionTable):
    """A block table that releases each block as it leaves the window. Such a block stays cached until it is evicted."""

    def __init__(
        self, group: CacheGroup, blocks: dict[int, Block], next_index: int, partial_hit: Block | None, takes_over: bool
    ) -> None:
        super().__init__(group, blocks, next_index, partial_hit, takes_over)
        assert isinstance(group.spec, SlidingWindow)
        self._recent_blocks = group.spec.recent_blocks
        self._max_blocks = min(group.spec.max_blocks, group.pools[DEVICE].capacity)
        self._oldest_index = max(group.spec.sink_blocks, next_index - self._recent_blocks)  # the sinks aside

    def _num_new_blocks(self, num_tokens: int) -> int:
        return min(super()._num_new_blocks(num_tokens), self._max_blocks - len(self.blocks))

    def commit(self, lease: Lease, num_computed_tokens: int) -> None:
        super().commit(lease, num_computed_tokens)
        while self._oldest_index < num_computed_tokens // self._block_size - self._recent_blocks:
            self.group.release(self.blocks.pop(self._oldest_index))
            self._oldest_index += 1


class CrossAttentionTable(BlockTable):
    """The block table of an encoder's input. Either all its blocks are cache hits, or the first step writes them."""

    def __init__(self, group: CacheGroup, blocks: dict[int, Block], encoder_input: HashChain) -> None:
        super().__init__(group, blocks, len(blocks))
        self._chain = encoder_input
        self._hashes = encoder_input.all_hashes()
        self._num_committed = len(blocks)

    def _num_new_blocks(self, num_tokens: int) -> int:
        return len(self._hashes) - self._next_index

    def allocate(self, lease: Lease, num_scheduled_tokens: int, num_tokens: int) -> int:
        self._append_blocks_for(lease, num_tokens)
        return 0 if self._num_new_blocks(num_tokens) else UNLIMITED

    def commit(self, lease: Lease, num_computed_tokens: int) -> None:
        if not self.group.config.enable_block_reuse:
            return
        for block_hash in self._hashes[self._num_committed :]:
            end = min((self._num_committed + 1) * self._block_size, len(self._chain.tokens))
            if not self._commit_block(lease, block_hash, self._chain, end):
                lease.next_commit_at = 0  # try again after the next step
                return
            self._num_committed += 1
