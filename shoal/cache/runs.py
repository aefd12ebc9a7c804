"""The `cache_reuse` setting: finds runs of a prompt's tokens that are cached at other positions.

Such a run's KV is copied and its keys are rotated to the new position, instead of being computed. That is approximate,
since the run was computed after other text.

Every cached block is indexed by its aligned n-grams. A run of at least 2n - 1 tokens covers one of them, so the prompt
is probed once at each position, and only a few candidates are extended. The search is near-linear in the prompt.
"""

from itertools import islice
from typing import NamedTuple

from shoal.cache.hashing import TOKEN_BYTES, HashChain, common_prefix_length
from shoal.cache.pool import Block
from shoal.cache.prefix_tree import PrefixTree

_MAX_CANDIDATES = 8  # of the blocks that contain an n-gram, the newest
_NUM_SINK_TOKENS = 4  # a text's first tokens are attention sinks, so no KV is moved from or to those positions

_Ngram = tuple[bytes, bytes]  # (root hash, tokens): cache salts stay apart


class TokenRun(NamedTuple):
    """Positions `start` to `end` of a prompt, whose tokens are cached at `start - distance`."""

    start: int
    end: int
    distance: int
    blocks: list[Block]  # that hold them


class RunFinder:
    """An n-gram index over a prefix tree's blocks. It subscribes to the tree, and so stays current."""

    def __init__(self, tree: PrefixTree, min_length: int, tokens_per_block: int) -> None:
        self._tree = tree
        self._min_length = min_length
        self._block_size = tokens_per_block
        self._n = min(1 << ((min_length + 1) // 2).bit_length() - 1, tokens_per_block)  # it divides a block
        self._occurrences: dict[_Ngram, dict[Block, int]] = {}  # the n-gram's offset in each block that has it
        tree.subscribe(self)

    def _ngrams_of(self, block: Block) -> dict[_Ngram, int]:
        step = self._n * TOKEN_BYTES
        starts = reversed(range(0, len(block.tokens) - step + 1, step))
        return {(block.root_hash, block.tokens[at : at + step]): at // TOKEN_BYTES for at in starts}

    def added(self, block: Block, is_imported: bool) -> None:
        for ngram, offset in self._ngrams_of(block).items():
            self._occurrences.setdefault(ngram, {})[block] = offset

    def removed(self, block: Block) -> None:
        for ngram in self._ngrams_of(block):
            del self._occurrences[ngram][block]
            if not self._occurrences[ngram]:
                del self._occurrences[ngram]

    def find(self, chain: HashChain, start: int, end: int) -> list[TokenRun]:
        """Return disjoint cached runs between two positions of a sequence, chosen greedily from left to right."""
        text, runs = chain.tokens[:end].tobytes(), []
        position = earliest = max(start, _NUM_SINK_TOKENS)
        while position + self._n <= end:
            ngram = (chain.root_hash, text[position * TOKEN_BYTES : (position + self._n) * TOKEN_BYTES])
            if occurrences := self._occurrences.get(ngram):
                candidates = islice(reversed(occurrences.items()), _MAX_CANDIDATES)
                extended = (self._extend(text, position, earliest, block, offset) for block, offset in candidates)
                run = max(extended, key=lambda run: (run.end - run.start, not run.blocks[-1].approximate))
                if run.end - run.start >= self._min_length:
                    runs.append(run)
                    position = earliest = run.end
                    continue
            position += 1
        return runs

    def _extend(self, text: bytes, position: int, earliest: int, block: Block, offset: int) -> TokenRun:
        """Extend a match between `position` of the text and `offset` of a block: back to `earliest`, and forwards."""
        size = self._block_size
        distance = position - block.block_index * size - offset
        start, earliest = position, max(earliest, _NUM_SINK_TOKENS + distance)
        while start > earliest:
            if not offset:
                if (parent := self._tree.blocks.get(block.parent_hash)) is None:
                    break
                block, offset = parent, size
            before = text[max(earliest, start - offset) * TOKEN_BYTES : start * TOKEN_BYTES]
            length = common_prefix_length(block.tokens[: offset * TOKEN_BYTES][::-1], before[::-1])
            start, offset = start - length, offset - length
            if offset:
                break
        blocks = [block]
        after = text[start * TOKEN_BYTES : (start + size) * TOKEN_BYTES]
        end = start + common_prefix_length(block.tokens[offset * TOKEN_BYTES :], after)
        while end - distance == (blocks[-1].block_index + 1) * size:
            after = text[end * TOKEN_BYTES : (end + size) * TOKEN_BYTES]
            child, length = self._tree.closest_child(blocks[-1].hash, after)
            if child is None:
                break
            blocks.append(child)
            end += length
        return TokenRun(max(start, earliest), end, distance, blocks)
