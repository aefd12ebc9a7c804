"""The prefix index: which ranks have which blocks of one cache group, rebuilt from their KV events."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, repeat
from operator import attrgetter, or_

from shoal.cache.events import Change, Created, Removed, Stored
from shoal.cache.pool import DEVICE

_BLOCK_HASH, _CACHE_LEVEL = map(attrgetter, ("block_hash", "cache_level"))


class PrefixIndex:
    """Maps a block's short hash to a *rank mask*: bit 2r if rank r has it in any tier, bit 2r + 1 if on its device.

    So matching a prompt costs one look-up for each block, however many ranks there are. A *pending* block is one that
    a rank has not reported yet, but will compute for a request that has been routed to it.

    Most blocks are on one rank only. A run of such blocks is added and removed by `dict`'s own loops.
    Most requests' pending blocks are in no other prompt. So they are indexed only once a prompt has the first of them,
    which any prompt must have that has a later one.
    """

    def __init__(self, num_ranks: int) -> None:
        self._cached: dict[int, int] = {}  # short hash -> rank mask
        self._pending: dict[int, int] = {}  # short hash -> rank mask
        self._unindexed: dict[int, tuple[int, Sequence[int]]] = {}  # first block -> (rank, a request's pending blocks)
        # By rank and short hash: the requests beyond the first that will compute a pending block.
        self._further_requests: list[Counter[int]] = []
        # By rank and tier: the mask of a block that only this rank has. Most blocks are such, and share these objects.
        self._rank_masks: list[tuple[int, int]] = []
        self.grow(num_ranks)

    def grow(self, num_ranks: int) -> None:
        """Make room for at least so many ranks."""
        for rank in range(len(self._rank_masks), num_ranks):
            self._further_requests.append(Counter())
            self._rank_masks.append((3 << 2 * rank, 1 << 2 * rank))

    def __len__(self) -> int:
        """The number of distinct cached blocks."""
        return len(self._cached)

    def apply(self, rank: int, change: Change) -> None:
        """Apply one KV event of a rank."""
        if isinstance(change, Stored) and change.device_hashes:
            self._set(self._cached, change.device_hashes, rank, DEVICE)
        elif isinstance(change, Stored):
            for tier, blocks in groupby(change.blocks, _CACHE_LEVEL):
                self._set(self._cached, list(map(_BLOCK_HASH, blocks)), rank, tier)
        elif isinstance(change, Removed):
            self._clear(self._cached, change.block_hashes, rank)
        elif isinstance(change, Created):
            self.clear_rank(rank)
        else:
            self._set(self._cached, [change.block_hash], rank, change.cache_level[1])

    def clear_rank(self, rank: int) -> None:
        """Drop a rank's cached blocks. Its pending blocks stay."""
        self._clear(self._cached, list(self.tiers_of(rank)), rank)

    def tiers_of(self, rank: int) -> dict[int, int]:
        """The tier of each block that a rank has cached, by short hash. It scans the whole index."""
        both_bits = self._rank_masks[rank][DEVICE]
        return {block: int(mask & both_bits != both_bits) for block, mask in self._cached.items() if mask & both_bits}

    def add_pending(self, rank: int, blocks: Sequence[int]) -> None:
        """Count these consecutive blocks as on a rank's device, until a matching `remove_pending`."""
        if blocks and self._unindexed.setdefault(blocks[0], run := (rank, blocks)) is not run:
            self._index_pending(rank, blocks)

    def _index_pending(self, rank: int, blocks: Sequence[int]) -> None:
        if not self._pending.keys().isdisjoint(blocks):
            pending, bits = self._pending.get, self._rank_masks[rank][DEVICE]
            self._further_requests[rank].update(block for block in blocks if pending(block, 0) & bits)
        self._set(self._pending, blocks, rank, DEVICE)

    def remove_pending(self, rank: int, blocks: Sequence[int]) -> None:
        """Undo one `add_pending`. A block stays pending while another request will also compute it."""
        if blocks and self._unindexed.get(blocks[0]) == (rank, blocks):
            del self._unindexed[blocks[0]]
            return
        further = self._further_requests[rank]
        if further and (staying := further.keys() & blocks):
            blocks = [block for block in blocks if block not in staying]
            for block in staying:
                if count := further.pop(block) - 1:
                    further[block] = count
        self._clear(self._pending, blocks, rank)

    def cached_mask(self, block: int) -> int:
        """The mask of the ranks that have a block cached, and not merely pending."""
        return self._cached.get(block, 0)

    def masks(self, blocks: Sequence[int]) -> Iterator[int]:
        """For each of a prompt's blocks, the mask of the ranks on which it is cached or pending."""
        for first in self._unindexed.keys() & blocks:
            self._index_pending(*self._unindexed.pop(first))
        cached = map(self._cached.get, blocks, repeat(0))
        return map(or_, cached, map(self._pending.get, blocks, repeat(0))) if self._pending else cached

    def _set(self, masks: dict[int, int], blocks: Sequence[int], rank: int, tier: int) -> None:
        """Set a rank's two bits in each block's mask to say that the block is in this tier."""
        own = self._rank_masks[rank][tier]
        before = list(map(masks.setdefault, blocks, repeat(own)))
        if before.count(own) < len(before):
            keep = ~self._rank_masks[rank][DEVICE]
            for block, mask in zip(blocks, before, strict=True):
                masks[block] = others | own if (others := mask & keep) else own

    def _clear(self, masks: dict[int, int], blocks: Sequence[int], rank: int) -> None:
        """Clear a rank's two bits in each block's mask, and drop the masks that become empty."""
        both_bits = self._rank_masks[rank][DEVICE]
        before = list(map(masks.pop, blocks, repeat(0)))
        if before.count(both_bits) < len(before):
            keep = ~both_bits
            masks.update((block, others) for block, mask in zip(blocks, before, strict=True) if (others := mask & keep))
