"""Dataclass fields that validate themselves, so that one definition serves flags, config files, Python and RPCs.

It uses only the standard library, because workers must also run on hosts that have little but torch.
"""

import contextlib
import dataclasses
import difflib
import inspect
import json
import math
import operator
import re
import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping
from decimal import Decimal
from typing import Any, ClassVar, Self, TypeVar

from shoal.errors import ConfigError, ShoalError

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Rule:
    """How to parse and validate the value of a setting."""

    expected: str  # completes "it must be ..."
    parse: Callable[[Any], Any]  # takes a value, or its spelling in a flag, and returns it normalised; raises if bad
    metavar: str = "TEXT"  # stands for the value in --help

    def where(self, expected: str, accept: Callable[[Any], bool]) -> "Rule":
        """A stricter rule, whose parsed value must also satisfy `accept`."""

        def parse(value: Any) -> Any:
            if not accept(parsed := self.parse(value)):
                raise ValueError
            return parsed

        return Rule(expected, parse, self.metavar)

    @property
    def or_none(self) -> "Rule":
        """The same rule, but it lets None through."""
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
    """Bytes, from an integer or from text such as "512MiB" (powers of 1024) or "4GB" (powers of 1000)."""
    if isinstance(value, str) and (match := re.fullmatch(r"([\d.]+) *([kmgt])(i?)b", value.strip().lower())):
        return int(Decimal(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1))
    return _parse_integer(value)


def _parse_text(value: Any) -> str:
    return str.encode(value).decode()  # refuses lone surrogates, which no wire format carries


def integer(low: int, high: int = 2**31 - 1) -> Rule:
    """A rule for an integer from `low` to `high`, both included."""
    return Rule("", _parse_integer, "N").where(f"an integer from {low} to {high}", lambda x: low <= x <= high)


def number(low: float, high: float) -> Rule:
    """A rule for a finite float from `low` to `high`, both included."""
    return NUMBER.where(f"a number from {low:g} to {high:g}", lambda x: low <= x <= high)


def choice(*options: str) -> Rule:
    """A rule for one of these lower-case words, written in any case."""
    folded = Rule("", str.lower, f"[{'|'.join(options)}]")
    return folded.where(f"one of {', '.join(options)}", options.__contains__)


def list_of(item: Rule, max_items: int) -> Rule:
    """A rule for a tuple of items. A single item stands for a list of one, and integers may be written as "1,2,3"."""

    def parse(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str) and item.metavar == "N":
            value = value.split(",")
        items = value if isinstance(value, list | tuple | set | range) else [value]
        if len(items) > max_items:
            raise ValueError
        return tuple(map(item.parse, items))

    return Rule(f"a list of at most {max_items}, each {item.expected}", parse, f"{item.metavar},...")


def nested(settings_class: type["Settings"]) -> Rule:
    """A rule for a `Settings` object, given as an instance, a mapping or JSON text."""

    def parse(value: Any) -> Settings:
        if isinstance(value, settings_class):
            return value
        return settings_class.from_dict(json.loads(value) if isinstance(value, str) else value)

    return Rule(
        f"an object with {', '.join(field.name for field in dataclasses.fields(settings_class))}", parse, "JSON"
    )


NUMBER = Rule("a number", _parse_number, "X")
TEXT = Rule("text in valid Unicode", _parse_text).where("non-empty text in valid Unicode", bool)
BOOLEAN = Rule("true or false", lambda value: {"true": True, "false": False}[str(value).lower()])
SIZE = Rule("", _parse_size, "SIZE").where("a size such as 512MiB or 4GB", lambda x: 0 <= x < 2**63)
POSITIVE = integer(1)
POSITIVE_SIZE = SIZE.where("a size above 0, such as 128KiB", bool)


def format_size(size: float) -> str:
    """A byte count as text, such as "1.5GiB". It is rounded down, so that a size which a message suggests does fit."""
    unit = min(3, max(0, int(math.log(max(size, 1), 1024))))
    return f"{math.floor(size / 1024**unit * 10) / 10:g}{('', 'KiB', 'MiB', 'GiB')[unit] or ' bytes'}"


class Default:
    """The base of numbers that mark a field as unset. They equal plain ones, so only `isinstance` tells them apart."""


class DefaultFloat(float, Default):
    """A float field's default, where leaving the field unset differs from setting it to that value."""


class DefaultInt(int, Default):
    """An integer field's default, where leaving the field unset differs from setting it to that value."""


def setting(default: T, rule: Rule, doc: str = "", *, flag: str | None = None) -> T:
    """Declare a field of a `Settings` dataclass.

    `doc` is its help text; a field without one gets no command-line flag. `flag` names its flag and top-level config
    key, where the field's own name would be ambiguous there.
    """
    return dataclasses.field(default=default, metadata={"rule": rule, "doc": doc, "flag": flag})


def refuse_unknown(keys: Iterable[object], known: Collection[str], error: type[ShoalError]) -> None:
    """Raise `error` for the first key that is not in `known`, and suggest the closest one that is."""
    for key in keys:
        if key not in known:
            close = difflib.get_close_matches(str(key)[:100], known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the known ones are {', '.join(known)}"
            raise error(f"unknown setting {key!r:.100}; {hint}")


@dataclasses.dataclass(frozen=True)
class Settings:
    """Base of frozen dataclasses whose fields are declared with `setting`. Constructing one validates each field."""

    _error: ClassVar[type[ShoalError]] = ConfigError  # raised for a bad value

    def __init_subclass__(cls) -> None:
        """Append each field's help text to the class's docstring, so that `help()` shows it."""
        entries = [
            textwrap.fill(f"{name}: {field.metadata['doc']}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8)
            for name, field in vars(cls).items()
            if isinstance(field, dataclasses.Field) and field.metadata["doc"]
        ]
        cls.__doc__ = "\n".join([inspect.cleandoc(cls.__doc__ or ""), "", "Attributes:", *entries])

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            rule, value = field.metadata["rule"], getattr(self, field.name)
            if isinstance(value, Default) and value == field.default:
                continue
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
        """Construct it from a mapping of field names to values. An unknown key is an error."""
        if not isinstance(values, Mapping):
            raise TypeError(f"{cls.__name__} is made from a mapping")
        refuse_unknown(values, [field.name for field in dataclasses.fields(cls)], cls._error)
        return cls(**values)
