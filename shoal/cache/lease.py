"""One request's hold on the cache: a table in each group, which grows and publishes as its kind requires."""

import sys
from bisect import insort
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from shoal.cache.group import CacheGroup
from shoal.cache.hashing import TOKEN_BYTES, HashChain
from shoal.cache.pool import DEVICE, NO_SLOT, Block
from shoal.cache.runs import Run
from shoal.cache.specs import SlidingWindow
from shoal.config import KvCacheConfig
from shoal.request import KvCacheRetention

UNLIMITED = sys.maxsize


class BlockCopy(NamedTuple):
    """Within the device, before the step computes."""

    group: int
    source: int
    destination: int


class TokenMove(NamedTuple):
    """The same for single tokens, each at slot * tokens_per_block + offset, whose keys move on by a distance."""

    group: int
    sources: list[int]
    destinations: list[int]
    distance: int


@dataclass(slots=True)
class Counters:
    alloc_total_blocks: int = 0
    alloc_new_blocks: int = 0
    reused_blocks: int = 0
    missed_blocks: int = 0
    offloaded_blocks: int = 0
    onboarded_blocks: int = 0
    failed_transfers: int = 0
    snapshot_missed_tokens: int = 0
    moved_tokens: int = 0


@dataclass(slots=True)
class Books:
    """What all of a cache's tables share."""

    config: KvCacheConfig
    counters: Counters = field(default_factory=Counters)
    copies: list[BlockCopy | TokenMove] = field(default_factory=list)  # for the next step, in order


@dataclass(slots=True)
class Lease:
    chain: HashChain
    prompt_length: int
    retention: KvCacheRetention | None
    tables: list["BlockTable"]
    arrived: bool = False  # every matched token is on the device
    room: int = 0  # it can compute up to here as it is
    due: int = 0  # before so many tokens are written, there is nothing to publish
    runs: list[Run] = field(default_factory=list)  # ahead of it, which are moved in and not computed
    changes: list[tuple[int, int, int]] = field(default_factory=list)  # (group, place, slot) for the runner

    @property
    def lost(self) -> bool:
        """A load has failed. It must be released, and the sequence matched again."""
        return not self.arrived and any(
            not block.key and block.slots[DEVICE] == NO_SLOT for table in self.tables for block in table.held()
        )

    def skip(self, position: int) -> int:
        """The first position from here on that must be computed."""
        while self.runs and self.runs[0].start == position:
            position = self.runs.pop(0).end
        return position


class BlockTable:
    """Until it is opened it holds nothing, and stays true only until the cache next changes."""

    def __init__(self, books: Books, number: int, group: CacheGroup, blocks: dict[int, Block], length: int) -> None:
        self.group = group
        self.blocks = blocks  # by place
        self.length = length  # the next place to fill
        self.original: Block | None = None  # that place starts as a copy of it, and it is held until then
        self.takes_over = False  # or that place is the original itself
        self._books = books
        self._number = number
        self._size = books.config.tokens_per_block

    def held(self) -> list[Block]:
        """Heads before tails."""
        return [*self.blocks.values(), *([self.original] if self.original else [])]

    def _fresh(self, tokens: int) -> int:
        """The most new blocks that it holds at once on its way to so many tokens."""
        raise NotImplementedError

    def wanted(self, tokens: int) -> int:
        """The slots that opening it and growing to so many tokens would take."""
        fresh = self._fresh(tokens)
        if self.original and not self.takes_over:
            fresh = max(fresh, 1 + (not self.original.held_on_device))
        return fresh + sum(not block.held_on_device for block in self.blocks.values())

    def missing(self, lease: Lease, tokens: int) -> int:
        """The same once it is open."""
        fresh = max(0, self._fresh(tokens))
        if lease.arrived:
            return fresh
        if self.original:  # it and its copy are held together, but only for a moment
            fresh = max(1, fresh - (self.original.ref_count == 1))
        return fresh + len({block for block in self.held() if block.slots[DEVICE] == NO_SLOT})

    def open(self, lease: Lease) -> None:
        for place, block in self.blocks.items():
            self.group.hold(block)
            block.hits += 1
            self._retain(lease, place, block)
        if self.original and self.takes_over:
            self.group.take_over(self.original)
            self.blocks[self.length], self.original = self.original, None
            self.length += 1
        elif self.original:
            self.group.hold(self.original)
            self.original.hits += 1
        self._books.counters.alloc_total_blocks += len(self.blocks)

    def load(self) -> bool:
        """Work towards having all that it holds on the device. Returns whether it has."""
        blocks = self.held()
        absent = list(dict.fromkeys(block for block in blocks if block.slots[DEVICE] == NO_SLOT))
        for block in absent[: self.group.reserve(len(absent))]:
            self.group.load(block)
        return all(block.on_device for block in blocks)

    def make_copies(self, lease: Lease) -> bool:
        """Work towards a copy of its own of whatever it only borrows. Returns whether it has them."""
        if (original := self.original) and self.group.reserve(1):
            self._copy(original, self._extend(lease))
            self.group.release(original)
            self.original = None
        return self.original is None

    def grow(self, lease: Lease, launched: int, tokens: int) -> int:
        """Work towards room for so many tokens. Returns up to where it can compute now."""
        raise NotImplementedError

    def publish(self, lease: Lease, written: int) -> None:
        raise NotImplementedError

    def publish_end(self, lease: Lease, written: int, launched: int) -> None:
        """Publish what it had to keep to itself for as long as it went on."""

    def save(self) -> bool:
        """Before a step whose end may be taken back. Returns whether it could."""
        return True

    def settle(self, lease: Lease, is_kept: bool) -> bool:
        """After that step. Returns False if it is now as it was before, and not merely short of the end."""
        return True

    def close(self) -> None:
        for block in reversed(self.held()):
            self.group.release(block)

    def _allocate(self) -> Block:
        self._books.counters.alloc_total_blocks += 1
        self._books.counters.alloc_new_blocks += 1
        return self.group.allocate()

    def _extend(self, lease: Lease) -> Block:
        block = self.blocks[self.length] = self._allocate()
        lease.changes.append((self._number, self.length, block.slots[DEVICE]))
        self.length += 1
        return block

    def _fill(self, lease: Lease, tokens: int) -> None:
        if (fresh := self._fresh(tokens)) > 0:
            for _ in range(self.group.reserve(fresh)):
                self._extend(lease)

    def _copy(self, source: Block, destination: Block) -> None:
        self._books.copies.append(BlockCopy(self._number, source.slots[DEVICE], destination.slots[DEVICE]))

    def _retain(self, lease: Lease, place: int, block: Block) -> None:
        if lease.retention and (wanted := lease.retention.at(place * self._size, lease.prompt_length)):
            self.group.index.set_priority(block, wanted[0])
            block.duration_ms = wanted[1]

    def _share(self, lease: Lease, key: bytes, chain: HashChain, end: int) -> bool:
        """Publish the block that ends there. Returns False if an equal one is being loaded, which may yet fail."""
        group, place = self.group, (end - 1) // self._size
        block, twin = self.blocks[place], group.index.blocks.get(key)
        if twin is None:
            self._retain(lease, place, block)
            group.index.add(block, key, chain, end)
            return True
        if twin.moving_to == DEVICE:
            return False
        # Another request computed the same block first. Keep one.
        group.hold(twin)
        self._retain(lease, place, twin)
        if not twin.on_device:
            group.adopt(twin, block)
        group.release(block)
        self.blocks[place] = twin
        lease.changes.append((self._number, place, twin.slots[DEVICE]))
        return True


