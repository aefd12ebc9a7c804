"""The id of an HTTP or gRPC call, which its `X-Request-Id` gives. Two calls may have the same."""

import re
import uuid

ID_HEADER = "x-request-id"
_VALID_ID = re.compile(r"[ -~]{1,128}")


def read_call_id(header: str) -> str:
    """The header's id, or a new one if it is empty or invalid. No call is refused for it, since a proxy may add it."""
    given = header.strip(" \t")
    return given if _VALID_ID.fullmatch(given) else uuid.uuid4().hex
