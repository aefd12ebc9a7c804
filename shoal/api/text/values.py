"""The values of tool arguments: reading literals, and giving text the type that its schema asks for."""

import json
import re
from collections.abc import Mapping
from typing import Any

from shoal.api.text.scanner import Reading, Scanner
from shoal.api.text.schemas import Schema, alternatives, json_type, property_schema
from shoal.request import MAX_NESTING

_WORD = re.compile(r"[\w.+$@-]*")
_BARE_KEY = re.compile(r"[^\n<{}\[\],:]*")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_STRING_RUNS = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)", re.DOTALL)
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f"} | {character: character for character in "\"'\\/"}


def read_literal(scanner: Scanner, quote: str = "") -> Reading[Any]:
    """Read one value in JSON's or Python's syntax. Raise ValueError if it is malformed.

    Keys may be bare, and a string may stand without escapes between two `quote` tags.
    """
    as_json: list[str] = []
    depth = 0
    while True:
        yield from scanner.skip_whitespace()
        character = yield from scanner.peek()
        if quote and (yield from scanner.match(quote)):
            as_json.append(json.dumps((yield from scanner.read_until(quote))))
        elif character in _STRING_RUNS:
            as_json.append(json.dumps((yield from _read_string(scanner))))
        elif character and character in ("{[]},:" if depth else "{["):
            depth += (character in "{[") - (character in "]}")
            if character in "]}" and as_json[-1] == ",":
                as_json.pop()
            as_json.append(scanner.take(1))
        elif word := (yield from scanner.read_run(_BARE_KEY if depth else _WORD)).rstrip():
            is_key = depth and (yield from scanner.sees_markup(":"))
            if not (is_key or _WORD.fullmatch(word)):
                raise ValueError("not a literal")
            as_json.append(json.dumps(word) if is_key else _CONSTANTS.get(word, word))
        else:
            raise ValueError("not a literal")
        if depth > MAX_NESTING:
            raise ValueError("nested too deeply")
        if not depth:
            value = json.loads(" ".join(as_json))
            json.dumps(value, allow_nan=False)  # raises on NaN and infinity
            return value


def _read_string(scanner: Scanner) -> Reading[str]:
    quote = scanner.take(1)
    start = scanner.mark()
    while True:
        yield from scanner.read_run(_STRING_RUNS[quote])
        if (yield from scanner.peek()) == quote:
            break
        scanner.take(1)  # a backslash
        if not (yield from scanner.peek()):
            raise ValueError("the string has no end")
        scanner.take(1)
    text = _ESCAPE.sub(lambda x: chr(int(x[1][1:], 16)) if x[1][1:] else _ESCAPED.get(x[1], x[0]), scanner.since(start))
    scanner.take(1)
    return text.encode("utf-16", "surrogatepass").decode("utf-16")  # joins surrogate pairs, and raises on a lone one


def parse_literal(text: str) -> Any:
    """The value that all of `text` spells in JSON's or Python's syntax, or else `text` itself."""
    scanner = Scanner()
    scanner.feed(text)
    scanner.is_ended = True

    def read() -> Reading[Any]:
        value = yield from read_literal(scanner)
        yield from scanner.skip_whitespace()
        return text if (yield from scanner.peek()) else value

    try:
        next(read())
    except StopIteration as finished:
        return finished.value
    except ValueError:
        pass
    return text


def apply_types(arguments: Mapping[str, Any], parameters: Schema, *, is_bare_text: bool = False) -> dict[str, Any]:
    """Convert each argument that is a string to the type that its schema asks for, if it spells such a value.

    `is_bare_text` says that the format writes the string "1" and the number 1 alike. Otherwise a string stays one
    wherever its schema allows strings.
    """

    def convert(key: str, text: str) -> Any:
        options = alternatives(property_schema(parameters, key), parameters)
        types = {option["type"] for option in options}
        if "string" in types and (not is_bare_text or len(types) == 1):
            return text
        if any(text in option.get("enum", ()) for option in options):
            return text
        value = parse_literal(text)
        if isinstance(value, float) and value.is_integer() and "number" not in types:
            value = int(value)
        kind = json_type(value)
        return value if kind != "string" and (kind in types or (kind == "integer" and "number" in types)) else text

    return {key: convert(key, value) if isinstance(value, str) else value for key, value in arguments.items()}
