"""Finds the rows that still need a result, by matching the output against the input."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing

from shoal.batch.config import BatchConfig
from shoal.batch.output import BatchOutput
from shoal.batch.results import StoredResult, is_partial_write, parse_result
from shoal.batch.rows import Row, read_rows
from shoal.batch.storage import BatchError, Location

# `line` is a line number in the input, from 1. `position` is the index of a line in the output, from 0.
_TABLES = """
PRAGMA journal_mode = OFF;
CREATE TABLE rows (line INTEGER PRIMARY KEY, custom_id TEXT UNIQUE, digest TEXT, first_line INTEGER);
CREATE TABLE kept (line INTEGER PRIMARY KEY, position INTEGER, model TEXT, failed INTEGER);
CREATE TABLE stale (position INTEGER PRIMARY KEY);
"""


class Ledger:
    """Tracks which input rows already have a result, so that a job can resume.

    It is a temporary database, so memory stays constant. Constructing it reads the input. Then call `scan_output`,
    `drop_stale_results` and `pending_rows`, in that order. Only `drop_stale_results` changes the output: it checks that
    the output came from this model, and removes partial lines, duplicates and results that are to be redone.
    """

    def __init__(self, cleanup: ExitStack, source: Location, config: BatchConfig) -> None:
        self._source = source
        self._config = config
        self._db = cleanup.enter_context(closing(sqlite3.connect("", check_same_thread=False)))
        self._db.executescript(_TABLES)
        self.rows = 0
        first, has_object = None, False
        for row in read_rows(source):
            self._insert_row(row)
            self.rows += 1
            first, has_object = first or row, has_object or row.is_object
        if not first:
            raise BatchError(f"{source.name} has no rows")
        if not has_object:
            raise BatchError(f"no line of {source.name} is a JSON object. On line {first.line}, {first.problem}")

    def _insert_row(self, row: Row) -> None:
        """Index a row. One that repeats a custom_id is indexed without it, and with the line of its first use."""
        key = None if row.custom_id is None else json.dumps(row.custom_id)  # SQLite takes no lone surrogate
        if not self._db.execute("INSERT OR IGNORE INTO rows VALUES (?,?,?,NULL)", (row.line, key, row.digest)).rowcount:
            (first,) = self._db.execute("SELECT line FROM rows WHERE custom_id = ?", (key,)).fetchone()
            self._db.execute(
                "INSERT INTO rows VALUES (?,NULL,?,?)", (row.line, row.as_duplicate_of(first).digest, first)
            )

    def scan_output(self, output: BatchOutput) -> None:
        """Classify each line of the output as kept or stale. Raises BatchError if the output is not this input's."""
        follows_result = False
        for position, text in enumerate(output.lines()):
            if result := parse_result(text):
                follows_result = True
                line = self._input_line_of(result, output.name)
                entry = (line, position, result.model_tag, result.failed_line is not None)
                if line and self._db.execute("INSERT OR IGNORE INTO kept VALUES (?,?,?,?)", entry).rowcount:
                    continue
            elif text.strip() and not is_partial_write(text, follows_result=follows_result):
                raise BatchError(
                    f"line {position + 1} of {output.name} is not a result of shoal batch, so nothing there was "
                    "changed: choose another output"
                )
            self._db.execute("INSERT INTO stale VALUES (?)", (position,))

    def _input_line_of(self, result: StoredResult, output_name: str) -> int | None:
        """The input line that a stored result still answers, or None if the result is stale.

        An error is kept only while its row is unchanged and on the same line. A success is never dropped without
        --redo-changed: one that does not match raises BatchError.
        """
        if result.failed_line is not None:
            found = self._db.execute("SELECT digest FROM rows WHERE line = ?", (result.failed_line,)).fetchone()
            return result.failed_line if found == (result.digest,) and not self._config.retry_failed else None
        key = json.dumps(result.custom_id)
        found = self._db.execute("SELECT line, digest FROM rows WHERE custom_id = ?", (key,)).fetchone()
        if not found:
            raise BatchError(
                f"{output_name} answers custom_id {key:.200}, which {self._source.name} does not have, so it belongs "
                "to another batch: choose another output"
            )
        if found[1] == result.digest:
            return int(found[0])
        if self._config.redo_changed:
            return None
        raise BatchError(
            f"{output_name} answers custom_id {key:.200} for another request than the one on line {found[0]} of "
            f"{self._source.name}: choose another output, or replace such answers with --redo-changed"
        )

    def drop_stale_results(self, output: BatchOutput, tag: str) -> tuple[int, int]:
        """Remove the stale lines from the output, and return the numbers of successes and errors that stay.

        `tag` is the running model's. Another model's errors are stale, and its successes raise BatchError.
        """
        if self._db.execute("SELECT 1 FROM kept WHERE model != ? AND NOT failed", (tag,)).fetchone():
            raise BatchError(
                f"{output.name} has answers from another model, or from other weights or adapters under this name: "
                "choose another output, or resume with the model, --revision and adapters that began it"
            )
        self._db.execute("INSERT INTO stale SELECT position FROM kept WHERE model != ?", (tag,))
        self._db.execute("DELETE FROM kept WHERE model != ?", (tag,))
        output.start_appending(
            position for (position,) in self._db.execute("SELECT position FROM stale ORDER BY position")
        )
        kept, failed = self._db.execute("SELECT count(), total(failed) FROM kept").fetchone()
        return kept - int(failed), int(failed)

    def pending_rows(self) -> Iterator[Row]:
        """Read the input again, and yield the rows that have no result. Raises BatchError if it has changed."""
        entries = self._db.execute(
            "SELECT line, digest, first_line, position FROM rows LEFT JOIN kept USING (line) ORDER BY line"
        )
        changed = BatchError(f"{self._source.name} changed while the job ran: run the job again")
        for row in read_rows(self._source):
            line, digest, first_line, position = next(entries, (None,) * 4)
            if first_line:
                row = row.as_duplicate_of(first_line)
            if (row.line, row.digest) != (line, digest):
                raise changed
            if position is None:
                yield row
        if next(entries, None):
            raise changed
