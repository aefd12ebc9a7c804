"""The format of a result: one line of OpenAI's batch output.

A result's id is `shoal-<model tag>-<row digest>`, followed by `-<line>` for an error. So the output alone says which
rows were answered and by which weights, and resuming needs no other state.
"""

import json
import re
import uuid
from dataclasses import dataclass
from typing import Any

from shoal.batch.rows import Row

_ID = re.compile(r"shoal-([0-9a-f]{16})-([0-9a-f]{32})(?:-(\d{1,18}))?")
_LINE_START = b'{"id": "shoal-'


def model_tag(weights: bytes) -> str:
    """The part of a checkpoint's fingerprint that goes into result ids."""
    return weights.hex()[:16]


def format_result(tag: str, row: Row, status_code: int, body: dict[str, Any]) -> bytes:
    """A row's result as one line of JSON. It is ASCII, so that no reader finds a Unicode line break inside it."""
    result_id, error = f"shoal-{tag}-{row.digest}", None
    if status_code != 200:
        result_id += f"-{row.line}"  # two bad rows can have the same digest
        cause = body["error"]
        error = {"code": cause["type"], "message": cause["message"], "line": row.line}
    response = {"status_code": status_code, "request_id": uuid.uuid4().hex, "body": body}
    result = {"id": result_id, "custom_id": row.custom_id, "response": response, "error": error}
    return json.dumps(result).encode() + b"\n"


@dataclass(frozen=True, slots=True)
class StoredResult:
    """What resuming needs of a result in the output: which model made it, and for which row."""

    model_tag: str
    digest: str  # its row's
    custom_id: str | None
    failed_line: int | None  # the row's line if this is an error, else None


def parse_result(line: bytes) -> StoredResult | None:
    """Parse a line of the output, or return None if it is not a complete result of `shoal batch`."""
    try:
        value = json.loads(line)
        if (match := _ID.fullmatch(value["id"])) and "response" in value:
            return StoredResult(match[1], match[2], value["custom_id"], int(match[3]) if match[3] else None)
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    return None


def is_partial_write(line: bytes, *, follows_result: bool) -> bool:
    """Whether a line that did not parse is what a killed job leaves. After a power cut it may end in zero bytes."""
    written = line.rstrip(b"\0")
    is_last = not line.endswith(b"\n")
    return written.startswith(_LINE_START) or (
        is_last and (follows_result or (bool(written) and _LINE_START.startswith(written)))
    )
