"""The way in for a store of blocks outside the workers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence


class Connector(ABC):
    """Keeps entries by key, for as long as it likes. Name a subclass in `kv_connector`, and each worker makes one.

    A key is 32 bytes, and covers all that shaped its entry, so an entry never changes. Shoal checks every entry that
    it loads. Methods are called from several threads at once, and never by the one that runs the model. An exception
    is logged, and counts as a miss.
    """

    @abstractmethod
    def contains(self, keys: Sequence[bytes]) -> Sequence[bool]:
        """Which of a request's blocks it has. The request is using them all, and each needs those before it."""

    @abstractmethod
    def load(self, key: bytes) -> bytes | None: ...

    @abstractmethod
    def save(self, key: bytes, entry: bytes) -> None:
        """In place of any that it has: that one may have been found damaged."""
