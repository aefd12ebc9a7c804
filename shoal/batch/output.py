"""What a job needs of the place where its results go."""

from collections.abc import Iterator
from typing import Any, Protocol


class Output(Protocol):
    """Whoever has made one is its only writer until `close`. Nothing that it holds changes before `begin`."""

    name: str

    def lines(self) -> Iterator[bytes]:
        """What it holds, with the line ends."""

    def begin(self, stale: Iterator[int]) -> None:
        """Remove the lines at these positions, which ascend from 0, and get ready to append."""

    def append(self, line: bytes) -> None: ...

    def tick(self) -> None:
        """Called often, to make what was appended durable in the background."""

    def close(self, summary: dict[str, Any] | None = None) -> None:
        """Make everything durable. A summary says that every row has its result. Closing again does nothing."""
