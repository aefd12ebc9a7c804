"""Derives a model's output format from its chat template, by rendering probe messages.

A model writes what its template renders, since it was trained on that. The probes hold words that no template has, so
whatever surrounds those words is markup. Comparing renderings tells its parts apart:

    <calls><call>NAME_1{...}</call>, <call>NAME_2{...}</call></calls>
    `-----------'           `-------------'           `-------------'
       opening                  between                   closing

What `opening` and `between` both end with opens a call, and what `between` and `closing` both begin with closes one.
A format counts only if the parser then reads a rendered probe back.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from shoal.api.results import Choice
from shoal.api.text.format_parser import FormatParser
from shoal.api.text.formats import (
    CALL_ID,
    CALL_INDEX,
    HARMONY,
    NAME,
    Arguments,
    CallFormat,
    JsonArguments,
    KeywordArguments,
    OutputFormat,
    TaggedArguments,
    first_unit,
    split_markup,
)

QUESTION, CONTENT, REASONING, DESCRIPTION = "zqQuestion", "zqContent", "zqReasoning", "zqDescription"
NAMES, IDS = ("zqFirst", "zqSecond"), ("zqIdOne00", "zqIdTwo00")
KEYS, VALUES = ("zqKeyOne", "zqKeyTwo"), ("zqValueOne", "zqValueTwo")
_NUMBER = 73519
STRINGS = dict(zip(KEYS, VALUES, strict=True))

_PROPERTIES = {key: {"type": "string", "description": "A key."} for key in KEYS}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": DESCRIPTION, "parameters": _PARAMETERS}}
    for name in NAMES
]

# Reasoning's tags, for a template that mentions them only to remove reasoning from the history.
THINK_TAGS = ("<think>", "</think>")
_KNOWN_TAGS = (THINK_TAGS, ("[THINK]", "[/THINK]"), ("<|channel>thought\n", "<channel|>"))

Message = dict[str, Any]
# Renders QUESTION and then these messages, with TOOLS and these template variables. It returns the text after QUESTION,
# which is empty if the template refuses.
Render = Callable[[Sequence[Message], Mapping[str, Any]], str]
_THINKING = {"enable_thinking": True, "thinking": True}


def call_message(*arguments: Mapping[str, Any]) -> Message:
    """An assistant message with one probe call for each of `arguments`."""
    calls = [
        {"id": id_, "type": "function", "function": {"name": name, "arguments": dict(given)}}
        for id_, name, given in zip(IDS, NAMES, arguments, strict=False)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _common_prefix(*texts: str, step: int = 1) -> str:
    columns = zip(*(split_markup(text)[::step] for text in texts), strict=False)
    return "".join([column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)][::step])


def _common_suffix(*texts: str) -> str:
    return _common_prefix(*texts, step=-1)


def _between(text: str, first: str, second: str) -> str:
    """The text from the first `first` to the next `second`. Raise ValueError if there is none."""
    start = text.index(first) + len(first)
    return text[start : text.index(second, start)]


def derive_format(render: Render, source: str, eos_texts: Sequence[str]) -> OutputFormat:
    """The output format of the template with this `source`. `eos_texts` are the tokens that end the model's output."""
    answer = render([{"role": "assistant", "content": CONTENT}], _THINKING)
    before_content, _, end_of_turn = answer.partition(CONTENT)
    header = _common_prefix(before_content, render([], _THINKING))
    output_format = _derive_reasoning(render, source, header, before_content)

    def render_calls(*arguments: Mapping[str, Any]) -> str:
        """Only the markup of the calls, without the turn's header, its empty reasoning or content, and its end."""
        text = render([call_message(*arguments)], _THINKING)
        text = text.removeprefix(_common_prefix(text, header))
        tags = (output_format.reasoning_open, *output_format.content_opens[:1], output_format.reasoning_close)
        for tag in map(str.strip, tags):
            text = text.lstrip().removeprefix(tag) if tag and text.lstrip().startswith(tag) else text
        text = text.removesuffix(_common_suffix(text, end_of_turn))
        for eos in eos_texts:
            text = text.partition(eos)[0]
        return text.lstrip("\n").rstrip()

    if HARMONY.reasoning_open == output_format.reasoning_open:
        return HARMONY
    try:
        with_calls = replace(output_format, calls=_derive_calls(render_calls))
    except ValueError:
        return output_format
    return with_calls if _reads_back(with_calls, render_calls) else output_format


def _derive_reasoning(render: Render, source: str, header: str, before_content: str) -> OutputFormat:
    """A format without calls. `header` opens every turn, and `before_content` one that has no reasoning."""
    reasoning = {"reasoning_content": REASONING}
    answer = render([{"role": "assistant", "content": CONTENT} | reasoning], _THINKING)
    # Some templates keep reasoning only before a call.
    text = answer if REASONING in answer else render([call_message({}) | reasoning], _THINKING)
    before, found, after = text.partition(REASONING)
    opening = before.removeprefix(_common_prefix(before, header)).lstrip("\n")
    if not opening.strip():  # even the generation prompt opens reasoning
        opening = "".join(split_markup(before.rstrip())[-1:])
    close = after.partition(CONTENT)[0] if CONTENT in after else first_unit(after)
    if not (found and opening.strip() and close.strip()):
        mentioned = (tags for tags in _KNOWN_TAGS if tags[0] in source or tags[1] in source)
        opening, close = next(mentioned, ("", ""))
        return OutputFormat(reasoning_open=opening, reasoning_close=close)

    content_open = before_content.removeprefix(header)
    if not (content_open.strip() and close.endswith(content_open) and close.removesuffix(content_open).strip()):
        return OutputFormat(reasoning_open=opening, reasoning_close=close)
    # Content has a header of its own, so the model has channels. Content before a call may have another.
    before_preamble, found, _ = render([call_message({}) | {"content": CONTENT}], _THINKING).partition(CONTENT)
    opens = [content_open, before_preamble.removeprefix(header)] if found else [content_open]
    close = close.removesuffix(content_open)
    return OutputFormat(reasoning_open=opening, reasoning_close=close, content_opens=tuple(dict.fromkeys(opens)))


