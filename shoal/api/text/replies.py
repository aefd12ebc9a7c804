"""Parting an assistant's text into content, reasoning and tool calls, as it comes."""

import json
import uuid
from contextlib import suppress
from typing import Any

from shoal.api.chat import Chat
from shoal.api.results import Choice, ToolCall

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


def _tool_call(name: object, arguments: object) -> ToolCall:
    if not isinstance(name, str):
        raise ValueError("a call without a name")
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    (name + text).encode()  # an escape in the model's JSON can spell half of a character
    return ToolCall(f"call_{uuid.uuid4().hex[:24]}", name, text)


class Reply:
    """All is content."""

    complete = False  # it wants no more text

    def add(self, text: str, piece: Choice) -> None:
        piece.text += text

    def finish(self, piece: Choice) -> None:
        pass


class ForcedCalls(Reply):
    """The text follows `tool_grammar`."""

    def __init__(self, chat: Chat) -> None:
        self._name = chat.named_tool
        self._text = ""

    def add(self, text: str, piece: Choice) -> None:
        self._text += text

    def finish(self, piece: Choice) -> None:
        try:
            parsed = json.loads(self._text)
            calls = [{"name": self._name, "arguments": self._text}] if self._name else parsed
            piece.tool_calls += [_tool_call(call["name"], call["arguments"]) for call in calls]
        except (ValueError, RecursionError):  # it was cut short
            piece.text += self._text


class ParsedReply(Reply):
    """By the model's response template. What does not parse as a call is content, so that nothing is lost."""

    def __init__(self, chat: Chat, template: dict[str, Any], prompt_end: str) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        if not chat.tools or chat.tool_choice == "none":
            template = template | {"fields": {k: v for k, v in template["fields"].items() if k != "tool_calls"}}
        self._parser: Any = None
        with suppress(*_PARSE_ERRORS):  # the message to be continued may hold a malformed call already
            self._parser = ResponseParser(template, prefix=prompt_end, tools=[*map(dict, chat.tools)])
        self._one_call = not chat.parallel_tool_calls
        self._unspoken = ""
        self._after_markup = bool(self._parser and self._parser.initial_events) and not chat.continue_final_message

    def add(self, text: str, piece: Choice) -> None:
        self._unspoken += text
        self._parse(lambda: self._parser.feed(text), piece)

    def finish(self, piece: Choice) -> None:
        if not self.complete:
            self._parse(lambda: self._parser.finalize()[1], piece)

    def _parse(self, step: Any, piece: Choice) -> None:
        try:
            for event in step() if self._parser else ():
                self._obey(event, piece)
        except _PARSE_ERRORS:
            self._parser = None
        if self._parser is None:
            piece.text, self._unspoken = piece.text + self._unspoken, ""

    def _obey(self, event: dict[str, Any], piece: Choice) -> None:
        if event["field"] == "tool_calls":
            if event["type"] == "region_close" and not self.complete:
                values = event["value"] if isinstance(event["value"], list) else [event["value"]]
                functions = [value["function"] for value in values][: 1 if self._one_call else None]
                piece.tool_calls += [_tool_call(f["name"], f.get("arguments", {})) for f in functions]
                self._unspoken, self._after_markup, self.complete = "", True, self._one_call
        elif event["type"] == "region_chunk":
            self._unspoken = self._unspoken.partition(event["text"])[2]
            text = event["text"].lstrip("\n") if self._after_markup else event["text"]
            self._after_markup = self._after_markup and not text
            if event["field"] in _REASONING_FIELDS:
                piece.reasoning += text
            else:
                piece.text += text
        elif event["field"] in _REASONING_FIELDS:
            self._after_markup = True
            if event["type"] == "region_close":
                self._unspoken = ""
