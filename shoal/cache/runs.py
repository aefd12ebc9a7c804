"""Finds runs of a prompt's tokens anywhere in the cache, so that their keys and values can be moved.

Each block is indexed by its aligned grams. A run of at least two grams less a token covers one of them, so the
prompt is probed once at each position, and only a few candidates are followed. That is near-linear.
"""

from itertools import islice
from typing import NamedTuple

from shoal.cache.hashing import TOKEN_BYTES, HashChain, shared_tokens
from shoal.cache.index import BlockIndex
from shoal.cache.pool import Block

_CANDIDATES = 8  # the latest blocks with a gram
_FIXED_TOKENS = 4  # models park their attention on a text's first tokens, so none is moved from or to there


class Run(NamedTuple):
    start: int
    end: int
    distance: int  # from where the tokens are cached, to `start`
    blocks: list[Block]  # that hold them


class Runs:
    def __init__(self, index: BlockIndex, shortest: int, tokens_per_block: int) -> None:
        self._index = index
        self._shortest = shortest
        self._size = tokens_per_block
        self._gram = min(1 << ((shortest + 1) // 2).bit_length() - 1, tokens_per_block)
        self._grams: dict[tuple[bytes, bytes], dict[Block, int]] = {}  # (root, tokens) -> each block's offset
        index.watcher = self

    def _grams_of(self, block: Block) -> dict[tuple[bytes, bytes], int]:
        step = self._gram * TOKEN_BYTES
        starts = reversed(range(0, len(block.tokens) - step + 1, step))
        return {(block.root, block.tokens[at : at + step]): at // TOKEN_BYTES for at in starts}

    def added(self, block: Block) -> None:
        for gram, offset in self._grams_of(block).items():
            self._grams.setdefault(gram, {})[block] = offset

    def removed(self, block: Block) -> None:
        for gram in self._grams_of(block):
            del self._grams[gram][block]
            if not self._grams[gram]:
                del self._grams[gram]

    def find(self, chain: HashChain, start: int, limit: int) -> list[Run]:
        """From left to right, the longest that it comes upon, between those positions and under the same salt."""
        text, runs = chain.tokens[:limit].tobytes(), []
        at = floor = max(start, _FIXED_TOKENS)
        while at + self._gram <= limit:
            if places := self._grams.get((chain.root, text[at * TOKEN_BYTES : (at + self._gram) * TOKEN_BYTES])):
                found = (self._around(text, at, floor, *each) for each in islice(reversed(places.items()), _CANDIDATES))
                run = max(found, key=lambda run: (run.end - run.start, not run.blocks[-1].approximate))
                if run.end - run.start >= self._shortest:
                    runs.append(run)
                    at = floor = run.end
                    continue
            at += 1
        return runs

    def _around(self, text: bytes, at: int, floor: int, block: Block, offset: int) -> Run:
        """The whole run in which position `at` is that offset of that block."""
        size, distance = self._size, at - block.place * self._size - offset
        start, floor = at, max(floor, _FIXED_TOKENS + distance)
        while start > floor:
            if not offset:
                if (parent := self._index.blocks.get(block.parent)) is None:
                    break
                block, offset = parent, size
            before = text[max(floor, start - offset) * TOKEN_BYTES : start * TOKEN_BYTES]
            same = shared_tokens(block.tokens[: offset * TOKEN_BYTES][::-1], before[::-1])
            start, offset = start - same, offset - same
            if offset:
                break
        blocks = [block]
        rest = text[start * TOKEN_BYTES : (start + size) * TOKEN_BYTES]
        end = start + shared_tokens(block.tokens[offset * TOKEN_BYTES :], rest)
        while end - distance == (blocks[-1].place + 1) * size:
            child, same = self._index.closest_child(
                blocks[-1].key, text[end * TOKEN_BYTES : (end + size) * TOKEN_BYTES]
            )
            if child is None:
                break
            blocks.append(child)
            end += same
        return Run(max(start, floor), end, distance, blocks)