def _derive_calls(render_calls: Callable[..., str]) -> CallFormat:
    """The format of the calls that `render_calls` writes. Raise ValueError if none is found."""
    text = render_calls(STRINGS, STRINGS)
    if not (is_parallel := all(name in text for name in NAMES)):
        text = render_calls(STRINGS)
    syntax, written = _derive_arguments(render_calls)
    start, end, head, tail, object_keys = _find_call(text, 0, written)
    opening, closing = text[:start], text[end:]
    found = CallFormat(head=head, arguments=syntax, tail=tail, object_keys=object_keys, is_parallel=is_parallel)
    if not is_parallel:
        return replace(found, call_open=opening, call_close=closing, separator="" if opening else "; ")

    start, end, second_head, _, _ = _find_call(closing, 1, written)
    between, closing = closing[:start], closing[end:]
    call_open = _common_suffix(opening, between)
    call_close = _common_prefix(between.removesuffix(call_open), closing)
    units = zip(split_markup(head), split_markup(second_head), strict=True)
    return replace(
        found,
        section_open=opening.removesuffix(call_open),
        call_open=call_open,
        head="".join(first if first == second else CALL_INDEX for first, second in units),
        call_close=call_close,
        separator=between.removesuffix(call_open).removeprefix(call_close),
        section_close=closing.removeprefix(call_close),
    )


def _derive_arguments(render_calls: Callable[..., str]) -> tuple[Arguments, str]:
    """The syntax of arguments, and the text in which the template writes STRINGS."""
    text = render_calls(STRINGS)
    for start, end, value in _json_objects(text):
        if value == STRINGS:
            return JsonArguments(), text[start:end]
    before = text[: text.index(KEYS[0])].rpartition(NAMES[0])[2]
    between, after = _between(text, VALUES[0], KEYS[1]), text.partition(VALUES[1])[2]
    string_open = _between(text, KEYS[0], VALUES[0])
    other_open = _between(render_calls({KEYS[0]: _NUMBER}), KEYS[0], str(_NUMBER))
    key_open = _common_suffix(before, between)
    value_close = _common_prefix(between.removesuffix(key_open), after)
    separator = between.removesuffix(key_open).removeprefix(value_close)
    if not (value_close.strip() and string_open.strip()):
        raise ValueError("values have no delimiters")
    written = key_open + KEYS[0] + _between(text, KEYS[0], VALUES[1]) + VALUES[1] + value_close
    if key_open or string_open != other_open + value_close:
        return TaggedArguments(key_open, string_open, other_open, value_close, separator), written
    sorts_keys = render_calls(dict(reversed(STRINGS.items()))) == text
    return KeywordArguments(other_open, separator, "" if value_close in "\"'" else value_close, sorts_keys), written


def _json_objects(text: str) -> list[tuple[int, int, dict[str, Any]]]:
    """Every JSON object in a short text, nested ones too, as (start, end, value)."""
    found = []
    for brace in re.finditer("{", text):
        try:
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
        except ValueError:
            continue
        found.append((brace.start(), end, value))
    return found


def _find_call(text: str, index: int, arguments: str) -> tuple[int, int, str, str, tuple[str, str] | None]:
    """The first call in `text`, which is the probe call of this index, as (start, end, head, tail, object keys)."""
    name, id_ = NAMES[index], IDS[index]
    arguments_start = text.index(arguments)
    start = min(text.index(name), text.index(id_) if id_ in text else len(text))
    end, object_keys = arguments_start + len(arguments), None
    for object_start, object_end, value in _json_objects(text):
        keys = [key for wanted in (name, STRINGS) for key in value if value[key] == wanted]
        if len(keys) == 2 and object_start < start:
            start, end, object_keys = object_start, object_end, (keys[0], keys[1])
            break
    head, tail = (
        part.replace(name, NAME).replace(id_, CALL_ID)
        for part in (text[start:arguments_start], text[arguments_start + len(arguments) : end])
    )
    return start, end, head, tail, object_keys


def _reads_back(output_format: OutputFormat, render_calls: Callable[..., str]) -> bool:
    arguments = {KEYS[0]: "two words", KEYS[1]: "x"}
    parser, parsed = FormatParser(output_format, {NAMES[0]: {}}), Choice(0)
    parser.add(render_calls(arguments), parsed)
    parser.finish(parsed)
    return [(call.name, json.loads(call.arguments)) for call in parsed.tool_calls] == [(NAMES[0], arguments)]
