"""The streaming parser for an `OutputFormat`."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from shoal.api.results import Choice, ToolCall
from shoal.api.text.formats import (
    CALL_ID,
    CALL_INDEX,
    NAME,
    CallFormat,
    KeywordArguments,
    OutputFormat,
    TaggedArguments,
    first_unit,
    split_markup,
)
from shoal.api.text.parsers import OutputParser, make_tool_call
from shoal.api.text.scanner import Reading, Scanner
from shoal.api.text.values import apply_types, parse_literal, read_literal

# Where the prompt leaves the model: at a turn's start, inside reasoning, or past the place for reasoning.
Start = Literal["turn", "reasoning", "answer"]

_FIELD = re.compile(f"([{NAME}{CALL_ID}{CALL_INDEX}])")
_NOT_IN_NAMES = r"\s<>(){}\[\]\"'`,="
_NOT_IN_KEYS = r"\n<>(){}\[\]\",="
_PLAIN_NAME = re.compile(r"[\w-]+")
_NEWLINES = re.compile(r"[\r\n]*")


def _run_without(characters: str, following: str) -> re.Pattern[str]:
    """A run of any characters but those of this class, and the first of the markup that follows."""
    return re.compile(f"[^{characters}{re.escape(following.strip()[:1])}]*")


class FormatParser(OutputParser):
    """Splits one choice's text into reasoning, content and tool calls. Markup that is malformed or cut is content.

    `functions` are the tools' `function` objects by name. With `is_continuation`, the text goes on from the middle of a
    message, so its first newlines are not layout.
    """

    def __init__(
        self,
        output_format: OutputFormat,
        functions: Mapping[str, Mapping[str, Any]],
        start: Start = "turn",
        *,
        single_call: bool = False,
        is_continuation: bool = False,
    ) -> None:
        self._format = output_format
        self._functions = functions
        # Any other name may hold a character that would end a name, such as a space, so it is matched whole.
        self._unusual_names = sorted((name for name in functions if not _PLAIN_NAME.fullmatch(name)), reverse=True)
        self._single_call = single_call
        self._is_continuation = is_continuation
        self._scanner = Scanner()
        self._delta = Choice(0)  # the delta that is being filled
        self._whitespace: list[str] = []  # held back, since it is layout if markup follows
        self._reading = self._read_messages(start) if output_format.content_opens else self._read_turn(start)

    def add(self, text: str, delta: Choice) -> None:
        self._scanner.feed(text)
        self._delta = delta
        next(self._reading, None)

    def finish(self, delta: Choice) -> None:
        self._scanner.is_ended = True
        self.add("", delta)

    def _read_turn(self, start: Start) -> Reading[None]:
        """Read reasoning, which can only come first, and then content and calls."""
        scanner, opening = self._scanner, self._format.reasoning_open
        if start == "reasoning" or (start == "turn" and opening and (yield from scanner.match(opening))):
            if start == "turn" or not self._is_continuation:
                yield from scanner.read_run(_NEWLINES)
            yield from self._read_reasoning(self._format.reasoning_close.strip())
            yield from scanner.read_run(_NEWLINES)
        elif start == "turn" and opening and (yield from scanner.match(self._format.reasoning_close)):
            yield from scanner.read_run(_NEWLINES)  # some models write only the closing tag when they do not reason
        if (calls := self._format.calls) and calls.is_bare:
            yield from self._read_calls(calls)
        elif calls:
            while not self.is_done and (yield from scanner.stream_until(first_unit(calls.opening), self._add_content)):
                if not (yield from self._read_calls(calls)):
                    self._add_content(scanner.take(1))
        if not self.is_done:
            self._delta.text += "".join(self._whitespace)
            yield from scanner.stream_until("", self._add_verbatim)

    def _read_messages(self, start: Start) -> Reading[None]:
        """Read the messages of a format with channels."""
        scanner, output_format = self._scanner, self._format

        end = first_unit(output_format.reasoning_close)
        restart = output_format.reasoning_close.partition(end)[2]
        while not self.is_done and (yield from scanner.peek()):
            if start == "reasoning" or (start == "turn" and (yield from scanner.match(output_format.reasoning_open))):
                yield from self._read_reasoning(end)
            else:
                has_header = start == "answer" or (yield from self._match_any(output_format.content_opens))
                if not has_header and output_format.calls:
                    has_header = yield from self._read_calls(output_format.calls)
                has_header = has_header or (yield from self._read_extended_header(output_format.content_opens[0]))
                if self.is_done or (scanner.was_cut and not has_header):
                    return
                yield from scanner.stream_until(end, self._add_verbatim)
                scanner.take(len(end))
            yield from scanner.match(restart)
            if scanner.was_cut:
                return
            start = "turn"

    def _read_extended_header(self, header: str) -> Reading[bool]:
        """Read `header` with more before its last tag, such as the content type in `final <|constrain|>json`."""
        last = split_markup(header)[-1]
        if (stem := header.removesuffix(last)).strip() and (yield from self._scanner.match(stem)):
            if (yield from self._scanner.stream_until(last, len)):
                return bool(self._scanner.take(len(last)))
            self._scanner.was_cut = True
        return False

    def _match_any(self, markups: tuple[str, ...]) -> Reading[bool]:
        for markup in markups:
            if (yield from self._scanner.match(markup)):
                return True
        return False

    def _read_reasoning(self, close: str) -> Reading[None]:
        self.is_reasoning = True
        if not (yield from self._scanner.stream_until(close, self._add_reasoning)):
            self._delta.reasoning += "".join(self._whitespace)
        self._scanner.take(len(close))
        self._whitespace.clear()
        self.is_reasoning = False

    def _hold_whitespace(self, text: str) -> str:
        """The text that can be sent: the whitespace that was held, and `text` without the whitespace at its end."""
        sendable = ""
        if stripped := text.rstrip():
            sendable = "".join(self._whitespace) + stripped
            self._whitespace.clear()
        self._whitespace.append(text[len(stripped) :])
        return sendable

    def _add_reasoning(self, text: str) -> None:
        self._delta.reasoning += self._hold_whitespace(text)

    def _add_content(self, text: str) -> None:
        self._delta.text += self._hold_whitespace(text)

    def _add_verbatim(self, text: str) -> None:
        self._delta.text += text

    def _read_calls(self, calls: CallFormat) -> Reading[bool]:
        """Read a section of calls, and return whether one began here."""
        scanner = self._scanner
        start = scanner.mark()
        if not (yield from self._match_any((calls.opening, *calls.other_opens))):
            return False
        while True:
            try:
                call = yield from self._read_call(calls)
            except ValueError:
                self._add_content(scanner.since(start))
                return True
            self._delta.tool_calls.append(call)
            self._whitespace.clear()
            self.is_done = self._single_call
            if self.is_done:
                return True
            start = scanner.mark()
            if calls.section_close.strip() and (yield from scanner.match(calls.section_close)):
                break
            yield from scanner.skip_whitespace()
            has_next = (yield from scanner.peek()) and (yield from scanner.match(calls.separator + calls.call_open))
            if not has_next:
                break
        if scanner.was_cut:  # the rest is the start of further markup
            yield from scanner.stream_until("", len)
        yield from scanner.read_run(_NEWLINES)
        return True

    def _read_call(self, calls: CallFormat) -> Reading[ToolCall]:
        """Read one call, from its head to its close. Raise ValueError if it is malformed or cut."""
        scanner = self._scanner
        closing = calls.call_close if calls.object_keys else calls.tail + calls.call_close
        name, arguments = yield from self._read_object(calls) if calls.object_keys else self._read_parts(calls)
        if calls.is_bare and name not in self._functions:
            raise ValueError("not a tool's name")
        try:
            yield from self._read_fields(closing)
        except ValueError:
            if not scanner.was_cut:  # with all its arguments, a call is whole even if the output ends here
                raise
        parameters = self._functions.get(name, {}).get("parameters") or {}
        syntax = calls.arguments
        is_bare_text = isinstance(syntax, TaggedArguments) and syntax.string_open == syntax.other_open
        return make_tool_call(name, apply_types(arguments, parameters, is_bare_text=is_bare_text))

    def _read_object(self, calls: CallFormat) -> Reading[tuple[str, dict[str, Any]]]:
        """Read a call that is one JSON object."""
        name_key, arguments_key = calls.object_keys or ("", "")
        call = yield from self._read_json_object()
        keys = [key for key in (arguments_key, "arguments", "parameters") if key in call]
        arguments = call[keys[0]] if keys else {}
        arguments = parse_literal(arguments) if isinstance(arguments, str) else {} if arguments is None else arguments
        if not (isinstance(name := call.get(name_key), str) and name and isinstance(arguments, dict)):
            raise ValueError("not a call")
        return name, arguments

    def _read_json_object(self) -> Reading[dict[str, Any]]:
        if not (yield from self._scanner.sees_markup("{")):
            raise ValueError("not an object")
        return dict((yield from read_literal(self._scanner)))

    def _read_parts(self, calls: CallFormat) -> Reading[tuple[str, dict[str, Any]]]:
        """Read a call's head, and then its arguments."""
        if calls.other_opens:
            name = yield from self._read_fields(NAME)
            yield from self._scanner.read_until(split_markup(calls.head)[-1])
        else:
            name = yield from self._read_fields(calls.head)
        end = first_unit(calls.tail + calls.call_close + calls.section_close)
        if isinstance(calls.arguments, TaggedArguments):
            return name, (yield from self._read_tagged(calls.arguments, end))
        if isinstance(calls.arguments, KeywordArguments):
            return name, (yield from self._read_keywords(calls.arguments, end))
        return name, (yield from self._read_json_object())

    def _read_fields(self, markup: str) -> Reading[str]:
        """Read markup in which a name, an id or an index may stand, and return the name."""
        scanner, name = self._scanner, ""
        parts = _FIELD.split(markup)  # markup, field, markup, ...
        for at, part in enumerate(parts):
            if at % 2:
                yield from scanner.skip_whitespace()
                field = (yield from self._read_unusual_name()) if part == NAME else ""
                field += yield from scanner.read_run(_run_without(_NOT_IN_NAMES, parts[at + 1]))
                if not field:
                    raise ValueError("an empty field")
                name = field if part == NAME else name
            elif not (yield from scanner.match(part)):
                raise ValueError("other markup")
        return name

    def _read_unusual_name(self) -> Reading[str]:
        """Read the longest of `_unusual_names` that comes next, if any does."""
        for name in self._unusual_names:
            if (yield from self._scanner.sees(name)):
                return self._scanner.take(len(name))
        return ""

    def _read_tagged(self, syntax: TaggedArguments, end: str) -> Reading[dict[str, Any]]:
        scanner, arguments = self._scanner, dict[str, Any]()
        close, next_key = syntax.value_close.strip(), syntax.separator + syntax.key_open
        while (yield from scanner.match(next_key if arguments else syntax.key_open)):
            key = yield from scanner.read_run(_run_without(r"\n", syntax.string_open))
            is_string = yield from scanner.match(syntax.string_open)
            if not (is_string or (yield from scanner.match(syntax.other_open))):
                raise ValueError("a key without a value")
            # A closing tag is a part of the value, unless another argument or the call's end follows it.
            pieces = [(yield from scanner.read_until(close))]
            while not ((yield from scanner.sees_markup(next_key)) or (yield from scanner.sees_markup(end))):
                pieces.append((yield from scanner.read_until(close)))
            text = close.join(pieces).removeprefix(syntax.string_open[len(syntax.string_open.rstrip()) :])
            text = text.removesuffix(syntax.value_close.partition(close)[0])
            arguments[key.strip()] = text if is_string else parse_literal(text)
        if not (yield from scanner.sees_markup(end)):
            raise ValueError("the arguments have no end")
        return arguments

    def _read_keywords(self, syntax: KeywordArguments, end: str) -> Reading[dict[str, Any]]:
        scanner, arguments = self._scanner, {}
        while not (yield from scanner.sees_markup(end)):
            yield from scanner.skip_whitespace()
            key = (yield from scanner.read_run(_run_without(_NOT_IN_KEYS, syntax.assign))).rstrip()
            if not (key and (yield from scanner.match(syntax.assign))):
                raise ValueError("an argument without a key")
            arguments[key] = yield from read_literal(scanner, syntax.quote)
            yield from scanner.match(syntax.separator)
        return arguments
