"""A limit on how many values a client's JSON may hold.

Parsing and validating hold up every other thread, and their time and memory follow the number of values far more than
the bytes: `[],` takes three bytes to send, and sixty to keep.
"""

from typing import NamedTuple

from shoal.errors import RequestError

MAX_VALUES = 1 << 20

Text = str | bytes | bytearray  # bytes are UTF-8


class JsonCounts(NamedTuple):
    """Two lower bounds on the values and keys in some JSON."""

    objects: int  # objects, arrays, strings and keys
    commas: int  # which count numbers too


def count_values(text: Text) -> JsonCounts:
    """Count without parsing. Counting may stop past MAX_VALUES."""
    data = text.encode(errors="replace") if isinstance(text, str) else bytes(text)
    data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    if (num_strings := data.count(b'"') // 2) > MAX_VALUES:
        return JsonCounts(num_strings, 0)
    outside_strings = b"".join(data.split(b'"')[::2])
    num_containers = outside_strings.count(b"[") + outside_strings.count(b"{")
    return JsonCounts(num_strings + num_containers, outside_strings.count(b","))


def check_num_values(subject: str, count: int) -> None:
    if count > MAX_VALUES:
        raise RequestError(f"{subject} may hold at most {MAX_VALUES} values and keys, not counting token ids")


def check_json_size(subject: str, text: Text) -> None:
    """Raise RequestError if some JSON, which has no token ids, holds too many values."""
    if len(text) > MAX_VALUES:
        check_num_values(subject, max(count_values(text)))
