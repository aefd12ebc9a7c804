"""Streaming parsers that split an assistant's text into content, reasoning and tool calls."""

import json
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from shoal.api.chat import Chat
from shoal.api.results import Choice, ToolCall
from shoal.api.text.response_templates import ResponseTemplate, make_response_parser

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


def _make_tool_call(name: object, arguments: object) -> ToolCall:
    if not isinstance(name, str):
        raise ValueError("a tool call without a name")
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    (name + text).encode()  # raises on a lone surrogate, which an escape in the model's JSON can produce
    return ToolCall(f"call_{uuid.uuid4().hex[:24]}", name, text)


class OutputParser:
    """Parses one choice's text. This base class treats all of it as content."""

    is_done = False  # True once the parser wants no more text, which ends the choice

    def add(self, text: str, delta: Choice) -> None:
        """Take the next text, and append to `delta` whatever can be sent so far."""
        delta.text += text

    def finish(self, delta: Choice) -> None:
        """Append to the choice's last delta whatever was held back."""


class ForcedToolCallParser(OutputParser):
    """Parses output that `tool_call_grammar` constrained. The tool calls all come in the last delta."""

    def __init__(self, chat: Chat) -> None:
        self._tool_name = chat.named_tool
        self._text = ""

    def add(self, text: str, delta: Choice) -> None:
        self._text += text

    def finish(self, delta: Choice) -> None:
        try:
            parsed = json.loads(self._text)
            calls = [{"name": self._tool_name, "arguments": self._text}] if self._tool_name else parsed
            delta.tool_calls += [_make_tool_call(call["name"], call["arguments"]) for call in calls]
        except (ValueError, RecursionError):  # the output was cut short
            delta.text += self._text


class TemplateParser(OutputParser):
    """Parses the model's own markup by its response template. After a parse error, the rest is content.

    `prompt_suffix` is the prompt's end, in which the chat template may have opened a tag.
    """

    def __init__(self, chat: Chat, template: ResponseTemplate, prompt_suffix: str) -> None:
        if not chat.tools or chat.tool_choice == "none":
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
                delta.tool_calls += [_make_tool_call(f["name"], f.get("arguments", {})) for f in functions]
                self._pending, self._after_tag, self.is_done = "", True, self._single_tool_call
        elif event["type"] == "region_chunk":
            self._pending = self._pending.partition(event["text"])[2]
            text = event["text"].lstrip("\n") if self._after_tag else event["text"]
            self._after_tag = self._after_tag and not text
            if event["field"] in _REASONING_FIELDS:
                delta.reasoning += text
            else:
                delta.text += text
        elif event["field"] in _REASONING_FIELDS:
            self._after_tag = True
            if event["type"] == "region_close":
                self._pending = ""
