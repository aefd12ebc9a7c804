"""The translation of Shoal's KV events into vLLM's: BlockStored, BlockRemoved and AllBlocksCleared."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from shoal.cache.events import Created, Event, Removed, Stored
from shoal.cache.hashing import TOKEN_BYTES

VllmEvent = dict[str, Any]

_MEDIUMS = ("GPU", "CPU")  # vLLM's names for the device tier and the host tier


class _PublishedBlock(NamedTuple):
    """What is needed to publish a block again, in a snapshot or when it moves to another tier."""

    parent: int | None
    tokens: bytes
    tier: int
    lora_name: str | None
    cache_salt: str | None


@dataclass
class _WorkerBlocks:
    """One worker's published blocks, which all belong to the cache group with this `window_size`."""

    window_size: int
    blocks: dict[int, _PublishedBlock] = field(default_factory=dict)  # by hash, parents first


class VllmEventTranslator:
    """Translates the KV events of one or more workers into those of one vLLM server, which differ in four ways.

    - vLLM has no event for a move between tiers. A move becomes a store and a removal, so tokens are kept here.
    - Its subscribers hash the tokens again. So partial blocks and approximate blocks are left out, and so are salted
      ones unless `publish_salts` lets their salts be given.
    - Its events name no cache group. So only the first group is followed, which has the longest window.
    - A server has one cache. So a block is stored when the first worker has it in a tier, and removed after the last.
    """

    def __init__(self, tokens_per_block: int, *, publish_salts: bool = False) -> None:
        self._block_size = tokens_per_block
        self._publish_salts = publish_salts
        self._workers: dict[int, _WorkerBlocks] = {}  # by rank
        self._num_copies = Counter[tuple[int, int]]()  # by (block hash, tier); none is 0

    def translate(self, shoal_events: Iterable[Event], rank: int = 0) -> list[VllmEvent]:
        events: list[VllmEvent] = []
        for event in shoal_events:
            change = event.change
            worker = self._workers.get(rank) or self._workers.setdefault(rank, _WorkerBlocks(event.window_size))
            if is_last_event(event):
                self._clear(events, self._workers.pop(rank))  # the rank's next worker may have another window
            elif event.window_size != worker.window_size:
                continue
            elif isinstance(change, Created):
                self._clear(events, worker)
            elif isinstance(change, Stored):
                self._store(events, worker, change)
            elif isinstance(change, Removed):
                for block_hash in change.block_hashes:
                    if block := worker.blocks.pop(block_hash, None):
                        self._drop_copy(events, block_hash, block.tier)
            elif (block := worker.blocks.get(change.block_hash)) and block.tier != change.cache_level[1]:
                worker.blocks[change.block_hash] = moved = block._replace(tier=change.cache_level[1])
                self._add_copy(events, change.block_hash, moved)
                self._drop_copy(events, change.block_hash, block.tier)
        return events

    def forget_workers(self) -> list[VllmEvent]:
        """Drop every worker's blocks, and return the events that say so."""
        events = [{"type": "AllBlocksCleared"}] if self._workers else []
        self._workers.clear()
        self._num_copies.clear()
        return events

    def snapshot(self) -> list[VllmEvent]:
        """The events that rebuild the current state from nothing."""
        return next(self.snapshot_in_parts(None))

    def snapshot_in_parts(self, blocks_per_part: int | None) -> Iterator[list[VllmEvent]]:
        """A snapshot, as lists of events with at most so many blocks each. Do not call `translate` in between."""
        copies = self._distinct_copies()
        events: list[VllmEvent] = [{"type": "AllBlocksCleared"}]
        while True:
            for block_hash, block in islice(copies, blocks_per_part):
                self._append_stored(events, block_hash, block)
            if not events:
                return
            yield events
            events = []

    def _distinct_copies(self) -> Iterator[tuple[int, _PublishedBlock]]:
        """Each block with its hash, once for each tier in which a worker has it. Parents come first."""
        seen: set[tuple[int, int]] = set()
        for worker in self._workers.values():
            for block_hash, block in worker.blocks.items():
                if (block_hash, block.tier) not in seen:
                    seen.add((block_hash, block.tier))
                    yield block_hash, block

    def _clear(self, events: list[VllmEvent], worker: _WorkerBlocks) -> None:
        if any(other.blocks for other in self._workers.values() if other is not worker):
            for block_hash, block in reversed(worker.blocks.items()):
                self._drop_copy(events, block_hash, block.tier)
        else:
            self._num_copies.clear()
            events.append({"type": "AllBlocksCleared"})
        worker.blocks.clear()

    def _store(self, events: list[VllmEvent], worker: _WorkerBlocks, stored: Stored) -> None:
        if stored.approximate or (stored.cache_salt and not self._publish_salts):
            return
        parent = stored.parent_hash
        for block_hash, tokens, tier, _ in stored.blocks:
            if len(tokens) == self._block_size * TOKEN_BYTES:
                worker.blocks[block_hash] = _PublishedBlock(parent, tokens, tier, stored.lora_name, stored.cache_salt)
                self._add_copy(events, block_hash, worker.blocks[block_hash])
            parent = block_hash

    def _add_copy(self, events: list[VllmEvent], block_hash: int, block: _PublishedBlock) -> None:
        self._num_copies[block_hash, block.tier] += 1
        if self._num_copies[block_hash, block.tier] == 1:
            self._append_stored(events, block_hash, block)

    def _drop_copy(self, events: list[VllmEvent], block_hash: int, tier: int) -> None:
        self._num_copies[block_hash, tier] -= 1
        if self._num_copies[block_hash, tier]:
            return
        del self._num_copies[block_hash, tier]
        if not _ends_with(events, "BlockRemoved", tier):
            events.append({"type": "BlockRemoved", "block_hashes": [], "medium": _MEDIUMS[tier]})
        events[-1]["block_hashes"].append(block_hash)

    def _append_stored(self, events: list[VllmEvent], block_hash: int, block: _PublishedBlock) -> None:
        """Add a block to the last event if it continues that event's chain, or else to a new BlockStored."""
        parent, tokens, tier, lora_name, cache_salt = block
        if not (_ends_with(events, "BlockStored", tier) and events[-1]["block_hashes"][-1] == parent):
            events.append({"type": "BlockStored", "block_hashes": [], "parent_block_hash": parent, "token_ids": []})
            events[-1] |= {"block_size": self._block_size, "lora_id": None, "medium": _MEDIUMS[tier]}
            events[-1]["lora_name"] = lora_name
        events[-1]["block_hashes"].append(block_hash)
        events[-1]["token_ids"] += array("i", tokens)
        if cache_salt:  # as in vLLM: the adapter's name for every block, and then the salt for a sequence's first
            keys = [key for key in (lora_name, cache_salt if parent is None else None) if key]
            events[-1].setdefault("extra_keys", []).append(keys or None)


def is_last_event(event: Event) -> bool:
    """Whether an event says that its worker has died or left."""
    return event.created is not None and not event.created.num_blocks_per_cache_level


def _ends_with(events: list[VllmEvent], kind: str, tier: int) -> bool:
    return bool(events) and events[-1]["type"] == kind and events[-1]["medium"] == _MEDIUMS[tier]
