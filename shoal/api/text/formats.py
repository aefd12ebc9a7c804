"""Output formats: the markup in which a model writes its reasoning and its tool calls.

An `OutputFormat` is only data. `probing` derives one from a chat template, `FormatParser` reads output by it, and
`CallGrammar` constrains output to it. A turn's tool calls have these parts, shown for two families:

                    Qwen3-Coder                           DeepSeek V3.1
    section_open                                          <calls_begin>
      call_open     <tool_call><function=                 <call_begin>
      head          NAME>                                 NAME<sep>
      arguments     <parameter=KEY>VALUE</parameter>...   {"KEY": VALUE, ...}
      tail
      call_close    </function></tool_call>               <call_end>
      separator, and further calls
    section_close                                         <calls_end>

Whitespace in markup is written as the template writes it, and is optional when reading.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass
from functools import cached_property, lru_cache
from typing import Any

# What varies in a call's head and tail. These are Unicode noncharacters, which no template writes.
NAME, CALL_ID, CALL_INDEX = "\ufdd0", "\ufdd1", "\ufdd2"

_MARKUP_UNIT = re.compile(r"<[^<>\n\ufdd0-\ufdd2]*>|\[/?[A-Z_]+\]|\w+|.", re.DOTALL)


@lru_cache(maxsize=1024)
def split_markup(markup: str) -> tuple[str, ...]:
    """Split markup into the units that are compared whole: tags, words and single characters."""
    return tuple(_MARKUP_UNIT.findall(markup))


def first_unit(markup: str) -> str:
    """The first tag, word or character of markup that is not whitespace."""
    return next(iter(split_markup(markup.strip())), "")


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


@dataclass(frozen=True)
class JsonArguments:
    """Arguments as one JSON object."""

    def write(self, arguments: Mapping[str, Any]) -> str:
        return to_json(arguments)


@dataclass(frozen=True)
class TaggedArguments:
    """Arguments as bare text between tags: `key_open KEY string_open VALUE value_close`.

    A value that is no string is JSON, after `other_open`. Where that equals `string_open`, only the schema tells the
    string "1" from the number.
    """

    key_open: str
    string_open: str
    other_open: str
    value_close: str
    separator: str = ""

    def write(self, arguments: Mapping[str, Any]) -> str:
        def write_value(value: Any) -> str:
            return self.string_open + value if isinstance(value, str) else self.other_open + to_json(value)

        pairs = (self.key_open + key + write_value(value) + self.value_close for key, value in arguments.items())
        return self.separator.join(pairs)


@dataclass(frozen=True)
class KeywordArguments:
    """Arguments as bare keys with literal values: Python's `a=1, b="x"`, or Gemma's `a:1,b:<|"|>x<|"|>`.

    `quote` is the tag around a string that has no escapes, in a format whose nested objects have bare keys too. It is
    empty if values are written as in JSON or Python.
    """

    assign: str
    separator: str
    quote: str = ""
    sorts_keys: bool = False

    def write(self, arguments: Mapping[str, Any]) -> str:
        return self.separator.join(key + self.assign + self._write_value(value) for key, value in arguments.items())

    def _write_value(self, value: Any) -> str:
        if self.quote and isinstance(value, str):
            return self.quote + value + self.quote
        if self.quote and isinstance(value, Mapping):
            return "{" + self.write(value) + "}"
        if self.quote and isinstance(value, list):
            return "[" + self.separator.join(map(self._write_value, value)) + "]"
        return to_json(value)


Arguments = JsonArguments | TaggedArguments | KeywordArguments


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """The markup of a turn's tool calls. The module's docstring shows its parts."""

    section_open: str = ""
    call_open: str = ""
    head: str
    arguments: Arguments = JsonArguments()
    tail: str = ""
    call_close: str = ""
    separator: str = ""
    section_close: str = ""
    # If head, arguments and tail make one JSON object: the keys of its name and of its arguments.
    object_keys: tuple[str, str] | None = None
    is_parallel: bool = True  # whether a turn may hold several calls
    # Other spellings of `call_open`. With these, whatever stands between the name and the head's last tag is ignored.
    other_opens: tuple[str, ...] = ()

    @property
    def opening(self) -> str:
        """The markup before the first call's head."""
        return self.section_open + self.call_open

    @property
    def is_bare(self) -> bool:
        """Whether calls have no opening tag. They are then calls only at the answer's start, and of a known tool."""
        return not re.search(r"\w", self.opening)

    def write(self, calls: Iterable[tuple[str, Mapping[str, Any]]]) -> str:
        """The markup of calls, each given as its name and its arguments."""
        written = []
        for index, (name, arguments) in enumerate(calls):
            fields = str.maketrans({NAME: name, CALL_ID: f"{index:09}", CALL_INDEX: str(index)})
            body = self.head.translate(fields) + self.arguments.write(arguments) + self.tail.translate(fields)
            written.append(self.call_open + body + self.call_close)
        return self.section_open + self.separator.join(written) + self.section_close


