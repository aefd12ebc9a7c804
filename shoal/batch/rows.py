"""Reads and validates the input of a batch job, which is in OpenAI's batch format."""

import hashlib
import io
import json
import os
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import Any

from shoal.batch.storage import BatchError, Location, storage_errors

_URLS = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/embeddings")
_READ_AHEAD_BYTES = 4 << 20
_CONVERT = "convert it to JSON Lines, with one request on each line"
_OTHER_FORMATS = {  # by their first bytes
    b"PAR1": f"a Parquet file: {_CONVERT}",
    b"ARROW1": f"an Arrow file: {_CONVERT}",
    b"Obj\x01": f"an Avro file: {_CONVERT}",
    b"PK\x03\x04": f"a zip archive or a spreadsheet: {_CONVERT}",
    b"\x1f\x8b": "compressed with gzip: end its name in .gz",
    b"BZh": "compressed with bzip2: end its name in .bz2",
    b"\xfd7zXZ": "compressed with xz: end its name in .xz",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard: decompress it",
}


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


@dataclass(frozen=True, slots=True)
class Row:
    """One non-blank line of the input: a request or, if `problem` is set, a line that gets an error result."""

    line: int  # its line number, from 1
    size: int  # in characters
    digest: str  # a hash of the request, which ignores JSON spacing and escapes
    custom_id: str | None = None
    url: str = ""
    body: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None
    is_object: bool = True  # whether the line is a JSON object, whatever its fields

    def as_duplicate_of(self, first_line: int) -> "Row":
        """This row as a duplicate-id error. It loses its custom_id, so its result is not mistaken for the first's."""
        problem = f"custom_id {self.custom_id!r:.200} is already used on line {first_line}"
        return replace(self, digest=_digest(self.digest, first_line), custom_id=None, problem=problem)


def read_rows(source: Location) -> Generator[Row]:
    """Yield the rows of a file, whose compression is inferred from its name and its encoding from its first bytes."""
    with storage_errors(f"read {source.name}"):
        if source.is_local and os.path.exists(source.path) and not os.path.isfile(source.path):
            raise BatchError(f"{source.name} is a folder or a pipe: the input must be a file, since it is read twice")
        with source.store.open(source.path, compression="infer", block_size=_READ_AHEAD_BYTES) as file:
            buffered = io.BufferedReader(file)
            start = buffered.peek(8)
            for magic, what in _OTHER_FORMATS.items():
                if start.startswith(magic):
                    raise BatchError(f"{source.name} is {what}")
            encoding = json.detect_encoding(start)
            for line, text in enumerate(io.TextIOWrapper(buffered, encoding, "surrogateescape"), 1):
                if text := text.lstrip("\ufeff").strip():  # concatenated files keep their byte-order marks
                    yield _parse(line, text)


def _parse(line: int, text: str) -> Row:
    try:
        return _validate(line, len(text), json.loads(text.encode()))
    except UnicodeError:
        problem = "the line is not UTF-8 text: save the file as UTF-8"
    except json.JSONDecodeError as error:
        problem = f"the line is not JSON ({error.msg}: column {error.colno}): each row must be one object on one line"
    except (ValueError, RecursionError):
        problem = "the line has too long a number or too deep a nesting"
    return Row(line, len(text), _digest(text), problem=problem, is_object=False)


def _validate(line: int, size: int, value: object) -> Row:
    if not isinstance(value, dict):
        problem = "a row must be an object with custom_id, method, url and body"
        return Row(line, size, _digest(value), problem=problem, is_object=False)
    custom_id, method, url, body = map(value.get, ("custom_id", "method", "url", "body"))
    if not isinstance(custom_id, str) or not custom_id:
        problem = f"custom_id must be a string that is not empty, not {json.dumps(custom_id):.80}"
        return Row(line, size, _digest(value), problem=problem)
    if method is not None and str(method).upper() != "POST":
        problem = f"method must be POST, not {json.dumps(method):.80}"
    elif url not in _URLS:
        problem = f"url must be {' or '.join(_URLS)}, not {json.dumps(url):.80}"
    elif not isinstance(body, dict):
        problem = f"body must be an object, not {json.dumps(body):.80}"
    else:
        # Only the top-level keys are sorted: within a schema or a tool, their order affects the output.
        return Row(line, size, _digest(custom_id, url, sorted(body.items())), custom_id, url, body)
    return Row(line, size, _digest(value), custom_id, problem=problem)
