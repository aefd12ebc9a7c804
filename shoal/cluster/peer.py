"""Another worker, as a source of pages. They come through Ray's object store, and bypass the controller."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import ray

from shoal.cache.travel import Name
from shoal.worker.courier import PATIENCE_SECONDS
from shoal.worker.step import Bytes


def wait_for(call: Any, seconds: float | None = None) -> Any:
    """On a thread of an async actor, where `ray.get` would warn that it blocks the event loop."""
    return call.future().result(seconds)


class Peer:
    def __init__(self, arithmetic: bytes, name: str) -> None:
        self._arithmetic = arithmetic
        self._name = name

    @cached_property
    def _actor(self) -> Any:
        return ray.get_actor(self._name)

    def holds(self, names: Sequence[Name]) -> list[bool]:
        return list(wait_for(self._actor.holds.remote(names, self._arithmetic), PATIENCE_SECONDS))

    def load(self, names: Sequence[Name]) -> Bytes:
        pages: Bytes = wait_for(self._actor.export.remote(names, self._arithmetic), PATIENCE_SECONDS)
        return pages
