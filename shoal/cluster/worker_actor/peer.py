"""Another worker as a source of KV blocks. They come through Ray's object store, and bypass the controller."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import ray

from shoal.cache.transfer import BlockRef
from shoal.worker.step import BlockBytes
from shoal.worker.transfer.source import FETCH_TIMEOUT_SECONDS


def wait_for(call: Any, seconds: float | None = None) -> Any:
    """Return a Ray call's result, on a thread of an async actor, where `ray.get` would warn that it blocks."""
    return call.future().result(seconds)


class Peer:
    """A `BlockSource` that calls the worker actor of this name."""

    def __init__(self, name: str, hardware_fingerprint: bytes) -> None:
        self._name = name
        self._hardware_fingerprint = hardware_fingerprint

    @cached_property
    def _actor(self) -> Any:
        return ray.get_actor(self._name)

    def contains(self, refs: Sequence[BlockRef]) -> list[bool]:
        call = self._actor.contains_blocks.remote(refs, self._hardware_fingerprint)
        return list(wait_for(call, FETCH_TIMEOUT_SECONDS))

    def load(self, refs: Sequence[BlockRef]) -> BlockBytes:
        call = self._actor.export_blocks.remote(refs, self._hardware_fingerprint)
        blocks: BlockBytes = wait_for(call, FETCH_TIMEOUT_SECONDS)
        return blocks
