"""Rewrites of a conversation, for chat templates that cannot render it as it is.

Each rewrite leaves every message's text where it was, and changes a message only by those before or beside it. So the
prompt of a longer conversation still begins with that of a shorter one, and is found in the prefix cache.
"""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shoal.api.text.formats import CallFormat, to_json

Message = dict[str, Any]
_INSTRUCTION_ROLES = ("system", "developer")
_SHORT_ID = re.compile("[a-zA-Z0-9]{9}")


def _append_text(message: Message, text: str) -> Message:
    return message | {"content": "\n\n".join(filter(None, (message["content"], text)))}


def describe_tools(
    messages: list[Message], tools: Sequence[Mapping[str, Any]], calls: CallFormat | None
) -> list[Message]:
    """Add to the system message a list of `tools`, if there are any, and how to call one, if `calls` is given."""
    lines = []
    if tools:
        lines += ["You can use these tools:", *(to_json(tool["function"]) for tool in tools), ""]
    if calls:
        example = calls.write([("tool_name", {"argument_name": "value"})])
        lines += ["To call a tool, write this, and you will be sent its result:", example]
    text = "\n".join(lines).strip()
    if messages[0]["role"] in _INSTRUCTION_ROLES:
        return [_append_text(messages[0], text), *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def fold_system_messages(messages: list[Message], *, keep_first: bool) -> list[Message]:
    """Join the leading system and developer messages, and make each later one a part of the user's side.

    A later one joins the user message or tool result before it, where there is one: a new user message would make many
    templates drop the reasoning of earlier turns. Without `keep_first`, the leading ones open the first user message.
    """
    folded: list[Message] = []
    is_open = False  # the last message is a user message that holds only instructions
    for message in messages:
        is_instruction = message["role"] in _INSTRUCTION_ROLES
        previous = folded[-1]["role"] if folded else None
        if not is_instruction and not (is_open and message["role"] == "user"):
            folded.append(message)
            is_open = False
        elif previous is None and keep_first:
            folded.append(message)
        elif previous in _INSTRUCTION_ROLES or not is_instruction:
            folded[-1] = _append_text(folded[-1], message["content"])
            is_open = False
        elif previous in ("user", "tool"):
            folded[-1] = _append_text(folded[-1], f"<system>\n{message['content']}\n</system>")
        else:
            text = f"<system>\n{message['content']}\n</system>" if folded else message["content"]
            folded.append({"role": "user", "content": text})
            is_open = True
    return folded


def merge_turns(messages: list[Message]) -> list[Message]:
    """Join messages so that the user's side and the assistant alternate, and a tool result follows only a call."""
    merged: list[Message] = []
    for message in messages:
        previous = merged[-1] if merged else {"role": None}
        if message["role"] == "tool" and previous["role"] != "tool" and not previous.get("tool_calls"):
            message = _result_as_text(message)
        if message["role"] == "user" and previous["role"] in ("user", "tool"):
            merged[-1] = _append_text(previous, message["content"])
        elif message["role"] == previous["role"] == "assistant" and not previous.get("tool_calls"):
            merged[-1] = _append_text(previous | message | {"content": previous["content"]}, message["content"])
        else:
            merged.append(message)
    return merged


def _result_as_text(message: Message) -> Message:
    return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}


def write_results_as_text(messages: list[Message]) -> list[Message]:
    """Make each run of tool results one user message."""
    written: list[Message] = []
    for previous, message in zip([{"role": None}, *messages], messages, strict=False):
        if message["role"] != "tool":
            written.append(message)
        elif previous["role"] == "tool":
            written[-1] = _append_text(written[-1], _result_as_text(message)["content"])
        else:
            written.append(_result_as_text(message))
    return written


def write_calls_as_text(messages: list[Message], calls: CallFormat) -> list[Message]:
    """Move each message's tool calls into its content, in this format."""

    def write(message: Message) -> Message:
        functions = [call["function"] for call in message["tool_calls"]]
        text = calls.write((function["name"], arguments_object(function["arguments"])) for function in functions)
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": "\n".join(filter(None, (message["content"], text)))}

    return [write(message) if "tool_calls" in message else message for message in messages]


def arguments_object(arguments: Mapping[str, Any] | str) -> Mapping[str, Any]:
    """A call's arguments for a format that needs an object. Malformed ones, which `Chat` keeps as text, are empty."""
    return {} if isinstance(arguments, str) else arguments


def split_parallel_calls(messages: list[Message]) -> list[Message]:
    """Give each call a message of its own, followed by its result."""
    split: list[Message] = []
    waiting: list[Message] = []  # the calls of the last assistant message that are not yet in `split`
    turn: Message = {}  # what else that message holds, until its first call takes it

    def add_call(index: int) -> None:
        split.append({"role": "assistant", "content": ""} | turn | {"tool_calls": [waiting.pop(index)]})
        turn.clear()

    for message in [*messages, {"role": None}]:
        if message["role"] == "tool" and waiting:
            add_call(next((i for i, call in enumerate(waiting) if call["id"] == message.get("tool_call_id")), 0))
        while message["role"] != "tool" and waiting:
            add_call(0)
        if len(message.get("tool_calls", ())) > 1:
            waiting += message["tool_calls"]
            turn |= message
        else:
            split.append(message)
    return split[:-1]


def name_results(messages: list[Message]) -> list[Message]:
    """Give each tool result the name of the function that was called."""
    names = {call["id"]: call["function"]["name"] for message in messages for call in message.get("tool_calls", ())}
    return [
        {"name": names.get(message.get("tool_call_id", ""), "tool")} | message if message["role"] == "tool" else message
        for message in messages
    ]


def short_id(id_: str, name: str, index: int) -> str:
    """A call's id as Mistral's templates demand it: nine letters and digits."""
    return id_ if _SHORT_ID.fullmatch(id_) else hashlib.sha256(id_.encode()).hexdigest()[:9]


def named_id(id_: str, name: str, index: int) -> str:
    """A call's id for a template that writes no name, as Kimi's models have it."""
    return f"functions.{name}:{index}"


def replace_ids(messages: list[Message], make_id: Callable[[str, str, int], str]) -> list[Message]:
    """Replace the ids of calls and results. `make_id` gets a call's id, its name, and the number of earlier calls."""
    replaced: list[Message] = []
    new_ids: dict[str, str] = {}
    count = 0
    for message in messages:
        calls = []
        for call in message.get("tool_calls", ()):
            new_ids[call["id"]] = make_id(call["id"], call["function"]["name"], count)
            calls.append(call | {"id": new_ids[call["id"]]})
            count += 1
        if message["role"] == "tool":
            id_ = message.get("tool_call_id", "")
            message = message | {"tool_call_id": new_ids.get(id_) or make_id(id_, message.get("name", "tool"), count)}
        replaced.append(message | {"tool_calls": calls} if calls else message)
    return replaced
