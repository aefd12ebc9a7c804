"""Reading a JSON request's body, within the server's limit."""

import json

import msgspec
from fastapi import Request
from starlette.exceptions import HTTPException

from shoal._fields import format_size
from shoal.api.json_limits import MAX_VALUES, JsonCounts, check_num_values, count_values
from shoal.errors import RequestError

_TOKEN_FIELDS = ("prompt", "input", "tokens")
_MAX_QUICK_BYTES, _MAX_QUICK_OTHER_BYTES = 256 << 10, 4096  # see `is_mostly_token_ids`


async def read_body(request: Request, limit: int) -> bytearray:
    """The bytes of a JSON request's body, which may have at most `limit`."""
    # A web page on another site can send other content types without a CORS preflight.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise RequestError("the body must be a JSON object, sent with Content-Type: application/json")
    too_large = HTTPException(413, f"the body is larger than {format_size(limit)}, the server's max_body_size")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return body


def parse_json(body: bytearray) -> object:
    """A body's value. One with too many objects is refused before it is parsed, and one with too many numbers after."""
    counts = JsonCounts(0, 0)
    if len(body) > MAX_VALUES:
        is_utf8 = (encoding := json.detect_encoding(body)).startswith("utf-8")
        counts = count_values(body if is_utf8 else body.decode(encoding, "replace"))
    check_num_values("the body", counts.objects)
    try:
        value = _loads(body)
    except RecursionError:
        raise RequestError("the body is nested too deeply") from None
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if counts.commas > MAX_VALUES:
        check_num_values("the body", counts.commas - _count_token_ids(value))
    return value


def _loads(body: bytearray) -> object:
    """msgspec is several times as fast, but refuses some of what `json` reads: NaN, lone surrogates, and UTF-16."""
    try:
        return msgspec.json.decode(body)
    except (ValueError, msgspec.DecodeError):
        return json.loads(body)


def is_mostly_token_ids(body: bytearray) -> bool:
    """Whether a body has little but a moderate list of integers, and so is read sooner than a thread would start."""
    return len(body) <= _MAX_QUICK_BYTES and len(body.translate(None, b"0123456789, ")) <= _MAX_QUICK_OTHER_BYTES


def _count_token_ids(body: object) -> int:
    """The lengths of the lists that may be token ids."""
    count = 0
    for name in _TOKEN_FIELDS:
        if isinstance(body, dict) and isinstance(items := body.get(name), list) and items:
            is_nested = isinstance(items[0], list) and len(items) <= MAX_VALUES
            count += sum(len(each) for each in items if isinstance(each, list)) if is_nested else len(items)
    return count
