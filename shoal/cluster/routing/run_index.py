"""The run index: which ranks have a block's tokens cached at any position.

With `cache_reuse`, a worker can reuse a *run* of consecutive cached blocks at another position in a new prompt. The
router uses this index to find the rank with the longest such run.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from shoal.cache.events import Change, Created, Removed, Stored
from shoal.cache.hashing import TOKEN_BYTES, HashChain, short_hash


class RunIndex:
    """Indexes blocks by *content hash*, which covers a block's own tokens and its salt, but not the tokens before."""

    def __init__(self, block_size: int, min_run_tokens: int) -> None:
        self._block_size = block_size
        self._min_run_tokens = min_run_tokens
        self._counts: dict[int, Counter[int]] = {}  # content hash -> rank -> how many such blocks it has
        self._contents: defaultdict[int, dict[int, int]] = defaultdict(dict)  # rank -> short hash -> content hash

    def apply(self, rank: int, change: Change) -> None:
        """Apply one KV event of a rank."""
        if isinstance(change, Stored):
            for block in change.blocks:
                content = self._contents[rank][block.block_hash] = hash((change.scope, block.tokens))
                self._counts.setdefault(content, Counter())[rank] += 1
        elif isinstance(change, Removed):
            self._remove(rank, change.block_hashes)
        elif isinstance(change, Created):
            self.clear_rank(rank)

    def clear_rank(self, rank: int) -> None:
        self._remove(rank, list(self._contents[rank]))

    def _remove(self, rank: int, blocks: Iterable[int]) -> None:
        for block in blocks:
            counts = self._counts[content := self._contents[rank].pop(block)]
            counts[rank] -= 1
            if not counts[rank]:
                del counts[rank]
            if not counts:
                del self._counts[content]

    def longest_runs(self, prompt: HashChain, overlaps: Sequence[int]) -> dict[int, int]:
        """By rank, the length in blocks of its longest run in the prompt, after its first `overlaps[rank]` blocks.

        A run may start at any token. Ranks whose longest run is under `min_run_tokens` are left out.
        """
        size, scope, data = self._block_size, short_hash(prompt.root_hash), prompt.tokens.tobytes()
        open_runs: dict[tuple[int, int], int] = {}  # (rank, position at which the next block must start) -> blocks
        longest: dict[int, int] = {}
        for start in range(min(overlaps, default=0) * size, len(prompt.tokens) - size):
            for rank in self._counts.get(hash((scope, data[start * TOKEN_BYTES : (start + size) * TOKEN_BYTES])), ()):
                if start >= overlaps[rank] * size:
                    blocks = open_runs[rank, start + size] = open_runs.pop((rank, start), 0) + 1
                    longest[rank] = max(blocks, longest.get(rank, 0))
        return {rank: blocks for rank, blocks in longest.items() if blocks * size >= self._min_run_tokens}
