"""Which rows the output has already answered. It is a temporary database, so memory does not grow with the job."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing

from shoal.batch.output import Output
from shoal.batch.records import Record, is_torn, read_record
from shoal.batch.rows import Row, read_rows
from shoal.batch.settings import BatchConfig
from shoal.batch.storage import BatchError, Location

# A `line` is one of the input, and a `position` is one of the output.
_TABLES = """
PRAGMA journal_mode = OFF;
CREATE TABLE rows (line INTEGER PRIMARY KEY, custom_id TEXT UNIQUE, digest TEXT, first_line INTEGER);
CREATE TABLE kept (line INTEGER PRIMARY KEY, position INTEGER, model TEXT, failed INTEGER);
CREATE TABLE stale (position INTEGER PRIMARY KEY);
"""


class Ledger:
    """Call `compare`, `settle` and `pending` in that order. Nothing is written before `settle` has accepted."""

    def __init__(self, cleanup: ExitStack, source: Location, config: BatchConfig) -> None:
        self._source = source
        self._config = config
        self._db = cleanup.enter_context(closing(sqlite3.connect("", check_same_thread=False)))
        self._db.executescript(_TABLES)
        self.rows = 0
        for row in read_rows(source):
            self._enter(row)
            self.rows += 1
        if not self.rows:
            raise BatchError(f"{source.name} has no rows")

    def _enter(self, row: Row) -> None:
        key = None if row.custom_id is None else json.dumps(row.custom_id)  # SQLite takes no lone surrogate
        if not self._db.execute("INSERT OR IGNORE INTO rows VALUES (?,?,?,NULL)", (row.line, key, row.digest)).rowcount:
            (first,) = self._db.execute("SELECT line FROM rows WHERE custom_id = ?", (key,)).fetchone()
            self._db.execute("INSERT INTO rows VALUES (?,NULL,?,?)", (row.line, row.repeating(first).digest, first))

    def compare(self, output: Output) -> None:
        """Sort the output's lines into kept and stale, or refuse an output that is not this input's."""
        follows_record = False
        for position, text in enumerate(output.lines()):
            if record := read_record(text):
                follows_record = True
                line = self._line_answered(record, output.name)
                entry = (line, position, record.model, record.failed_line is not None)
                if line and self._db.execute("INSERT OR IGNORE INTO kept VALUES (?,?,?,?)", entry).rowcount:
                    continue
            elif text.strip() and not is_torn(text, follows_record=follows_record):
                raise BatchError(
                    f"line {position + 1} of {output.name} is not a result of shoal batch, so nothing there was "
                    "changed: choose another output"
                )
            self._db.execute("INSERT INTO stale VALUES (?)", (position,))

    def _line_answered(self, record: Record, output_name: str) -> int | None:
        """An error stands only while its row is the same and in the same place. An answer is never lost unasked."""
        if record.failed_line is not None:
            found = self._db.execute("SELECT digest FROM rows WHERE line = ?", (record.failed_line,)).fetchone()
            return record.failed_line if found == (record.digest,) and not self._config.retry_failed else None
        key = json.dumps(record.custom_id)
        found = self._db.execute("SELECT line, digest FROM rows WHERE custom_id = ?", (key,)).fetchone()
        if not found:
            raise BatchError(
                f"{output_name} answers custom_id {key:.200}, which {self._source.name} does not have, so it belongs "
                "to another batch: choose another output"
            )
        if found[1] == record.digest:
            return int(found[0])
        if self._config.redo_changed:
            return None
        raise BatchError(
            f"{output_name} answers custom_id {key:.200} for another request than the one on line {found[0]} of "
            f"{self._source.name}: choose another output, or replace such answers with --redo-changed"
        )

    def settle(self, output: Output, model: str) -> tuple[int, int]:
        """Remove the stale lines. Returns how many answers and how many errors stay."""
        if self._db.execute("SELECT 1 FROM kept WHERE model != ? AND NOT failed", (model,)).fetchone():
            raise BatchError(
                f"{output.name} has answers from another model, or from other weights under this name: choose "
                "another output, or resume with the model and --revision that began it"
            )
        self._db.execute("INSERT INTO stale SELECT position FROM kept WHERE model != ?", (model,))
        self._db.execute("DELETE FROM kept WHERE model != ?", (model,))
        output.begin(position for (position,) in self._db.execute("SELECT position FROM stale ORDER BY position"))
        kept, failed = self._db.execute("SELECT count(), total(failed) FROM kept").fetchone()
        return kept - int(failed), int(failed)

    def pending(self) -> Iterator[Row]:
        """Read the input again, for the rows that have no result."""
        entries = self._db.execute(
            "SELECT line, digest, first_line, position FROM rows LEFT JOIN kept USING (line) ORDER BY line"
        )
        changed = BatchError(f"{self._source.name} changed while the job ran: run the job again")
        for row in read_rows(self._source):
            line, digest, first_line, position = next(entries, (None,) * 4)
            if first_line:
                row = row.repeating(first_line)
            if (row.line, row.digest) != (line, digest):
                raise changed
            if position is None:
                yield row
        if next(entries, None):
            raise changed