@dataclass(frozen=True, kw_only=True)
class OutputFormat:
    """The markup of a model's turn. An empty string, or None, stands for markup that the model does not have.

    Most models write reasoning, then content, then calls. A model with channels, such as gpt-oss, writes messages
    instead, each with a header that says what it is. It has `content_opens`, and `reasoning_close` is the markup
    between any two messages.
    """

    reasoning_open: str = ""
    reasoning_close: str = ""
    content_opens: tuple[str, ...] = ()
    calls: CallFormat | None = None

    @cached_property
    def markup(self) -> str:
        """All of the format's markup in one text, in which to look for a tag."""

        def strings(value: object) -> list[str]:
            if isinstance(value, tuple):
                return [text for item in value for text in strings(item)]
            return [value] if isinstance(value, str) else []

        return "\n".join(strings(astuple(self)))


HERMES = CallFormat(
    call_open="<tool_call>\n",
    head=f'{{"name": "{NAME}", "arguments": ',
    tail="}",
    call_close="\n</tool_call>",
    separator="\n",
    object_keys=("name", "arguments"),
)

# gpt-oss names a call's recipient after the channel, though its chat template writes it before.
HARMONY = OutputFormat(
    reasoning_open="<|channel|>analysis<|message|>",
    reasoning_close="<|end|><|start|>assistant",
    content_opens=("<|channel|>final<|message|>", "<|channel|>commentary<|message|>"),
    calls=CallFormat(
        call_open="<|channel|>commentary to=functions.",
        other_opens=(" to=functions.", "<|channel|>analysis to=functions."),
        head=f"{NAME} <|constrain|>json<|message|>",
        is_parallel=False,
    ),
)

_NAMED_CALL_FORMATS = {
    "hermes": HERMES,
    "qwen3_coder": CallFormat(
        call_open="<tool_call>\n<function=",
        head=f"{NAME}>",
        arguments=TaggedArguments("\n<parameter=", ">\n", ">\n", "\n</parameter>"),
        call_close="\n</function>\n</tool_call>",
        separator="\n",
    ),
    "llama3_json": CallFormat(
        head=f'{{"name": "{NAME}", "parameters": ',
        tail="}",
        separator="; ",
        object_keys=("name", "parameters"),
        is_parallel=False,
    ),
    "mistral": CallFormat(call_open="[TOOL_CALLS]", head=f"{NAME}[ARGS]"),
    "pythonic": CallFormat(
        section_open="[",
        head=f"{NAME}(",
        arguments=KeywordArguments("=", ", "),
        call_close=")",
        separator=", ",
        section_close="]",
    ),
}

# The formats that `response_template` can name. Each but "none" takes reasoning's tags from the chat template, if it
# has none of its own.
NAMED_FORMATS = {name: OutputFormat(calls=calls) for name, calls in _NAMED_CALL_FORMATS.items()} | {
    "harmony": HARMONY,
    "none": OutputFormat(),
}
