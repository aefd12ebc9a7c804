"""Reading a batch file. Every line that is not blank is a row, though it may be one with a problem."""

import hashlib
import io
import json
import os
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import Any

from shoal.batch.storage import BatchError, Location, failing_to

_URLS = ("/v1/completions", "/v1/chat/completions")
_BLOCK_BYTES = 4 << 20


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    size: int
    digest: str  # of what it asks, however that is spaced or escaped
    custom_id: str | None = None
    url: str = ""
    body: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None

    def repeating(self, first_line: int) -> "Row":
        """It gives up its custom_id, so that its error cannot be taken for the first row's result."""
        problem = f"custom_id {self.custom_id!r:.200} is already used on line {first_line}"
        return replace(self, digest=_digest(self.digest, first_line), custom_id=None, problem=problem)


def read_rows(source: Location) -> Generator[Row]:
    with failing_to(f"read {source.name}"):
        if source.is_local and os.path.exists(source.path) and not os.path.isfile(source.path):
            raise BatchError(f"{source.name} is a folder or a pipe: the input must be a file, since it is read twice")
        with source.store.open(source.path, compression="infer", block_size=_BLOCK_BYTES) as file:
            buffered = io.BufferedReader(file)
            encoding = json.detect_encoding(buffered.peek(4))
            for line, text in enumerate(io.TextIOWrapper(buffered, encoding, "surrogateescape"), 1):
                if text := text.lstrip("\ufeff").strip():  # files that were joined keep their byte-order marks
                    yield _parse(line, text)


def _parse(line: int, text: str) -> Row:
    try:
        return _check(line, len(text), json.loads(text.encode()))
    except UnicodeError:
        problem = "the line is not UTF-8 text: save the file as UTF-8"
    except json.JSONDecodeError as error:
        problem = f"the line is not JSON ({error.msg}: column {error.colno}): each row must be one object on one line"
    except (ValueError, RecursionError):
        problem = "the line has too long a number or too deep a nesting"
    return Row(line, len(text), _digest(text), problem=problem)


def _check(line: int, size: int, value: object) -> Row:
    if not isinstance(value, dict):
        return Row(line, size, _digest(value), problem="a row must be an object with custom_id, method, url and body")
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
        # Deeper keys keep their order, which shapes the answer in a schema or a tool.
        return Row(line, size, _digest(custom_id, url, sorted(body.items())), custom_id, url, body)
    return Row(line, size, _digest(value), custom_id, problem=problem)
