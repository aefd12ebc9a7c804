"""The lines of the output. Each one's id names the model and the row that it answers, so resuming needs no more."""

import json
import re
import uuid
from dataclasses import dataclass
from typing import Any

from shoal.batch.rows import Row

_ID = re.compile(r"shoal-([0-9a-f]{16})-([0-9a-f]{32})(?:-(\d{1,18}))?")
_START = b'{"id": "shoal-'


def model_tag(weights: bytes) -> str:
    return weights.hex()[:16]


def write_record(model: str, row: Row, status_code: int, body: dict[str, Any]) -> bytes:
    """In ASCII, so that no reader finds a line break inside it."""
    name, error = f"shoal-{model}-{row.digest}", None
    if status_code != 200:
        name += f"-{row.line}"  # bad rows may be alike
        cause = body["error"]
        error = {"code": cause["type"], "message": cause["message"], "line": row.line}
    response = {"status_code": status_code, "request_id": uuid.uuid4().hex, "body": body}
    return json.dumps({"id": name, "custom_id": row.custom_id, "response": response, "error": error}).encode() + b"\n"


@dataclass(frozen=True, slots=True)
class Record:
    model: str
    digest: str
    custom_id: str | None
    failed_line: int | None


def read_record(line: bytes) -> Record | None:
    """None, unless Shoal wrote all of it."""
    try:
        value = json.loads(line)
        if (match := _ID.fullmatch(value["id"])) and "response" in value:
            return Record(match[1], match[2], value["custom_id"], int(match[3]) if match[3] else None)
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    return None


def is_torn(line: bytes, *, follows_record: bool) -> bool:
    """Whether a line that is no record is what a killed writer leaves. After a power cut it may end in zeros."""
    written = line.rstrip(b"\0")
    is_last = not line.endswith(b"\n")
    return written.startswith(_START) or (
        is_last and (follows_record or (bool(written) and _START.startswith(written)))
    )
