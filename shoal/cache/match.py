"""Prefix matching: the longest prefix of a sequence from which every cache group can continue."""

from collections.abc import Sequence
from dataclasses import dataclass

from shoal.cache.attention_tables import CrossAttentionTable, FullAttentionTable, SlidingWindowTable
from shoal.cache.block_table import BlockTable
from shoal.cache.group import CacheGroup
from shoal.cache.hashing import TOKEN_BYTES, HashChain
from shoal.cache.pool import DEVICE, Block
from shoal.cache.specs import CrossAttention, Recurrent, SlidingWindow, TokenCacheSpec, prefix_hits
from shoal.cache.state_table import RecurrentStateTable
from shoal.config import KvCacheConfig


@dataclass(slots=True)
class PrefixMatch:
    """The result of a prefix-cache lookup. It references nothing, and is valid only until the cache next changes."""

    num_tokens: int  # that need not be computed
    num_attention_tokens: int  # that the attention layers have cached: more, if no state snapshot lies at their end
    has_encoder_input: bool  # the encoder's output is cached, so the encoder need not run
    tables: list[BlockTable]  # for each group, holding its matched blocks


class PrefixMatcher:
    """Looks a sequence up in all of a cache's groups at once."""

    def __init__(self, config: KvCacheConfig, groups: Sequence[CacheGroup]) -> None:
        self._config = config
        self._block_size = config.tokens_per_block
        self._groups = groups
        self._token_groups = [(group, group.spec) for group in groups if isinstance(group.spec, TokenCacheSpec)]
        self._state_group = next((group for group in groups if isinstance(group.spec, Recurrent)), None)
        self._cross_group = next((group for group in groups if isinstance(group.spec, CrossAttention)), None)

    def match(self, chain: HashChain, max_tokens: int) -> PrefixMatch:
        input_blocks = self._match_encoder_input(chain)
        if chain.encoder_input and not input_blocks:
            max_tokens = 0
        num_full = self._first_hit(chain, range(max_tokens // self._block_size, -1, -1))
        num_partial, partial_hits = self._match_partial_block(chain, num_full, max_tokens)
        num_tokens = num_attention_tokens = num_full * self._block_size + num_partial
        snapshot = None
        if self._state_group:
            num_tokens, snapshot = self._latest_snapshot(self._state_group, chain, num_attention_tokens)
            num_full = num_tokens // self._block_size
            num_partial, partial_hits = self._match_partial_block(chain, num_full, num_tokens)
        hashes, tables = chain.hashes(), list[BlockTable]()
        for group in self._groups:
            if isinstance(group.spec, TokenCacheSpec):
                blocks = {index: group.tree.blocks[hashes[index]] for index in group.spec.required_blocks(num_full)}
                partial_hit = partial_hits.get(group)
                takes_over = partial_hit is not None and self._may_take_over(group, partial_hit, num_partial)
                table_class = SlidingWindowTable if isinstance(group.spec, SlidingWindow) else FullAttentionTable
                tables.append(table_class(group, blocks, num_full, partial_hit, takes_over))
            elif isinstance(group.spec, Recurrent):
                tables.append(RecurrentStateTable(group, snapshot))
            else:
                assert chain.encoder_input
                tables.append(CrossAttentionTable(group, input_blocks, chain.encoder_input))
        return PrefixMatch(num_tokens, num_attention_tokens, bool(input_blocks), tables)

    def _match_encoder_input(self, chain: HashChain) -> dict[int, Block]:
        """Return the blocks of the encoder's input by index if all are cached, and otherwise none."""
        if not (self._cross_group and chain.encoder_input):
            return {}
        hashes, cached = chain.encoder_input.all_hashes(), self._cross_group.tree.blocks
        return {index: cached[each] for index, each in enumerate(hashes)} if hashes[-1] in cached else {}

    def _first_hit(self, chain: HashChain, candidates: Sequence[int]) -> int:
        """Return the first candidate number of full blocks after which all attention groups can continue, or 0."""
        hashes, cached = chain.hashes(), [group.tree.blocks for group, _ in self._token_groups]
        specs = [spec for _, spec in self._token_groups]
        return next(prefix_hits(specs, lambda group, index: hashes[index] in cached[group], candidates), 0)

    def _match_partial_block(self, chain: HashChain, index: int, end: int) -> tuple[int, dict[CacheGroup, Block]]:
        """Return how many tokens of the block at `index` every attention group has cached, and in which blocks."""
        if not (self._config.enable_partial_reuse and (tokens := chain.block_tokens(index, end))):
            return 0, {}
        closest = [group.tree.closest_child(chain.parent_hash(index), tokens) for group, _ in self._token_groups]
        length = min(length for _, length in closest)
        usable = {
            group: block
            for (group, spec), (block, _) in zip(self._token_groups, closest, strict=True)
            if block
            and (self._may_take_over(group, block, length) or self._may_copy(group, len(spec.required_blocks(index))))
        }
        return (length, usable) if len(usable) == len(closest) else (0, {})

    def _may_take_over(self, group: CacheGroup, block: Block, num_matched: int) -> bool:
        """Return whether the request may write on in a partly matched block, instead of in a copy."""
        if not block.idle or not block.on_device or group.tree.children(block.hash):
            return False
        # Taking over destroys the tokens that did not match, so where a copy is allowed, it is preferred.
        return not self._config.copy_on_partial_reuse or num_matched * TOKEN_BYTES == len(block.tokens)

    def _may_copy(self, group: CacheGroup, num_blocks_before: int) -> bool:
        """Return whether a partly matched block may be copied. The pool must hold the block and its copy at once."""
        return self._config.copy_on_partial_reuse and num_blocks_before + 2 <= group.pools[DEVICE].capacity

    def _latest_snapshot(self, group: CacheGroup, chain: HashChain, max_tokens: int) -> tuple[int, Block | None]:
        """Return the last state snapshot within `max_tokens` at which attention can continue too, with its position."""
        for index in range((max_tokens - 1) // self._block_size, -1, -1):
            if siblings := group.tree.children(chain.parent_hash(index)):
                tokens = chain.block_tokens(index, max_tokens)
                for snapshot in reversed([block for block in siblings if tokens.startswith(block.tokens)]):
                    end = index * self._block_size + len(snapshot.tokens) // TOKEN_BYTES
                    num_full, num_partial = divmod(end, self._block_size)
                    has_full_blocks = self._first_hit(chain, [num_full]) == num_full
                    if has_full_blocks and self._match_partial_block(chain, num_full, end)[0] == num_partial:
                        return end, snapshot
        return 0, None
