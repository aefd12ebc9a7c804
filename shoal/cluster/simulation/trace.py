"""Request traces in Mooncake's format: lengths and shared prefixes, without any text."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal._fields import Rule, integer, number
from shoal.errors import ConfigError

TOKENS_PER_HASH = 512
_MAX_LENGTH = 2**24


def _parse_ids(ids: Any) -> list[int]:
    if not isinstance(ids, list):
        raise TypeError
    return list(map(integer(-(2**63), 2**64).parse, ids))


_RULES = {
    "timestamp": number(0, 1e15),
    "input_length": integer(1, _MAX_LENGTH),
    "output_length": integer(0, _MAX_LENGTH),
    "hash_ids": Rule("a list of integers", _parse_ids),
}


@dataclass(frozen=True, slots=True)
class TracedRequest:
    """One line of a trace."""

    timestamp: float  # milliseconds
    input_length: int
    output_length: int
    hash_ids: list[int]  # one for each 512 prompt tokens; equal leading ids mean a shared prefix


def _parse(line: str) -> TracedRequest:
    """Parse one line, ignoring the case of its keys. Raises ValueError with a message for the user."""
    row = json.loads(line)
    if not isinstance(row, dict):
        raise ValueError(f"it must be an object with {', '.join(_RULES)}")
    values = {}
    for name, rule in _RULES.items():
        found = [value for key, value in row.items() if key.strip().lower() == name]
        if len(found) != 1:
            raise ValueError(f"it has {name} twice" if found else f"it has no {name}")
        try:
            values[name] = rule.parse(found[0])
        except (ValueError, TypeError, ArithmeticError):
            raise ValueError(f"{name} must be {rule.expected}, not {found[0]!r:.60}") from None
    request = TracedRequest(**values)
    if len(request.hash_ids) != (needed := -(-request.input_length // TOKENS_PER_HASH)):
        raise ValueError(
            f"{request.input_length} tokens need {needed} hash_ids, one for each {TOKENS_PER_HASH}, "
            f"but it has {len(request.hash_ids)}"
        )
    return request


def read_trace(path: str | Path) -> list[TracedRequest]:
    """Read a JSON Lines trace, and sort it by time of arrival. A ConfigError names the first malformed line."""
    requests = []
    try:
        with open(path, encoding="utf-8-sig") as lines:
            for line_number, line in enumerate(lines, 1):
                try:
                    requests += [_parse(line)] if line.strip() else []
                except (ValueError, RecursionError) as error:
                    cause = f"it is not JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else error
                    raise ConfigError(f"{path}, line {line_number}: {cause}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if not requests:
        raise ConfigError(f"{path} holds no requests")
    return sorted(requests, key=lambda request: request.timestamp)
