"""The prefix index: which ranks have which blocks of one cache group, rebuilt from their KV events."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from shoal.cache.events import Change, Created, Removed, Stored
from shoal.cache.pool import DEVICE


class PrefixIndex:
    """Maps a block's short hash to a *rank mask*: bit 2r if rank r has it in any tier, bit 2r + 1 if on its device.

    So matching a prompt costs one look-up for each block, however many ranks there are. A *pending* block is one that
    a rank has not reported yet, but will compute for a request that has been routed to it.
    """

    def __init__(self, num_ranks: int) -> None:
        self._cached: dict[int, int] = {}  # short hash -> rank mask
        self._pending: dict[int, int] = {}  # short hash -> rank mask
        self._pending_counts: list[Counter[int]] = []  # by rank and short hash: the requests that will compute it
        # By rank and tier: the mask of a block that only this rank has. Most blocks are such, and share these objects.
        self._rank_masks: list[tuple[int, int]] = []
        self.grow(num_ranks)

    def grow(self, num_ranks: int) -> None:
        """Make room for at least so many ranks."""
        for rank in range(len(self._rank_masks), num_ranks):
            self._pending_counts.append(Counter())
            self._rank_masks.append((3 << 2 * rank, 1 << 2 * rank))

    def __len__(self) -> int:
        """The number of distinct cached blocks."""
        return len(self._cached)

    def apply(self, rank: int, change: Change) -> None:
        """Apply one KV event of a rank."""
        if isinstance(change, Stored):
            for block in change.blocks:
                self._set(self._cached, block.block_hash, rank, block.cache_level)
        elif isinstance(change, Removed):
            self._clear(self._cached, change.block_hashes, rank)
        elif isinstance(change, Created):
            self.clear_rank(rank)
        else:
            self._set(self._cached, change.block_hash, rank, change.cache_level[1])

    def clear_rank(self, rank: int) -> None:
        """Drop a rank's cached blocks. Its pending blocks stay."""
        self._clear(self._cached, list(self.tiers_of(rank)), rank)

    def tiers_of(self, rank: int) -> dict[int, int]:
        """The tier of each block that a rank has cached, by short hash. It scans the whole index."""
        both_bits = self._rank_masks[rank][DEVICE]
        return {block: int(mask & both_bits != both_bits) for block, mask in self._cached.items() if mask & both_bits}

    def add_pending(self, rank: int, blocks: Sequence[int]) -> None:
        """Count these blocks as on a rank's device, until a matching `remove_pending`."""
        self._pending_counts[rank].update(blocks)
        for block in blocks:
            self._set(self._pending, block, rank, DEVICE)

    def remove_pending(self, rank: int, blocks: Sequence[int]) -> None:
        """Undo one `add_pending`. A block stays pending while another request will also compute it."""
        counts = self._pending_counts[rank]
        unreferenced = []
        for block in blocks:
            if counts[block] > 1:
                counts[block] -= 1
            else:
                counts.pop(block)
                unreferenced.append(block)
        self._clear(self._pending, unreferenced, rank)

    def cached_mask(self, block: int) -> int:
        """The mask of the ranks that have a block cached, and not merely pending."""
        return self._cached.get(block, 0)

    def masks(self, blocks: Iterable[int]) -> Iterator[int]:
        """For each block, the mask of the ranks on which it is cached or pending."""
        cached, pending = self._cached.get, self._pending.get
        return (cached(block, 0) | pending(block, 0) for block in blocks)

    def _set(self, masks: dict[int, int], block: int, rank: int, tier: int) -> None:
        """Set a rank's two bits in a block's mask to say that the block is in this tier."""
        by_tier = self._rank_masks[rank]
        others = masks.get(block, 0) & ~by_tier[DEVICE]
        masks[block] = others | by_tier[tier] if others else by_tier[tier]

    def _clear(self, masks: dict[int, int], blocks: Iterable[int], rank: int) -> None:
        """Clear a rank's two bits in each block's mask, and drop the masks that become empty."""
        keep = ~self._rank_masks[rank][DEVICE]
        for block in blocks:
            if others := masks.pop(block, 0) & keep:
                masks[block] = others