class TokenTable(BlockTable):
    """A block for each block of tokens."""

    def __init__(self, books: Books, number: int, group: CacheGroup, blocks: dict[int, Block], length: int) -> None:
        super().__init__(books, number, group, blocks, length)
        self._published = length
        self._unmoved: list[Run] = []
        self._sources: list[Block] = []  # of those, held until they have been copied

    def held(self) -> list[Block]:
        return [*super().held(), *self._sources]

    def _fresh(self, tokens: int) -> int:
        return -(-max(tokens, self._unmoved[-1].end if self._unmoved else 0) // self._size) - self.length

    def borrow(self, runs: list[Run]) -> None:
        """In place of those that it borrowed before. Their ancestors are held too, since they could not leave."""
        for block in reversed(self._sources):
            self.group.release(block)
        sources: dict[Block, None] = {}
        for run in runs:
            ancestor: Block | None = run.blocks[-1]
            while ancestor and ancestor not in sources:
                sources[ancestor] = None
                ancestor = self.group.index.blocks.get(ancestor.parent)
        self._unmoved, self._sources = runs, sorted(sources, key=attrgetter("place"))
        for block in self._sources:
            self.group.hold(block)

    def make_copies(self, lease: Lease) -> bool:
        if not super().make_copies(lease):
            return False
        if self._unmoved:
            self._fill(lease, 0)
            if self._fresh(0) > 0:
                return False
            for start, end, distance, blocks in self._unmoved:
                sources = self._addresses({block.place: block for block in blocks}, start - distance, end - distance)
                destinations = self._addresses(self.blocks, start, end)
                self._books.copies.append(TokenMove(self._number, sources, destinations, distance))
            self.borrow([])
        return True

    def _addresses(self, blocks: dict[int, Block], start: int, end: int) -> list[int]:
        size = self._size
        return [blocks[position // size].slots[DEVICE] * size + position % size for position in range(start, end)]

    def grow(self, lease: Lease, launched: int, tokens: int) -> int:
        self._fill(lease, tokens)
        return min(self.length * self._size, lease.runs[0].start if lease.runs else UNLIMITED)

    def publish(self, lease: Lease, written: int) -> None:
        if self._books.config.enable_block_reuse:
            for key in lease.chain.hashes()[self._published : written // self._size]:
                shared = self._share(lease, key, lease.chain, (self._published + 1) * self._size)
                if not shared and self.group.spec.chained:
                    lease.due = 0  # try again after the next step
                    return
                self._published += 1

    def publish_end(self, lease: Lease, written: int, launched: int) -> None:
        place, chain, index = self._published, lease.chain, self.group.index
        if self._books.config.enable_partial_reuse and place == written // self._size:
            tokens = chain.block(place, written)
            if index.closest_child(chain.parent(place), tokens)[1] * TOKEN_BYTES < len(tokens):
                self._retain(lease, place, self.blocks[place])
                index.add(self.blocks[place], chain.hash_ending_at(written), chain, written)


class WindowTable(TokenTable):
    """It lets go of the blocks that leave the window. They stay cached for as long as there is room."""

    def __init__(self, books: Books, number: int, group: CacheGroup, blocks: dict[int, Block], length: int) -> None:
        super().__init__(books, number, group, blocks, length)
        assert isinstance(group.spec, SlidingWindow)
        self._kind = group.spec
        self._most = min(group.spec.most_blocks, group.pools[DEVICE].capacity)
        self._oldest = max(self._kind.sink_blocks, length - self._kind.recent_blocks)

    def _fresh(self, tokens: int) -> int:
        return min(super()._fresh(tokens), self._most - len(self.blocks))

    def publish(self, lease: Lease, written: int) -> None:
        super().publish(lease, written)
        while self._oldest < written // self._size - self._kind.recent_blocks:
            self.group.release(self.blocks.pop(self._oldest))
            self._oldest += 1


class StateTable(BlockTable):
    """One private block that every token changes, and copies of it, taken at marked positions."""

    def __init__(self, books: Books, number: int, group: CacheGroup, blocks: dict[int, Block], length: int) -> None:
        super().__init__(books, number, group, blocks, length)
        self.marks: list[int] = []  # in order. A step ends at each
        self.snapshots: dict[int, Block] = {}  # by position: taken, but not known to be sound until that is written
        self._saved: Block | None = None

    def held(self) -> list[Block]:
        return [*super().held(), *self.snapshots.values(), *([self._saved] if self._saved else [])]

    def save(self) -> bool:
        if self.group.reserve(1):
            self._saved = self._allocate()
            self._copy(self.blocks[0], self._saved)
        return self._saved is not None

    def settle(self, lease: Lease, is_kept: bool) -> bool:
        spare, self._saved = self._saved, None
        assert spare
        if not is_kept:
            spare, self.blocks[0] = self.blocks[0], spare
            lease.changes.append((self._number, 0, self.blocks[0].slots[DEVICE]))
        self.group.release(spare)
        return is_kept

    def _fresh(self, tokens: int) -> int:
        return 1 - self.length

    def open(self, lease: Lease) -> None:
        super().open(lease)
        if self.original:
            self._retain(lease, self.original.place, self.original)

    def mark(self, lease: Lease, position: int) -> None:
        """No step may have been launched past that position."""
        if position not in self.marks:
            insort(self.marks, position)
            lease.room = min(lease.room, position)

    def grow(self, lease: Lease, launched: int, tokens: int) -> int:
        self._fill(lease, tokens)
        if not self.length:
            return 0
        if self.marks and self.marks[0] == launched:
            if self.group.reserve(1):
                self.snapshots[launched] = self._allocate()
                self._copy(self.blocks[0], self.snapshots[launched])
                lease.due = 0
            elif self.group.available:
                return launched  # a slot is on its way
            del self.marks[0]
        return self.marks[0] if self.marks else UNLIMITED

    def publish(self, lease: Lease, written: int) -> None:
        for position in list(self.snapshots):
            if position <= written:
                self._offer(lease, position, self.snapshots[position])
                self.group.release(self.snapshots.pop(position))
            else:
                lease.due = 0

    def publish_end(self, lease: Lease, written: int, launched: int) -> None:
        self.publish(lease, written)
        reachable = self._books.config.enable_partial_reuse or not written % self._size
        if written == launched > 0 and self.length and reachable:
            self._offer(lease, written, self.blocks[0])

    def _offer(self, lease: Lease, position: int, block: Block) -> None:
        if (key := lease.chain.hash_ending_at(position)) not in self.group.index.blocks:
            self._retain(lease, (position - 1) // self._size, block)
            self.group.index.add(block, key, lease.chain, position)


class InputTable(BlockTable):
    """The blocks of an encoder's input. It finds all of them, or the first step writes them."""

    def __init__(
        self, books: Books, number: int, group: CacheGroup, blocks: dict[int, Block], chain: HashChain
    ) -> None:
        super().__init__(books, number, group, blocks, len(blocks))
        self._chain = chain
        self._keys = chain.all_hashes()
        self._published = len(blocks)

    def _fresh(self, tokens: int) -> int:
        return len(self._keys) - self.length

    def grow(self, lease: Lease, launched: int, tokens: int) -> int:
        self._fill(lease, tokens)
        return 0 if self._fresh(tokens) else UNLIMITED

    def publish(self, lease: Lease, written: int) -> None:
        for key in self._keys[self._published :] if self._books.config.enable_block_reuse else ():
            end = min((self._published + 1) * self._size, len(self._chain.tokens))
            if not self._share(lease, key, self._chain, end):
                lease.due = 0
                return
            self._published += 1
