"""What the cache has of a sequence: the longest start from which every group can go on."""

from collections.abc import Sequence
from dataclasses import dataclass

from shoal.cache.group import CacheGroup
from shoal.cache.hashing import TOKEN_BYTES, HashChain
from shoal.cache.lease import BlockTable, Books, InputTable, StateTable, TokenTable, WindowTable
from shoal.cache.pool import DEVICE, Block
from shoal.cache.specs import CrossAttention, Recurrent, SlidingWindow, TokenCacheSpec, hits


@dataclass(slots=True)
class Match:
    """It stays true only until the cache next changes."""

    tokens: int
    parting: int  # where the sequence leaves what is cached. A hit ends sooner if there is no snapshot there
    has_input: bool  # the encoder need not run
    tables: list[BlockTable]


class Matcher:
    def __init__(self, books: Books, groups: Sequence[CacheGroup]) -> None:
        self._books = books
        self._config = books.config
        self._size = books.config.tokens_per_block
        self._groups = groups
        self._paged = [(group, group.spec) for group in groups if isinstance(group.spec, TokenCacheSpec)]
        self._states = next((group for group in groups if isinstance(group.spec, Recurrent)), None)
        self._inputs = next((group for group in groups if isinstance(group.spec, CrossAttention)), None)

    def match(self, chain: HashChain, limit: int) -> Match:
        found = self._input_blocks(chain)
        if chain.input and not found:
            limit = 0
        whole = self._longest(chain, range(limit // self._size, -1, -1))
        shared, partial = self._part_of_block(chain, whole, limit)
        tokens = parting = whole * self._size + shared
        snapshot = None
        if self._states:
            tokens, snapshot = self._latest_snapshot(self._states, chain, parting)
            whole = tokens // self._size
            shared, partial = self._part_of_block(chain, whole, tokens)
        keys, tables = chain.hashes(), list[BlockTable]()
        for number, group in enumerate(self._groups):
            if isinstance(group.spec, TokenCacheSpec):
                blocks = {place: group.index.blocks[keys[place]] for place in group.spec.required_blocks(whole)}
                kind = WindowTable if isinstance(group.spec, SlidingWindow) else TokenTable
                tables.append(table := kind(self._books, number, group, blocks, whole))
                if block := partial.get(group):
                    table.original, table.takes_over = block, self._may_take_over(group, block, shared)
            elif isinstance(group.spec, Recurrent):
                tables.append(StateTable(self._books, number, group, {}, 0))
                tables[-1].original = snapshot
            else:
                assert chain.input
                tables.append(InputTable(self._books, number, group, found, chain.input))
        return Match(tokens, parting, bool(found), tables)

    def _input_blocks(self, chain: HashChain) -> dict[int, Block]:
        if not (self._inputs and chain.input):
            return {}
        keys, blocks = chain.input.all_hashes(), self._inputs.index.blocks
        return {place: blocks[key] for place, key in enumerate(keys)} if keys[-1] in blocks else {}

    def _longest(self, chain: HashChain, candidates: Sequence[int]) -> int:
        """The first of these numbers of whole blocks that will do; else 0."""
        keys, indexes = chain.hashes(), [group.index.blocks for group, _ in self._paged]
        return next(hits([kind for _, kind in self._paged], lambda g, i: keys[i] in indexes[g], candidates), 0)

    def _part_of_block(self, chain: HashChain, whole: int, limit: int) -> tuple[int, dict[CacheGroup, Block]]:
        """How many tokens of the next block every group has, and in which block."""
        if not (self._config.enable_partial_reuse and (rest := chain.block(whole, limit))):
            return 0, {}
        found = [group.index.closest_child(chain.parent(whole), rest) for group, _ in self._paged]
        shared = min(count for _, count in found)
        usable = {
            group: block
            for (group, kind), (block, _) in zip(self._paged, found, strict=True)
            if block
            and (self._may_take_over(group, block, shared) or self._may_copy(group, len(kind.required_blocks(whole))))
        }
        return (shared, usable) if len(usable) == len(found) else (0, {})

    def _may_take_over(self, group: CacheGroup, block: Block, shared: int) -> bool:
        if not block.idle or not block.on_device or group.index.children(block.key):
            return False
        # Taking over destroys the tokens that did not match, so where a copy is allowed, it is preferred.
        return not self._config.copy_on_partial_reuse or shared * TOKEN_BYTES == len(block.tokens)

    def _may_copy(self, group: CacheGroup, blocks_before: int) -> bool:
        return self._config.copy_on_partial_reuse and blocks_before + 2 <= group.pools[DEVICE].capacity

    def _latest_snapshot(self, states: CacheGroup, chain: HashChain, limit: int) -> tuple[int, Block | None]:
        """The last, up to that position, from which the other groups can go on too."""
        for place in range((limit - 1) // self._size, -1, -1):
            if siblings := states.index.children(chain.parent(place)):
                rest = chain.block(place, limit)
                for snapshot in reversed([block for block in siblings if rest.startswith(block.tokens)]):
                    end = place * self._size + len(snapshot.tokens) // TOKEN_BYTES
                    whole, shared = divmod(end, self._size)
                    if self._longest(chain, [whole]) == whole and self._part_of_block(chain, whole, end)[0] == shared:
                        return end, snapshot
        return 0, None
