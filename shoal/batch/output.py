"""The interface of a batch job's output, which `FileOutput` and `ObjectStoreOutput` implement."""

from collections.abc import Iterator
from typing import Any, Protocol


class BatchOutput(Protocol):
    """A sequence of result lines with a single writer.

    Constructing one takes its lock, and `close` releases it. Read `lines` to the end, call `start_appending`, and then
    `append`. No result changes before `start_appending`.
    """

    name: str

    def lines(self) -> Iterator[bytes]:
        """The lines that it already holds, with their line ends."""

    def start_appending(self, stale: Iterator[int]) -> None:
        """Remove the lines at the ascending, zero-based positions in `stale`, and get ready for `append`."""

    def append(self, line: bytes) -> None:
        """Add one line, which includes its line end."""

    def tick(self) -> None:
        """Make appended lines durable, in the background. The job calls this often."""

    def close(self, summary: dict[str, Any] | None = None) -> None:
        """Make all lines durable, and unlock. A summary marks the job complete. A second call does nothing."""
