"""Which ranks hold which blocks, rebuilt from their events."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from shoal.cache.events import Change, Created, Removed, Stored
from shoal.cache.pool import DEVICE


class PrefixIndex:
    """A block maps to one integer, with two bits for each rank: 2r, in some tier; 2r + 1, on the device.

    So following a prompt costs one look-up for each block, however many ranks there are.
    """

    def __init__(self, ranks: int) -> None:
        self._blocks: dict[int, int] = {}
        self._promised: dict[int, int] = {}  # the same, for blocks that requests in flight will compute
        self._promises: list[Counter[int]] = []
        self._bits: list[tuple[int, int]] = []  # by tier. Most blocks have one holder, and then share these objects
        self.grow(ranks)

    def grow(self, ranks: int) -> None:
        for rank in range(len(self._bits), ranks):
            self._promises.append(Counter())
            self._bits.append((3 << 2 * rank, 1 << 2 * rank))

    def __len__(self) -> int:
        return len(self._blocks)

    def apply(self, rank: int, change: Change) -> None:
        if isinstance(change, Stored):
            for block in change.blocks:
                self._set(self._blocks, block.block_hash, rank, block.cache_level)
        elif isinstance(change, Removed):
            self._clear(self._blocks, change.block_hashes, rank)
        elif isinstance(change, Created):
            self.forget(rank)
        else:
            self._set(self._blocks, change.block_hash, rank, change.cache_level[1])

    def forget(self, rank: int) -> None:
        self._clear(self._blocks, list(self.holdings(rank)), rank)

    def holdings(self, rank: int) -> dict[int, int]:
        """Each of the rank's blocks, with its tier."""
        both = self._bits[rank][DEVICE]
        return {block: int(mask & both != both) for block, mask in self._blocks.items() if mask & both}

    def promise(self, rank: int, blocks: Sequence[int]) -> None:
        self._promises[rank].update(blocks)
        for block in blocks:
            self._set(self._promised, block, rank, DEVICE)

    def withdraw(self, rank: int, blocks: Sequence[int]) -> None:
        counts = self._promises[rank]
        last = []
        for block in blocks:
            if counts[block] > 1:
                counts[block] -= 1
            else:
                counts.pop(block)
                last.append(block)
        self._clear(self._promised, last, rank)

    def holders(self, block: int) -> int:
        """Who has it now."""
        return self._blocks.get(block, 0)

    def masks(self, blocks: Iterable[int]) -> Iterator[int]:
        """Who has each block, or has been sent a request that will compute it."""
        held, promised = self._blocks.get, self._promised.get
        return (held(block, 0) | promised(block, 0) for block in blocks)

    def _set(self, masks: dict[int, int], block: int, rank: int, tier: int) -> None:
        bits = self._bits[rank]
        others = masks.get(block, 0) & ~bits[DEVICE]
        masks[block] = others | bits[tier] if others else bits[tier]

    def _clear(self, masks: dict[int, int], blocks: Iterable[int], rank: int) -> None:
        keep = ~self._bits[rank][DEVICE]
        for block in blocks:
            if others := masks.pop(block, 0) & keep:
                masks[block] = others
