"""Dataclass fields that check themselves, so that one definition serves flags, files, Python and the wire.

This is the standard library only, because workers must also run on hosts that have little but torch.
"""

import contextlib
import dataclasses
import difflib
import json
import math
import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from decimal import Decimal
from typing import Any, ClassVar, Self, TypeVar

from shoal.errors import ConfigError, ShoalError

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Rule:
    expected: str  # completes "it must be ..."
    parse: Callable[[Any], Any]  # takes a value, or its spelling in a flag; raises for a bad one
    metavar: str = "TEXT"

    def where(self, expected: str, accept: Callable[[Any], bool]) -> "Rule":
        def parse(value: Any) -> Any:
            if not accept(parsed := self.parse(value)):
                raise ValueError
            return parsed

        return Rule(expected, parse, self.metavar)

    @property
    def or_none(self) -> "Rule":
        return Rule(self.expected, lambda value: None if value is None else self.parse(value), self.metavar)


def _parse_integer(value: Any) -> int:
    if isinstance(value, bool):
        raise TypeError
    if isinstance(value, str) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    return operator.index(value)


def _parse_number(value: Any) -> float:
    if isinstance(value, bool) or not math.isfinite(parsed := float(value)):
        raise ValueError
    return parsed


def _parse_size(value: Any) -> int:
    if isinstance(value, str) and (match := re.fullmatch(r"([\d.]+) *([kmgt])(i?)b", value.strip().lower())):
        return int(Decimal(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1))
    return _parse_integer(value)


def _parse_text(value: Any) -> str:
    return str.encode(value).decode()  # refuses lone surrogates, which no wire format carries


def integer(low: int, high: int = 2**31 - 1) -> Rule:
    return Rule("", _parse_integer, "N").where(f"an integer from {low} to {high}", lambda x: low <= x <= high)


def number(low: float, high: float) -> Rule:
    return NUMBER.where(f"a number from {low:g} to {high:g}", lambda x: low <= x <= high)


def choice(*options: str) -> Rule:
    folded = Rule("", str.lower, f"[{'|'.join(options)}]")
    return folded.where(f"one of {', '.join(options)}", options.__contains__)


def listed(item: Rule, most: int) -> Rule:
    """A lone item is a list of one, and so is text, unless the items are numbers between commas."""

    def parse(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str) and item.metavar == "N":
            value = value.split(",")
        items = value if isinstance(value, list | tuple | set | range) else [value]
        if len(items) > most:
            raise ValueError
        return tuple(map(item.parse, items))

    return Rule(f"a list of at most {most}, each {item.expected}", parse, f"{item.metavar},...")


def nested(kind: type["Checked"]) -> Rule:
    def parse(value: Any) -> Checked:
        if isinstance(value, kind):
            return value
        return kind.from_dict(json.loads(value) if isinstance(value, str) else value)

    return Rule(f"an object with {', '.join(field.name for field in dataclasses.fields(kind))}", parse, "JSON")


NUMBER = Rule("a number", _parse_number, "X")
TEXT = Rule("text in valid Unicode", _parse_text).where("non-empty text in valid Unicode", bool)
BOOLEAN = Rule("true or false", lambda value: {"true": True, "false": False}[str(value).lower()])
SIZE = Rule("", _parse_size, "SIZE").where("a size such as 512MiB or 4GB", lambda x: 0 <= x < 2**63)


def format_size(size: float) -> str:
    """Rounded down, so that a size which we suggest does fit."""
    unit = min(3, max(0, int(math.log(max(size, 1), 1024))))
    return f"{math.floor(size / 1024**unit * 10) / 10:g}{('', 'KiB', 'MiB', 'GiB')[unit] or ' bytes'}"


def setting(default: T, rule: Rule, doc: str = "", *, flag: str | None = None) -> T:
    return dataclasses.field(default=default, metadata={"rule": rule, "doc": doc, "flag": flag})


def refuse_unknown(keys: Iterable[object], known: Collection[str], error: type[ShoalError]) -> None:
    for key in keys:
        if key not in known:
            close = difflib.get_close_matches(str(key)[:100], known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the known ones are {', '.join(known)}"
            raise error(f"unknown setting {key!r:.100}; {hint}")


@dataclasses.dataclass(frozen=True)
class Checked:
    """A frozen dataclass whose fields all come from `setting`."""

    _error: ClassVar[type[ShoalError]] = ConfigError

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            rule, value = field.metadata["rule"], getattr(self, field.name)
            try:
                object.__setattr__(self, field.name, rule.parse(value))
            except ShoalError:
                raise
            except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError):
                shown = "that"
                with contextlib.suppress(ValueError, RecursionError):  # some values are too large to print
                    shown = f"{value!r:.80}"
                raise self._error(f"{field.name} must be {rule.expected}, not {shown}") from None

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        if not isinstance(values, Mapping):
            raise TypeError(f"{cls.__name__} is made from a mapping")
        refuse_unknown(values, [field.name for field in dataclasses.fields(cls)], cls._error)
        return cls(**values)
