"""The id of an HTTP or gRPC call, which its `X-Request-Id` gives. Two calls may have the same."""

import re
import uuid

from shoal.errors import RequestError

ID_HEADER = "x-request-id"
_VALID_ID = re.compile(r"[!-~]{1,128}")  # as for `request_id` in a body


def read_call_id(header: str) -> tuple[str, RequestError | None]:
    """(The call's id, the error with which to refuse the call). A header that is empty or invalid gives a new id."""
    if _VALID_ID.fullmatch(header):
        return header, None
    error = RequestError("X-Request-Id must be at most 128 printable ASCII characters, without spaces")
    return uuid.uuid4().hex, error if header else None
