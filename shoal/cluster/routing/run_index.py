"""Which ranks hold a block's tokens at any position, for routing where cached runs may be moved."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from shoal.cache.events import Change, Created, Removed, Stored
from shoal.cache.hashing import TOKEN_BYTES, HashChain, short_hash


class RunIndex:
    def __init__(self, tokens_per_block: int, shortest: int) -> None:
        self._size = tokens_per_block
        self._shortest = shortest
        self._holders: dict[int, Counter[int]] = {}  # by content: how many such blocks each rank has
        self._contents: defaultdict[int, dict[int, int]] = defaultdict(dict)  # by rank and block

    def apply(self, rank: int, change: Change) -> None:
        if isinstance(change, Stored):
            for block in change.blocks:
                content = self._contents[rank][block.block_hash] = hash((change.scope, block.tokens))
                self._holders.setdefault(content, Counter())[rank] += 1
        elif isinstance(change, Removed):
            self._remove(rank, change.block_hashes)
        elif isinstance(change, Created):
            self.forget(rank)

    def forget(self, rank: int) -> None:
        self._remove(rank, list(self._contents[rank]))

    def _remove(self, rank: int, blocks: Iterable[int]) -> None:
        for block in blocks:
            holders = self._holders[content := self._contents[rank].pop(block)]
            holders[rank] -= 1
            if not holders[rank]:
                del holders[rank]
            if not holders:
                del self._holders[content]

    def longest(self, prompt: HashChain, prefixes: Sequence[int]) -> dict[int, int]:
        """By rank, the most blocks that follow each other in the prompt, past the blocks of that rank's prefix."""
        size, scope, text = self._size, short_hash(prompt.root), prompt.tokens.tobytes()
        runs: dict[tuple[int, int], int] = {}  # by rank, and the position at which the next block would start
        longest: dict[int, int] = {}
        for at in range(min(prefixes, default=0) * size, len(prompt.tokens) - size):
            for rank in self._holders.get(hash((scope, text[at * TOKEN_BYTES : (at + size) * TOKEN_BYTES])), ()):
                if at >= prefixes[rank] * size:
                    blocks = runs[rank, at + size] = runs.pop((rank, at), 0) + 1
                    longest[rank] = max(blocks, longest.get(rank, 0))
        return {rank: blocks for rank, blocks in longest.items() if blocks * size >= self._shortest}
