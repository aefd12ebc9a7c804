"""The interface by which users plug in an external store for KV blocks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence


class Connector(ABC):
    """A key-value store for KV blocks, one entry for each block. It may drop any entry at any time.

    Name a subclass in the `kv_connector` setting, and each worker constructs one. If that raises in a worker that
    starts later than the server, the worker runs without it and tries again.

    A key is 32 bytes and covers everything that shaped its entry, so a key's entry never changes. Shoal verifies every
    entry that it loads. Methods are called from several threads at once, and never by the thread that runs the model.
    An exception is logged, and counts as a cache miss.
    """

    @abstractmethod
    def contains(self, keys: Sequence[bytes]) -> Sequence[bool]:
        """Return, for each key, whether the store has its entry.

        The keys are one request's blocks in order, so the call also tells an evicting store that they are in use, and
        that each is useless without those before it.
        """

    @abstractmethod
    def load(self, key: bytes) -> bytes | None:
        """Return the key's entry, or None if the store does not have it."""

    @abstractmethod
    def save(self, key: bytes, entry: bytes) -> None:
        """Store the entry, replacing any under that key: the old one may have been found damaged."""
