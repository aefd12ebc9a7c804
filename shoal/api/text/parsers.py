"""Streaming parsers that split an assistant's text into content, reasoning and tool calls.

`FormatParser`, which most chats use, has a module of its own.
"""

import json
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from shoal.api.chat import Chat
from shoal.api.results import Choice, ToolCall
from shoal.api.text.response_templates import ResponseTemplate, make_response_parser
from shoal.api.text.values import apply_types

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


def make_tool_call(name: object, arguments: object) -> ToolCall:
    """A call with a new id. Raise ValueError if the name or the arguments cannot be sent."""
    if not isinstance(name, str):
        raise ValueError("a tool call without a name")
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    (name + text).encode()  # raises on a lone surrogate, which an escape in the model's JSON can produce
    return ToolCall(f"call_{uuid.uuid4().hex[:24]}", name, text)


class OutputParser:
    """Parses one choice's text. This base class treats all of it as content."""

    is_done = False  # True once the parser wants no more text, which ends the choice
    is_reasoning = False  # whether the text so far ends inside reasoning

    def add(self, text: str, delta: Choice) -> None:
        """Take the next text, and append to `delta` whatever can be sent so far."""
        delta.text += text

    def finish(self, delta: Choice) -> None:
        """Append to the choice's last delta whatever was held back."""


class ArgumentsParser(OutputParser):
    """Parses output that is only the JSON arguments of one function. The call comes in the last delta."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._pieces: list[str] = []

    def add(self, text: str, delta: Choice) -> None:
        self._pieces.append(text)

    def finish(self, delta: Choice) -> None:
        text = "".join(self._pieces)
        try:
            json.loads(text)
            delta.tool_calls.append(make_tool_call(self._name, text))
        except (ValueError, RecursionError):  # the output was cut short
            delta.text += text


class TemplateParser(OutputParser):
    """Parses the model's markup with transformers, by a response template. After a parse error, the rest is content.

    `prompt_suffix` is the prompt's end, in which the chat template may have opened a tag.
    """

    def __init__(self, chat: Chat, template: ResponseTemplate, prompt_suffix: str) -> None:
        self._functions = chat.callable_functions
        if not self._functions:
            template = template | {"fields": {k: v for k, v in template["fields"].items() if k != "tool_calls"}}
        self._parser: Any = None  # None after a parse error
        with suppress(*_PARSE_ERRORS):  # the message to be continued may hold a malformed tool call already
            self._parser = make_response_parser(template, prompt_suffix, [*map(dict, chat.tools)])
        self._single_tool_call = not chat.parallel_tool_calls
        self._pending = ""  # text that the parser has taken but not given back; after an error, it is content
        # Newlines straight after a tag are layout, and are dropped.
        self._after_tag = bool(self._parser and self._parser.initial_events) and not chat.continue_final_message

    def add(self, text: str, delta: Choice) -> None:
        self._pending += text
        self._parse(lambda: self._parser.feed(text), delta)

    def finish(self, delta: Choice) -> None:
        if not self.is_done:
            self._parse(lambda: self._parser.finalize()[1], delta)

    def _parse(self, get_events: Callable[[], list[dict[str, Any]]], delta: Choice) -> None:
        try:
            for event in get_events() if self._parser else ():
                self._handle_event(event, delta)
        except _PARSE_ERRORS:
            self._parser = None
        if self._parser is None:
            delta.text, self._pending = delta.text + self._pending, ""

    def _handle_event(self, event: dict[str, Any], delta: Choice) -> None:
        if event["field"] == "tool_calls":
            if event["type"] == "region_close" and not self.is_done:
                values = event["value"] if isinstance(event["value"], list) else [event["value"]]
                functions = [value["function"] for value in values][: 1 if self._single_tool_call else None]
                delta.tool_calls += map(self._make_call, functions)
                self._pending, self._after_tag, self.is_done = "", True, self._single_tool_call
        elif event["type"] == "region_chunk":
            self._pending = self._pending.partition(event["text"])[2]
            text = event["text"].lstrip("\n") if self._after_tag else event["text"]
            self._after_tag = self._after_tag and not text
            self.is_reasoning = event["field"] in _REASONING_FIELDS
            if self.is_reasoning:
                delta.reasoning += text
            else:
                delta.text += text
        elif event["field"] in _REASONING_FIELDS:
            self._after_tag = True
            if event["type"] == "region_close":
                self._pending, self.is_reasoning = "", False

    def _make_call(self, function: dict[str, Any]) -> ToolCall:
        name, arguments = function["name"], function.get("arguments", {})
        if isinstance(arguments, dict):  # transformers follows no reference or enum to a type
            arguments = apply_types(arguments, self._functions.get(name, {}).get("parameters") or {})
        return make_tool_call(name, arguments)
