"""Another worker, as a source of blocks. They come through Ray's object store, and bypass the controller."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import ray

from shoal.cache.transfer import BlockRef
from shoal.worker.step import BlockBytes
from shoal.worker.transfer.kv_transfer import PATIENCE_SECONDS


def wait_for(call: Any, seconds: float | None = None) -> Any:
    """On a thread of an async actor, where `ray.get` would warn that it blocks the event loop."""
    return call.future().result(seconds)


class Peer:
    def __init__(self, hardware_fingerprint: bytes, name: str) -> None:
        self._hardware_fingerprint = hardware_fingerprint
        self._name = name

    @cached_property
    def _actor(self) -> Any:
        return ray.get_actor(self._name)

    def holds(self, names: Sequence[BlockRef]) -> list[bool]:
        return list(wait_for(self._actor.holds.remote(names, self._hardware_fingerprint), PATIENCE_SECONDS))

    def load(self, names: Sequence[BlockRef]) -> BlockBytes:
        blocks: BlockBytes = wait_for(self._actor.export.remote(names, self._hardware_fingerprint), PATIENCE_SECONDS)
        return blocks
