"""The base classes of request bodies, and the rule for fields that Shoal does not implement.

A known field that is only a hint, or that has its neutral value, is accepted. One that would change the answer is
refused by name, as is an unknown one. A null counts as an unset field.
"""

import difflib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from shoal._fields import refuse_unknown
from shoal.errors import RequestError
from shoal.request import SamplingParams

T = TypeVar("T")

_SAMPLING_FIELDS = tuple(field.name for field in fields(SamplingParams))
_MISSPELLING_SIMILARITY = 0.8  # by difflib's ratio
_MAX_UNKNOWN_KEYS = 64  # in one object, since comparing names is slow

Items = Annotated[list[T], Field(fail_fast=True)]  # validation stops at the first bad item


def text_as(kind: str) -> BeforeValidator:
    """A validator for a list of content parts, for which plain text stands for one part of the type `kind`."""
    return BeforeValidator(lambda value: [{"type": kind, "text": value}] if isinstance(value, str) else value)


def refuse_misspelt(keys: Iterable[str], known: Collection[str]) -> list[str]:
    """Raise RequestError for an unknown key that resembles a known one, and return the other unknown keys."""
    unknown = [key for key in keys if key not in known]
    if len(unknown) > _MAX_UNKNOWN_KEYS:
        refuse_unknown(unknown, known, RequestError)
    for key in unknown:
        if difflib.get_close_matches(key[:100], known, n=1, cutoff=_MISSPELLING_SIMILARITY):
            refuse_unknown([key], known, RequestError)
    return unknown


class Unsupported(NamedTuple):
    """A known field that Shoal does not implement."""

    advice: str  # why, or what to do instead
    neutral: tuple[object, ...] = ()  # the values besides null that ask for nothing, and are accepted


def effective_fields(
    given: Mapping[str, Any], known: Collection[str], hints: Collection[str], unsupported: Mapping[str, Unsupported]
) -> dict[str, Any]:
    """A body's undeclared fields that have an effect. Raises RequestError for an unknown or unsupported one."""
    refuse_unknown(given, known, RequestError)
    for name, field in unsupported.items():
        if name in given and given[name] not in field.neutral:
            raise RequestError(f"{name} is not supported: {field.advice}")
    return {name: value for name, value in given.items() if name not in hints and name not in unsupported}


class Part(BaseModel):
    """An object within a body. Keys that it does not name are ignored, since clients attach their own to history."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class Options(Part):
    """An object of options within a body. New keys keep appearing in these, so only a misspelt one is refused."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_misspelt(cls, given: Any) -> Any:
        if isinstance(given, dict):
            refuse_misspelt(given, [field.alias or name for name, field in cls.model_fields.items()])
        return given


class Body(Part):
    """The base of all request bodies."""

    model: str | None = None

    @classmethod
    def read(cls, body: object) -> Self:
        """Validate parsed JSON, and raise RequestError for its first fault."""
        if not isinstance(body, dict):
            raise RequestError("the body must be a JSON object")
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
        message = first["msg"].removeprefix("Value error, ")
        raise RequestError(cls._describe_fault(".".join(map(str, first["loc"])), message))

    @classmethod
    def _describe_fault(cls, path: str, message: str) -> str:
        return f"{path or 'the body':.200}: {message:.500}"


class SamplingBody(Body):
    """A body that asks for generation. Besides the fields that it declares, it takes those of `SamplingParams`."""

    model_config = ConfigDict(extra="allow")
    HINTS: ClassVar[frozenset[str]] = frozenset()  # accepted with any value, and without effect
    UNSUPPORTED: ClassVar[Mapping[str, Unsupported]] = {}

    stream: bool | None = None
    request_id: str | None = Field(None, pattern=r"^[!-~]{1,128}$")

    @classmethod
    def known_fields(cls) -> list[str]:
        return list(dict.fromkeys([*cls.model_fields, *_SAMPLING_FIELDS, *sorted(cls.HINTS), *cls.UNSUPPORTED]))

    def _sampling_fields(self) -> dict[str, Any]:
        return effective_fields(self.model_extra or {}, self.known_fields(), self.HINTS, self.UNSUPPORTED)


def sampling_params(values: Mapping[str, Any], formats: Mapping[str, Any], **overrides: object) -> SamplingParams:
    """`SamplingParams` from a body's sampling fields, under the `overrides` that are not None.

    `formats` has the body's other ways to ask for structured output, by field name. At most one may be set.
    """
    formats = {**formats, "structured_outputs": values.get("structured_outputs")}
    names = [name for name, spec in formats.items() if spec is not None]
    if len(names) > 1:
        raise RequestError(f"only one of {' and '.join(names)} may be set")
    overrides["structured_outputs"] = formats[names[0]] if names else None
    return SamplingParams.from_dict({**values, **{key: value for key, value in overrides.items() if value is not None}})
