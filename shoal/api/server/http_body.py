"""Reading a JSON request's body, within the server's limit."""

import json

from fastapi import Request
from starlette.exceptions import HTTPException

from shoal._fields import format_size
from shoal.errors import RequestError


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
    try:
        return json.loads(body)
    except RecursionError:
        raise RequestError("the body is nested too deeply") from None
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
