"""Saves newly computed blocks to the external store, in the background."""

from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from itertools import groupby

from shoal.cache.group import CacheGroup
from shoal.cache.hashing import TOKEN_BYTES, HashChain
from shoal.cache.kv_cache import KvCache
from shoal.cache.pool import Block
from shoal.cache.specs import CrossAttention
from shoal.cache.transfer import BlockRef, block_refs
from shoal.worker.step import BlockBytes, BlockRead
from shoal.worker.transfer.export import BlockExporter
from shoal.worker.transfer.store import Store

_MAX_NOTED_USES = 256


class _UnsavedBlocks:
    """The queue of one group's blocks that were computed here and are not yet saved. It listens to the prefix tree."""

    def __init__(self, group: CacheGroup) -> None:
        self.group = group
        self.blocks: deque[Block] = deque(maxlen=sum(pool.capacity for pool in group.pools))
        group.tree.subscribe(self)

    def added(self, block: Block, is_imported: bool) -> None:
        if not is_imported:
            self.blocks.append(block)

    def removed(self, block: Block) -> None:
        """Leave an evicted block in the queue: it has lost its hash, so `take` will skip it."""

    def take(self, limit: int) -> list[Block]:
        """Remove and return up to `limit` of the oldest blocks that are worth saving: full, exact, and of priority."""
        config, taken = self.group.config, list[Block]()
        while self.blocks and len(taken) < limit:
            block = self.blocks.popleft()
            is_full = len(block.tokens) == config.tokens_per_block * TOKEN_BYTES or self.group.spec == CrossAttention()
            is_wanted = block.priority >= config.secondary_offload_min_priority and not block.approximate
            if block.hash and is_full and is_wanted:
                taken.append(block)
        return taken


class WriteBack:
    """Copies committed blocks to the store, one batch at a time, and tells the store which prefixes are in use.

    It never holds a step up. If the store is slower than the model, some blocks are evicted before they are saved.
    """

    def __init__(self, cache: KvCache, store: Store, exporter: BlockExporter, batch_sizes: Sequence[int]) -> None:
        self.store = store
        self._cache = cache
        self._exporter = exporter
        self._batch_sizes = batch_sizes  # in blocks, by cache group
        self._unsaved = [_UnsavedBlocks(group) for group in cache.groups]
        self._uses: deque[list[BlockRef]] = deque(maxlen=_MAX_NOTED_USES)  # of which the store has yet to hear
        self._has_batch_in_progress = False  # it is being read from the cache, or saved
        self._saving: Future[None] | None = None

    @property
    def is_busy(self) -> bool:
        return self._has_batch_in_progress or bool(self._uses) or any(queue.blocks for queue in self._unsaved)

    def note_use(self, chain: HashChain, num_tokens: int) -> None:
        self._uses.append(block_refs(self._cache.groups, chain, num_tokens))

    def save_again(self, refs: list[BlockRef]) -> None:
        """Queue blocks that the store turned out to lack, if they are cached here and nothing else is being saved."""
        for group, of_group in groupby(refs, key=lambda ref: ref[0]):
            if not self._unsaved[group].blocks and not self._has_batch_in_progress:
                self._unsaved[group].blocks += filter(None, map(self._cache.get_block, of_group))

    def next_reads(self) -> list[BlockRead]:
        """Start on the next batch if the last has been saved, and return the read that the next step must execute."""
        if self._saving and self._saving.done():
            self._saving, self._has_batch_in_progress = None, False
        if self._has_batch_in_progress:
            return []
        longest = max(self._unsaved, key=lambda queue: len(queue.blocks))
        group = longest.group.id
        blocks, uses = longest.take(self._batch_sizes[group]), list(self._uses)
        refs = [(group, block.hash) for block in blocks]
        self._uses.clear()

        def save(contents: Iterable[BlockBytes]) -> None:
            self._saving = self.store.start_saving(refs, list(contents), uses)

        self._has_batch_in_progress = bool(blocks or uses)
        if blocks:
            return [self._exporter.read(group, blocks, save)]
        if uses:
            save(())
        return []
