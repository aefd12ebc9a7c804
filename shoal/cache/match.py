"""What the cache has of a sequence: the longest start from which every group can go on."""

from collections.abc import Sequence
from dataclasses import dataclass

from shoal.cache.group import Group
from shoal.cache.keys import TOKEN_BYTES, KeyChain
from shoal.cache.kinds import CrossAttention, Recurrent, SlidingWindow, TokenKind, hits
from shoal.cache.lease import Books, InputTable, StateTable, Table, TokenTable, WindowTable
from shoal.cache.pool import DEVICE, Page


@dataclass(slots=True)
class Match:
    """It stays true only until the cache next changes."""

    tokens: int
    parting: int  # where the sequence leaves what is cached. A hit ends sooner if there is no snapshot there
    has_input: bool  # the encoder need not run
    tables: list[Table]


class Matcher:
    def __init__(self, books: Books, groups: Sequence[Group]) -> None:
        self._books = books
        self._config = books.config
        self._size = books.config.tokens_per_block
        self._groups = groups
        self._paged = [(group, group.kind) for group in groups if isinstance(group.kind, TokenKind)]
        self._states = next((group for group in groups if isinstance(group.kind, Recurrent)), None)
        self._inputs = next((group for group in groups if isinstance(group.kind, CrossAttention)), None)

    def match(self, chain: KeyChain, limit: int) -> Match:
        found = self._input_pages(chain)
        if chain.input and not found:
            limit = 0
        whole = self._longest(chain, range(limit // self._size, -1, -1))
        shared, partial = self._part_of_page(chain, whole, limit)
        tokens = parting = whole * self._size + shared
        snapshot = None
        if self._states:
            tokens, snapshot = self._latest_snapshot(self._states, chain, parting)
            whole = tokens // self._size
            shared, partial = self._part_of_page(chain, whole, tokens)
        keys, tables = chain.keys(), list[Table]()
        for number, group in enumerate(self._groups):
            if isinstance(group.kind, TokenKind):
                pages = {place: group.index.pages[keys[place]] for place in group.kind.needs(whole)}
                kind = WindowTable if isinstance(group.kind, SlidingWindow) else TokenTable
                tables.append(table := kind(self._books, number, group, pages, whole))
                if page := partial.get(group):
                    table.original, table.takes_over = page, self._may_take_over(group, page, shared)
            elif isinstance(group.kind, Recurrent):
                tables.append(StateTable(self._books, number, group, {}, 0))
                tables[-1].original = snapshot
            else:
                assert chain.input
                tables.append(InputTable(self._books, number, group, found, chain.input))
        return Match(tokens, parting, bool(found), tables)

    def _input_pages(self, chain: KeyChain) -> dict[int, Page]:
        if not (self._inputs and chain.input):
            return {}
        keys, pages = chain.input.all_keys(), self._inputs.index.pages
        return {place: pages[key] for place, key in enumerate(keys)} if keys[-1] in pages else {}

    def _longest(self, chain: KeyChain, candidates: Sequence[int]) -> int:
        """The first of these numbers of whole pages that will do; else 0."""
        keys, indexes = chain.keys(), [group.index.pages for group, _ in self._paged]
        return next(hits([kind for _, kind in self._paged], lambda g, i: keys[i] in indexes[g], candidates), 0)

    def _part_of_page(self, chain: KeyChain, whole: int, limit: int) -> tuple[int, dict[Group, Page]]:
        """How many tokens of the next page every group has, and in which page."""
        if not (self._config.enable_partial_reuse and (rest := chain.page(whole, limit))):
            return 0, {}
        found = [group.index.closest_child(chain.parent(whole), rest) for group, _ in self._paged]
        shared = min(count for _, count in found)
        usable = {
            group: page
            for (group, kind), (page, _) in zip(self._paged, found, strict=True)
            if page and (self._may_take_over(group, page, shared) or self._may_copy(group, len(kind.needs(whole))))
        }
        return (shared, usable) if len(usable) == len(found) else (0, {})

    def _may_take_over(self, group: Group, page: Page, shared: int) -> bool:
        if not page.idle or not page.on_device or group.index.children(page.key):
            return False
        # Taking over destroys the tokens that did not match, so where a copy is allowed, it is preferred.
        return not self._config.copy_on_partial_reuse or shared * TOKEN_BYTES == len(page.tokens)

    def _may_copy(self, group: Group, pages_before: int) -> bool:
        return self._config.copy_on_partial_reuse and pages_before + 2 <= group.pools[DEVICE].capacity

    def _latest_snapshot(self, states: Group, chain: KeyChain, limit: int) -> tuple[int, Page | None]:
        """The last, up to that position, from which the other groups can go on too."""
        for place in range((limit - 1) // self._size, -1, -1):
            if siblings := states.index.children(chain.parent(place)):
                rest = chain.page(place, limit)
                for snapshot in reversed([page for page in siblings if rest.startswith(page.tokens)]):
                    end = place * self._size + len(snapshot.tokens) // TOKEN_BYTES
                    whole, shared = divmod(end, self._size)
                    if self._longest(chain, [whole]) == whole and self._part_of_page(chain, whole, end)[0] == shared:
                        return end, snapshot
        return 0, None
