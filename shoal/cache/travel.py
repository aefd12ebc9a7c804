"""Which pages to bring into a cache from outside, and which of its own are worth sending out.

A page that arrives is published like one that was computed, so a request then finds it by the ordinary match.
"""

import heapq
from collections.abc import Container, Sequence
from itertools import takewhile

from shoal.cache.group import Group
from shoal.cache.keys import KeyChain, Label
from shoal.cache.kinds import CrossAttention
from shoal.cache.pool import DEVICE, Page

Name = tuple[int, bytes]  # a page's group and key
Wanted = list[tuple[int, Label]]  # in each group, parents before children


def names(groups: Sequence[Group], chain: KeyChain, limit: int) -> list[Name]:
    """Of all the whole pages that could serve the first `limit` tokens."""
    own, of_input = chain.keys()[: limit // chain.size], chain.input.all_keys() if chain.input else []
    return [(g, key) for g, group in enumerate(groups) for key in (of_input if _is_input(group) else own)]


def _is_input(group: Group) -> bool:
    return isinstance(group.kind, CrossAttention)


def choose(groups: Sequence[Group], chain: KeyChain, matched: int, limit: int, offered: Container[Name]) -> Wanted:
    """The offered pages that give the longest hit, if that is longer than the tokens which have matched."""

    def has(g: int, key: bytes) -> bool:
        return (g, key) in offered or key in groups[g].index.pages

    wanted: Wanted = []
    keys = chain.keys()[: limit // chain.size]
    for g, group in enumerate(groups):
        if _is_input(group) and (source := chain.input):
            if not all(has(g, key) for key in source.all_keys()):
                return []
            length = len(source.tokens)
            wanted += [(g, source.label(min(start + source.size, length))) for start in range(0, length, source.size)]
        elif group.kind.chained:
            keys = list(takewhile(lambda key, g=g: has(g, key), keys))  # type: ignore[misc]
    kinds = [(g, group.kind) for g, group in enumerate(groups) if not isinstance(group.kind, CrossAttention)]
    for pages in range(len(keys), matched // chain.size, -1):
        if all(has(g, keys[at]) for g, kind in kinds if not kind.chained for at in reversed(kind.needs(pages))):
            wanted += [(g, chain.label((at + 1) * chain.size)) for g, kind in kinds for at in kind.needs(pages)]
            break
    return [(g, label) for g, label in wanted if label.key not in groups[g].index.pages]


def install(group: Group, labels: Sequence[Label]) -> list[int | None]:
    """Publish as many of these as there is room for now, each of which the next step must write.

    Returns a slot for each that was dealt with, or None if it is there already or has lost its parent.
    """
    index = group.index.pages
    holding = [index[label.parent] for label in labels if label.parent in index]  # or room might be made of them
    for page in holding:
        group.hold(page)
    slots: list[int | None] = []
    room = group.reserve(sum(label.key not in index for label in labels))
    for label in labels:
        if label.key in index or (group.kind.chained and label.place and label.parent not in index):
            slots.append(None)
        elif room:
            holding.append(page := group.allocate())
            group.index.add_labelled(page, label)
            slots.append(page.slots[DEVICE])
            room -= 1
        else:
            break
    for page in reversed(holding):
        group.release(page)
    return slots


def hottest(groups: Sequence[Group], share: float) -> Wanted:
    """The pages of highest priority, then with most hits, then the newest, for that share of each device pool."""
    wanted: Wanted = []
    for g, group in enumerate(groups):
        index, room = group.index.pages, max(1, int(share * group.pools[DEVICE].capacity))
        exact = [page for page in reversed(index.values()) if not page.approximate]
        chosen: dict[Page, None] = {}
        for best in heapq.nlargest(room, exact, key=lambda page: (page.priority, page.hits)):
            line: list[Page] = []
            page: Page | None = best
            while page and page not in chosen:
                line.append(page)
                page = index.get(page.parent) if group.kind.chained else None
            chosen |= dict.fromkeys(line[::-1][: room - len(chosen)])
            if len(chosen) == room:
                break
        wanted += [(g, Label(page.key, page.parent, page.root, page.place, page.tokens)) for page in chosen]
    return wanted
